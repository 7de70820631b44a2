"""Cuts documents into overlapping windows, so that each token is scored once."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nightrun.evals.packs import NO_TOKENS, Ints
from nightrun.evals.perplexity.passages import Passage


class Window(NamedTuple):
    """Tokens of which the model reads all but the last, and which of them are scored."""

    tokens: Ints
    scored: NDArray[np.bool_]


@dataclass(frozen=True)
class Windows:
    """A document's first window scores `length` tokens, and each later one the next `stride`, after all that fits."""

    length: int
    stride: int
    start_ids: tuple[int, ...] = ()  # every window keeps them, as some models predict very badly without

    def of(self, passages: Iterable[Passage]) -> Iterator[Window]:
        tokens, scored = NO_TOKENS, np.zeros(0, bool)
        done, head = 0, NO_TOKENS  # the tokens before `done` have been in a window
        for passage in passages:
            tokens, scored = np.concatenate([tokens, passage.tokens]), np.concatenate([scored, passage.scored])
            while done < len(tokens):
                end = done + min(self.stride, self.length - len(head)) if done else self.length + 1
                if end > len(tokens) and not passage.is_last:
                    break
                end = min(end, len(tokens))
                first = max(0, end - (self.length + 1 - len(head)))
                if scored[done:end].any():
                    marks = np.concatenate([np.zeros(len(head) + done - first, bool), scored[done:end]])
                    yield Window(np.concatenate([head, tokens[first:end]]), marks)
                if not done and tuple(tokens[: len(self.start_ids)]) == self.start_ids:
                    head = tokens[: min(len(self.start_ids), self.length - 1)]
                done = end
            if passage.is_last:
                tokens, scored, done, head = NO_TOKENS, scored[:0], 0, NO_TOKENS
            elif (used := done - self.length - 1) > 0:
                tokens, scored, done = tokens[used:], scored[used:], done - used
