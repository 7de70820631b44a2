"""A step is a fixed list of microbatches, decided only by the config and the history of settings."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from nightrun.config import SettledConfig
from nightrun.store.history import SettingsHistory
from nightrun.store.run.reference_table import ReferenceTable

T = TypeVar("T")

_MOST_DESCRIBED = 10_000
_MOST_NAMED = 16


class Microbatch(NamedTuple):
    first_sample: int
    size: int
    seed: int  # seeds its dropout and its augmentation


@dataclass(frozen=True)
class Microbatches:
    """The microbatches of one step. Each is made when it is asked for, as a worker needs only a few of thousands."""

    run_seed: int
    step: int
    first_sample: int
    batch_size: int
    size: int

    def __len__(self) -> int:
        return -(-self.batch_size // self.size)

    def __getitem__(self, index: int) -> Microbatch:
        index = range(len(self))[index]
        offset, seed = index * self.size, seed_for(self.run_seed, self.step, index)
        return Microbatch(self.first_sample + offset, min(self.size, self.batch_size - offset), seed)

    def __iter__(self) -> Iterator[Microbatch]:
        return map(self.__getitem__, range(len(self)))


class ValidationSet(NamedTuple):
    samples: int
    digest: str
    is_whole: bool = True  # otherwise it is a source's held-out tail, which an evaluation may thin out


class ReferenceSet(NamedTuple):
    """Samples whose loss needs the starting model's scores, in batches that are the same on any number of workers."""

    name: str
    table: ReferenceTable
    batches: int  # how many of them the run needs
    places: Callable[[int], NDArray[np.int64]]  # where a batch's scores go in the table
    read: Callable[[int], Any]


class DataShift(NamedTuple):
    """How later data differs from earlier data."""

    nats: float = 0.0  # how much worse a simple model scores one stretch if it learns from the other
    is_junk: bool = False  # the later data holds nothing to learn


class Feed(ABC):
    """A task's data by sample number. Numbers run on through the epochs, and reading one is a pure function."""

    tokens_per_sample: int | None = None
    is_shuffled = True
    least_reference_count = 2048
    """The guard measures harm on batches that count about so much in all. With less, chance alone looks like harm."""
    epoch_samples: int | None = None
    """The samples of one epoch, if they are what a run's dataset is recognised by."""

    def __init__(self, config: SettledConfig, history: SettingsHistory) -> None:
        self.history, self.batch_size = history, config.train.batch_size
        self._seed = config.seed

    @abstractmethod
    def read(self, first: int, count: int) -> Any:
        """Return the batch of these samples, on the CPU."""

    @abstractmethod
    def locate(self, sample: int) -> tuple[str, int]:
        """Return a sample's source and its index there."""

    def validation_sets(self) -> dict[str, ValidationSet]:
        return {}

    def read_validation(self, name: str, first: int, count: int) -> Any:
        raise KeyError(name)

    def reference_sets(self, last_step: int) -> list[ReferenceSet]:
        """Return what `Task.score_as_reference` must have scored before the steps up to `last_step` can be read."""
        return []

    def look_ahead(self, step: int) -> None:  # noqa: B027
        """Start fetching what this step and the next ones will read."""

    def idle_batch(self) -> Any:
        """Return any batch, for a rank that must take part in a sharded pass and has no work of its own."""
        return self.read(0, self.microbatches(1)[0].size)

    def shift(self, earlier_steps: Sequence[int], later_steps: Sequence[int]) -> DataShift:
        """Compare the data of some steps with that of others, for the guard. By default they count as alike."""
        return DataShift()

    @property
    def count_per_step(self) -> int:
        """The expected sum of a step's `Loss.count`. Gradients are divided by it until the true one is known."""
        return self.batch_size * (self.tokens_per_sample or 1)

    def first_sample(self, step: int) -> int:
        return (self.history.batch_of(step) - 1) * self.batch_size

    def microbatches(self, step: int) -> Microbatches:
        """Return the microbatches of a step, counted from 1."""
        size, first = self.history.settings_after(step - 1).microbatch_size, self.first_sample(step)
        return Microbatches(self._seed, step, first, self.batch_size, size)

    def describe(self, first_batch: int, batches: int) -> tuple[str, ...]:
        """Name the samples of these batches, by source, for the logbook."""
        first, count = (first_batch - 1) * self.batch_size, batches * self.batch_size
        samples: dict[str, list[int]] = {}
        for source, index in map(self.locate, range(first, first + min(count, _MOST_DESCRIBED))):
            samples.setdefault(source, []).append(index)
        lines = [f"{source}: {_name_samples(indices)}" for source, indices in sorted(samples.items())[:_MOST_NAMED]]
        return (*lines, f"and {count - _MOST_DESCRIBED:,} more") if count > _MOST_DESCRIBED else tuple(lines)


def seed_for(*key: object) -> int:
    """Return a 64-bit seed that depends only on the key's parts."""
    return xxhash.xxh3_64_intdigest(" ".join(map(str, key)).encode())


def spread(items: Sequence[T], most: int) -> list[T]:
    """Return at most so many of the items, evenly spaced."""
    count = min(len(items), most)
    return [items[place * len(items) // count] for place in range(count)]


def _name_samples(indices: list[int]) -> str:
    if len(indices) > 2 and indices == list(range(indices[0], indices[-1] + 1)):
        return f"samples {indices[0]} to {indices[-1]}"
    more = f" and {len(indices) - _MOST_NAMED:,} more" if len(indices) > _MOST_NAMED else ""
    return f"samples {', '.join(map(str, indices[:_MOST_NAMED]))}{more}"
