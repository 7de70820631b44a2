"""The options of `nightrun eval` for programming tasks."""

import math
from contextlib import suppress
from dataclasses import dataclass, field

from pydantic import ByteSize, TypeAdapter, ValidationError

from nightrun.errors import InputError
from nightrun.evals.programs.sandbox.launch import Limits

_SAMPLING_TEMPERATURE = 0.8
_LEAST_MEMORY, _MOST_MEMORY = 64 * 2**20, 2**50


def limits_of(seconds: float, memory: str, processes: int) -> Limits:
    if not 0 < seconds < math.inf:
        raise InputError(f"--code-seconds is {seconds}. Make it a positive number.")
    with suppress(ValidationError):
        if _LEAST_MEMORY <= (size := TypeAdapter(ByteSize).validate_python(memory)) <= _MOST_MEMORY:
            return Limits(seconds, int(size), processes)
    raise InputError(f"--code-memory is {memory!r}. Write it like `512MiB` or `4GiB`, and make it at least 64MiB.")


@dataclass(frozen=True)
class CodeOptions:
    """Whether generated code may run, how it is sampled, and its limits."""

    run: bool = False
    samples: int = 1
    temperature: float | None = None
    limits: Limits = field(default_factory=Limits)

    def __post_init__(self) -> None:
        if not 0 <= self.chosen_temperature < math.inf:
            raise InputError(f"--code-temperature is {self.temperature}. Make it 0 (greedy) or a positive number.")
        if self.samples > 1 and not self.chosen_temperature:
            raise InputError("At temperature 0 all samples are the same. Raise --code-temperature, or take one sample.")

    @property
    def chosen_temperature(self) -> float:
        if self.temperature is None:
            return _SAMPLING_TEMPERATURE if self.samples > 1 else 0.0
        return self.temperature
