"""Chat data is a stream of tokens like any other, with two flag bits above each id. This reads and displays them."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nightrun.data.tokenizers.loading import MAX_VOCABULARY
from nightrun.data.tokenizers.tokenizer import Ids, Tokenizer

TRAINED = np.uint32(1 << 31)  # the model learns to write this token
LAST = np.uint32(1 << 30)  # the last token of its example
IGNORED = -100  # the target of a position that has no loss


def bare(marked: Ids) -> Ids:
    """Return the ids without their flags."""
    return marked & np.uint32(MAX_VOCABULARY - 1)


def labels(marked: Ids) -> NDArray[np.int64]:
    """Return the ids, with `IGNORED` for those that are not trained on."""
    return np.where(marked & TRAINED, bare(marked).astype(np.int64), IGNORED)


def show_example(marked: Ids, tokenizer: Tokenizer, *, ids: bool) -> dict[str, Any]:
    if ids:
        return {"tokens": bare(marked).tolist(), "labels": labels(marked).tolist()}
    return {"text": tokenizer.decode(bare(marked).tolist()), "trained": _trained(labels(marked), tokenizer)}


def show_pairs(examples: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Join each two shown examples of preference data."""
    each = iter(examples)
    return ({"chosen": chosen, "rejected": rejected} for chosen, rejected in zip(each, each, strict=True))


def show_sample(
    inputs: NDArray[np.int64], targets: NDArray[np.int64], lengths: list[int] | None, tokenizer: Tokenizer
) -> dict[str, Any]:
    """Describe a sample for `data peek`. For chat data, `lengths` has the length of each of its examples."""
    if lengths is None:
        return {"text": tokenizer.decode(inputs.tolist())}
    return {
        "text": tokenizer.decode(inputs[: sum(lengths)].tolist()),
        "trained": _trained(targets, tokenizer),
        "examples": len(lengths),
        "padding": len(inputs) - sum(lengths),
    }


def _trained(targets: NDArray[np.int64], tokenizer: Tokenizer) -> list[str]:
    """Return the text of each run of targets that has a loss."""
    edges = np.flatnonzero(np.diff(targets != IGNORED, prepend=False, append=False))
    return [tokenizer.decode(targets[start:end].tolist()) for start, end in edges.reshape(-1, 2)]
