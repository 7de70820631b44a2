"""Why a run's weights are not those that it would have had if nothing had happened."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nightrun.course import Amendment, Course
from nightrun.rundir.layout import RunRecord
from nightrun.rundir.tally import Tally

_MOST_NAMED = 3


def differences(record: RunRecord, tally: Tally, logbook: Sequence[Mapping[str, Any]], step: int) -> list[str]:
    """A clause for each cause, up to `step`. What a person changed in the config is no disturbance."""
    found = [*_amendments(record.course, step), *_skipped_steps(tally.skipped(step)), *_fingerprints(logbook, step)]
    if record.config.get("train", {}).get("reduction") == "native":
        found += _layouts(record, tally, logbook, step)
    return found


def _amendments(course: Course, step: int) -> Iterator[str]:
    for amendment in course.amendments[1:]:
        if amendment.step < step and (amendment.is_remedy or amendment.kind == "memory"):
            yield from (_describe(amendment, name, value) for name, value in amendment.changes.items())


def _describe(amendment: Amendment, name: str, value: Any) -> str:
    when = f"after step {amendment.step:,}"
    if name == "skipped":
        return f"the guard skipped batches {when}"
    if name == "lr_ceiling":
        return f"the guard held the learning rate under {value:.3g} {when}"
    if name == "microbatch_size":
        return f"the microbatch was cut to {value} {when}, for lack of memory"
    return f"the guard changed {name} {when}"


def _skipped_steps(steps: list[int]) -> Iterator[str]:
    named = ", ".join(map(str, steps[:_MOST_NAMED]))
    if len(steps) > _MOST_NAMED:
        yield f"steps {named} and {len(steps) - _MOST_NAMED:,} more were skipped"
    elif steps:
        yield f"step {named} was skipped" if len(steps) == 1 else f"steps {named} were skipped"


def _fingerprints(logbook: Sequence[Mapping[str, Any]], step: int) -> Iterator[str]:
    """A change counts only if steps from before it and after it are both kept."""
    kept: list[tuple[int, dict[str, list[Any]]]] = []
    for line in (line for line in logbook if line.get("kind") == "fingerprint"):
        changes = dict(line.get("changes") or {"numerics": [line.get("time"), None]})
        while kept and kept[-1][0] >= line["step"]:  # no step under that fingerprint is left
            for key, (old, new) in kept.pop()[1].items():
                changes[key] = [old, changes.get(key, (None, new))[1]]
        kept.append((line["step"], {key: pair for key, pair in changes.items() if pair[0] != pair[1]}))
    for after, changes in kept:
        if changes and 0 < after < step:
            keys = ", ".join(sorted(changes.keys() - {"numerics"}))
            yield f"the numerics fingerprint changed after step {after:,}" + (f" ({keys})" if keys else "")


def _layouts(record: RunRecord, tally: Tally, logbook: Sequence[Mapping[str, Any]], step: int) -> Iterator[str]:
    """A sum of floats depends on who computes which microbatch."""
    wanted, counts = record.config.get("cluster", {}).get("workers"), tally.workers(step)
    changes = counts[1:] or [change for change in counts if wanted and change[1] != wanted]
    slow = [line["step"] for line in logbook if line.get("kind") == "straggler" and line["step"] < step]
    if changes:
        yield f"`train.reduction` is native, and the number of workers changed at step {changes[0][0]:,}"
    elif slow:
        yield f"`train.reduction` is native, and a slow worker's share changed after step {slow[0]:,}"
