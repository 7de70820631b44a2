"""The splits that the `configs` in a dataset's README.md declare, read as Hugging Face's `datasets` reads them."""

import posixpath
import re
from typing import Any, NamedTuple

import yaml

from nightrun.errors import InputError

MAX_CARD_BYTES = 2**24

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)\r?\n---[ \t]*(?:\r?\n|$)", re.DOTALL)
_KEYS_OF_A_DATASET = re.compile(r"^(configs|dataset_info|task_categories|size_categories|pretty_name) *:", re.MULTILINE)
_CONFIGS = re.compile(r"^configs *:.*(?:\n(?:[ #-].*|\r?$))*", re.MULTILINE)
# Options of `datasets` that change which rows or cells a file gives.
_NOT_FOLLOWED = frozenset(
    {"names", "column_names", "header", "skiprows", "skipfooter", "nrows", "usecols", "columns", "filters"}
    | {"quotechar", "quoting", "escapechar", "comment"}
)


class Card(NamedTuple):
    folder: str
    """Where the data lies within the dataset: empty, or with a slash at its end."""
    patterns: dict[str, list[str]] | None
    """Each split's globs, relative to that folder. None if the names of the files tell."""


def read_card(readme: bytes, location: str) -> Card | None:
    """The default config's part of the card, or None if this is not the README of a dataset."""
    front = _FRONT_MATTER.match(readme.decode("utf-8-sig", errors="replace"))
    if not front or not _KEYS_OF_A_DATASET.search(front[1]):
        return None
    section = _CONFIGS.search(front[1])  # the rest can take megabytes, and PyYAML is slow
    try:
        configs = yaml.safe_load(section[0])["configs"] if section else None
    except (yaml.YAMLError, RecursionError, ValueError, TypeError) as error:
        raise _unreadable(location, "are not valid YAML") from error
    if not configs or (isinstance(configs, list) and all(isinstance(each, str) for each in configs)):
        return Card("", None)  # old cards list only names
    if not isinstance(configs, list) or not all(isinstance(each, dict) and "config_name" in each for each in configs):
        raise _unreadable(location, "are not a list of entries that each have a `config_name`")
    defaults = [
        each for each in configs if len(configs) == 1 or each["config_name"] == "default" or each.get("default")
    ]
    if len(defaults) != 1:
        raise _several(configs, location)
    if options := sorted(_NOT_FOLLOWED.intersection(defaults[0])):
        raise _unreadable(location, f"set `{options[0]}`, which nightrun does not follow")
    return _card(defaults[0], location)


def _card(config: dict[str, Any], location: str) -> Card:
    folder, given = config.get("data_dir") or ".", config.get("data_files")
    if not isinstance(folder, str):
        raise _unreadable(location, "have a `data_dir` that is not a path")
    folder = f"{posixpath.normpath(folder)}/".removeprefix("./")
    if given is None:
        return Card(folder, None)
    by_split = isinstance(given, list) and all(isinstance(each, dict) for each in given)
    patterns = {}
    for entry in given if by_split else [{"split": "train", "path": given}]:
        split, paths = (
            entry.get("split"),
            [entry.get("path")] if isinstance(entry.get("path"), str) else entry.get("path"),
        )
        named = isinstance(split, str | int) and str(split) not in patterns
        if not named or not isinstance(paths, list) or not all(isinstance(path, str) for path in paths):
            raise _unreadable(location, "have `data_files` that are neither paths nor one `path` for each `split`")
        patterns[str(split)] = [posixpath.normpath(path) for path in paths]
    return Card(folder, patterns)


def _several(configs: list[dict[str, Any]], location: str) -> InputError:
    names = ", ".join(
        str(each["config_name"])[:40] for each in configs[:12] if not isinstance(each["config_name"], list)
    )
    card = _card(configs[0], location)
    paths = (card.patterns or {}).get("train") or ["" if card.folder else "FILE"]
    return InputError(
        f"{location} declares {len(configs):,} configs ({names}{', ...' * (len(configs) > 12)}), and not one default. "
        f"Give the folder or the files of one, such as '{location.removesuffix('README.md')}{card.folder}{paths[0]}'."
    )


def _unreadable(location: str, problem: str) -> InputError:
    return InputError(f"The `configs` in {location} {problem}. Name the files to read, or give a glob of them.")
