"""Finds the models that `nightrun eval` is to set side by side."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nightrun.errors import InputError
from nightrun.store.checkpoints.selection import kept_steps, split_name
from nightrun.store.run import RunDir

_ALL = "@all"


class Named(NamedTuple):
    """A model to evaluate."""

    name: str
    may_go: bool = False  # it is one of `RUN@all`, so a run that is still training may delete it before its turn


def names_a_run(argument: str) -> bool:
    """Whether an argument is a run or some of its checkpoints, and so is no task."""
    name = os.path.expanduser(argument)
    folder = _run_of_all(name) or split_name(name)[0]
    return os.path.isdir(folder) and RunDir.holds_run(Path(folder))


def with_all_checkpoints(arguments: Sequence[str]) -> list[Named]:
    """Replace each `RUN@all` by the checkpoints that the run keeps, from the oldest on."""
    models = []
    for argument in arguments:
        if (folder := _run_of_all(os.path.expanduser(argument))) is None:
            models.append(Named(argument))
            continue
        run = RunDir.open(folder)
        if not (steps := kept_steps(run.checkpoints, run.read_trained_record().history)):
            raise InputError(f"{folder} holds no checkpoint yet. Wait for the first, or stop the run to save.")
        models += [Named(f"{folder}@{step}", may_go=True) for step in steps]
    return models


def _run_of_all(name: str) -> str | None:
    name = name.rstrip("/")
    folder = name[: -len(_ALL)]
    return folder if name.lower().endswith(_ALL) and not os.path.exists(name) and os.path.isdir(folder) else None
