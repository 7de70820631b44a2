"""Task files in llm-foundry's four forms, as `nightrun eval` scores them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nightrun.data.eval_tasks import Task
from nightrun.evals.kinds import Json, Options, Scored
from nightrun.evals.metrics import WRITTEN_CUT, WRITTEN_RIGHT, loglikelihoods, task_scores
from nightrun.evals.prompts import check_shots
from nightrun.evals.suite import Request, Suite, named
from nightrun.runtime.messages.reports import finite_or_none

if TYPE_CHECKING:
    from nightrun.evals.runner import Runner
    from nightrun.evals.scoring import Results


@dataclass(frozen=True)
class InContextTasks:
    requests: Sequence[Request]
    seed: int = 0

    @classmethod
    def of(cls, tasks: Sequence[Task], options: Options) -> "InContextTasks":
        shots, requests = options.shots or 0, []
        for task in tasks:
            check_shots(task, shots)
            numbers = range(len(task.rows))[: options.limit]
            requests.append(Request(task.name, task, shots, numbers, options.answer_tokens, options.chat_template))
        return cls(named(requests), options.seed or 0)

    @property
    def files(self) -> list[str]:
        return [request.task.location for request in self.requests]

    def score(self, runner: "Runner") -> Scored:
        suite = runner.builder(self.seed).build(self.requests)
        results = runner.run(suite)
        return Scored(task_scores(suite, results.table), [*_samples(suite, results)], [*_answers(suite, results)])


def _samples(suite: Suite, results: "Results") -> Iterator[Json]:
    for task in suite.tasks:
        for question in task.questions:
            if not question.answers:
                scores = [*map(finite_or_none, loglikelihoods(question, results.table))]
                yield {"task": task.name, "row": question.number, "loglikelihoods": scores}


def _answers(suite: Suite, results: "Results") -> Iterator[Json]:
    for task in suite.tasks:
        for question in task.questions:
            if question.answers:
                slot = question.candidates[0].slot
                text, final = results.written[slot]
                right, cut = map(bool, results.table[slot, [WRITTEN_RIGHT, WRITTEN_CUT]])
                row = {"task": task.name, "row": question.number}
                yield row | {"answer": text, "final": final, "right": right, "cut": cut}
