"""Merges a run's journals into one stream for a tracker, in order of time. A step that was only redone is sent once."""

import heapq
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import xxhash

from nightrun.observe.scores import main_metric, metric_names
from nightrun.privacy import shareable
from nightrun.store.history import SettingsHistory
from nightrun.store.run import RunDir
from nightrun.store.run.journal import Line, is_number, lines_after, metrics_of
from nightrun.text import printable

SERIES = ("metrics", "validation", "evals")

_MOST_LINES = 1000
_MOST_REMEMBERED = 500
_OF_A_STEP = {
    "train/loss": "loss",
    "train/grad_norm": "grad_norm",
    "train/lr": "lr",
    "train/largest_logit": "largest_logit",
    "train/lineage": "lineage",
    "speed/tokens_per_s": "tokens_per_s",
    "speed/samples_per_s": "samples_per_s",
    "speed/mfu": "mfu",
    "speed/step_seconds": "seconds",
    "speed/workers": "workers",
}


@dataclass(frozen=True)
class Point:
    """The named values of one step, validation or evaluation."""

    series: str
    step: int
    time: float
    values: dict[str, float]
    goes_back: bool = False  # what was sent for this step and later ones is abandoned


@dataclass
class Cursor:
    """How far a tracker has been fed."""

    offsets: dict[str, int] = field(default_factory=dict)
    step: int = 0  # this and the next are those of the last step that was sent
    lineage: int = 0
    recent: list[str] = field(default_factory=list)  # digests of the last validations and evaluations


@dataclass
class Batch:
    """The next lines of the journals, ready to send."""

    cursor: Cursor  # the position after this batch
    points: list[Point] = field(default_factory=list)
    answers: list[Line] = field(default_factory=list)
    has_logbook_news: bool = False
    lines: int = 0

    @property
    def is_full(self) -> bool:
        return self.lines == _MOST_LINES


def _values(series: str, line: Line) -> dict[str, float]:
    values: dict[str, Any]
    if series == "metrics":
        values = {name: line.get(key) for name, key in _OF_A_STEP.items()}
        values |= {f"train/metrics/{name}": value for name, value in metrics_of(line).items()}
    elif series == "validation":
        values = {f"validation/sources/{name}": loss for name, loss in (line.get("sources") or {}).items()}
        values["validation/loss"] = line.get("loss")
        values |= {f"validation/metrics/{name}": value for name, value in metrics_of(line).items()}
    else:
        values = {"eval/average": line.get("average"), "eval_stderr/average": line.get("average_stderr")}
        for task, scores in (line.get("tasks") or {}).items():
            for score in metric_names(scores or {}):
                values[f"eval/tasks/{task}/{score}"] = scores.get(score)
                values[f"eval_stderr/tasks/{task}/{score}"] = scores.get(f"{score}_stderr")
            for category, part in ((scores or {}).get("categories") or {}).items():
                values[f"eval_categories/{task}/{category}"] = part.get(part.get("main_metric") or main_metric(scores))
    return {printable(name): value for name, value in values.items() if is_number(value)}


def _journal(name: str, path: Path, offset: int) -> Iterator[tuple[str, Line, int]]:
    return ((name, line, end) for line, end in lines_after(path, offset))


def read_batch(run: RunDir, start: Cursor, every: int = 1) -> Batch:
    """Read the next lines after `start`. Only every `every`th step is included, and the last."""
    cursor = Cursor(dict(start.offsets), start.step, start.lineage, list(start.recent))
    journals = [
        _journal(name, getattr(run, name), cursor.offsets.get(name, 0)) for name in (*SERIES, "answers", "logbook")
    ]
    found = list(islice(heapq.merge(*journals, key=lambda each: each[1]["time"]), _MOST_LINES))
    batch = Batch(cursor, lines=len(found))
    if not found:
        return batch
    history = run.read_history()
    for name, line, end in found:
        cursor.offsets[name] = end
        if name == "logbook":
            batch.has_logbook_news = True
        elif not history.is_line_on_branch(line["step"], line.get("lineage")):
            continue
        elif name == "answers":
            batch.answers.append(line)
        elif point := _step(line, cursor, history, every) if name == "metrics" else _result(name, line, cursor):
            batch.points.append(point)
    return batch


def _step(line: Line, cursor: Cursor, history: SettingsHistory, every: int) -> Point | None:
    step = line["step"]
    goes_back = step <= cursor.step
    if goes_back and history.is_line_on_branch(step, cursor.lineage or None):
        return None  # redone after a failure, with the bits that were sent
    if step % every and step != history.latest.total_steps:
        return None
    cursor.step, cursor.lineage = step, line.get("lineage", 1)
    return Point("metrics", step, line["time"], _values("metrics", line), goes_back)


def _result(series: str, line: Line, cursor: Cursor) -> Point | None:
    values = _values(series, line)
    digest = xxhash.xxh3_64_hexdigest(json.dumps([line["step"], line.get("lineage"), values]).encode())
    if not values or digest in cursor.recent:
        return None
    cursor.recent = [*cursor.recent[1 - _MOST_REMEMBERED :], digest]
    return Point(series, line["step"], line["time"], values)


def answers_so_far(run: RunDir) -> list[Line]:
    """List the model's answers on the current branch, by step."""
    history = run.read_history()
    lines = (
        line for line, _ in lines_after(run.answers, 0) if history.is_line_on_branch(line["step"], line.get("lineage"))
    )
    return sorted({(line["step"], line.get("prompt")): line for line in lines}.values(), key=lambda line: line["step"])


def logbook_so_far(run: RunDir) -> list[Line]:
    return [shareable(line) for line, _ in lines_after(run.logbook, 0)]
