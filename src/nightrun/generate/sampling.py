"""The settings of generation, and the choice of each next token from the model's logits."""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar

import numpy as np
from numpy.typing import NDArray

from nightrun.errors import InputError, NightrunError

if TYPE_CHECKING:  # the supervisor checks settings too
    from torch import Tensor

Method = TypeVar("Method", bound=Callable[..., Any])

Floats = NDArray[np.float32]
_BLOCK = 256


class Options(TypedDict, total=False):
    """The keyword arguments of every method that writes text. `Settings` has their defaults."""

    max_new_tokens: int
    temperature: float
    top_k: int | None
    top_p: float | None
    repetition_penalty: float
    stop: str | Sequence[str] | None
    seed: int | None


@dataclass(frozen=True)
class Settings:
    """The options of generation, which are checked before any work is done."""

    max_new_tokens: int = 200
    temperature: float = 0.8
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float = 1.0
    stop: str | Sequence[str] | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        top_k, top_p, penalty, seed = self.top_k, self.top_p, self.repetition_penalty, self.seed
        if not is_whole(self.max_new_tokens) or self.max_new_tokens < 0:
            raise InputError(f"max_new_tokens must be a whole number from 0, not {self.max_new_tokens!r}.")
        if not _is_number(self.temperature) or not 0 <= self.temperature < math.inf:
            raise InputError(f"The temperature must be 0 (greedy) or a positive number, not {self.temperature!r}.")
        if top_k is not None and (not is_whole(top_k) or top_k < 1):
            raise InputError(f"top_k must be a whole number from 1, not {top_k!r}. Leave it out to keep every token.")
        if top_p is not None and (not _is_number(top_p) or not 0 < top_p <= 1):
            raise InputError(f"top_p must be above 0 and at most 1, not {top_p!r}. Leave it out to keep every token.")
        if not _is_number(penalty) or not 1e-6 <= penalty <= 1e6:
            raise InputError(f"repetition_penalty must be from 1e-6 to 1e6, not {penalty!r}. 1 is none; try 1.1.")
        if seed is not None and (not is_whole(seed) or not 0 <= seed < 2**63):
            raise InputError(f"The seed must be a whole number from 0 to 2**63 - 1, not {seed!r}.")
        if not isinstance(self.stop, Sequence | None) or not all(isinstance(s, str) and s for s in self.stop_strings):
            raise InputError(f"stop must be a string or a list of strings, none of them empty, not {self.stop!r}.")

    @property
    def stop_strings(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


def shows_options(method: Method) -> Method:
    """Spell out a method's `**options`, with their defaults, for `help` and `inspect.signature`."""
    signature = inspect.signature(method)
    own = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
    options = [each.replace(kind=each.KEYWORD_ONLY) for each in inspect.signature(Settings).parameters.values()]
    vars(method)["__signature__"] = signature.replace(parameters=own + options)
    return method


def is_whole(value: Any) -> bool:
    return isinstance(value, Integral)  # numpy's scalars count too


def _is_number(value: Any) -> bool:
    return isinstance(value, Real)


class Sampler:
    """Chooses the tokens of one text, with a random generator of its own. It uses numpy, whose calls cost less."""

    def __init__(self, settings: Settings, prompt: Iterable[int] = ()) -> None:
        self._settings = settings
        self._generator = np.random.default_rng(settings.seed)
        self._seen = set(prompt) if settings.repetition_penalty != 1 else set()
        self._penalised = np.array(list(self._seen), np.intp)

    def choose(self, logits: "Tensor | Floats") -> int:
        """Choose a token. As in transformers, the order is repetition penalty, temperature, top-k, top-p."""
        scores = logits if isinstance(logits, np.ndarray) else logits.float().numpy(force=True)
        penalty = float(self._settings.repetition_penalty)
        if penalty != 1:
            scores, repeated = scores.copy(), scores[self._penalised]
            scores[self._penalised] = np.where(repeated < 0, repeated * penalty, repeated / penalty)
        token = int(scores.argmax())
        if not math.isfinite(scores[token]):
            raise NightrunError("The model's logits are not finite, so its weights are damaged. Use an earlier copy.")
        if self._settings.temperature:
            token = self._draw(self._weights(scores, scores[token]))
        if penalty != 1 and token not in self._seen:
            self._seen.add(token)
            self._penalised = np.append(self._penalised, token)
        return token

    def _weights(self, scores: Floats, best: float) -> Floats:
        top_k, top_p = self._settings.top_k, self._settings.top_p
        temperature = min(max(float(self._settings.temperature), 1e-20), 1e20)  # within fp32
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((scores - best) / temperature)
        if top_k is not None and top_k < len(scores):
            weights *= scores >= np.partition(scores, -int(top_k))[-int(top_k)]
        if top_p is not None and top_p < 1:
            total = float(weights.sum(dtype=np.float64))
            # The tokens below this floor hold less than 1 - top_p together, so they need no sorting.
            likely = np.sort(weights[weights >= (1 - top_p) * total / len(weights)])[::-1]
            reached = int(likely.cumsum(dtype=np.float64).searchsorted(top_p * total))
            weights *= weights >= likely[min(reached, len(likely) - 1)]
        return weights

    def _draw(self, weights: Floats) -> int:
        """Draw a block of tokens and then a token in it, each by dividing the weights by exponential noise.

        One number looked up in the cumulative sum would be cheaper, but a batch's rounding moves every boundary in that
        sum, and would change the result far more often.
        """
        start = _BLOCK * self._draw_index(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)))
        return start + self._draw_index(weights[start : start + _BLOCK])

    def _draw_index(self, weights: Floats) -> int:
        return int((weights / self._generator.standard_exponential(len(weights))).argmax())
