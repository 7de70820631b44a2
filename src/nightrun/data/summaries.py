"""Describes data for people: what preparing did, how chat examples were packed, and how much of each source is read."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from nightrun.config import Config, LanguageModelConfig
from nightrun.data.corpus import Corpus, Packing, StoredSource
from nightrun.data.prepare.report import BadRecords, Report, read_report
from nightrun.observe.progress import Display
from nightrun.text import columns, count, duration, on_one_line, plural

_LISTED_PARTS = 20

HEAVY_EPOCHS = 4


class StageProgress:
    """Shows the progress and speed of each stage of preparing. Work done by an earlier call is not in the speed."""

    def __init__(self, display: Display) -> None:
        self._display = display
        self._stage, self._began, self._done_then, self._shown = "", 0.0, 0, 0.0

    def __call__(self, stage: str, done: int, total: int) -> None:
        now = time.monotonic()
        if stage != self._stage:
            self._stage, self._began, self._done_then = stage, now, done
        elif now - self._shown < 0.1:
            return
        self._shown = now
        line = f"{stage}: {count(done)} of {count(total)} bytes" if total else stage
        if now - self._began > 1 and done > self._done_then:
            speed = (done - self._done_then) / (now - self._began)
            line += f"  {count(speed)}B/s  {duration(max(total - done, 0) / speed)} left"
        self._display.show(line, done, total)


def describe_report(report: Report, out: str, *, was_ready: bool) -> str:
    title = (
        f"{'Already prepared' if was_ready else 'Prepared'} {on_one_line(out)}: "
        f"{plural(report.documents, 'pair' if report.pairs else 'document')} and {plural(report.tokens, 'token')} "
        f"in {plural(report.shards, 'shard')}, from {plural(report.files, 'file')}."
    )
    kind = "preference" if report.pairs else "chat"
    chat = [] if report.targets is None else [f"It is {kind} data: {report.targets:,} of the tokens are trained on."]
    chat += [f"It {on_one_line(describe_unanswered(report))}"] if report.unanswered.count else []
    left_out = [f"It {describe_left_out(report.left_out)}"] if report.left_out else []
    skipped = [describe_titles(report.titles), describe_skipped(report.bad_records)]
    parts = [[title, *chat, *left_out], *skipped, *_cleaning(report)]
    return "\n\n".join("\n".join(part) for part in parts if part)


def describe_skipped(bad: BadRecords) -> list[str]:
    if not bad.count:
        return []
    title = f"Skipped {plural(bad.count, 'bad record')}{'. The first ones' if bad.count > len(bad.first) else ''}:"
    return [title, *(f"  {on_one_line(message)}" for message in bad.first)]


def describe_titles(titles: BadRecords) -> list[str]:
    if not titles.count:
        return []
    title = f"Passed over {_title_rows(titles)}{'. The first ones' if titles.count > len(titles.first) else ''}:"
    return [title, *(f"  {on_one_line(row)}" for row in titles.first)]


def _title_rows(titles: BadRecords) -> str:
    return f"{plural(titles.count, 'row')} above a table's header or repeating it"


def describe_left_out(parts: list[str]) -> str:
    """Return the end of a sentence that starts with a source's name."""
    return on_one_line(f"leaves out {', '.join(parts[:-1])}{' and ' * bool(parts[:-1])}{parts[-1]}.")


def describe_losses(corpus: Corpus) -> Iterator[str]:
    """Yield a line for each chat source, and for each source of raw files that lost records."""
    for name, source in corpus.sources.items():
        if name in corpus.packings:
            yield describe_chat(name, ChatUse.of(corpus.packings[name]))
        if isinstance(source, StoredSource):
            continue
        report = read_report(source.directory)
        losses = [f"skipped {plural(report.bad_records.count, 'bad record')}"] if report.bad_records.count else []
        losses += [f"removed {each.documents:,} as {rule}" for rule, each in report.removed.items() if each.documents]
        if report.titles.count:
            losses.append(f"passed over {_title_rows(report.titles)} ({on_one_line(report.titles.first[0])})")
        if report.left_out:
            yield f"Source {on_one_line(name)} {describe_left_out(report.left_out)}"
        if losses:
            yield f"Source {on_one_line(name)}: kept {plural(report.documents, 'document')}, {', '.join(losses)}."
    yield from (f"warning: {on_one_line(warning)}" for warning in chat_warnings(corpus))


def describe_missing_parts(number: int, parts: int, missing: list[int]) -> str:
    listed = ", ".join(map(str, missing[:_LISTED_PARTS]))
    if len(missing) > _LISTED_PARTS:
        listed += f" and {len(missing) - _LISTED_PARTS:,} more"
    return (
        f"Part {number} of {parts} is done. Still to finish, with the same files and options: {listed}. "
        "The last one writes the shards."
    )


def _cleaning(report: Report) -> list[list[str]]:
    if not report.removed:
        return []
    tokens = report.tokens + sum(each.tokens for each in report.removed.values())
    rows = [
        (rule, f"{each.documents:,}", f"{each.tokens:,}", f"{each.tokens / tokens:.2%}")
        for rule, each in report.removed.items()
    ]
    examples = [
        on_one_line(
            f"{rule}: {example.file}, document {example.document:,}"
            f"{f' ({example.reason})' if example.reason else ''}: {example.start}"
        )
        for rule, each in report.removed.items()
        for example in each.examples
    ]
    short = report.task_rows_too_short
    return [
        columns([("REMOVED AS", "DOCUMENTS", "TOKENS", "SHARE"), *rows]),
        examples,
        [f"Too short to look for: {plural(short, 'row')} of the evaluation tasks."] if short else [],
    ]


@dataclass(frozen=True)
class ChatUse:
    """How a whole chat source, with its holdout, fills its samples."""

    examples: int
    samples: int
    targets: int
    padding: float
    cut: int
    dropped: int
    paired: bool = False
    """Whether `examples`, `cut` and `dropped` count preference pairs."""

    @classmethod
    def of(cls, packing: Packing) -> "ChatUse":
        samples = packing.training + packing.validation
        padding = 1 - packing.tokens / (samples * packing.seq_len * (1 + packing.paired))
        return cls(packing.examples, samples, packing.targets, padding, packing.cut, packing.dropped, packing.paired)


def describe_chat(name: str, use: ChatUse) -> str:
    examples = plural(use.examples, "preference pair" if use.paired else "example")
    return (
        f"Source {on_one_line(name)}: {examples} in {plural(use.samples, 'sample')} "
        f"with {use.padding:.1%} padding; the loss is on {plural(use.targets, 'token')}."
    )


def chat_warnings(corpus: Corpus) -> Iterator[str]:
    for name, packing in corpus.packings.items():
        kind = "pair" if packing.paired else "example"
        losses = [f"cut the end off {plural(packing.cut, kind)}"] if packing.cut else []
        if packing.dropped:
            why = "with no target left" if packing.long_examples == "cut" else "as too long"
            losses.append(
                f"dropped {plural(packing.dropped, kind)} {why} (the first is number {packing.first_dropped:,})"
            )
        if losses:
            yield (
                f"`{name}`: `data.seq_len` ({packing.seq_len:,}) {' and '.join(losses)}. Raise it to keep more; the "
                f"longest example has {packing.longest:,} tokens."
            )
        source = corpus.sources[name]
        if not isinstance(source, StoredSource) and (report := read_report(source.directory)).unanswered.count:
            yield f"`{name}` {describe_unanswered(report)}"


def describe_unanswered(report: Report) -> str:
    unanswered = report.unanswered
    more = "; ..." if unanswered.count > len(unanswered.first) else "."
    what = f"{plural(unanswered.count, 'example')} with no answer to train on (none, an empty one, or one marked bad)"
    if report.pairs:
        what = f"{plural(unanswered.count, 'pair')} with no preference (equal answers, or an empty or bad chosen one)"
    return f"has {what}, dropped: {'; '.join(unanswered.first)}{more}"


@dataclass(frozen=True)
class SourceUse:
    """How much of one source a range of steps reads."""

    tokens: int  # in one epoch, without the holdout
    share: float
    tokens_drawn: int
    epochs: float


@dataclass(frozen=True)
class PhaseUse:
    """What a range of steps reads from each source."""

    first_step: int
    last_step: int
    sources: dict[str, SourceUse]


@dataclass(frozen=True)
class MixSummary:
    """The result of `nightrun data mix`."""

    steps: int
    tokens_per_step: int
    skipped_batches: int
    sources: dict[str, SourceUse]
    phases: list[PhaseUse]
    warnings: list[str]
    chat: dict[str, ChatUse] = field(default_factory=dict)


def mix_warnings(given: Config, resolved: LanguageModelConfig, run: PhaseUse) -> list[str]:
    warnings = []
    rounding = resolved.tokens_per_step + 3 * resolved.data.seq_len  # a run is whole steps of whole samples
    for name, use in run.sources.items():
        source = given.data.sources[name]
        if round(use.epochs, 1) > HEAVY_EPOCHS:
            warnings.append(
                f"`{name}` is repeated heavily: {use.epochs:,.1f} epochs. Beyond about {HEAVY_EPOCHS}, a model gains "
                "little and starts to memorise. Lower its share, add text to it, or shorten the run."
            )
        if source.epochs and abs(use.tokens_drawn - source.epochs * use.tokens) > rounding:
            warnings.append(
                f"`{name}` has `epochs: {source.epochs:g}` and gets {use.epochs:,.2f}. The run is too short or too "
                "long for all the epochs, or has drawn more already. Change `train.duration` or the epochs."
            )
        elif not use.tokens_drawn and source.weight != 0:
            warnings.append(f"`{name}` gives no sample. Raise its share or add text to it, or set its weight to 0.")
    for index, phase in enumerate(resolved.data.phases):
        if phase.after.value >= run.last_step:
            warnings.append(
                f"`data.phases.{index}` starts after {phase.after}, and the run ends at step {run.last_step}. "
                "Start it earlier, or raise `train.duration`."
            )
    return warnings


def _table(sources: Mapping[str, SourceUse]) -> list[str]:
    tokens, drawn = sum(use.tokens for use in sources.values()), sum(use.tokens_drawn for use in sources.values())
    uses = [*sources.items(), *([("(all)", SourceUse(tokens, 1, drawn, drawn / tokens))] if len(sources) > 1 else ())]
    rows = [
        (name, count(use.tokens), f"{use.share:.2%}", count(use.tokens_drawn), f"{use.epochs:,.2f}")
        for name, use in uses
    ]
    return columns([("SOURCE", "TOKENS", "SHARE", "DRAWN", "EPOCHS"), *rows])


def describe_mix(summary: MixSummary) -> str:
    title = f"{plural(summary.steps, 'step')} of {plural(summary.tokens_per_step, 'token')}"
    if summary.skipped_batches:
        title += f", not counting the batches that the run skipped ({summary.skipped_batches:,})"
    parts = [[title, *_table(summary.sources)]]
    if len(summary.phases) > 1:
        parts += [
            [f"Steps {each.first_step:,} to {each.last_step:,}", *_table(each.sources)] for each in summary.phases
        ]
    if summary.chat:
        parts.append([describe_chat(name, use) for name, use in summary.chat.items()])
    if summary.warnings:
        parts.append([f"warning: {on_one_line(warning)}" for warning in summary.warnings])
    return "\n\n".join(map("\n".join, parts))
