"""The config's `eval` section."""

import os
from typing import Annotated, Any

from pydantic import Field, StringConstraints, model_validator

from nightrun.config.data import Encoding
from nightrun.config.section import Section, Text
from nightrun.config.units import Count, Number, Steps

MAX_SHOTS = 1000
MAX_ANSWER_TOKENS = 65_536
HARNESS_PREFIX = "harness:"
YAML_SUFFIXES = (".yaml", ".yml")


def is_harness_task(task: str) -> bool:
    return task.startswith(HARNESS_PREFIX)


def harness_path(task: str) -> str | None:
    """Return the file or folder that a `harness:` task names, or None if it names one of the harness's own."""
    name = task.removeprefix(HARNESS_PREFIX)
    return name if "/" in name or name in (".", "..", "~") or name.lower().endswith(YAML_SUFFIXES) else None


class TaskConfig(Section):
    """One evaluation task, or a folder of them."""

    path: Text
    """A task file, or a folder or a glob of them; local or any fsspec URL. Or `harness:NAME`, for
    [lm-evaluation-harness](harness.md)."""
    shots: Count | None = Field(default=None, ge=0, le=MAX_SHOTS)
    """Default: `eval.shots`."""
    answer_tokens: Count | None = Field(default=None, ge=1, le=MAX_ANSWER_TOKENS)
    """Default: `eval.answer_tokens`."""
    encoding: Encoding | None = None
    """Default: `eval.encoding`."""
    chat_template: bool | None = None
    """Default: `eval.chat_template`."""

    @model_validator(mode="before")
    @classmethod
    def _bare_path(cls, given: Any) -> Any:
        return {"path": given} if isinstance(given, str | os.PathLike) else given


class EvalConfig(Section):
    """What is evaluated during a run, and how often."""

    every: Steps | None = None
    """How often to evaluate during training: the validation loss, the tasks and the prompts. Default: as often as
    `budget` allows, on samples that fit it. A run also evaluates at its end."""
    budget: Number = Field(default=0.02, ge=0, le=1)
    """Without `every`, the share of the run's time that evaluation may take. 0 evaluates only at the end."""
    validation_tokens: Count = Field(default=2_000_000, ge=1)
    """The most held-out tokens of each source that the validation loss reads."""
    tasks: list[TaskConfig] = Field(default=[], max_length=1000)
    """In-context tasks. `PATH` is short for `{path: PATH}`."""
    shots: Count | None = Field(default=None, ge=0, le=MAX_SHOTS)
    """Solved examples before each question. Default: 0, or a harness task's own number."""
    chat_template: bool = False
    """Ask each question and prompt as a user, in the run's chat template. Solved examples are earlier turns."""
    answer_tokens: Count | None = Field(default=None, ge=1, le=MAX_ANSWER_TOKENS)
    """The most tokens that the model may write for a row of a task. Default: 1,024 for reasoning and 64 for a direct
    answer, or twice the task's longest if that is more; only as many as the task's longest if `budget` has no room."""
    encoding: Encoding | None = None
    """The encoding of the task files, such as `cp1252` or `utf-16`. Default: UTF-8."""
    rows: Count | None = Field(default=None, ge=1)
    """Evaluate a fixed sample of this many rows of each task. Default: what fits `budget`, or all with `every` or
    `on_spare`."""
    prompts: list[Annotated[str, StringConstraints(max_length=20_000)]] = Field(default=[], max_length=100)
    """Texts for the model to continue at each evaluation."""
    prompt_tokens: Count = Field(default=100, ge=1, le=4096)
    """The most tokens in an answer to a prompt."""
    temperature: Number = Field(default=0.0, ge=0)
    """For the answers to prompts. 0 is greedy; above that, each evaluation draws the same random numbers."""
    on_spare: bool = False
    """Let an idle spare evaluate checkpoints, so that training never waits. With `every`, those steps are saved for
    it; without, it takes each checkpoint."""

    @property
    def is_budgeted(self) -> bool:
        return self.every is None and not self.on_spare
