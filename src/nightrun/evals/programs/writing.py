"""Has a model write its samples for programming problems. They are the same on any number of workers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import xxhash

from nightrun.data.eval_tasks import Row
from nightrun.data.tokenizers.tokenizer import Tokenizer
from nightrun.evals.kinds import Options
from nightrun.evals.pack_reader import PackReader
from nightrun.evals.packs import NO_TOKENS, Pack, Packer, Text
from nightrun.evals.programs.completions import STOP_STRINGS, answered, chat_request, continued
from nightrun.evals.programs.sandbox.launch import Parts
from nightrun.evals.runner import Runner
from nightrun.evals.wording import ChatWording, PlainWording
from nightrun.generate.generator import GeneratedSequence
from nightrun.generate.sampling import Settings
from nightrun.models.predictor import Predictor

_TOKENS, _CHAT_TOKENS = 512, 1024  # the smallest default limits on a sample
_TOP_P = 0.95  # as in HumanEval's paper


@dataclass(frozen=True)
class Sample:
    """One attempt at a problem."""

    text: str
    parts: Parts
    cut: bool  # it reached the limit on tokens
    prompt_cut: bool


def token_limit(rows: Sequence[Row], tokenizer: Tokenizer, options: Options) -> int:
    # A chat model writes the prompt again.
    solutions = [row.contexts[0] * options.chat_template + row.answers[0] for row in rows]
    longest = max(map(len, tokenizer.encode_batch(solutions)))
    return options.answer_tokens or max(_CHAT_TOKENS if options.chat_template else _TOKENS, 2 * longest)


def write_samples(runner: Runner, rows: Sequence[Row], options: Options, most_tokens: int) -> list[list[Sample]]:
    """Return the samples of each row."""
    tokenizer, window = runner.tokenizer, runner.predictor.window
    chat, count = options.chat_template, options.code.samples
    wording = ChatWording(tokenizer) if chat else PlainWording(tokenizer)
    prompts = [chat_request(row) if chat else _ending_on_a_token(row.contexts[0], tokenizer) for row in rows]
    whole = wording.encode([*map(wording.verbatim, prompts)])
    fitted = [ids[-max(1, window - min(most_tokens, window // 4)) :] if window else ids for ids in whole]
    end_ids = {*(tokenizer.turn_end_ids if chat else [tokenizer.end_id]), *runner.predictor.stop_ids}

    def start(slot: int) -> GeneratedSequence:
        number, sample = divmod(slot, count)
        settings = Settings(
            max_new_tokens=min(most_tokens, window - len(fitted[number])) if window else most_tokens,
            temperature=options.code.chosen_temperature,
            top_p=_TOP_P,
            stop=None if chat else STOP_STRINGS,
            seed=xxhash.xxh3_64_intdigest(f"{options.seed or 0} {number} {sample}".encode()) >> 1,
        )
        return GeneratedSequence(tokenizer, fitted[number].tolist(), settings, end_ids, joins=not chat)

    texts = [Text(slot, fitted[slot // count], len(fitted[slot // count])) for slot in range(len(rows) * count)]
    packer = Packer(0, runner.hardware.device, runner.predictor.reach, most_tokens)
    packs = [*packer.pack([(NO_TOKENS, [text]) for text in texts])]
    done = runner.map(lambda replica, pause: partial(_decode, replica, pause, start, tokenizer.vocab_size), packs)
    samples: list[list[Sample]] = [[] for _ in rows]
    for slot, written, cut in sorted(each for pack in done for each in pack):
        number, text = slot // count, wording.start_of_answer + written
        parts = answered(rows[number], text) if chat else continued(rows[number], prompts[number], text)
        samples[number].append(Sample(text, parts, cut, len(fitted[number]) < len(whole[number])))
    return samples


def _ending_on_a_token(prompt: str, tokenizer: Tokenizer) -> str:
    """Drop the prompt's last line break if the tokenizer would join it to the indent that follows.

    Such a model has seen a lone line break only before a line with no indent, and so would end the function.
    """
    ids = tokenizer.encode(prompt)
    return prompt if tokenizer.encode(f"{prompt}    pass")[: len(ids)] == ids else prompt.rstrip()


@torch.inference_mode()
def _decode(
    model: Predictor, pause: Callable[[], None], start: Callable[[int], GeneratedSequence], vocab_size: int, pack: Pack
) -> list[tuple[int, str, bool]]:
    """Return each slot of a pack with its text, and whether that reached its limit."""
    branches, tree = PackReader(model, pause).open(pack)
    first = 0
    tips = dict(zip(pack.slots.tolist(), pack.nodes.tolist(), strict=True))
    sequences = {slot: start(slot) for slot in tips}
    while tips:
        pause()
        logits = branches.logits(tree, first, [*tips.values()])[:, :vocab_size].float().numpy(force=True)
        first, nodes, tips = len(tree), tips, {}
        for (slot, node), row in zip(nodes.items(), logits, strict=True):
            sequences[slot].advance(row)
            if not sequences[slot].finish:
                tips[slot] = len(tree)
                tree.grow(sequences[slot].tokens[-1:], [node])
    return [(slot, each.text, each.finish == "length") for slot, each in sequences.items()]
