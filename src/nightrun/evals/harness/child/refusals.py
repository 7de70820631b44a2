"""Refuses tasks that would run what a model wrote, or that need more than text."""

import ast
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from nightrun.errors import InputError
from nightrun.evals.harness.child.finding import Index, members_of

_RUN_TEXT = ("eval", "exec", "parse_expr", "sympify")  # the last two are sympy's, and call `eval`
_INSTEAD = (
    "For programming tasks, give `nightrun eval` a JSONL file in HumanEval's form and --run-code, which uses a sandbox."
)


def check_configs(index: Index) -> None:
    """Check before any task is loaded, as some run code as soon as they are imported."""
    for name, entry in index.items():
        for config in (entry.cfg or {}, *members_of(entry.cfg or {})):
            metrics = [each.get("metric") for each in config.get("metric_list") or () if isinstance(each, dict)]
            if config.get("unsafe_code", False) is not False or "code_eval" in metrics:
                raise _unsafe(name)
            if config.get("doc_to_image") or config.get("doc_to_audio"):
                raise _not_text(name)


def check_tasks(tasks: Mapping[str, Any]) -> None:
    """Check the loaded tasks. Some evaluate answers as Python without being marked `unsafe_code`."""
    for name, task in tasks.items():
        if getattr(task, "UNSAFE_CODE", False):
            raise _unsafe(name)
        if getattr(task, "MULTIMODAL", False):
            raise _not_text(name)
    if writing := [name for name, task in tasks.items() if task.OUTPUT_TYPE == "generate_until"]:
        # The harness names the module of a user's `!function` by its path.
        modules = [module for name, module in list(sys.modules.items()) if name.startswith(("lm_eval.tasks.", "/"))]
        for file in sorted(filter(None, (getattr(module, "__file__", None) for module in modules))):
            if call := _call_that_runs_text(file):
                raise InputError(
                    f"{writing[0]} may run what the model writes, outside any sandbox: {file} calls {call}. In a task "
                    f"of your own, use `ast.literal_eval`. {_INSTEAD}"
                )


@cache
def _call_that_runs_text(file: str) -> str | None:
    for node in ast.walk(ast.parse(Path(file).read_bytes())):
        if isinstance(node, ast.Name) and node.id in _RUN_TEXT:
            return f"`{node.id}` in line {node.lineno}"
        if isinstance(node, ast.Attribute) and node.attr in _RUN_TEXT[2:]:  # a model has an `eval` too
            return f"`{node.attr}` in line {node.lineno}"
    return None


def _unsafe(name: str) -> InputError:
    return InputError(
        f"{name} is an `unsafe_code` task: the harness would run what the model writes, outside any sandbox. {_INSTEAD}"
    )


def _not_text(name: str) -> InputError:
    return InputError(f"{name} has images or sound, and nightrun scores only text. Leave it out.")
