"""Evaluation scores as tables: one model's in full, or several side by side.

A task's scores are a flat mapping. Each `NAME` that has a `NAME_stderr` beside it is a metric, and either may be None.
`main_metric` names the one that stands for the task, if that is not `acc`. The rest is optional: `form`, `shots`,
`rows`, `total_rows`, `rows_cut`, `answers_cut` with `answer_tokens`, and `chance`, which puts it in the average.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from nightrun.text import columns, on_one_line, plural

Summary = Mapping[str, Any]
METRICS = ("acc", "acc_per_char", "acc_per_token", "bits_per_byte")
_AVERAGE = "average above chance"
_LEGEND = "Accuracies are in percent, ± one standard error. In bits_per_byte of the right answer, lower is better."


def metrics_of(task: Summary) -> list[str]:
    return [name for name in task if f"{name}_stderr" in task]


def main_metric(task: Summary) -> str:
    return task.get("main_metric") or "acc"


def is_share(metric: str) -> bool:
    """Whether a metric is a share of right answers, from 0 to 1, and so is shown in percent."""
    return bool(re.match(r"(average|acc|exact_match|pass_at)(?![a-z])", metric))


def describe_scores(summaries: Sequence[Summary]) -> str:
    table = _one_model(summaries[0]) if len(summaries) == 1 else _side_by_side(summaries)
    cut = [
        f"{on_one_line(summary['model'])} could not see the start of {plural(task['rows_cut'], 'row')} of "
        f"{on_one_line(name)}, which is too long for it."
        for summary in summaries
        for name, task in summary["tasks"].items()
        if task.get("rows_cut")
    ]
    unfinished = [
        f"{on_one_line(summary['model'])} reached the limit on length in {plural(task['answers_cut'], 'answer')} of "
        f"{on_one_line(name)}: {plural(task['answer_tokens'], 'token')}, or the end of its context. "
        "--answer-tokens sets the limit."
        for summary in summaries
        for name, task in summary["tasks"].items()
        if task.get("answers_cut")
    ]
    return "\n".join([*table, "", _LEGEND, *cut, *unfinished])


def _title(summary: Summary) -> str:
    return summary["model"] + ("" if summary["step"] is None else f" at step {summary['step']:,}")


def _figure(scores: Summary, metric: str) -> str:
    scale, digits = (100, 1) if is_share(metric) else (1, 3)
    values = (scores.get(metric), scores.get(f"{metric}_stderr"))
    return " ±".join(f"{scale * value:.{digits}f}" for value in values if value is not None) or "-"


def _about(task: Summary) -> list[str]:
    shots, rows, chance = (task.get(name) for name in ("shots", "rows", "chance"))
    return [
        "-" if shots is None else str(shots),
        "-" if rows is None else f"{rows:,}",
        "-" if chance is None else f"{100 * chance:.1f}",
    ]


def _one_model(summary: Summary) -> list[str]:
    metrics = list(dict.fromkeys(metric for task in summary["tasks"].values() for metric in metrics_of(task)))
    rows = [["task", "shots", "rows", "chance", *metrics]]
    for name, task in summary["tasks"].items():
        rows.append([name, *_about(task), *(_figure(task, metric) for metric in metrics)])
    rows.append([_AVERAGE, "", "", "", _figure(summary, "average"), *[""] * (len(metrics) - 1)])
    return [on_one_line(_title(summary)), "", *columns(rows)]


def _side_by_side(summaries: Sequence[Summary]) -> list[str]:
    rows = [["task", "shots", "rows", "chance", "", *map(_title, summaries)]]
    for name, task in summaries[0]["tasks"].items():
        lead = [name, *_about(task)]
        for metric in metrics_of(task):
            if any(summary["tasks"][name].get(metric) is not None for summary in summaries):
                rows.append([*lead, metric, *(_figure(summary["tasks"][name], metric) for summary in summaries)])
                lead = [""] * len(lead)
    rows.append([_AVERAGE, "", "", "", "", *(_figure(summary, "average") for summary in summaries)])
    return columns(rows)
