"""Gives the harness the responses in a table, and names its scores and the lines for each row."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from nightrun.config.evaluation import HARNESS_PREFIX
from nightrun.evals.harness.encoding import Codec
from nightrun.evals.harness.suite import Layout, PackedTask, by_row, responses
from nightrun.evals.harness.tasks import HarnessTasks
from nightrun.evals.kinds import Json, Scored
from nightrun.evals.metrics import Table
from nightrun.runtime.messages.reports import finite_or_none


def mark(tasks: HarnessTasks, layout: Layout, table: Table, codec: Codec, **options: Any) -> Scored:
    """`options` are the `resamples` for standard errors, and those of `HarnessProcess.call`."""
    found: list[tuple[str, Json, list[Json], list[Json]]] = []
    for entry, packed in enumerate(layout.entries):
        given = {task.name: [*responses(task, layout, table, codec)] for task in packed}
        marked = tasks.call(entry, "mark", responses=given, **options)
        by_name = {task.name: task for task in packed}
        for name in marked["outermost"]:
            members = marked["groups"].get(name, [])
            held = [by_name[each] for each in members or [name] if each in by_name]
            scores = _scores(name, marked, by_name, layout, table)
            if members:
                scores["categories"] = {each: _scores(each, marked, by_name, layout, table) for each in members}
            labels = {task.name: {"category": task.name} if members else {} for task in held}
            samples = [labels[task.name] | line for task in held for line in _samples(task, given[task.name])]
            answers = [
                labels[task.name] | line
                for task in held
                for line in _answers(task, given[task.name], marked["answers"][task.name], table)
            ]
            found.append((name, scores, samples, answers))
    names = _distinct([(name, scores["shots"]) for name, scores, *_ in found])
    return Scored(
        {name: scores for name, (_, scores, *_) in zip(names, found, strict=True)},
        [{"task": name} | line for name, (*_, lines, _) in zip(names, found, strict=True) for line in lines],
        [{"task": name} | line for name, (*_, lines) in zip(names, found, strict=True) for line in lines],
    )


def _distinct(tasks: Sequence[tuple[str, int | None]]) -> list[str]:
    """Name the tasks. Those of one name get their shots, and then a number."""
    shots_of = {name: {shots for other, shots in tasks if other == name} for name, _ in tasks}
    names = [HARNESS_PREFIX + name + (f"-{shots}shot" if len(shots_of[name]) > 1 else "") for name, shots in tasks]
    counts = Counter(names)
    return [f"{name}-{place + 1}" if counts[name] > 1 else name for place, name in enumerate(names)]


def _scores(name: str, marked: Json, by_name: dict[str, PackedTask], layout: Layout, table: Table) -> Json:
    held = [by_name[each] for each in marked["groups"].get(name, [name]) if each in by_name]
    requests = [asked for task in held for asked in task.requests]
    writings = [layout.writings[place] for place in {asked.writing for asked in requests} if place >= 0]
    shots = {task.shots for task in held}
    scores: Json = {
        "form": None,
        "shots": shots.pop() if len(shots) == 1 else None,
        "rows": sum(len({asked.row for asked in task.requests}) for task in held),
        "total_rows": sum(task.total_rows for task in held),
        "rows_cut": sum(task.rows_cut for task in held),
        "answer_tokens": max((writing.most for writing in writings), default=None),
        "answers_cut": sum(int(table[slot + 1]) for asked in requests if asked.writing >= 0 for slot in asked.slots),
        "sampled": any(writing.temperature for writing in writings),
        **marked["scores"][name],
    }
    # The harness would take a damaged model to have chosen the first answer.
    if any(math.isnan(table[slot]) for asked in requests for slot in asked.slots):
        scores |= {key: None for key in scores if key.endswith("_stderr") or f"{key}_stderr" in scores}
    return scores


def _samples(task: PackedTask, given: Sequence[list[Any]]) -> Iterator[Json]:
    for row, requests in by_row(task, given):
        scores = [
            found[0][0] if asked.kind == "loglikelihood" else found[0] for asked, found in requests if asked.writing < 0
        ]
        if scores:
            yield {"row": row, "loglikelihoods": [*map(finite_or_none, scores)]}


def _answers(task: PackedTask, given: Sequence[list[Any]], marks: Sequence[Json], table: Table) -> Iterator[Json]:
    for (row, requests), marks_of_row in zip(by_row(task, given), marks, strict=False):  # a scored task has no marks
        for asked, texts in requests:
            for slot, text in zip(asked.slots, texts, strict=False) if asked.writing >= 0 else ():
                yield {"row": row, "answer": text, **marks_of_row, "cut": bool(table[slot + 1])}
