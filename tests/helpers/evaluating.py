"""Scores in-context tasks as `nightrun eval` does, and keeps what a test may want to look into."""

from types import SimpleNamespace

from nightrun.evals.in_context import InContextTasks
from nightrun.evals.kinds import Options
from nightrun.evals.offline import evaluate
from nightrun.evals.runner import Hardware, Runner
from nightrun.models.loading.sources import read_source


class KeepingRunner(Runner):
    def run(self, suite):
        self.suite, self.results = suite, super().run(suite)
        return self.results


def evaluated(model, requests, device="cpu", workers=1):
    """Returns the evaluation's `summary`, `samples` and `answers`, with its `suite` and `results`."""
    runner = KeepingRunner(read_source(model) if isinstance(model, str) else model, Hardware(device, workers, "fp32"))
    found = evaluate(runner, [InContextTasks(requests)], Options())
    return SimpleNamespace(**vars(found), suite=runner.suite, results=runner.results)
