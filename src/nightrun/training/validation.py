"""The loss on each source's held-out tail and on each validation set, summed over the group in a fixed order."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from nightrun.course import Course
from nightrun.data import Batch
from nightrun.events.reports import Validated, finite_or_none
from nightrun.training.passes import Passes


def held_out_samples(passes: Passes) -> dict[str, int]:
    dataset, most = passes.feed.dataset, passes.feed.most_validation_samples
    return {source: min(most, dataset.validation_samples(source)) for source in sorted(passes.config.data.sources)}


def validation_set_samples(passes: Passes) -> dict[str, int]:
    dataset = passes.feed.dataset
    return {name: dataset.validation_samples(name) for name in dataset.validation_sets}


class Validation:
    """Scores the state after `step`. `most` thins each source's tail, but no validation set, to about so many."""

    def __init__(self, passes: Passes, step: int, most: int | None = None) -> None:
        self._step = step
        self._course: Course = passes.feed.course
        size = self._course.settings_after(step).microbatch_size
        self._sources: list[str] = []
        self.batches: list[Callable[[], Batch]] = []
        self._whole = validation_set_samples(passes)
        for source, count in (held_out_samples(passes) | self._whole).items():
            firsts = range(0, count, size)
            kept = len(firsts) if source in self._whole else min(len(firsts), -(-(most or count) // size))
            for first in (firsts[place * len(firsts) // kept] for place in range(kept)):
                self._sources.append(source)
                self.batches.append(
                    partial(passes.feed.dataset.read_validation, source, first, min(size, count - first))
                )

    def losses(self, rows: Iterable[Sequence[float]]) -> tuple[float | None, dict[str, float]]:
        """The overall loss and each source's, from each batch's summed loss and count of targets.

        The overall loss is over all targets of the validation sets. Without any, each source counts by its share.
        """
        totals = {source: [0.0, 0.0] for source in self._sources}
        for source, (loss, targets) in zip(self._sources, rows, strict=True):
            totals[source][0] += loss
            totals[source][1] += targets
        losses = {source: loss / targets for source, (loss, targets) in totals.items() if targets}
        weights = self._course.settings_after(self._step).weights_after(max(0, self._step - 1))
        weights = {name: totals[name][1] for name in self._whole} or weights
        used = {source: weights[source] for source in losses if weights.get(source)}
        mixed = sum(losses[source] * weight for source, weight in used.items()) / sum(used.values()) if used else None
        return mixed, losses

    def report(self, signature: tuple[str, int], lineage: int, rows: Iterable[Sequence[float]]) -> Validated:
        mixed, losses = self.losses(rows)
        by_source = {source: finite_or_none(loss) for source, loss in losses.items()}
        return Validated(*signature, self._step, finite_or_none(mixed), by_source, lineage)
