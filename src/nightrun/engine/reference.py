"""Has the starting model score a task's samples ahead of training, so that the loss needs no second model."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from nightrun.engine.feed import ReferenceSet
from nightrun.engine.guard.auditor import Auditor
from nightrun.engine.interruption import StopWanted
from nightrun.engine.passes import Passes
from nightrun.engine.state import TrainState
from nightrun.engine.storage_wait import call_or_stop
from nightrun.engine.tasks import calls
from nightrun.engine.tasks.batches import moved
from nightrun.errors import RunFailed
from nightrun.runtime.messages.reports import Phase, ReferenceScored

_ROUND = 32  # batches that a rank scores between two audits, each of which costs one more
_SAVE_SECONDS = 30.0

Scores = NDArray[np.float64]


class ReferenceScorer:
    """Fills the tables of a feed's reference sets as far as the run will read them. Every rank makes the same calls."""

    def __init__(self, passes: Passes, auditor: Auditor, fingerprint: int, signature: tuple[str, int]) -> None:
        self._passes, self._group, self._control = passes, passes.group, passes.control
        self._auditor, self._fingerprint, self._signature = auditor, fingerprint, signature

    def complete(self, state: TrainState, last_step: int) -> bool:
        """Return False if another group is to go on with it. Workers come and go between rounds as between steps."""
        sets = self._passes.feed.reference_sets(last_step)
        self._share_tables(sets)
        if not (lacking := [each for each in sets if each.table.batches < each.batches]):
            return True
        began = saved_at = time.monotonic()
        self._report(sets)
        with _starting_weights(state, self._passes):
            for each in lacking:
                while each.table.batches < each.batches:
                    self._score_round(state, each)
                    if each.table.batches == each.batches or time.monotonic() - saved_at > _SAVE_SECONDS:
                        self._save(each)
                        saved_at = time.monotonic()
                    self._report(sets)
                    if any(row[0] for row in self._group.gather([self._control.next_order is not None])):
                        return False
        print(f"scored the reference in {time.monotonic() - began:.1f} s")
        return True

    def _save(self, source: ReferenceSet) -> None:
        if self._group.rank == 0:
            with self._control.heartbeat.in_phase(Phase.LOAD):
                source.table.save()

    def _report(self, sets: Sequence[ReferenceSet]) -> None:
        if self._group.rank == 0:
            done = sum(min(each.table.batches, each.batches) for each in sets)
            self._control.send(ReferenceScored(*self._signature, done, sum(each.batches for each in sets)))

    def _share_tables(self, sets: Sequence[ReferenceSet]) -> None:
        """Give every rank the fullest table that any of them holds, or that the run's folder does."""
        for each in sets:
            if not each.table.holds(self._fingerprint):
                each.table.clear(self._fingerprint)
            if self._group.rank == 0 and each.table.batches < each.batches:
                with self._control.heartbeat.in_phase(Phase.LOAD):
                    each.table.load(self._fingerprint)
            rows = self._group.gather([each.table.batches, each.table.checksum])
            if any(row != rows[0] for row in rows):
                source = max(range(len(rows)), key=lambda rank: rows[rank][0])
                words = torch.from_numpy(each.table.words * (self._group.rank == source))
                each.table.words[:] = self._group.sum(words).numpy()
            self._save(each)  # the last group may have broken before it did, and a spare has only the file

    def _score_round(self, state: TrainState, source: ReferenceSet) -> None:
        first, size = source.table.batches, self._group.size
        batches = range(first, min(source.batches, first + _ROUND * size))
        places = [source.places(batch) for batch in batches]
        weights = state.own_digest()
        work = [(batch, number % size) for number, batch in enumerate(batches)]
        scores = self._scored(state, source, work)
        if self._passes.feed.history.settings_after(state.step).guard:
            # Each rank's last batch is checked, as that shows a fault that began at any time in the round.
            checked = [(*each, _digest(own)) for each, own in zip(work[-size:], scores[-size:], strict=True)]
            self._auditor.check_reference(state, checked, partial(self._digests, state, source), weights)
        if not np.isfinite(joined := np.concatenate(scores)).all():
            raise RunFailed(
                f"The starting model's log-probabilities on `{source.name}` are not finite, so it cannot be the "
                "reference. Start from a sound model, or set `train.precision: fp32`."
            )
        source.table.add(len(batches), np.concatenate(places), joined)

    def _digests(self, state: TrainState, source: ReferenceSet, work: Sequence[tuple[int, int]]) -> list[int]:
        return [*map(_digest, self._scored(state, source, work))]

    def _scored(self, state: TrainState, source: ReferenceSet, work: Sequence[tuple[int, int]]) -> list[Scores]:
        """Score each batch on the rank that is paired with it, and give every rank all the results."""
        ends = np.cumsum([len(source.places(batch)) for batch, _ in work])
        table = np.zeros(ends[-1] + 1, np.float64)
        *parts, stopped = np.split(table, ends)
        try:
            with calls.evaluating(state.model), state.collective_passes():
                for part, (batch, rank) in zip(parts, work, strict=True):
                    if rank == self._group.rank:
                        part[:] = self._score(state, source, batch)
        except StopWanted:
            stopped[:] = 1  # the others are in the sum, and leave with us after it
        self._control.heartbeat.enter(Phase.REDUCE)
        # Only one rank fills each score, so a sum of the bits moves them unchanged.
        words = table.view(np.int64)
        words[-1] = stopped.any()
        words[:] = self._group.sum(torch.from_numpy(words)).numpy()
        if words[-1]:
            self._save(source)
            raise StopWanted
        return parts

    def _score(self, state: TrainState, source: ReferenceSet, number: int) -> Scores:
        passes, control, step = self._passes, self._control, state.step + 1
        control.heartbeat.enter(Phase.EVAL)
        passes.injector.inject("reference", step, self._group, list(state.weights.values()))
        control.check()
        if control.stop_requested:
            raise StopWanted
        batch = moved(call_or_stop(control, partial(source.read, number)), self._group.device)
        with torch.no_grad(), passes.autocast():
            scores = state.forward(partial(passes.task.score_as_reference, state.model, batch))
        return passes.injector.corrupted(scores).cpu().numpy()


@contextmanager
def _starting_weights(state: TrainState, passes: Passes) -> Iterator[None]:
    """Put the starting weights into the model for a while. Trained ones wait in host memory, as in a snapshot."""
    if not state.counters.updates:
        yield
        return
    passes.control.heartbeat.enter(Phase.LOAD)
    state.copier.wait(passes.control)
    trained = {name: weight.detach().to("cpu", copy=True) for name, weight in state.weights.items()}
    try:
        state.set_to_start(state.weights, passes.config.seed)
        yield
    finally:
        passes.control.heartbeat.enter(Phase.LOAD, timed=False)
        for name, weight in state.weights.items():
            weight.detach().copy_(trained[name])


def _digest(scores: Scores) -> int:
    return xxhash.xxh32_intdigest(scores.tobytes())
