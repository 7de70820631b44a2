"""Which checkpoints a run keeps. The run directory and the bucket follow the same rule."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from nightrun.config.schema import CheckpointConfig
from nightrun.course import Course


class Version(NamedTuple):
    """Tells apart two checkpoints of one step, between which the run went back."""

    step: int
    lineage: int


def steps_to_keep(steps: Iterable[int], keep: int, safe_step: int | None) -> set[int]:
    """The newest; the last that is known to be good, at or before `safe_step`; and the next that will be."""
    ordered = sorted(steps)
    good = len(ordered) if safe_step is None else bisect_right(ordered, safe_step)
    return {*ordered[-keep:], *ordered[max(0, good - 1) : good + 1]}


def earlier_ends(course: Course) -> list[tuple[int, Course]]:
    """Each step at which the run was to end before its duration changed, with its course until that change."""
    ends: list[tuple[int, Course]] = []
    total = None
    for index, amendment in enumerate(course.amendments):
        before, total = total, amendment.changes.get("total_steps", total)
        if before is not None and before != total:
            ends.append((before, Course(course.amendments[:index])))
    return ends


def course_when_final(course: Course, version: Version) -> Course | None:
    """The course that ended with this checkpoint, if it was the finished model before the run was extended."""
    return next((then for end, then in earlier_ends(course) if end == version.step and then.holds(*version)), None)


def lowest(losses: Mapping[int, float], steps: Iterable[int], count: int) -> list[int]:
    """Those of the steps with the lowest losses, the best first. The earlier of two equal ones wins."""
    return sorted((step for step in steps if step in losses), key=lambda step: (losses[step], step))[:count]


@dataclass(frozen=True)
class Retention:
    """The config's rules for keeping checkpoints, with the validation losses that they need."""

    keep: int
    keep_best: int = 0
    keep_every: int | None = None
    rankings: Sequence[Mapping[int, float]] = field(default=())  # losses by step, comparable within each

    @classmethod
    def of(cls, config: CheckpointConfig) -> Self:
        return cls(config.keep, config.keep_best, int(config.keep_every.value) if config.keep_every else None)

    def is_milestone(self, step: int) -> bool:
        return bool(self.keep_every and step and step % self.keep_every == 0)

    def lasting(self, versions: Iterable[Version], course: Course, safe_step: int | None = None) -> set[Version]:
        """Those that stay however many newer ones there are."""
        versions = list(versions)
        present = {each.step: each for each in versions if course.holds(*each)}
        steps = set(filter(self.is_milestone, present))
        safe = [step for step in present if safe_step is None or step <= safe_step]
        for losses in self.rankings:  # a rollback may yet take away the best, but not the best of the safe ones
            steps.update(lowest(losses, present, self.keep_best), lowest(losses, safe, self.keep_best))
        return {present[step] for step in steps} | {each for each in versions if course_when_final(course, each)}

    def kept(self, versions: Iterable[Version], course: Course, safe_step: int | None = None) -> set[Version]:
        versions = list(versions)
        present = {each.step: each for each in versions if course.holds(*each)}
        recent = {present[step] for step in steps_to_keep(present, self.keep, safe_step)}
        return recent | self.lasting(versions, course, safe_step)
