"""Programming tasks as `nightrun eval` scores them: by the chance that one of k samples passes the tests."""

import math
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nightrun.data.eval_tasks import Form, Task
from nightrun.errors import InputError
from nightrun.evals.kinds import Json, Options, Scored
from nightrun.evals.metrics import mean_and_stderr
from nightrun.evals.programs.sandbox.launch import PASSED, Parts, Sandbox
from nightrun.evals.suite import Request, named
from nightrun.resources import usable_resources
from nightrun.text import on_one_line

if TYPE_CHECKING:
    from nightrun.evals.programs.writing import Sample
    from nightrun.evals.runner import Runner

_USUAL_K = (1, 5, 10, 100)


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold one that passed. It has no bias."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def without_programming(tasks: Sequence[Task]) -> list[Task]:
    """Leave out programming tasks that were only found in a folder, and refuse those that were asked for."""
    rest = [task for task in tasks if task.form is not Form.PROGRAMMING]
    programming = [task for task in tasks if task.form is Form.PROGRAMMING]
    if asked := [task for task in programming if task.named or not rest]:
        raise InputError(
            f"{asked[0].location} is a programming task, which is scored by running the code that the model writes. "
            "Give --run-code to run it in a sandbox."
        )
    for task in programming:
        print(f"Left out {on_one_line(task.name)}, a programming task. --run-code scores it.", file=sys.stderr)
    return rest


def run_programs(
    sandbox: Sandbox, programs: Sequence[Parts], on_progress: Callable[[int, int], None] = lambda done, total: None
) -> list[str]:
    """Return each program's result. As many run at once as there are cores, and free memory for their limits."""
    machine, limits, ended = usable_resources(), sandbox.limits, threading.Event()

    def pause() -> None:
        if ended.is_set():
            raise CancelledError

    pool = ThreadPoolExecutor(max(1, min(machine.cores, machine.free_memory // (limits.memory + limits.folder))))
    try:
        futures = {parts: pool.submit(sandbox.run, parts, pause) for parts in dict.fromkeys(map(tuple, programs))}
        for done, future in enumerate(as_completed(futures.values()), 1):
            future.result()
            on_progress(done, len(futures))
    finally:
        ended.set()
        pool.shutdown(cancel_futures=True)
    return [futures[tuple(parts)].result() for parts in programs]


@dataclass(frozen=True)
class ProgrammingTasks:
    """Programming tasks, with a sandbox that has been seen to work."""

    requests: Sequence[Request]
    options: Options
    sandbox: Sandbox

    @classmethod
    def of(cls, tasks: Sequence[Task], options: Options) -> "ProgrammingTasks":
        requests = [Request(task.name, task, 0, range(len(task.rows))[: options.limit]) for task in tasks]
        return cls(named(requests), options, Sandbox(options.code.limits))

    @property
    def files(self) -> list[str]:
        return [request.task.location for request in self.requests]

    def score(self, runner: "Runner") -> Scored:
        from nightrun.evals.programs.writing import token_limit, write_samples  # which import torch

        tasks, answers, count = {}, list[Json](), self.options.code.samples
        for request in self.requests:
            rows = [request.task.rows[number] for number in request.numbers]
            most_tokens = token_limit(request.task.rows, runner.tokenizer, self.options)
            written = write_samples(runner, rows, self.options, most_tokens)
            samples = [sample for row in written for sample in row]
            results = run_programs(self.sandbox, [sample.parts for sample in samples], runner.on_progress)
            passed = [results[first : first + count].count(PASSED) for first in range(0, len(results), count)]
            tasks[request.name] = self._scores(passed) | {
                "total_rows": len(request.task.rows),
                "rows_cut": sum(row[0].prompt_cut for row in written),
                "answer_tokens": most_tokens,
                "answers_cut": sum(sample.cut for sample in samples),
                "samples": count,
                "temperature": self.options.code.chosen_temperature,
                "results": dict(Counter(results).most_common()),
            }
            if categories := sorted({row.category for row in rows} - {""}):
                tasks[request.name]["categories"] = {
                    name: self._scores([each for each, row in zip(passed, rows, strict=True) if row.category == name])
                    for name in categories
                }
            answers += _answers(request, samples, results, count)
        return Scored(tasks, answers=answers)

    def _scores(self, passed: Sequence[int]) -> Json:
        """Return the scores of some rows, from how many samples of each passed."""
        count = self.options.code.samples
        scores: Json = {"form": Form.PROGRAMMING.value, "shots": 0, "rows": len(passed), "chance": 0.0}
        for k in sorted({count, *(k for k in _USUAL_K if k < count)}):
            by_row = [pass_at_k(count, each, k) for each in passed]
            scores[f"pass_at_{k}"], scores[f"pass_at_{k}_stderr"] = mean_and_stderr(by_row)
        return scores | {"main_metric": "pass_at_1"}


def _answers(request: Request, samples: Sequence["Sample"], results: Sequence[str], count: int) -> Iterator[Json]:
    for slot, (sample, result) in enumerate(zip(samples, results, strict=True)):
        place = {"task": request.name, "row": request.numbers[slot // count], "sample": slot % count}
        text = {"answer": sample.text, "final": dict(sample.parts)["program"]}
        yield place | text | {"right": result == PASSED, "cut": sample.cut, "result": result}
