"""Evaluation scores as tables: one model's in full, or several side by side.

A task's scores are a flat mapping. Each `NAME` that has a `NAME_stderr` beside it is a metric, and either may be None.
`main_metric` names the one that stands for the task, if that is not `acc`. The rest is optional: `form`, `shots`,
`rows`, `total_rows`, `rows_cut`, `answers_cut` with `answer_tokens`, and `chance`, which puts it in the average.
`categories` has the scores of its parts, by name.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nightrun.text import columns, on_one_line, plural

Summary = Mapping[str, Any]
_USUAL_METRICS = ("acc", "acc_per_char", "acc_per_token", "bits_per_byte")
_AVERAGE = "average above chance"
_COUNTS = ("documents", "bytes", "tokens", "window", "stride")
_LOSSES = ("loss", "perplexity", "bits_per_byte")
_MOST_COLUMNS = 6


def metric_names(task: Summary) -> list[str]:
    return [name for name in task if f"{name}_stderr" in task or name in _USUAL_METRICS]


def main_metric(task: Summary) -> str:
    return task.get("main_metric") or "acc"


def categories_of(task: Summary) -> dict[str, Summary]:
    """Return the parts of a task. One that has its main metric as `METRIC,FILTER` gets it under the task's name too."""
    main, parts, found = main_metric(task), task.get("categories"), dict[str, Summary]()
    for name, part in parts.items() if isinstance(parts, dict) else ():
        if isinstance(part, dict):  # a journal may be damaged
            own = str(part.get("main_metric"))
            renamed = {main: part.get(own), f"{main}_stderr": part.get(f"{own}_stderr")}
            found[name] = part | renamed if own.startswith(f"{main},") else part
    return found


def is_share(metric: str) -> bool:
    """Whether a metric is a share of right answers, from 0 to 1, and so is shown in percent."""
    return bool(re.match(r"(average|acc|exact_match|pass_at)(?![a-z])", metric))


def describe_scores(summaries: Sequence[Summary]) -> str:
    tables = _one_model(summaries[0]) if len(summaries) == 1 else _side_by_side(summaries)
    return "\n\n".join("\n".join(lines) for lines in (*tables, [*_legend(summaries[0]), *_notes(summaries)]) if lines)


def _legend(summary: Summary) -> Iterator[str]:
    if summary["tasks"]:
        yield "Accuracies are in percent, ± one standard error. In bits_per_byte, lower is better."
    if summary["texts"]:
        yield "Loss is in nats a token. Of the figures for text, only bits_per_byte compares across tokenizers."


def _notes(summaries: Sequence[Summary]) -> Iterator[str]:
    for name, text in summaries[0]["texts"].items():
        yield from (on_one_line(f"{name} {note}") for note in text["notes"])
    for summary in summaries:
        for name, task in summary["tasks"].items():
            if task.get("rows_cut"):
                yield on_one_line(
                    f"{summary['model']} could not see the start of {plural(task['rows_cut'], 'row')} of {name}, "
                    "which is too long for it."
                )
            if task.get("sampled") and summary is summaries[0]:
                yield on_one_line(f"{name} samples its answers, so another --seed, or the harness, gives other scores.")
            if task.get("answers_cut"):
                yield on_one_line(
                    f"{summary['model']} reached the limit on length in {plural(task['answers_cut'], 'answer')} of "
                    f"{name}: {plural(task['answer_tokens'], 'token')}, or the end of its context. "
                    "--answer-tokens sets the limit."
                )


def _title(summary: Summary) -> str:
    model, step = summary["model"], summary["step"]
    return model if step is None or model.endswith(f"@{step}") else f"{model} at step {step:,}"


def _figure(scores: Summary, metric: str) -> str:
    if (value := scores.get(metric)) is None:
        return "-"
    if metric in _COUNTS:
        return f"{value:,}"
    scale, digits = (100, 1) if is_share(metric) else (1, 3 if f"{metric}_stderr" in scores else 4)
    parts = (scale * each for each in (value, scores.get(f"{metric}_stderr")) if each is not None)
    return " ±".join(f"{each:.{digits}f}" if abs(each) < 1e6 else f"{each:.3g}" for each in parts)


def _about(task: Summary) -> list[str]:
    shots, rows, chance = (task.get(name) for name in ("shots", "rows", "chance"))
    return [
        "" if shots is None else str(shots),
        "" if rows is None else f"{rows:,}",
        "" if chance is None else f"{100 * chance:.1f}",
    ]


def _shown_metrics(tasks: Sequence[Summary]) -> list[str]:
    """Return the main metric, and then every other one that has a figure."""
    found = (metric for task in tasks for metric in metric_names(task) if task[metric] is not None)
    return list(dict.fromkeys([main_metric(tasks[0]), *found]))


def _has_average(summary: Summary) -> bool:
    return any(task.get("chance") is not None for task in summary["tasks"].values())


def _one_model(summary: Summary) -> Iterator[list[str]]:
    """Yield a table for the tasks of each main metric, and one for the texts."""
    yield [on_one_line(_title(summary))]
    groups: dict[str, dict[str, Summary]] = {}
    for name, task in summary["tasks"].items():
        groups.setdefault(main_metric(task), {})[name] = task
    for tasks in groups.values():
        metrics = _shown_metrics(list(tasks.values()))
        rows = [["task", "shots", "rows", "chance", *metrics]]
        for name, task in tasks.items():
            for label, scores in ((name, task), *((f"  {each}", part) for each, part in categories_of(task).items())):
                rows.append([label, *_about(scores), *(_figure(scores, metric) for metric in metrics)])
        if len(groups) == 1 and _has_average(summary):
            rows.append([_AVERAGE, "", "", "", _figure(summary, "average"), *[""] * (len(metrics) - 1)])
        yield columns(rows)
    if len(groups) > 1 and _has_average(summary):
        yield [f"{_AVERAGE}  {_figure(summary, 'average')}"]
    if texts := summary["texts"]:
        names = (*_COUNTS, *_LOSSES)
        rows = [[name, *(_figure(text, each) for each in names)] for name, text in texts.items()]
        yield columns([["text", *names], *rows])


def _side_by_side(summaries: Sequence[Summary]) -> Iterator[list[str]]:
    """Yield tables with a column for each model. Checkpoints of one run are headed by their steps alone."""
    runs = {re.sub(r"@[^@/]+/*$", "", each["model"]).rstrip("/") for each in summaries}
    if len(runs) == 1 and all(each["step"] is not None for each in summaries):
        yield [on_one_line(runs.pop())]
        titles = [f"step {each['step']:,}" + " (best)" * each["model"].lower().endswith("@best") for each in summaries]
    else:
        titles = [each["model"] if each["step"] is None else _at_step(each) for each in summaries]
    for first in range(0, len(summaries), _MOST_COLUMNS):
        part = slice(first, first + _MOST_COLUMNS)
        if summaries[0]["tasks"]:
            yield columns([["task", "shots", "rows", "chance", "", *titles[part]], *_task_rows(summaries[part])])
        if summaries[0]["texts"]:
            yield columns([["text", "", *titles[part]], *_text_rows(summaries[part])])


def _at_step(summary: Summary) -> str:
    return summary["model"] if "@" in summary["model"] else f"{summary['model'].rstrip('/')}@{summary['step']}"


def _task_rows(summaries: Sequence[Summary]) -> Iterator[list[str]]:
    for name, first in summaries[0]["tasks"].items():
        tasks, lead, main = [each["tasks"][name] for each in summaries], [name, *_about(first)], main_metric(first)
        for metric in _shown_metrics(tasks):
            yield [*lead, metric, *(_figure(task, metric) for task in tasks)]
            lead = [""] * len(lead)
        for category, scores in categories_of(first).items():
            metric = scores.get("main_metric") or main
            figures = (_figure(categories_of(task).get(category, {}), metric) for task in tasks)
            yield [f"  {category}", *_about(scores), metric, *figures]
    if _has_average(summaries[0]):
        yield [_AVERAGE, "", "", "", "", *(_figure(each, "average") for each in summaries)]


def _text_rows(summaries: Sequence[Summary]) -> Iterator[list[str]]:
    for name in summaries[0]["texts"]:
        for place, figure in enumerate((*_LOSSES, "tokens", "window")):
            yield ["" if place else name, figure, *(_figure(each["texts"][name], figure) for each in summaries)]
