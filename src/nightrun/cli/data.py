"""The `nightrun data` commands: prepare shards or a tokenizer, inspect data, and compare mixes."""

import json
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from nightrun.cli.options import AsJson, ConfigFile, Encoding, Field, Form, Forms, Overrides
from nightrun.errors import InputError, RunStopped

Paths = Annotated[list[str], typer.Argument(metavar="INPUT", help="Files, folders, globs or URLs.")]
Skip = Annotated[bool, typer.Option("--skip-bad-records", help="Leave out and count the records that cannot be read.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what an earlier call wrote to --out.")]

_MOST = 2**53


class Duplicates(StrEnum):
    EXACT = "exact"
    NEAR = "near"


ChatTemplate = Annotated[
    str | None, typer.Option(metavar="FILE", help="For chat data. Default: the tokenizer's own, or a plain one.")
]


EndToken = Annotated[
    str | None, typer.Option(metavar="TOKEN", help="Ends each document. Default: the tokenizer's own.")
]
AddToken = Annotated[
    list[str] | None, typer.Option("--add-token", metavar="TOKEN", help="A special token to add. Can be repeated.")
]


def prepare(
    paths: Paths,
    out: Annotated[str, typer.Option(metavar="DIR", help="A new or empty folder for the shards, or a URL.")],
    tokenizer: Annotated[
        str, typer.Option(metavar="NAME", help="`bytes`, a Hugging Face name, a folder or a tokenizer.json.")
    ] = "bytes",
    end_token: EndToken = None,
    start_token: Annotated[
        str, typer.Option(metavar="TOKEN", help="Starts each document: a token, `auto` for the tokenizer's, or `null`.")
    ] = "auto",
    add_tokens: AddToken = None,
    field: Field = None,
    skip_bad_records: Skip = False,
    duplicates: Annotated[
        Duplicates | None, typer.Option(help="Keep only the first of equal, or also of nearly equal, documents.")
    ] = None,
    min_characters: Annotated[int | None, typer.Option(min=1, metavar="N", help="Remove shorter documents.")] = None,
    max_characters: Annotated[int | None, typer.Option(min=1, metavar="N", help="Remove longer documents.")] = None,
    max_repetition: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="Remove documents that repeat more of themselves, such as 0.3."),
    ] = None,
    eval_tasks: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATH",
            help="Remove documents that overlap with these tasks: a file, a folder or a quoted glob. Can be repeated.",
        ),
    ] = None,
    part: Annotated[
        str | None, typer.Option(metavar="I/N", help="Do one part of a job array. The last to end writes the shards.")
    ] = None,
    cores: Annotated[int | None, typer.Option(min=1, max=4096, metavar="N", help="Default: all.")] = None,
    shard_tokens: Annotated[int, typer.Option(min=256, max=2**28, metavar="N", help="Tokens in a shard.")] = 2**23,
    work_dir: Annotated[
        str | None, typer.Option(metavar="DIR", help="Holds unfinished work. Default: --out, or for a URL the cache.")
    ] = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    form: Form = Forms.AUTO,
    chat_template: ChatTemplate = None,
    encoding: Encoding = None,
) -> None:
    """Tokenise files into shards, on all cores. The same command again resumes."""
    from nightrun.config.data import CleanConfig, SourceConfig
    from nightrun.data.prepare.folder import Options, prepare_folder
    from nightrun.data.prepare.shares import Part
    from nightrun.data.summaries import StageProgress, describe_missing_parts, describe_report
    from nightrun.data.tokenizers.loading import load_tokenizer, with_given_template
    from nightrun.observe.progress import display_for
    from nightrun.runtime.supervisor.signals import stop_at_once_on_signals

    options = Options(shard_tokens, None if part is None else Part.parse(part), cores, work_dir, overwrite)
    try:
        with closing(display_for(not as_json)) as display, stop_at_once_on_signals(), _in_terms_of_options():
            clean = CleanConfig(
                duplicates=duplicates.value if duplicates else None,
                min_characters=min_characters,
                max_characters=max_characters,
                max_repetition=max_repetition,
                eval_tasks=eval_tasks or [],
            )
            source = SourceConfig(
                path=paths,
                field=field,
                encoding=encoding,
                form=form.value,
                skip_bad_records=skip_bad_records,
                clean=clean,
            )
            start = None if start_token in ("null", "none") else start_token
            loaded = with_given_template(load_tokenizer(tokenizer, end_token, start, add_tokens or ()), chat_template)
            outcome = prepare_folder(source, loaded, _given(out), options, StageProgress(display))
    except RunStopped:
        raise RunStopped("Stopped. The work so far is kept, and the same command goes on from there.") from None
    if as_json:
        figures = outcome.report.model_dump() if outcome.report else {}
        print(json.dumps({"finished": bool(outcome.report), "missing_parts": outcome.missing_parts, **figures}))
    elif outcome.report:
        print(describe_report(outcome.report, out, was_ready=outcome.was_ready))
    elif options.part:
        print(describe_missing_parts(*options.part, outcome.missing_parts))


def tokenizer(
    paths: Paths,
    out: Annotated[str, typer.Option(metavar="DIR", help="The folder for the tokenizer, or a .json file.")],
    vocab_size: Annotated[int, typer.Option(metavar="N", help="Tokens in all, special ones included.")] = 32768,
    special: Annotated[
        list[str] | None, typer.Option(metavar="TOKEN", help="A special token beside <|endoftext|>. Can be repeated.")
    ] = None,
    sample: Annotated[
        int, typer.Option(min=1, metavar="N", help="Characters to train on, taken from all through the files.")
    ] = 10**9,
    field: Field = None,
    skip_bad_records: Skip = False,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    form: Form = Forms.AUTO,
    encoding: Encoding = None,
) -> None:
    """Train a byte-level BPE tokenizer on files."""
    from nightrun.config.data import SourceConfig
    from nightrun.data.summaries import StageProgress, describe_skipped
    from nightrun.data.tokenizers.training import train_tokenizer
    from nightrun.observe.progress import display_for
    from nightrun.text import plural, printable

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python would not see Ctrl-C until the library had finished
    with closing(display_for(not as_json)) as display, _in_terms_of_options():
        report = train_tokenizer(
            SourceConfig(
                path=paths, field=field, encoding=encoding, form=form.value, skip_bad_records=skip_bad_records
            ),
            _given(out),
            vocab_size=vocab_size,
            special_tokens=special or (),
            max_characters=min(sample, _MOST),
            overwrite=overwrite,
            progress=StageProgress(display),
        )
    if as_json:
        print(json.dumps(asdict(report) | {"bad_records": report.bad_records.model_dump()}))
        return
    lines = [
        f"Wrote {printable(out)}: {plural(report.vocab_size, 'token')}, trained on "
        f"{plural(report.characters, 'character')}, {report.bytes_per_token:.2f} bytes a token on that text.",
        *describe_skipped(report.bad_records),
    ]
    if report.vocab_size < vocab_size:
        lines.append(f"note: the text is too short for {vocab_size:,} tokens. Every pair that occurs twice is merged.")
    print("\n".join(lines))


def _given(out: str) -> str:
    if not out.strip():
        raise InputError("--out is empty. Give a folder.")
    return out


@contextmanager
def _in_terms_of_options() -> Iterator[None]:
    """Reword errors to name this command's options. The code below also serves `train`, and names config keys."""
    from pydantic import ValidationError

    try:
        yield
    except ValidationError as error:
        problem = error.errors()[0]
        if not problem["loc"]:
            raise InputError("--field names a field of plain text, and --form is chat. Keep one.") from None
        key = str(problem["loc"][0])
        option = "INPUT" if key == "path" else f"--{key.replace('_', '-')}"
        raise InputError(f"{option} is {problem['input']!r}. {problem['msg']}.") from None
    except InputError as error:
        message = str(error)
        for key in ("tokenizer", "end_token", "start_token", "chat_template"):
            message = message.replace(f" data.{key}", f" --{key.replace('_', '-')}")
        raise InputError(message.replace(" data.add_tokens", " --add-token")) from None


def mix(config: ConfigFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Show each source's tokens, share, tokens drawn and epochs."""
    from nightrun.api.survey import summarise_mix
    from nightrun.data.summaries import describe_mix
    from nightrun.store.run_config import load_config

    summary = summarise_mix(load_config(config, overrides or ()), progress=not as_json)
    print(json.dumps(asdict(summary)) if as_json else describe_mix(summary))


def cat(
    location: Annotated[str, typer.Argument(metavar="PATH", help="Prepared shards, an MDS folder, or raw files.")],
    field: Field = None,
    skip_bad_records: Skip = False,
    tokenizer: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="For MDS tokens and raw chat data. Prepared shards carry their own."),
    ] = None,
    end_token: EndToken = None,
    add_tokens: AddToken = None,
    tokens: Annotated[bool, typer.Option("--tokens", help="Print ids instead of text.")] = False,
    form: Form = Forms.AUTO,
    chat_template: ChatTemplate = None,
    encoding: Encoding = None,
) -> None:
    """Print one JSON line for each document, in order."""
    from nightrun.data.listing import list_documents
    from nightrun.data.prepare.report import Report
    from nightrun.data.summaries import describe_left_out, describe_skipped, describe_titles, describe_unanswered
    from nightrun.text import on_one_line

    report = Report(files=0, bytes=0)
    skip = (lambda message: report.bad_records.add(1, [message])) if skip_bad_records else None
    documents = list_documents(
        location,
        field=field,
        tokenizer=tokenizer,
        ids=tokens,
        on_bad_record=skip,
        form=form.value,
        chat_template=chat_template,
        encoding=encoding,
        end_token=end_token,
        add_tokens=add_tokens or (),
        report=report,
    )
    _print_json(documents)
    notes = [describe_left_out(report.left_out)] if report.left_out else []
    notes += [on_one_line(describe_unanswered(report))] if report.unanswered.count else []
    skipped = [*describe_titles(report.titles), *describe_skipped(report.bad_records)]
    for line in (*(f"The source {note}" for note in notes), *skipped):
        print(line, file=sys.stderr)


def peek(
    config: ConfigFile,
    steps: Annotated[str, typer.Option(metavar="A:B", help="The first and the last step, counted from 1.")],
    overrides: Overrides = None,
) -> None:
    """Print one JSON line for each sample of some steps."""
    from nightrun.api import survey
    from nightrun.api.replay import parse_steps
    from nightrun.data.summaries import chat_warnings
    from nightrun.store.run_config import load_config
    from nightrun.text import on_one_line

    first, last = parse_steps(steps)
    job, history = survey.survey(load_config(config, overrides or ()))
    for warning in chat_warnings(job.corpus):
        print(f"warning: {on_one_line(warning)}", file=sys.stderr)
    if last > job.config.total_steps:
        print(f"note: the run ends at step {job.config.total_steps}, so it sees no later step.", file=sys.stderr)
    _print_json(survey.peek(job, history, first, last))


def ablate(
    config: ConfigFile,
    overrides: Overrides = None,
    mixes: Annotated[
        list[str] | None,
        typer.Option(
            "--mix",
            metavar="SOURCE=WEIGHT,...",
            help="A mix to compare with the config's; repeat it for more. Default: equal shares, shares by size, "
            "and the config's without each source in turn.",
        ),
    ] = None,
    seeds: Annotated[int, typer.Option(max=100, help="Runs of each mix, at least 2.")] = 3,
    steps: Annotated[int | None, typer.Option(min=1, help="Steps a run. Default: the config's, at most 1000.")] = None,
    folder: Annotated[
        Path | None, typer.Option("--dir", help="Where the runs go. Default: the run_dir with -ablate appended.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="A .png, .svg or .pdf file. Default: ablation.png in --dir.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compare mixes by training a small model on each.

    A model larger than llama-5m is replaced by a tiny one, unless KEY=VALUE sets one. The same command again resumes.
    """
    from nightrun.drills.ablation.results import describe_ablation
    from nightrun.drills.ablation.runs import ablate

    found = ablate(
        config,
        overrides or (),
        mixes=mixes or (),
        seeds=seeds,
        steps=steps,
        folder=folder,
        plot=plot,
        progress=not as_json,
    )
    print(json.dumps(asdict(found)) if as_json else f"\n{describe_ablation(found)}")


def _print_json(values: Iterable[Any]) -> None:
    """Print JSON lines with non-ASCII letters unescaped, unless a line could control a terminal."""
    for value in values:
        line = json.dumps(value, ensure_ascii=False)
        print(line if line.isprintable() and sys.stdout.encoding == "utf-8" else json.dumps(value))


app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Prepare, inspect and compare training data.")
app.command()(prepare)
app.command()(tokenizer)
app.command()(cat)
app.command()(mix)
app.command()(peek)
app.command()(ablate)
