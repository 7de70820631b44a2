"""`RUN@STEP` and `RUN@best`: the names of a run's checkpoints, and finding the one that is meant."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from nightrun.errors import InputError
from nightrun.store.checkpoints.folders import Checkpoint, CheckpointStore, Damaged
from nightrun.store.checkpoints.retention import history_when_final, lowest, rankings
from nightrun.store.history import SettingsHistory
from nightrun.text import figure

Which = int | Literal["best"] | None  # None is the newest

_STEP = re.compile(r"(?:step-?)?([0-9]{1,18}|[0-9]{1,3}(?:[,_][0-9]{3}){1,5})")
_MOST_LISTED = 40


def split_name(name: str) -> tuple[str, Which]:
    """Split `RUN@STEP` or `RUN@best` into its two parts. An existing path, or any other name, is returned whole."""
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
    history: SettingsHistory  # the history that led to it
    notes: Sequence[str] = ()  # remarks to show the user


def select(
    name: str, root: Path, history: SettingsHistory, which: Which, validation: Iterable[Mapping[str, Any]]
) -> Selection:
    """Find and verify the checkpoint that `which` names.

    `name` is the run's name in messages, `root` its folder of checkpoints, and `validation` that journal's lines.
    """
    store = CheckpointStore(root)
    if which is None:
        newest, damaged = store.newest_whole(history)
        if newest is None:
            raise InputError(f"{root} holds no checkpoint yet. Wait for the first, or stop the run to save.")
        return Selection(newest, history, list(damaged.values()))
    usable = [each for each in store.everything() if _history_of(each, history)]
    found = _best(name, usable, history, validation) if which == "best" else _at(name, store, usable, history, which)
    try:
        found.checkpoint.verify()
    except Damaged as error:
        others = _listed(each for each in usable if each != found.checkpoint)
        raise InputError(f"{name}@{which}: step {found.checkpoint.step} is damaged ({error}). {others}") from error
    return found


def kept_steps(root: Path, history: SettingsHistory) -> list[int]:
    """Return every step that `RUN@STEP` can name, in order."""
    return sorted({each.step for each in CheckpointStore(root).everything() if _history_of(each, history)})


def _history_of(checkpoint: Checkpoint, history: SettingsHistory) -> SettingsHistory | None:
    """Return the history that led to a checkpoint, or None if it is abandoned and was never a finished model."""
    return history_when_final(history, checkpoint.version(history)) or (
        None if checkpoint.is_abandoned(history) else history
    )


def _at(name: str, store: CheckpointStore, usable: list[Checkpoint], history: SettingsHistory, step: int) -> Selection:
    """Select a step. A finished model wins over a later save of its step, unless the run now ends there again."""
    own = [each for each in usable if each.step == step]
    if not own:
        folder = store.at(step).folder
        problem = f"no checkpoint of step {step} is kept"
        if folder.exists():
            problem = f"step {step} lies on a branch that the run has left"
        elif folder.with_name(f"damaged-{folder.name}").exists():
            problem = f"step {step} was damaged, and has been set aside"
        raise InputError(f"{name}@{step}: {problem}. {_listed(usable)}")
    finished = [each for each in own if history_when_final(history, each.version(history))]
    candidates = own if len(own) == 1 or step == history.latest.total_steps else finished
    checkpoint = max(candidates, key=lambda each: each.version(history).lineage)
    notes = []
    if checkpoint.is_abandoned(history):
        notes.append(f"{name}@{step} is the model that the run once finished with. It has since gone back behind it.")
    return Selection(checkpoint, _history_of(checkpoint, history) or history, notes)


def _best(
    name: str, usable: list[Checkpoint], history: SettingsHistory, validation: Iterable[Mapping[str, Any]]
) -> Selection:
    present = {each.step: each for each in usable if not each.is_abandoned(history)}
    groups = rankings(validation, history)
    losses = next((group for group in groups if group.keys() & present.keys()), None)
    if losses is None:
        cause = "no step that was validated has a checkpoint" if groups else "the run has no validation loss yet"
        fix = "Set `checkpoint.keep_best: 1` to save the best step as it comes."
        raise InputError(f"{name}@best: {cause}. {fix} {_listed(usable)}")
    (step,), (best,) = lowest(losses, present, 1), lowest(losses, losses, 1)
    notes = [f"{name}@best is step {step}, with a validation loss of {figure(losses[step])}."]
    if losses[best] < losses[step]:
        notes.append(
            f"Step {best} had {figure(losses[best])}, but has no checkpoint. "
            "`checkpoint.keep_best: 1` keeps the best step."
        )
    if apart := sorted({each for group in groups for each in group if each in present} - losses.keys()):
        notes.append(f"Not compared, as they were validated on other tokens: {_steps(apart)}.")
    return Selection(present[step], _history_of(present[step], history) or history, notes)


def _listed(checkpoints: Iterable[Checkpoint]) -> str:
    steps = sorted({each.step for each in checkpoints})
    return f"The run has {_steps(steps)}." if steps else "The run has no other checkpoint."


def _steps(steps: Sequence[int]) -> str:
    words = [str(step) for step in steps]
    if len(words) > _MOST_LISTED:
        words[_MOST_LISTED // 2 : -_MOST_LISTED // 2] = ["..."]
    return f"step{'s' * (len(steps) > 1)} {', '.join(words)}"
