"""Computes the scores of each task and of a suite from the results of its candidates."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nightrun.data.eval_tasks import Form
from nightrun.evals.suite import Question, Suite, SuiteTask
from nightrun.observe.scores import main_metric
from nightrun.runtime.messages.reports import finite_or_none

Table = NDArray[np.float64]
# A table has a row for each candidate, with these columns. A miss is a token that was not the model's first choice.
LOGLIKELIHOOD, MISSES, WRITTEN_RIGHT, WRITTEN_CUT = range(4)
_NO_CATEGORY = "(no category)"
_MOST_CATEGORIES = 1000  # more are ids, and would fill the journal


def new_table(suite: Suite) -> Table:
    return np.zeros((suite.slots, 4))


def task_scores(suite: Suite, table: Table) -> dict[str, dict[str, Any]]:
    """Return the scores as JSON values. A figure that does not apply, or is not finite, is None."""
    return {task.name: _scores(task, table) for task in suite.tasks}


def with_average(tasks: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Add the mean above chance of the tasks whose main metric is a share of right answers, as `chance` shows."""
    counted = [(task, main_metric(task)) for task in tasks.values() if task.get("chance") is not None]
    average = stderr = None
    if counted and all(task[main] is not None for task, main in counted):
        average = sum((task[main] - task["chance"]) / (1 - task["chance"]) for task, main in counted) / len(counted)
    if counted and all(task[f"{main}_stderr"] is not None for task, main in counted):
        stderr = math.hypot(*(task[f"{main}_stderr"] / (1 - task["chance"]) for task, main in counted)) / len(counted)
    return {"average": average, "average_stderr": stderr, "tasks": tasks}


def loglikelihoods(question: Question, table: Table) -> list[float]:
    return [float(table[candidate.slot, LOGLIKELIHOOD]) for candidate in question.candidates]


def _scores(task: SuiteTask, table: Table) -> dict[str, Any]:
    questions = task.questions
    scores = {
        "form": task.form.value,
        "shots": task.shots,
        "chat_template": task.chat_template,
        "rows": len(questions),
        "total_rows": task.total_rows,
        "rows_cut": sum(question.cut for question in questions),
        "answer_tokens": task.answer_tokens or None,
        "answers_cut": int(table[[each.candidates[each.gold].slot for each in questions], WRITTEN_CUT].sum()),
    }
    return scores | _metrics(task, questions, table) | _by_category(task, table)


def _by_category(task: SuiteTask, table: Table) -> dict[str, Any]:
    """Return each category's scores, and the mean of their accuracies."""
    groups: dict[str, list[Question]] = {}
    for question in task.questions:
        groups.setdefault(question.category or _NO_CATEGORY, []).append(question)
    if list(groups) == [_NO_CATEGORY] or len(groups) > _MOST_CATEGORIES:
        return {}
    categories = {name: {"rows": len(groups[name]), **_metrics(task, groups[name], table)} for name in sorted(groups)}
    means, errors = ([each[name] for each in categories.values()] for name in ("acc", "acc_stderr"))
    return {
        "acc_macro": None if None in means else math.fsum(means) / len(means),
        "acc_macro_stderr": None if None in errors else math.hypot(*errors) / len(errors),
        "categories": categories,
    }


def _metrics(task: SuiteTask, questions: Sequence[Question], table: Table) -> dict[str, Any]:
    golds = [question.candidates[question.gold] for question in questions]
    slots = [gold.slot for gold in golds]
    by_row: dict[str, Any] = dict.fromkeys(("acc", "acc_per_char", "acc_per_token"), ())
    if task.form.has_choices:
        for name, unit in zip(by_row, (None, "characters", "tokens"), strict=True):
            by_row[name] = [_chooses_gold(question, table, unit) for question in questions]
    elif task.form is Form.LANGUAGE_MODELING:
        by_row["acc"] = np.where(np.isnan(table[slots, LOGLIKELIHOOD]), np.nan, table[slots, MISSES] == 0)
    else:
        by_row["acc"] = table[slots, WRITTEN_RIGHT]
    by_row["bits_per_byte"] = -table[slots, LOGLIKELIHOOD] / math.log(2) / [max(1, gold.bytes) for gold in golds]
    chance = (
        math.fsum(1 / len(each.candidates) for each in questions) / len(questions) if task.form.has_choices else 0.0
    )
    scores: dict[str, Any] = {"chance": chance}
    for name, values in by_row.items():
        scores[name], scores[f"{name}_stderr"] = mean_and_stderr(values)
    return scores


def _chooses_gold(question: Question, table: Table, unit: str | None) -> float:
    sizes = [max(1, getattr(candidate, unit)) if unit else 1 for candidate in question.candidates]
    scores = [total / size for total, size in zip(loglikelihoods(question, table), sizes, strict=True)]
    return math.nan if any(map(math.isnan, scores)) else scores.index(max(scores)) == question.gold


def mean_and_stderr(values: Sequence[float]) -> tuple[float | None, float | None]:
    array = np.array(values, np.float64)
    if not len(array) or not np.isfinite(array).all():
        return None, None
    stderr = float(array.std(ddof=1)) / math.sqrt(len(array)) if len(array) > 1 else None
    return float(array.mean()), finite_or_none(stderr)
