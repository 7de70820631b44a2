"""Computes the loss, the perplexity and the bits a byte of a model on a source."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from nightrun.errors import InputError
from nightrun.evals.kinds import Json, Options
from nightrun.evals.pack_reader import PackReader
from nightrun.evals.packs import NO_TOKENS, Pack, Packer, Text
from nightrun.evals.perplexity.passages import Passage, TextSource
from nightrun.evals.perplexity.windows import Window, Windows
from nightrun.evals.runner import Runner
from nightrun.models.plain_predictor import PlainPredictor
from nightrun.models.predictor import Predictor
from nightrun.runtime.messages.reports import finite_or_none

_USUAL_WINDOW = 2048
_TOKENS_A_ROUND = 2**20  # a source of any size is read in rounds, and each is shared among the workers
_PROGRESS_STEPS = 10_000


@dataclass
class _Counts:
    documents: int = 0
    bytes: int = 0

    def counting(self, passages: Iterable[Passage]) -> Iterator[Passage]:
        for passage in passages:
            self.documents += passage.is_last
            self.bytes += passage.bytes
            yield passage


def score_text(runner: Runner, source: TextSource, options: Options) -> Json:
    windows, counts = _windows_for(runner, options), _Counts()
    packer = Packer(0, runner.hardware.device, runner.predictor.reach)
    sums, tokens, shown = list[float](), 0, 0.0
    for batch in _rounds(windows.of(counts.counting(source.passages(runner.tokenizer, options.limit)))):
        reached = max(source.share_read, counts.documents / options.limit if options.limit else 0)
        sums += runner.map(_worker, [*_packed(batch, packer)], partial(_show, runner, shown, reached))
        tokens, shown = tokens + sum(int(window.scored.sum()) for window in batch), reached
    if not tokens:
        raise InputError(f"--text {source.name}: it holds no text to score. Name a file that does.")
    nats = -math.fsum(sums) if all(map(math.isfinite, sums)) else math.nan
    return {
        "form": source.reading,
        "documents": counts.documents,
        "tokens": tokens,
        "bytes": counts.bytes,
        "window": windows.length,
        "stride": windows.stride,
        "loss": finite_or_none(nats / tokens),
        "perplexity": math.exp(nats / tokens) if nats / tokens < 700 else None,
        "bits_per_byte": finite_or_none(nats / math.log(2) / counts.bytes) if counts.bytes else None,
        "notes": source.notes(),
    }


def _windows_for(runner: Runner, options: Options) -> Windows:
    predictor, name = runner.predictor, runner.source.name
    length = options.window or min(predictor.window or predictor.trained_length or _USUAL_WINDOW, _USUAL_WINDOW)
    most = predictor.trained_length if isinstance(predictor, PlainPredictor) else predictor.max_length
    if most and length > most:
        raise InputError(f"--window is {length:,}, and {name} reads {most:,} tokens at most. Lower it.")
    if (stride := options.stride or max(1, length // 2)) > length:
        raise InputError(f"--stride is {stride:,}, and the window of {name} is {length:,} tokens. Lower --stride.")
    return Windows(length, stride, tuple(runner.tokenizer.start_ids))


def _rounds(windows: Iterable[Window]) -> Iterator[list[Window]]:
    batch, size = [], 0
    for window in windows:
        batch.append(window)
        if (size := size + len(window.tokens)) >= _TOKENS_A_ROUND:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _show(runner: Runner, before: float, after: float, done: int, total: int) -> None:
    runner.on_progress(round(_PROGRESS_STEPS * (before + (after - before) * done / total)), _PROGRESS_STEPS)


def _packed(windows: Sequence[Window], packer: Packer) -> Iterator[Pack]:
    texts = [Text(slot, window.tokens, int(window.scored.argmax())) for slot, window in enumerate(windows)]
    for pack in packer.pack([(NO_TOKENS, [text]) for text in texts]):
        slots = dict.fromkeys(pack.slots.tolist())
        kept = np.concatenate([windows[slot].scored[texts[slot].start :] for slot in slots])  # not a user's later turns
        yield replace(pack, nodes=pack.nodes[kept], targets=pack.targets[kept], slots=pack.slots[kept])


def _worker(predictor: Predictor, pause: Callable[[], None]) -> Callable[[Pack], float]:
    reader = PackReader(predictor, pause)

    @torch.inference_mode()
    def loglikelihood(pack: Pack) -> float:
        return float(reader.score(pack)[0].sum())

    return loglikelihood
