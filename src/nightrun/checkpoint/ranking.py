"""The validation losses by which a run's checkpoints are ranked.

Losses can be compared only if they were measured on the same tokens. A line of the journal names those in `basis`. One
that read the whole holdout also has `on_sample`, its losses on the part that a budgeted evaluation reads.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from nightrun.course import Course

Line = Mapping[str, Any]


def rankings(lines: Iterable[Line], course: Course) -> list[dict[int, float]]:
    """Losses by step on the present branch, in groups that can be compared. The newest step's group is first."""
    by_step = {
        line["step"]: line
        for line in lines
        if isinstance(line.get("step"), int) and course.keeps(line["step"], line.get("lineage"))
    }
    weights = _last_weights(course)
    by_basis: dict[str | None, dict[int, float]] = defaultdict(dict)
    bases: dict[int, list[str]] = defaultdict(list)
    for step, line in by_step.items():
        for measured in filter(None, (line, line.get("on_sample"))):
            if (loss := _loss(measured, weights)) is not None:
                by_basis[basis := measured.get("basis") or None][step] = loss
                bases[step] += [basis] if basis else []
    groups: list[dict[int, float]] = []
    ranked: set[int] = set()
    for step in sorted(bases, reverse=True):
        if bases[step] and step not in ranked:
            groups.append(max((by_basis[basis] for basis in bases[step]), key=len))
            ranked.update(groups[-1])
    if unnamed := by_basis.get(None):  # lines of format 1 do not say what they read
        groups[:1] = [unnamed | (groups[0] if groups else {})]
    return groups


def _last_weights(course: Course) -> dict[str, float] | None:
    """The sources' weights at the run's end, if the mix ever changes."""
    if "weights" not in course.amendments[0].changes or len(course.mixes) < 2:
        return None
    last = next((weights for step, weights in reversed(course.mixes) if step < course.latest.total_steps), {})
    return {name: last.get(name, 0.0) for each in course.amendments for name in each.changes.get("weights", ())}


def _loss(measured: Line, weights: Mapping[str, float] | None) -> float | None:
    """A line's own loss follows the mix of its step, so a change of mix alone would move it."""
    loss, sources = measured.get("loss"), measured.get("sources") or {}
    if weights and sources.keys() <= weights.keys():  # other names are validation sets, on which the mix has no effect
        used = {name: weights[name] for name in sources if weights[name]}
        if used and all(sources[name] is not None for name in used):
            loss = sum(sources[name] * weight for name, weight in used.items()) / sum(used.values())
    return loss if isinstance(loss, int | float) and math.isfinite(loss) else None
