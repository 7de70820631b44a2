"""Runs a model over packs, to score their texts or to generate answers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from nightrun.data.tokenizers.tokenizer import Tokenizer
from nightrun.evals.answers.endings import AnswerText, Reasoning
from nightrun.evals.answers.matching import is_mathematical, mark
from nightrun.evals.metrics import LOGLIKELIHOOD, MISSES, WRITTEN_CUT, WRITTEN_RIGHT, new_table
from nightrun.evals.pack_reader import PackReader
from nightrun.evals.packs import Pack
from nightrun.evals.suite import PROMPTS, Question, Suite, SuiteTask
from nightrun.generate.detokenizer import Detokenizer, text_pieces
from nightrun.generate.sampling import Sampler, Settings
from nightrun.models.branches import Branches, Tree
from nightrun.models.predictor import Predictor


class Written(NamedTuple):
    """An answer that the model generated."""

    text: str
    final: str  # the part of it that was compared with the answer


@dataclass
class Results:
    """One worker's results. Only one pack writes each cell, so several workers' tables add up without rounding."""

    table: NDArray[np.float64]
    written: dict[int, Written] = field(default_factory=dict)  # by slot
    answers: dict[int, str] = field(default_factory=dict)  # by prompt


class Scorer:
    """Runs packs for one worker. `pause` is called between passes of the model, and may raise to end the work."""

    def __init__(
        self,
        suite: Suite,
        predictor: Predictor,
        tokenizer: Tokenizer,
        *,
        temperature: float = 0.0,
        chat_prompts: bool = False,
        pause: Callable[[], None] = lambda: None,
    ) -> None:
        self.results = Results(new_table(suite))
        self._suite, self._predictor, self._tokenizer = suite, predictor, tokenizer
        self._temperature, self._pause = temperature, pause
        self._chat_prompts = chat_prompts
        self._stop_ids: list[int] = []  # of the pack that is running
        self._reader = PackReader(predictor, pause)

    @torch.inference_mode()
    def run(self, pack: Pack) -> None:
        self._pause()
        if pack.new_tokens:
            self._decode(pack, *self._reader.open(pack))
            return
        for column, values in zip((LOGLIKELIHOOD, MISSES), self._reader.score(pack), strict=True):
            np.add.at(self.results.table[:, column], pack.slots, values)

    def _decode(self, pack: Pack, branches: Branches, tree: Tree) -> None:
        is_chat = self._chat_prompts if pack.task == PROMPTS else self._suite.tasks[pack.task].chat_template
        ends = self._tokenizer.turn_end_ids if is_chat else [self._tokenizer.end_id]
        self._stop_ids = [*ends, *self._predictor.stop_ids]
        tips = dict(zip(pack.slots.tolist(), pack.nodes.tolist(), strict=True))
        before = {
            slot: (pack.trunk[-8:].tolist() + [tree.tokens[n] for n in tree.path(node)])[-8:]
            for slot, node in tips.items()
        }
        if pack.task == PROMPTS:
            written: dict[int, list[int]] = {slot: [] for slot in tips}

            def take(slot: int, token: int) -> bool:
                written[slot].append(token)
                return len(written[slot]) < pack.new_tokens

            self._generate(branches, tree, tips, self._temperature, take)
            for slot, tokens in written.items():
                self.results.answers[slot] = "".join(text_pieces(self._tokenizer, before[slot], tokens))
            return
        task = self._suite.tasks[pack.task]
        answers = {
            slot: _Answer(task, question, Detokenizer(self._tokenizer, before[slot]))
            for question in task.questions
            if (slot := question.candidates[0].slot) in tips
        }
        self._generate(branches, tree, tips, 0.0, lambda slot, token: answers[slot].take(token))
        for slot, answer in answers.items():
            self.results.written[slot], self.results.table[slot, WRITTEN_RIGHT] = answer.marked()
            self.results.table[slot, WRITTEN_CUT] = answer.cut

    def _generate(
        self, branches: Branches, tree: Tree, tips: dict[int, int], temperature: float, take: Callable[[int, int], bool]
    ) -> None:
        """Generate from each slot's node. `take` gets the slot and each token, and returns whether to go on."""
        # The same random numbers at every evaluation, so that an answer changes only because the model has.
        samplers = {slot: Sampler(Settings(temperature=temperature, seed=0)) for slot in tips}
        first = 0
        while tips:
            logits = branches.logits(tree, first, list(tips.values()))[:, : self._tokenizer.vocab_size].cpu()
            first, nodes, tips = len(tree), tips, {}
            for (slot, node), row in zip(nodes.items(), logits, strict=True):
                token = samplers[slot].choose(row)
                if token not in self._stop_ids and take(slot, token):
                    tips[slot] = len(tree)
                    tree.grow([token], [node])
            self._pause()


class _Answer:
    """What the model writes for one question."""

    def __init__(self, task: SuiteTask, question: Question, detokenizer: Detokenizer) -> None:
        self.cut = False
        self._question, self._detokenizer, self._tokens_left = question, detokenizer, question.answer_tokens
        numeric = is_mathematical(question.answers[0], reasons=task.reasoning is not Reasoning.NONE)
        self._text = AnswerText(task.reasoning, numeric=numeric, label=task.label)
        self._text.add(task.start_of_answer)

    def take(self, token: int) -> bool:
        """Add a token and return whether the answer goes on. One token past the limit is read, as it may end it."""
        if self._tokens_left:
            self._tokens_left -= 1
            self._text.add(self._detokenizer.add(token))
            return not self._text.over
        self._text.add(self._detokenizer.rest())
        if self._detokenizer.add(token).startswith("\n"):
            self._text.add("\n")
        self.cut = True
        return False

    def marked(self) -> tuple[Written, bool]:
        text, question = self._text, self._question
        if not self.cut:
            text.add(self._detokenizer.rest())
        text.finish(cut=self.cut)
        self.cut &= not text.over
        final, right = mark(
            text.text,
            question.answers,
            reasons=text.reasons,
            cut=self.cut,
            ordered=question.ordered,
            given=question.given,
        )
        return Written(text.text, final), right
