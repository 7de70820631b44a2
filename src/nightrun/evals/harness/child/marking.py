"""Has the harness filter and score responses, and gives its results the form of nightrun's."""

import math
from collections import Counter
from numbers import Real
from typing import Any

import numpy as np
from lm_eval.api.group import Group
from lm_eval.api.metrics import mean
from lm_eval.api.model import LM
from lm_eval.evaluator import evaluate

Json = dict[str, Any]
_ACCURACIES = ("acc", "exact_match")


class _Responses(LM):
    """A model that gives the responses which nightrun has computed."""

    def __init__(self, by_request: dict[int, list[Any]]) -> None:
        super().__init__()
        self._left = {request: iter(responses) for request, responses in by_request.items()}

    def generate_until(self, requests: list[Any]) -> list[Any]:
        return [next(self._left[id(request)]) for request in requests]

    loglikelihood_rolling = generate_until

    def loglikelihood(self, requests: list[Any]) -> list[Any]:
        return [*map(tuple, self.generate_until(requests))]


def outermost(loaded: Json) -> dict[str, list[str]]:
    """Return the tasks and groups to report, each with its tasks. A group with no score gives way to its members."""
    scored = {name: group for name, group in loaded["groups"].items() if group.has_aggregation}
    held = {name for group in scored.values() for name in _members(group)}
    tasks = {name: [name] for name in loaded["tasks"]}
    groups = {name: [task.task_name for task in group.get_all_tasks()] for name, group in scored.items()}
    return {name: list(dict.fromkeys(each)) for name, each in (groups | tasks).items() if name not in held}


def _members(group: Group) -> list[str]:
    inner = [each.name for each in group.get_all_groups() if each.has_aggregation]
    return list(dict.fromkeys(inner + [task.task_name for task in group.get_all_tasks()]))


def mark(loaded: Json, responses: dict[str, list[list[Any]]], samples: Json, resamples: int) -> Json:
    """Return the `scores` of each task and group, what each group holds, and the marks of the generated `answers`."""
    tasks, by_request = loaded["tasks"], {}
    for name, task in tasks.items():
        for request, each in zip(task.instances, responses[name], strict=True):
            request.resps, request.filtered_resps, by_request[id(request)] = [], {}, each
        task.build_all_requests = lambda **_: None  # they are built
    try:
        output = evaluate(_Responses(by_request), loaded, samples=samples or None, bootstrap_iters=resamples)
    finally:
        for task in tasks.values():
            del task.build_all_requests
    results, scores, answers, chances = output["results"], {}, {}, {}
    groups = {name: group for name, group in loaded["groups"].items() if group.has_aggregation}
    members, reported = {name: _members(group) for name, group in groups.items()}, list(outermost(loaded))
    mains = {name: _main_key(results[name]) for name in (*tasks, *groups)}
    for name in reported:  # a member is shown by the metric and the filter that its group's score is made of
        mains |= {each: mains[name] for each in members.get(name, ()) if mains[name] in results[each]}
    for name, task in tasks.items():
        main = mains[name]
        chances[name] = {"sample_len": results[name]["sample_len"], main: _chance(task, main, results[name])}
        scores[name] = {"form": task.OUTPUT_TYPE, "chance": chances[name][main], **_flat(results[name], main)}
        answers[name] = _answers(output["samples"][name], main) if task.OUTPUT_TYPE == "generate_until" else []
    for name, group in groups.items():
        main = mains[name]
        known = all(chances[task.task_name].get(main) is not None for task in group.get_all_tasks())
        chance = group.aggregate(chances).get(main) if known else None
        scores[name] = {"form": "group", "chance": chance, **_flat(results[name], main)}
    return {"outermost": reported, "scores": scores, "groups": members, "answers": answers}


def _keys(result: Json) -> list[str]:
    """Return the harness's keys for metrics, which have the form `METRIC,FILTER`."""
    return [key for key in result if "," in key and not key.partition(",")[0].endswith("_stderr")]


def _main_key(result: Json) -> str:
    keys = _keys(result)
    return next((key for name in _ACCURACIES for key in keys if key.startswith(f"{name},")), keys[0] if keys else "")


def _flat(result: Json, main: str) -> Json:
    """Name each metric as the harness does, but leave out the filter if there is only one."""
    keys, flat = _keys(result), dict[str, Any]()
    several = len({key.partition(",")[2] for key in keys}) > 1
    for key in keys:
        metric, _, filter_name = key.partition(",")
        name = key if several else metric
        flat |= {name: _number(result[key]), f"{name}_stderr": _number(result.get(f"{metric}_stderr,{filter_name}"))}
        if key == main:
            flat["main_metric"] = name
    return flat


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, Real | np.bool_) and math.isfinite(value) else None


def _chance(task: Any, key: str, result: Json) -> float | None:
    """Return the score of guessing, or None if the metric is not a share of right answers, or that is not known."""
    metric = key.partition(",")[0]
    if metric not in _ACCURACIES or task.aggregation().get(metric) is not mean or (_number(result[key]) or 0) > 1:
        return None
    if task.OUTPUT_TYPE != "multiple_choice" or metric != "acc":
        return 0.0
    if task.multiple_target or task.config.process_results is not None:
        return None
    requests_a_choice = 2 if "acc_mutual_info" in task.aggregation() else 1
    counts = Counter(request.doc_id for request in task.instances).values()
    chance = math.fsum(requests_a_choice / count for count in counts) / len(counts)
    return chance if chance < 1 else None


def _answers(logged: list[Json], key: str) -> list[Json]:
    """Return for each row what the main metric's filter made of the response, and whether that was right."""
    metric, _, filter_name = key.partition(",")
    return [
        {"final": row["filtered_resps"][0], "right": _number(row.get(metric)) == 1 if metric in _ACCURACIES else None}
        for row in logged
        if row["filter"] == filter_name
    ]
