"""`RUN@STEP` and `RUN@best`: the names of a run's checkpoints, and finding the one that is meant."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from nightrun.checkpoint.ranking import rankings
from nightrun.checkpoint.retention import course_when_final, lowest
from nightrun.checkpoint.store import Checkpoint, CheckpointStore, Damaged
from nightrun.course import Course
from nightrun.errors import InputError

Which = int | Literal["best"] | None  # None is the newest

_STEP = re.compile(r"(?:step-?)?([0-9]{1,18}|[0-9]{1,3}(?:[,_][0-9]{3}){1,5})")
_MOST_LISTED = 40


def split_name(name: str) -> tuple[str, Which]:
    """A model's name as a run and one of its checkpoints. A real path, and any other kind of name, stays whole."""
    run, _, which = name.rstrip("/").rpartition("@")
    if not run or "/" in which or os.path.exists(name) or not os.path.isdir(run):
        return name, None
    if not any(os.path.exists(os.path.join(run, own)) for own in ("run.json", "checkpoints")):
        raise InputError(f"There is no folder {name}, and {run} is no run directory, so it has no checkpoints to name.")
    if which.lower() == "best":
        return run, "best"
    if not (match := _STEP.fullmatch(which.lower())):
        raise InputError(f"{name} names no checkpoint. Write a step as {run}@2000, or {run}@best.")
    return run, int(re.sub("[,_]", "", match[1]))


@dataclass(frozen=True)
class Selection:
    """A checkpoint that has been verified."""

    checkpoint: Checkpoint
    course: Course  # that led to it
    notes: Sequence[str] = ()  # for the user


def select(name: str, root: Path, course: Course, which: Which, validation: Iterable[Mapping[str, Any]]) -> Selection:
    """`name` is the run's, `root` its folder of checkpoints, and `validation` the lines of that journal."""
    store = CheckpointStore(root)
    if which is None:
        newest, damaged = store.newest_whole(course)
        if newest is None:
            raise InputError(f"{root} holds no checkpoint yet. Wait for the first, or stop the run to save.")
        return Selection(newest, course, list(damaged.values()))
    usable = [each for each in store.everything() if _course_of(each, course)]
    found = _best(name, usable, course, validation) if which == "best" else _at(name, store, usable, course, which)
    try:
        found.checkpoint.verify()
    except Damaged as error:
        others = _listed(each for each in usable if each != found.checkpoint)
        raise InputError(f"{name}@{which}: step {found.checkpoint.step} is damaged ({error}). {others}") from error
    return found


def _course_of(checkpoint: Checkpoint, course: Course) -> Course | None:
    """None if it lies on a branch that the run has left, and was never its finished model."""
    return course_when_final(course, checkpoint.version(course)) or (
        None if checkpoint.is_abandoned(course) else course
    )


def _at(name: str, store: CheckpointStore, usable: list[Checkpoint], course: Course, step: int) -> Selection:
    """A finished model keeps its name if the run passes its step again, unless the run ends there again."""
    own = [each for each in usable if each.step == step]
    if not own:
        folder = store.at(step).folder
        problem = f"no checkpoint of step {step} is kept"
        if folder.exists():
            problem = f"step {step} lies on a branch that the run has left"
        elif folder.with_name(f"damaged-{folder.name}").exists():
            problem = f"step {step} was damaged, and has been set aside"
        raise InputError(f"{name}@{step}: {problem}. {_listed(usable)}")
    finished = [each for each in own if course_when_final(course, each.version(course))]
    candidates = own if len(own) == 1 or step == course.latest.total_steps else finished
    checkpoint = max(candidates, key=lambda each: each.version(course).lineage)
    notes = []
    if checkpoint.is_abandoned(course):
        notes.append(f"{name}@{step} is the model that the run once finished with. It has since gone back behind it.")
    return Selection(checkpoint, _course_of(checkpoint, course) or course, notes)


def _best(name: str, usable: list[Checkpoint], course: Course, validation: Iterable[Mapping[str, Any]]) -> Selection:
    present = {each.step: each for each in usable if not each.is_abandoned(course)}
    groups = rankings(validation, course)
    losses = next((group for group in groups if group.keys() & present.keys()), None)
    if losses is None:
        cause = "no step that was validated has a checkpoint" if groups else "the run has no validation loss yet"
        fix = "Set `checkpoint.keep_best: 1` to save the best step as it comes."
        raise InputError(f"{name}@best: {cause}. {fix} {_listed(usable)}")
    (step,), (best,) = lowest(losses, present, 1), lowest(losses, losses, 1)
    notes = [f"{name}@best is step {step}, with a validation loss of {losses[step]:.4f}."]
    if losses[best] < losses[step]:
        notes.append(
            f"Step {best} had {losses[best]:.4f}, but has no checkpoint. `checkpoint.keep_best: 1` keeps the best step."
        )
    if apart := sorted({each for group in groups for each in group if each in present} - losses.keys()):
        notes.append(f"Not compared, as they were validated on other tokens: {_steps(apart)}.")
    return Selection(present[step], _course_of(present[step], course) or course, notes)


def _listed(checkpoints: Iterable[Checkpoint]) -> str:
    steps = sorted({each.step for each in checkpoints})
    return f"The run has {_steps(steps)}." if steps else "The run has no other checkpoint."


def _steps(steps: Sequence[int]) -> str:
    words = [str(step) for step in steps]
    if len(words) > _MOST_LISTED:
        words[_MOST_LISTED // 2 : -_MOST_LISTED // 2] = ["..."]
    return f"step{'s' * (len(steps) > 1)} {', '.join(words)}"
