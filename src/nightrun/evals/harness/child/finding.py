"""Finds the configs that a name or a path stands for. No task's code or data is loaded for that."""

import difflib
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import Entry, Kind, TaskIndex
from lm_eval.tasks._yaml_loader import load_yaml

from nightrun.config.evaluation import HARNESS_PREFIX, YAML_SUFFIXES
from nightrun.errors import InputError

Index = dict[str, Entry]


@cache
def _built_in() -> Index:
    """Read all the configs that come with the harness, which takes some seconds."""
    return dict(TaskManager().task_index)


def find_name(name: str) -> tuple[list[str], Index]:
    """Return the tasks, groups or tags that a name or a pattern matches, and an index of all that they hold."""
    index = _built_in()
    if names := sorted(each for each in index if fnmatchcase(each, name)):
        return _outermost(names, index), _needed(names, index)
    if os.path.isdir(name):
        advice = f"For the folder of that name, write {HARNESS_PREFIX}./{name}."
    elif "," in name:
        advice = f"Give each name by itself, after {HARNESS_PREFIX}."
    else:
        close = difflib.get_close_matches(name.lower(), index)
        advice = (f"Did you mean {' or '.join(close)}? " if close else "") + "`lm_eval ls tasks` lists them."
    raise InputError(f"The harness has no such task, group or tag. {advice}")


def find_path(path: Path) -> tuple[list[str], Index]:
    """Return the same for the user's own config, or for a folder of them."""
    if not path.exists():
        raise InputError(f"There is no file or folder {path}. Name a task's YAML file, or a folder of them.")
    index = _read(_configs_under(path) if path.is_dir() else [path])
    names = [name for name, entry in index.items() if entry.kind is not Kind.TAG]
    if not names:
        raise InputError(f"{path} holds no task of the harness. A task's YAML file has a `task` or a `group` key.")
    if not path.is_dir() and _unknown(names, index):
        beside: Index = {}
        for file in _configs_under(path.parent):
            with suppress(Exception):  # as in the harness, since any YAML file may lie there
                TaskIndex.process_cfg(load_yaml(file, resolve_func=False), file, beside)
        index = beside | index
    if _unknown(names, index):
        index = _built_in() | index
    return _outermost(names, index), _needed(names, index)


def _configs_under(folder: Path) -> list[Path]:
    found = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "site-packages"]
        found += [Path(parent, name) for name in files if name.lower().endswith(YAML_SUFFIXES) and name[0] != "."]
    return sorted(found)


def _read(files: list[Path]) -> Index:
    """Index these files. The harness would pass over a faulty one in silence."""
    index: Index = {}
    for file in files:
        try:
            config = load_yaml(file, resolve_func=False)
        except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
            cause = " ".join(str(error).split())
            raise InputError(f"Cannot read {file}: {cause}. Correct the file, and save it in UTF-8.") from error
        if (name := config.get("group", config.get("task"))) is None:
            continue  # a template that others include
        if not isinstance(name, str):
            raise InputError(f"{file} gives {name!r} as its name. Make `task` one name, or add `group: NAME`.")
        if name in index:
            raise InputError(f"{file} defines {name}, which is also {_origin(index[name])}. Rename one of them.")
        TaskIndex.process_cfg(config, file, index)
    return index


def _origin(entry: Entry) -> str:
    return f"in {entry.yaml_path}" if entry.yaml_path else "a tag"


def members_of(config: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Yield what a group lists, at any depth, each as a config with `task` or `group` as its name."""
    for member in listed if isinstance(listed := config.get("task"), list) else ():
        yield member if isinstance(member, dict) else {"task": member}
        if isinstance(member, dict):
            yield from members_of(member)


def _children(entry: Entry) -> list[str]:
    if entry.kind is Kind.TAG:
        return sorted(entry.tags)
    return [str(member.get("group", member.get("task"))) for member in members_of(entry.cfg or {})]


def _needed(names: list[str], index: Index) -> Index:
    needed, waiting = dict[str, Entry](), list(names)
    while waiting:
        if (name := waiting.pop()) in index and name not in needed:
            needed[name] = index[name]
            waiting += _children(index[name])
    return needed


def _unknown(names: list[str], index: Index) -> bool:
    return any(child not in index for entry in _needed(names, index).values() for child in _children(entry))


def _outermost(names: list[str], index: Index) -> list[str]:
    """Leave out the names that another of them holds. A group stands for a tag that it lists."""
    groups = [name for name in names if index[name].kind is Kind.GROUP]
    held = _needed([child for name in groups for child in _children(index[name])], index)
    opened = (each for name in names for each in (_children(index[name]) if index[name].kind is Kind.TAG else [name]))
    if outermost := [name for name in dict.fromkeys(opened) if name not in held]:
        return outermost
    raise InputError(f"The group {names[0]} holds itself. Take it out of its own `task` list.")
