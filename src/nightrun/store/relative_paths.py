"""Finds the relative paths in a run's config, and the folder that they start from after the run has moved."""

import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from nightrun.config.evaluation import HARNESS_PREFIX, harness_path, is_harness_task
from nightrun.storage import is_url

Content = dict[str, Any]
# A run needs its `data` to go on. A `name` may be a path or a name on the hub. An `output` need not exist yet.
Kind = Literal["data", "input", "name", "output"]

_SOURCE_KEYS: dict[str, Kind] = {"path": "data", "path.*": "data", "clean.eval_tasks.*": "input"}
_KEYS: dict[str, Kind] = {
    **{f"data.{group}.*.{key}": kind for group in ("sources", "validation") for key, kind in _SOURCE_KEYS.items()},
    "eval.tasks.*.path": "input",
    "data.chat_template": "name",
    "data.tokenizer": "name",
    "model.from": "name",
    "task.name": "input",
    "data.cache_dir": "output",
    "data.shard_cache_dir": "output",
    "checkpoint.remote": "output",
    "trackers.tensorboard.dir": "output",
    "cluster.kubernetes.kubeconfig": "input",
}


@dataclass(frozen=True)
class RelativePath:
    """A relative path in a config, with its place there, so that it can be rewritten."""

    key: str
    kind: Kind
    text: str
    holder: Any  # the mapping or list in the config that has the path at `index`
    index: str | int
    prefix: str = ""  # what the config has before the path

    def is_in(self, folder: Path) -> bool:
        """Whether the path names something that exists under `folder`."""
        if os.path.exists(folder / (self.text.rpartition(":")[0] if self.key == "task.name" else self.text)):
            return True
        if self.key == "model.from" and "@" in self.text:  # a run's checkpoint
            return os.path.isdir(folder / self.text.rpartition("@")[0] / "checkpoints")
        return self.kind != "name" and any(glob.iglob(self.text, root_dir=folder, recursive=True))

    def anchor(self, folder: Path) -> None:
        """Make the path absolute in the config. A `name` that does not exist under `folder` is left as it is."""
        if self.kind != "name" or self.is_in(folder):
            self.holder[self.index] = self.prefix + os.path.join(folder, self.text)


def relative_paths(content: Content) -> list[RelativePath]:
    """List the relative paths in `content`, which is the dump of a valid config."""
    found = []
    for pattern, kind in _KEYS.items():
        for key, holder, index in _matches(content, pattern.split("."), ()):
            text, prefix = holder[index], ""
            if pattern == "eval.tasks.*.path" and is_harness_task(text):
                text, prefix = harness_path(text), HARNESS_PREFIX
            if not isinstance(text, str) or text.startswith(("/", "~")) or is_url(text):
                continue
            if (pattern, text) != ("data.tokenizer", "bytes") and (pattern != "task.name" or ".py:" in text):
                found.append(RelativePath(".".join(key), kind, text, holder, index, prefix))
    return found


def _matches(holder: Any, pattern: list[str], above: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any, Any]]:
    indices = holder if isinstance(holder, dict) else range(len(holder)) if isinstance(holder, list) else ()
    for index in indices:
        if pattern[0] in ("*", index):
            key = (*above, str(index))
            yield from _matches(holder[index], pattern[1:], key) if pattern[1:] else [(key, holder, index)]


def likely_folders(run: Path, began_in: str, run_dir: str) -> list[Path]:
    """List the folders that a run's relative paths may start from, the likeliest first.

    `run` is where the run is now, `began_in` the working directory of its last command, and `run_dir` the path by which
    that command named it.
    """
    run, folders = Path(os.path.realpath(run)), []
    if os.path.isabs(began_in):
        was_at = Path(os.path.normpath(os.path.join(began_in, os.path.expanduser(run_dir))))
        shared = Path(os.path.commonpath([began_in, was_at]))
        folders.append(Path(began_in))
        for moved in (run, *run.parents)[len(was_at.relative_to(shared).parts) :][:1]:
            folders.append(moved / Path(began_in).relative_to(shared))
    return [folder for folder in dict.fromkeys([*folders, Path.cwd(), *run.parents]) if os.path.isdir(folder)]


def best_folder(folders: list[Path], paths: list[RelativePath]) -> Path:
    """Choose the folder that has the most of the run's data, and then of its other inputs. The first wins a tie."""

    def found(folder: Path) -> list[int]:
        return [sum(path.is_in(folder) for path in paths if path.kind == kind) for kind in ("data", "input")]

    wanted = [sum(path.kind == kind for path in paths) for kind in ("data", "input")]
    return next((folder for folder in folders if found(folder) == wanted), None) or max(folders, key=found)
