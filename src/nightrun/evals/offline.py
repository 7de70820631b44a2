"""`nightrun eval`: scores stored models on whole tasks of any kind, and on text."""

import gc
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from nightrun.data.tokenizers.loading import load_tokenizer, tokenizer_of_model
from nightrun.data.tokenizers.tokenizer import Tokenizer
from nightrun.errors import InputError
from nightrun.evals.checkpoints import Named
from nightrun.evals.kinds import Json, Options, TaskSet
from nightrun.evals.metrics import with_average
from nightrun.evals.perplexity.passages import TextSource
from nightrun.evals.perplexity.scoring import score_text
from nightrun.evals.runner import Hardware, Progress, Runner
from nightrun.models.loading.sources import check_exists, is_run, read_source, run_of
from nightrun.text import printable


@dataclass(frozen=True)
class Evaluation:
    """A model's results, as a summary and row by row."""

    summary: Json
    samples: list[Json]
    answers: list[Json]


def evaluate_each(
    models: Sequence[Named],
    sets: Sequence[TaskSet],
    texts: Sequence[TextSource],
    options: Options,
    hardware: Hardware,
    progress_of: Callable[[str], Progress],
) -> Iterator[Evaluation]:
    """Score the models in turn, with only one in memory. What is wrong with a later one is told before the work."""
    for model in models[1:]:
        if not model.may_go:
            check_exists(model.name)
        if options.chat_template:
            _check_template(model.name, _tokenizer_of(os.path.expanduser(model.name)))
    for index, model in enumerate(models):
        try:
            runner = Runner(read_source(model.name, runs_on=hardware.device), hardware, progress_of(model.name))
        except InputError as error:
            if not model.may_go or index + 1 == len(models):
                raise
            print(printable(f"Left out: {error}"), file=sys.stderr)
            continue
        yield evaluate(runner, sets, options, texts)
        del runner
        gc.collect()
        torch.cuda.empty_cache()


def _tokenizer_of(model: str) -> Tokenizer | None:
    if not is_run(model):
        return tokenizer_of_model(model)
    folder = run_of(model).tokenizer
    return load_tokenizer(str(folder), as_written=True) if folder.is_dir() else None


def _check_template(model: str, tokenizer: Tokenizer | None) -> None:
    if tokenizer and tokenizer.chat_template is None:
        raise InputError(
            f"{model} has no chat template. Leave out --chat-template, or name a model that was tuned to chat."
        )


def evaluate(runner: Runner, sets: Sequence[TaskSet], options: Options, texts: Sequence[TextSource] = ()) -> Evaluation:
    source = runner.source
    if options.chat_template:
        _check_template(source.name, runner.tokenizer)
    # Texts come first, as a bad record in one shows only when it is read.
    losses = {text.name: score_text(runner, text, options) for text in texts}
    parts = [each.score(runner) for each in sets]
    tasks: dict[str, Json] = {}
    for name, scores in (each for part in parts for each in part.tasks.items()):
        if name in tasks:
            raise InputError(f"Two tasks are called {name}. Rename the file of one.")
        tasks[name] = scores
    return Evaluation(
        {"model": source.name, "step": source.step, **with_average(tasks), "texts": losses},
        [line for part in parts for line in part.samples],
        [line for part in parts for line in part.answers],
    )
