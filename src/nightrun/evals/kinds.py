"""What every kind of task gives to `nightrun eval`, and gets from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from nightrun.evals.programs.options import CodeOptions

if TYPE_CHECKING:
    from nightrun.evals.runner import Runner

Json = dict[str, Any]


@dataclass(frozen=True)
class Options:
    """How the user wants tasks to be put to a model."""

    shots: int | None = None  # None is the task's own number, or else 0
    limit: int | None = None
    seed: int | None = None  # None is 0, or the harness's own seeds
    answer_tokens: int | None = None
    encoding: str | None = None
    chat_template: bool = False
    window: int | None = None  # these two are for plain text
    stride: int | None = None
    code: CodeOptions = field(default_factory=CodeOptions)


@dataclass(frozen=True)
class Scored:
    """One model's results on a set of tasks, as JSON values."""

    tasks: dict[str, Json]
    """Each task's scores, in the form that `observe.scores` describes."""
    samples: Sequence[Json] = field(default=())
    """Lines for `--samples`."""
    answers: Sequence[Json] = field(default=())
    """Lines for `--answers`."""


class TaskSet(Protocol):
    """Tasks of one kind, which have been read and checked before any model is loaded."""

    @property
    def files(self) -> Sequence[str]:
        """Where they were read from, so that no output overwrites them."""

    def score(self, runner: "Runner") -> Scored:
        """Score one model. This is called for each model in turn, and must keep no reference to it."""
