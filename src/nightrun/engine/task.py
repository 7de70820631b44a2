"""`Task` says what is trained, and is all that the engine knows of a model, its data and its loss.

This module does not import torch, so that the supervisor can use it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from nightrun.config import SettledConfig
    from nightrun.engine.evaluation.evaluator import EvaluationSuite
    from nightrun.engine.feed import Feed
    from nightrun.engine.storage_wait import PendingRead
    from nightrun.engine.tasks.datasets import Datasets
    from nightrun.engine.tasks.model_factory import ModelFactory
    from nightrun.store.history import Settings, SettingsHistory


@dataclass(frozen=True)
class Loss:
    """A microbatch's loss as a sum and a count. A step minimises the sum of its totals over the sum of its counts."""

    total: Tensor
    """The sum of the losses of whatever is counted, such as samples or tokens."""
    count: Tensor | float
    metrics: Mapping[str, Tensor | float] = field(default_factory=dict)
    """Other sums over the same things, by name. Each is recorded divided by the count, as the loss is."""
    _: KW_ONLY
    reported: Tensor | None = None
    """The sum to record as the loss, if that leaves out a penalty which `total` has."""
    largest_logit: Tensor | None = None
    is_mean: bool = False
    """Whether `total` is already divided by the count."""

    def __add__(self, term: Tensor | float) -> Loss:
        """Add a term to the mean loss."""
        if isinstance(term, Loss):
            raise TypeError("two `Loss` objects count different things; add `other.total / other.count` instead")
        summed = term * self.count
        reported = None if self.reported is None else self.reported + summed
        return replace(self, total=self.total + (term if self.is_mean else summed), reported=reported)

    def __sub__(self, term: Tensor | float) -> Loss:
        return self + -term

    def __mul__(self, factor: Tensor | float) -> Loss:
        """Scale the mean loss."""
        reported = None if self.reported is None else self.reported * factor
        return replace(self, total=self.total * factor, reported=reported)

    def __truediv__(self, divisor: Tensor | float) -> Loss:
        return self * (1 / divisor)

    __radd__, __rmul__ = __add__, __mul__

    def __iter__(self) -> Iterator[Any]:
        return iter((self.total, self.count, self.metrics))


@dataclass
class RunContext:
    """What a task may know of its run. Nothing in it depends on the rank or on the number of workers."""

    config: SettledConfig
    prepared: Mapping[str, Any] = field(default_factory=dict)
    """What `train` prepared for the workers, as JSON."""
    step: int = 1
    """The step that is being computed, counted from 1. In validation, the last one that was taken."""
    settings: Settings | None = None
    """The settings of that step."""
    wait_for_storage: Callable[[PendingRead], None] | None = None
    """Waits for a read in the background, so that the wait is not taken for a hang."""
    report_damaged_file: Callable[[str, str, bool], None] | None = None
    """Takes a cached file's location, its problem, and whether the worker fetches it again by itself."""

    @property
    def source_since(self) -> int:
        """The last step that another version of the task computed, or 0. This version cannot redo it."""
        return int(self.prepared.get("source_since", 0))


class Task:
    """What to train. Subclass it, and write `model`, `dataset` and `loss`.

    Each must be a pure function of its arguments and of the random generators of torch, numpy and `random`, which
    nightrun seeds. Every worker makes its own instance, and calls `dataset`, `validation`, `model` and `optimizer` in
    that order.
    """

    uses_configured_data: ClassVar[bool] = False
    """Whether the task trains on the config's `data`, as language models do."""
    run_context: RunContext
    """Set before `__init__` runs."""
    constructed_with: tuple[tuple[Any, ...], dict[str, Any]]
    """The arguments of `__init__`, from which workers make an instance like one that was given to `train`."""

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        task = super().__new__(cls)
        vars(task)["constructed_with"] = (args, kwargs)
        return task

    @classmethod
    def for_run(cls, context: RunContext) -> Self:
        """Make the task of a run, with the config's `task.args`."""
        task = cls.__new__(cls)
        vars(task)["run_context"] = context
        task.__init__(**(context.config.task.arguments() if context.config.task else {}))  # type: ignore[misc]
        return task

    def model(self) -> nn.Module:
        """Return a new model with its starting weights, on the CPU."""
        raise self._missing("model(self)")

    def dataset(self) -> Any:
        """Return the training samples: anything with `__len__` and `__getitem__`."""
        raise self._missing("dataset(self)")

    def loss(self, model: Any, batch: Any) -> Tensor | Loss:
        """Return the mean loss over the batch's samples, or a `Loss`."""
        raise self._missing("loss(self, model, batch)")

    def validation(self) -> Any:
        """Return held-out samples: a dataset, a dict of datasets by name, or None."""
        return None

    def collate(self, samples: list[Any]) -> Any:
        """Make a batch of a microbatch's samples. By default, stack them as torch's `DataLoader` does."""
        from nightrun.engine.tasks.batches import collate

        return collate(samples)

    def optimizer(self, model: Any) -> torch.optim.Optimizer | None:
        """Return a `torch.optim` optimizer, or None for the one that the config names."""
        return None

    def blocks(self, model: Any) -> Sequence[nn.Module]:
        """Return the layers that are sharded, compiled and recomputed one at a time, and that Muon updates."""
        return []

    def after_step(self, step: int, model: Any) -> None:
        """Look at the model after a step, on one worker. It must change nothing that training reads."""

    # The hooks below are for tasks that a map-style dataset or a model built in one piece does not suit.

    def make_feed(self, history: SettingsHistory) -> Feed:
        """Return the batches by sample number. By default they come from `dataset`, `validation` and `collate`."""
        from nightrun.engine.tasks.datasets import DatasetFeed

        return DatasetFeed(self.run_context.config, history, self.__datasets)

    def make_model_factory(self) -> ModelFactory:
        """Return what builds the model and gives its starting weights by name. By default that calls `model`."""
        from nightrun.engine.tasks.model_factory import ModuleFactory

        return ModuleFactory(self)

    def score_as_reference(self, model: Any, batch: Any) -> Tensor:
        """Return a batch's scores in float64, for the feed's `reference_sets`. The model has its starting weights."""
        raise self._missing("score_as_reference(self, model, batch)")

    def make_evaluation_suite(self) -> EvaluationSuite | None:
        """Return what is scored beside the validation loss."""
        return None

    def flops_per_sample(self) -> float | None:
        """Return the operations of a sample's forward and backward pass, from which MFU is computed."""
        return None

    def usual_learning_rate(self) -> float | None:
        """Return a rate that is known to be safe. The guard goes down to it at once if it must lower the rate."""
        return None

    def chance_loss(self) -> float | None:
        """Return the loss of a blind guess, if the loss is a cross-entropy in nats. Otherwise the guard learns its
        scale from the run."""
        return None

    @cached_property
    def __datasets(self) -> Datasets:
        from nightrun.engine.tasks.datasets import Datasets

        return Datasets(self)

    def _missing(self, method: str) -> Exception:
        from nightrun.errors import TaskError

        return TaskError(f"The task {type(self).__name__} has no `{method}`. Add it; docs/tasks.md has an example.")


def overrides(task: Task, method: str, base: type[Task] = Task) -> bool:
    """Return whether the task has its own version of one of the base class's methods."""
    return getattr(getattr(task, method), "__func__", None) is not getattr(base, method)
