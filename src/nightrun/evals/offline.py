"""`nightrun eval`: scores a stored model on whole tasks of any kind."""

from collections.abc import Sequence
from dataclasses import dataclass

from nightrun.errors import InputError
from nightrun.evals.kinds import Json, Options, TaskSet
from nightrun.evals.metrics import with_average
from nightrun.evals.runner import Runner


@dataclass(frozen=True)
class Evaluation:
    """A model's results, as a summary and row by row."""

    summary: Json
    samples: list[Json]
    answers: list[Json]


def evaluate(runner: Runner, sets: Sequence[TaskSet], options: Options) -> Evaluation:
    source = runner.source
    if options.chat_template and runner.tokenizer.chat_template is None:
        raise InputError(
            f"{source.name} has no chat template. Leave out --chat-template, or name a model that was tuned to chat."
        )
    parts = [each.score(runner) for each in sets]
    tasks: dict[str, Json] = {}
    for name, scores in (each for part in parts for each in part.tasks.items()):
        if name in tasks:
            raise InputError(f"Two tasks are called {name}. Rename the file of one.")
        tasks[name] = scores
    return Evaluation(
        {"model": source.name, "step": source.step, **with_average(tasks)},
        [line for part in parts for line in part.samples],
        [line for part in parts for line in part.answers],
    )
