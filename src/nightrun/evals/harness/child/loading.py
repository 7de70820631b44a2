"""Makes the harness's task objects: with their data, or again later with only the rows that were kept."""

import os
from contextlib import chdir
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.api.task import Task
from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import Entry, Kind

from nightrun.errors import InputError
from nightrun.evals.harness.child.finding import Index

Doc = dict[str, Any]
_PACKAGE = Path(lm_eval.__file__).resolve().parent


class _Docs(list[Doc]):
    """Rows in place of a `datasets.Dataset`, with as much of one as a task asks for."""

    @property
    def features(self) -> Doc:
        return self[0]


class _WithoutData:
    """Comes before a task's own class, so that the task fetches nothing."""

    eval_docs = _Docs()

    def download(self, *_: Any, **__: Any) -> None:
        pass

    def fewshot_docs(self) -> None:
        pass


class _Making:
    """Sees each task being made, as the harness has no way to make one without its data.

    A task of a Python class learns its name only afterwards, so tasks are told apart by the order of their making.
    """

    made: list[Any]
    first_docs: list[Doc] | None = None

    @staticmethod
    def new(kind: Any, *_: Any, **__: Any) -> Any:
        task: Any
        if _Making.first_docs is None:
            task = object.__new__(kind)
        else:
            task = object.__new__(type(kind.__name__, (_WithoutData, kind), {}))
            task.eval_docs = _Docs([_Making.first_docs[len(_Making.made)]])  # a task learns its form from this row
        _Making.made.append(task)
        return task


def _make(names: list[str], index: Index, first_docs: list[Doc] | None) -> tuple[dict[str, Any], list[Any]]:
    _Making.made, _Making.first_docs, Task.__new__ = [], first_docs, staticmethod(_Making.new)
    manager = TaskManager(include_defaults=False)
    manager.task_index.update(index)
    return manager.load(names), _Making.made


def load(names: list[str], index: Index, path: Path | None) -> tuple[dict[str, Any], list[Any]]:
    """Return the harness's `tasks` and `groups`, and all tasks in the order of their making.

    A user's task names its data from the working directory. If it is not there, the folders around the task are tried,
    so that a run can be resumed from anywhere.
    """
    missing: list[Exception] = []
    for folder in dict.fromkeys([Path.cwd(), *((path, *path.parents) if path else ())]):
        if not folder.is_dir():
            continue
        try:
            with chdir(folder):
                return _make(names, index, None)
        except ImportError as error:
            raise InputError(f"The task needs a package that is missing: {_said(error)} Install it.") from error
        except Exception as error:
            if "--model_args" in str(error):
                raise InputError("The task builds its data with the model's tokenizer. Use `lm_eval`.") from error
            if not (isinstance(error, OSError) or type(error).__module__.startswith(("datasets", "http", "hugging"))):
                raise
            missing.append(error)
            if type(error) is not FileNotFoundError:
                break
    raise InputError(
        f"The task's data cannot be loaded: {_said(missing[0])} Check `dataset_path` and `data_files` in the task. "
        "A dataset of the hub needs the network once, and `hf auth login` if it is gated. After that it is read "
        f"from {os.environ.get('HF_HOME', '~/.cache/huggingface')}, which you may also copy from another machine."
    )


def _said(error: Exception) -> str:
    cause = f" ({error.__cause__})" if type(error).__name__ == "DatasetGenerationError" else ""
    return " ".join(f"{error}{cause}".split())[:500].rstrip(".") + "."


def describe_index(index: Index) -> list[list[Any]]:
    """List the index for `load_again`, whose machine may have the harness in another place."""
    return [
        [name, entry.kind.name, entry.yaml_path and _portable(entry.yaml_path), sorted(entry.tags)]
        for name, entry in index.items()
    ]


def _portable(file: Path) -> str:
    file = file.resolve()
    return str(file.relative_to(_PACKAGE) if file.is_relative_to(_PACKAGE) else file)


def load_again(
    names: list[str], described: list[list[Any]], first_docs: list[Doc], docs: dict[str, list[Doc]]
) -> dict[str, Any]:
    index = {
        name: Entry(name, Kind[kind], file and _PACKAGE / file, tags=set(tags)) for name, kind, file, tags in described
    }
    loaded, _ = _make(names, index, first_docs)
    for name, task in loaded["tasks"].items():
        task.eval_docs = _Docs(docs[name])
    return loaded
