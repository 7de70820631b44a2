"""Evaluation during a run, shared over a group. It only reads the weights, and an error in it is only reported."""

import time
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from nightrun.config.units import Amount
from nightrun.config.values import with_values
from nightrun.engine.evaluation.schedule import Schedule, TimeSpent, schedule_for
from nightrun.engine.evaluation.validation import Validation
from nightrun.engine.interruption import StopWanted
from nightrun.engine.passes import LossSums, Passes
from nightrun.engine.task import Task
from nightrun.engine.tasks.calls import evaluating
from nightrun.runtime.collectives import GroupError
from nightrun.runtime.control_client import Superseded
from nightrun.runtime.messages.reports import EvalFailed, Evaluated, Phase, Validated

T = TypeVar("T")
Table = NDArray[np.float64]

_DONE, _FAILED, _STOPPED = range(3)


class EvaluationSuite(Protocol):
    """What a task scores beside its validation loss. The ranks share the work."""

    def cost(self) -> int:
        """Return the tokens that one evaluation reads."""

    def score(self, model: Any, rank: int, ranks: int, leader: int, pause: Callable[[], None]) -> Table:
        """Do this rank's share, and call `pause` often. One rank writes each cell of the table; the rest leave 0."""

    def results(self, table: Table, pause: Callable[[], None]) -> tuple[dict[str, Any], tuple[tuple[str, str], ...]]:
        """On the leader, return the scores from the sum of all ranks' tables, and each prompt with its answer."""


@dataclass(frozen=True)
class EvaluatedModel:
    """The weights to evaluate, and who reports on them."""

    model: nn.Module
    step: int
    lineage: int
    signature: tuple[str, int]
    leader: int  # a rank
    collective_passes: Callable[[], AbstractContextManager[None]] = nullcontext
    forward: Callable[..., Any] | None = None


class Evaluator:
    """Runs validation and the task's suite, and counts the time that they take. A worker keeps it between groups."""

    def __init__(self, task: Task) -> None:
        self._config, self._suite = task.run_context.config, task.make_evaluation_suite()
        self.has_suite = self._suite is not None
        self.spending = TimeSpent()
        self.latest: Validated | None = None

    def agree_on_schedule(self, passes: Passes) -> Schedule:
        cost, sets = 0, passes.feed.validation_sets()
        if self._suite:
            with suppress(Exception):  # the first evaluation reports it
                cost = self._suite.cost()
            cost = max(row[0] for row in passes.group.gather([cost]))
        cost += sum(each.samples for each in sets.values() if each.is_whole) * self._config.sample_length
        held_out = {name: each.samples for name, each in sets.items() if not each.is_whole}
        schedule = schedule_for(self._config, cost, held_out)
        # The sample is that of the run's first duration, so that losses stay comparable when the run is extended.
        first = Amount(passes.feed.history.entries[0].changes["total_steps"], "steps")
        as_begun = schedule_for(with_values(self._config, {"train.duration": first}), cost, held_out)
        return replace(schedule, validation_samples=max(1, as_begun.validation_samples))  # 0 would leave out the sets

    def is_affordable(self, passes: Passes, steps_left: int) -> bool:
        """Return whether the budget allows an evaluation now, by the times of the worker that has run longest."""
        if not self._config.eval.is_budgeted:
            return True
        passes.control.heartbeat.enter(Phase.REDUCE)
        allowed = self.spending.allows(self._config.eval.budget, steps_left)
        return bool(max(passes.group.gather([self.spending.steps, allowed]))[1])

    def evaluate(self, passes: Passes, evaluated: EvaluatedModel, validation_samples: int) -> None:
        """Score the suite and, unless `validation_samples` is 0, the validation loss. A stop ends it on all ranks."""
        began, group, failed = time.monotonic(), passes.group, False
        leads, validation = group.rank == evaluated.leader, Validation(passes.feed, evaluated.step, validation_samples)
        if validation_samples and validation.batches:
            mine = self._with_model(passes, evaluated, partial(self._validate, passes, evaluated, validation))
            failed = mine is None
            if mine is not None:
                self.latest = validation.report(evaluated.signature, evaluated.lineage, passes.share(mine))
                if leads:
                    passes.control.send(self.latest)
        scores: dict[str, Any] = {}
        answers: tuple[tuple[str, str], ...] = ()
        if self._suite:
            table = self._with_model(passes, evaluated, partial(_score, self._suite, passes, evaluated))
            if table is not None and table.size:
                table = group.sum(torch.from_numpy(table.view(np.int64))).numpy().view(np.float64)
            marked = None
            if table is not None:
                results = partial(self._suite.results, table, partial(_pause, passes))
                marked = self._on_every_rank(passes, evaluated.step, lambda: results() if leads else (scores, answers))
            failed |= marked is None
            scores, answers = marked or ({}, ())
        seconds = self.spending.last = time.monotonic() - began
        self.spending.evaluating += seconds
        if leads:
            passes.control.send(
                Evaluated(*evaluated.signature, evaluated.step, evaluated.lineage, seconds, scores, answers, failed)
            )

    def _with_model(self, passes: Passes, evaluated: EvaluatedModel, work: Callable[[], T]) -> T | None:
        def with_model() -> T:
            with evaluating(evaluated.model), evaluated.collective_passes():
                _pause(passes)
                passes.injector.inject("eval", evaluated.step, passes.group, ())
                return work()

        return self._on_every_rank(passes, evaluated.step, with_model)

    def _on_every_rank(self, passes: Passes, step: int, work: Callable[[], T]) -> T | None:
        """Return this rank's result, or None if any rank failed."""
        control, group, result, outcome = passes.control, passes.group, None, _DONE
        try:
            result = work()
        except StopWanted:
            outcome = _STOPPED
        except (Superseded, GroupError):
            raise
        except Exception as error:
            traceback.print_exc()
            outcome = _FAILED
            control.send(EvalFailed(control.placement.name, step, describe_error(error)))
        finally:
            if group.device.type == "cuda":  # or the next step might run out of memory, and so change its bits
                torch.cuda.empty_cache()
        control.heartbeat.enter(Phase.REDUCE)
        outcome = max(row[0] for row in group.gather([outcome]))
        if outcome == _STOPPED:
            raise StopWanted
        return None if outcome == _FAILED else result

    def _validate(self, passes: Passes, evaluated: EvaluatedModel, validation: Validation) -> dict[int, LossSums]:
        mine = {}
        for index in range(passes.group.rank, len(validation.batches), passes.group.size):
            _pause(passes)
            mine[index] = passes.loss(evaluated.model, validation.batches[index], evaluated.forward)
        return mine


def _score(suite: EvaluationSuite, passes: Passes, evaluated: EvaluatedModel) -> Table:
    with passes.autocast():
        return suite.score(
            evaluated.model, passes.group.rank, passes.group.size, evaluated.leader, partial(_pause, passes)
        )


def describe_error(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"[:500]


def _pause(passes: Passes) -> None:
    passes.control.heartbeat.enter(Phase.LIVE_EVAL)
    passes.control.check()
    if passes.control.stop_requested:
        raise StopWanted
