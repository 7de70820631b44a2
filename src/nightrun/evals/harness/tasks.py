"""The `harness:` arguments of a command or a run: loaded by the harness, packed for a model, and marked."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import ceil
from typing import Any

from nightrun.config.evaluation import HARNESS_PREFIX, harness_path
from nightrun.data.tokenizers.tokenizer import Tokenizer
from nightrun.errors import InputError
from nightrun.evals.harness.process import HarnessProcess
from nightrun.evals.harness.suite import SuitePacker
from nightrun.evals.harness.target import Target
from nightrun.evals.kinds import Json
from nightrun.evals.prompts import shuffled

_FEWEST_OF_A_MEMBER = 2  # which give a standard error

Rows = dict[str, list[int]]  # the rows to evaluate, by the task's name


@dataclass(frozen=True)
class HarnessRequest:
    """A `harness:` argument as the user asked for it. None stands for the harness's own choice."""

    argument: str
    shots: int | None = None
    answer_tokens: int | None = None
    chat_template: bool = False
    seed: int | None = None

    @property
    def path(self) -> str | None:
        path = harness_path(self.argument)
        return path and os.path.abspath(os.path.expanduser(path))


class HarnessTasks:
    """Holds the harness's process, which has fetched the data of these requests."""

    def __init__(self, requests: Sequence[HarnessRequest], *, during_a_run: bool = False) -> None:
        self.requests, self.process = requests, HarnessProcess(during_a_run=during_a_run)
        self.outermost: list[list[Json]] = []  # each request's tasks and groups, with the tasks that they hold

    @classmethod
    def load(cls, requests: Sequence[HarnessRequest]) -> "HarnessTasks":
        tasks = cls(requests)
        try:
            for entry, each in enumerate(requests):
                name = each.argument.removeprefix(HARNESS_PREFIX)
                if not name.strip():
                    raise InputError(f"`{HARNESS_PREFIX}` needs a name right after it, as in {HARNESS_PREFIX}piqa.")
                tasks.outermost.append(
                    tasks.call(entry, "load", name=name, path=each.path, shots=each.shots, seed=each.seed)
                )
        except BaseException:
            tasks.process.close()
            raise
        return tasks

    @contextmanager
    def _naming(self, entry: int) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.requests[entry].argument}: {error}") from error

    def call(self, entry: int, method: str, **arguments: Any) -> Any:
        with self._naming(entry):
            return self.process.call(entry, method, **arguments)

    def add(self, packer: SuitePacker, entry: int, choose: Callable[[Json], Rows], tokenizer: Tokenizer) -> None:
        """Pack one request. `choose` gets each of its tasks and groups, and returns the rows to evaluate."""
        request, outermost = self.requests[entry], self.outermost[entry]
        rows = {name: numbers for each in outermost for name, numbers in choose(each).items()}
        tasks = {task["name"]: task for each in outermost for task in each["tasks"]}
        asked = self.call(entry, "requests", rows=rows, chat=_chat(tokenizer) if request.chat_template else None)
        with self._naming(entry):
            packer.add_entry([*tasks.values()], asked, request.answer_tokens, request.seed or 0)

    def pack(self, target: Target, choose: Callable[[Json], Rows], tokenizer: Tokenizer) -> SuitePacker:
        packer = SuitePacker(target)
        for entry in range(len(self.requests)):
            self.add(packer, entry, choose, tokenizer)
        return packer


def _chat(tokenizer: Tokenizer) -> Json:
    named = {name: token for name, token in tokenizer.saved_settings().items() if name.endswith("_token") and token}
    return {"template": tokenizer.chat_template, "variables": named}


def first_rows(limit: int | None, outermost: Json) -> Rows:
    """Choose as the harness's `--limit` does: the first rows of each task, within a group too."""
    return {task["name"]: list(range(task["total_rows"])[:limit]) for task in outermost["tasks"]}


def rows_of(outermost: Json) -> int:
    return sum(task["total_rows"] for task in outermost["tasks"])


def sample_of(most: int | None, outermost: Json) -> Rows:
    """Choose about `most` rows of a task, or of a whole group in proportion to its members' sizes."""
    total, rows = rows_of(outermost), {}
    fewest = _FEWEST_OF_A_MEMBER if len(outermost["tasks"]) > 1 else 1
    for task in outermost["tasks"]:
        count = max(fewest, ceil((most or total) * task["total_rows"] / total))
        rows[task["name"]] = sorted(shuffled(task["total_rows"], "sample")[:count])
    return rows
