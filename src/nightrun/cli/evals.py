"""`nightrun eval`: scores models on tasks and on text."""

import json
import os
from collections.abc import Callable, Iterable
from contextlib import closing
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nightrun.cli.data import Skip
from nightrun.cli.generate import Device
from nightrun.cli.options import AsJson, Encoding, Field, Form, Forms
from nightrun.errors import InputError

if TYPE_CHECKING:
    from nightrun.evals.perplexity.passages import TextSource


class Precision(StrEnum):
    fp32 = "fp32"
    bf16 = "bf16"


def evaluate(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="A run, RUN@STEP, RUN@best, RUN@all, a folder or a Hugging Face name."),
    ],
    tasks: Annotated[
        list[str] | None,
        typer.Argument(metavar="TASK", help="Files, folders, globs, URLs or harness:NAME. A run is one more model."),
    ] = None,
    text: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Give the perplexity on this source, of any kind. Repeat for more."),
    ] = None,
    shots: Annotated[
        int | None, typer.Option(min=0, max=1000, help="Solved examples. Default: 0, or a harness task's own number.")
    ] = None,
    chat_template: Annotated[
        bool, typer.Option("--chat-template", help="Ask as a user, in the model's chat template.")
    ] = False,
    against: Annotated[
        list[str] | None, typer.Option(metavar="MODEL", help="Another model to show beside it. Repeat for more.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="Only the first rows of a task, or documents of a text.")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Chooses the solved examples, and what is sampled.")] = None,
    answer_tokens: Annotated[
        int | None,
        typer.Option(
            min=1, max=65_536, help="The most to write for a row. Default: at least 1,024 for reasoning, or else 64."
        ),
    ] = None,
    run_code: Annotated[
        bool, typer.Option("--run-code", help="Score programming tasks, by running the model's code in a sandbox.")
    ] = False,
    code_samples: Annotated[int, typer.Option(min=1, max=10_000, help="Programs for each problem, for pass@k.")] = 1,
    code_temperature: Annotated[float | None, typer.Option(help="Default: 0 for one sample, or else 0.8.")] = None,
    code_seconds: Annotated[float, typer.Option(help="A program's limit on time, running or asleep.")] = 10,
    code_memory: Annotated[str, typer.Option(metavar="SIZE", help="A program's limit on memory.")] = "1GiB",
    code_processes: Annotated[int, typer.Option(min=1, max=256, help="A program's limit on processes.")] = 16,
    window: Annotated[
        int | None,
        typer.Option(min=2, max=2**24, help="Tokens of --text read at once. Default: the model's length, up to 2,048."),
    ] = None,
    stride: Annotated[int | None, typer.Option(min=1, help="How far the window moves. Default: half of it.")] = None,
    field: Field = None,
    form: Form = Forms.AUTO,
    skip_bad_records: Skip = False,
    encoding: Encoding = None,
    samples: Annotated[Path | None, typer.Option(help="Write each scored row's log-likelihoods here.")] = None,
    answers: Annotated[Path | None, typer.Option(help="Write each generated answer here.")] = None,
    device: Annotated[Device | None, typer.Option(help="Default: cuda where there is a GPU.")] = None,
    workers: Annotated[int | None, typer.Option(min=1, max=256, help="Default: one a GPU, or one a core.")] = None,
    precision: Annotated[Precision, typer.Option(help="bf16 is faster on a GPU, and less exact.")] = Precision.fp32,
    as_json: AsJson = False,
) -> None:
    """Score a model on tasks, or give its perplexity on text."""
    from nightrun.evals.checkpoints import names_a_run, with_all_checkpoints
    from nightrun.evals.kinds import Options
    from nightrun.evals.programs.options import CodeOptions, limits_of
    from nightrun.evals.reading import read_task_sets
    from nightrun.observe.progress import display_for
    from nightrun.observe.scores import describe_scores
    from nightrun.text import printable

    options = Options(
        shots=shots,
        limit=limit,
        seed=seed,
        answer_tokens=answer_tokens,
        encoding=encoding,
        chat_template=chat_template,
        window=window,
        stride=stride,
        code=CodeOptions(
            run_code, code_samples, code_temperature, limits_of(code_seconds, code_memory, code_processes)
        ),
    )
    runs = [each for each in tasks or () if names_a_run(each)]
    tasks = [each for each in tasks or () if each not in runs]
    if not tasks and not text:
        raise InputError("There is nothing to score. Name a task after the model, or give --text PATH.")
    if not text and (window or stride or field or skip_bad_records or form is not Forms.AUTO):
        raise InputError("--window, --stride, --field, --form and --skip-bad-records are for --text. Give that too.")
    models = with_all_checkpoints([model, *runs, *(against or ())])
    texts = _find_texts(text or [], field=field, form=form.value, skip_bad_records=skip_bad_records, encoding=encoding)
    sets = read_task_sets(tasks, options)
    inputs = [file for each in sets for file in each.files] + [file for each in texts for file in each.files]
    _check_outputs([file for file in (samples, answers) if file], inputs)

    from nightrun.evals.offline import evaluate_each
    from nightrun.evals.runner import Hardware

    hardware = Hardware.choose(device and device.value, workers, precision.value)
    with closing(display_for(not as_json)) as display:

        def progress_of(name: str) -> Callable[[int, int], None]:
            return lambda done, total: display.show(printable(f"evaluating {name}: {done / total:.0%}"), done, total)

        found = list(evaluate_each(models, sets, texts, options, hardware, progress_of))
    summaries = [each.summary for each in found]
    print(json.dumps(summaries[0] | {"against": summaries[1:]}) if as_json else describe_scores(summaries))
    labels = [{"model": each["model"]} if len(models) > 1 else {} for each in summaries]
    if samples:
        _write(samples, (line | label for each, label in zip(found, labels, strict=True) for line in each.samples))
    if answers:
        _write(answers, (line | label for each, label in zip(found, labels, strict=True) for line in each.answers))


def _find_texts(paths: list[str], **settings: Any) -> list["TextSource"]:
    from nightrun.config.data import SourceConfig
    from nightrun.evals.perplexity.passages import TextSource

    if "" in paths or settings["field"] == "":
        raise InputError("--text or --field is empty. Give it a value.")
    if settings["field"] and settings["form"] == "chat":
        raise InputError("--field names a field of plain text, and --form is chat. Keep one.")
    return [TextSource(SourceConfig(path=path, **settings)) for path in dict.fromkeys(paths)]


def _check_outputs(files: list[Path], inputs: list[str]) -> None:
    """Refuse output files that cannot be written, before the work that may take hours."""
    taken = set(map(os.path.realpath, inputs))
    for file in files:
        path = Path(os.path.realpath(os.path.expanduser(file)))
        if str(path) in taken:
            raise InputError(f"{file} is an input, or is named twice, and would be overwritten. Choose another file.")
        taken.add(str(path))
        exists = os.path.exists(os.path.expanduser(file))
        if os.path.isdir(path) or not (exists or (os.path.isdir(path.parent) and os.access(path.parent, os.W_OK))):
            raise InputError(f"Cannot write {file}. Name a file in a folder that exists and that you may write to.")


def _write(file: Path, lines: Iterable[dict[str, Any]]) -> None:
    try:
        with open(os.path.expanduser(file), "w") as output:
            output.writelines(json.dumps(line) + "\n" for line in lines)
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}. Make room, or choose another file.") from error
