"""Filters what reaches the page from a run's files: only named fields, of the expected types, with no credentials."""

import json
import re
from collections.abc import Iterator
from typing import Any

from nightrun.observe.scores import categories_of, is_share, main_metric, metric_names
from nightrun.privacy import without_commands, without_credentials, without_secret_arguments

_LARGEST_NUMBER = 1e300  # leaves room for sums
_METRIC_NAME = re.compile(r"[\w ,@.-]{1,64}")
_MOST_METRICS, _MOST_CATEGORIES = 32, 8
# Named one by one, so that a section which is added later stays private until it is listed.
_SHOWN = ("seed", "task", "model", "data", "dpo", "train", "optimizer", "checkpoint", "cluster", "guard", "eval")


def number(value: Any) -> float | None:
    return value if type(value) in (int, float) and abs(value) < _LARGEST_NUMBER else None


def shaped(value: Any, shape: Any) -> Any:
    """Cut a JSON value down to a shape. What does not fit becomes None, or empty.

    A shape is `float`, `str`, `[shape]`, `{field: shape}`, a function, or `{str: shape}` for names that users choose.
    Such names become pairs, which keep their order in JavaScript.
    """
    if shape is float:
        return number(value)
    if shape is str:
        return without_credentials(value) if isinstance(value, str) else None
    if callable(shape):
        return shape(value if isinstance(value, dict) else {})
    if isinstance(shape, list):
        items = (shaped(item, shape[0]) for item in (value if isinstance(value, list) else ()))
        return [item for item in items if item is not None]
    fields = value if isinstance(value, dict) else {}
    if str in shape:
        return [[without_credentials(name), shaped(item, shape[str])] for name, item in fields.items()]
    return {name: shaped(fields.get(name), inner) for name, inner in shape.items()}


def _numbers(*names: str) -> dict[str, Any]:
    return dict.fromkeys(names, float)


def _texts(*names: str) -> dict[str, Any]:
    return dict.fromkeys(names, str)


def _task(scores: dict[str, Any]) -> dict[str, Any]:
    """Keep a task's metrics, whatever they are called, and the main one of each category if there are few."""
    metrics = [name for name in metric_names(scores) if _METRIC_NAME.fullmatch(name)][:_MOST_METRICS]
    main = main_metric(scores) if main_metric(scores) in metrics else "acc"
    figures = _numbers("shots", "rows", "total_rows", "chance", *metrics, *(f"{name}_stderr" for name in metrics))
    categories = shaped(categories_of(scores), {str: {main: float}})
    return shaped(scores, figures | _texts("form")) | {
        "main_metric": main,
        "metrics": [[name, is_share(name)] for name in metrics if number(scores[name]) is not None],
        "categories": [[name, part[main]] for name, part in categories] if len(categories) <= _MOST_CATEGORIES else [],
    }


_WHEN = _numbers("step", "time", "lineage")
_WORKER = {"rank": float, "node": str}

VALIDATION = _WHEN | {"loss": float, "sources": {str: float}, "metrics": {str: float}}
EVALUATION = _WHEN | _numbers("seconds", "average", "average_stderr") | {"tasks": {str: _task}}
ANSWER = _WHEN | _texts("prompt", "answer")
LOGBOOK = (
    _numbers("step", "time", "seconds_lost", "steps_lost", "recovered_at", "ended_at")
    | _texts("kind", "node", "cause", "action", "diagnosis")
    | {"evidence": [str]}
)
NODE = _texts("name", "agent", "health", "cordon") | _numbers("slots", "probes", "failures") | {"findings": [str]}
STATUS = (
    _texts("state", "phase", "reason", "weights_sha256")
    | _numbers("step", "total_steps", "checkpoint_step", "steps_redone", "incidents", "loss", "val_loss")
    | _numbers("tokens_per_s", "mfu", "goodput", "seconds_left", "worker_hours", "cost_usd", "cost_left_usd")
    | _numbers("mean_loss", "val_step", "next_eval_step", "seconds_to_eval", "distinct_incidents", "samples_per_s")
    | {"metrics": {str: float}, "val_metrics": {str: float}}
    | _numbers("seconds_total", "seconds_in_steps", "seconds_overhead", "seconds_lost", "seconds_pending")
    | {"workers": [_WORKER], "spares": [_WORKER], "nodes": [NODE], "open_incidents": [LOGBOOK]}
)


def shown_settings(config: dict[str, Any]) -> dict[str, str]:
    """Return the config's public sections as dotted keys, with their values as text."""
    config = config | {
        "cluster": without_commands(config.get("cluster")),
        "task": without_secret_arguments(config.get("task")),
    }
    return dict(pair for section in _SHOWN for pair in _flattened(section, config.get(section)))


def _flattened(key: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flattened(f"{key}.{name}", inner)
    elif value not in (None, []):
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        yield without_credentials(key), without_credentials(text)
