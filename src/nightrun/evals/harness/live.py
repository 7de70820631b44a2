"""Harness tasks during a run. Their data is fetched before it starts, and kept in the run's suite."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from nightrun.config.evaluation import EvalConfig, is_harness_task
from nightrun.data.tokenizers.tokenizer import Tokenizer
from nightrun.evals.budget import FEWEST_ROWS, cost_of
from nightrun.evals.harness.encoding import Codec
from nightrun.evals.harness.process import harness_version
from nightrun.evals.harness.results import mark
from nightrun.evals.harness.suite import Layout, SuitePacker
from nightrun.evals.harness.target import Target
from nightrun.evals.harness.tasks import HarnessRequest, HarnessTasks, rows_of, sample_of
from nightrun.evals.kinds import Json
from nightrun.evals.metrics import Table
from nightrun.evals.packs import Pack

_RESAMPLES = 1000  # for standard errors. The harness's own 100,000 can take minutes.
_MOST_SECONDS = 600  # for one call of the harness, so that a task which hangs cannot hold up the run


@dataclass(frozen=True)
class Kept:
    """What a run keeps of its harness tasks, beside their packs."""

    requests: tuple[HarnessRequest, ...] = ()
    layout: Layout = Layout()  # noqa: RUF009
    saved: tuple[str, ...] = ()  # for each request, the rows that the harness marks the responses by


class Preparation:
    """Samples and packs the harness tasks of `eval.tasks`. The data is only fetched when it is needed."""

    def __init__(self, settings: EvalConfig) -> None:
        self.requests = [
            HarnessRequest(
                entry.path,
                settings.shots if entry.shots is None else entry.shots,
                entry.answer_tokens or settings.answer_tokens,
                settings.chat_template if entry.chat_template is None else entry.chat_template,
            )
            for entry in settings.tasks
            if is_harness_task(entry.path)
        ]
        self._tasks: HarnessTasks | None = None

    def recipe(self) -> list[object]:
        """Return what the packs depend on, as far as that is known without the data."""
        recipe: list[object] = [harness_version()] if self.requests else []
        for request in self.requests:
            recipe.append(replace(request, argument=request.path or request.argument))
            if request.path:
                path = Path(request.path)
                for file in [path, *sorted(path.rglob("*.y*ml"))]:
                    with suppress(OSError):
                        recipe.append(file.read_bytes())
        return recipe

    def fetch(self) -> HarnessTasks:
        if self._tasks is None or not self._tasks.process.is_open:
            self._tasks = HarnessTasks.load(self.requests)
        return self._tasks

    def close(self) -> None:
        if self._tasks:
            self._tasks.process.close()

    def row_costs(self, target: Target, tokenizer: Tokenizer) -> list[tuple[int, float]]:
        """Return the number of rows of each task or group, and the cost of one row."""
        costs = []
        for entry in range(len(self.requests)):
            tasks, trial = self.fetch(), SuitePacker(target)
            tasks.add(trial, entry, partial(sample_of, FEWEST_ROWS), tokenizer)
            rows = sum(len({asked.row for asked in task.requests}) for task in trial.layout.entries[0])
            costs += [(rows_of(each), cost_of(trial.packs, target.device) / rows) for each in tasks.outermost[entry]]
        return costs

    def build(self, target: Target, tokenizer: Tokenizer, most: int | None) -> tuple[Kept, Sequence[Pack]]:
        tasks = self.fetch()
        packed = tasks.pack(target, partial(sample_of, most), tokenizer)
        saved = tuple(tasks.call(entry, "save") for entry in range(len(self.requests)))
        return Kept(tuple(self.requests), packed.layout, saved), packed.packs


class Marker:
    """Has the harness mark a run's responses. Only the worker that leads an evaluation starts it, and then keeps it."""

    def __init__(self, kept: Kept, codec: Codec) -> None:
        self._kept, self._codec = kept, codec
        self._tasks: HarnessTasks | None = None

    def scores(self, table: Table, pause: Callable[[], None]) -> dict[str, Json]:
        waiting = {"pause": pause, "seconds": _MOST_SECONDS}
        if self._tasks is None or not self._tasks.process.is_open:
            self._tasks = None
            tasks = HarnessTasks(self._kept.requests, during_a_run=True)
            for entry, saved in enumerate(self._kept.saved):
                tasks.call(entry, "restore", saved=saved, **waiting)
            self._tasks = tasks
        return mark(self._tasks, self._kept.layout, table, self._codec, resamples=_RESAMPLES, **waiting).tasks
