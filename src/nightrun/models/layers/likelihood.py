"""Each target's log-likelihood, for losses that weight the targets only once they are all known."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from nightrun.models.layers.fused_loss import CHUNK_ROWS
from nightrun.models.layers.loss import CPU_CHUNK_ROWS, IGNORED


class Likelihoods(NamedTuple):
    """What a model says of the targets that are not ignored."""

    places: Tensor
    """Where each stands among all the targets, flattened."""
    logarithms: Tensor
    largest_logit: Tensor
    penalty: Tensor | None = None
    """A term of the model's own, to be added to the mean loss in training."""


def log_likelihoods(hidden: Tensor, head: Callable[[Tensor], Tensor], targets: Tensor) -> Likelihoods:
    """Apply `head` to `hidden` [tokens, width] a chunk at a time, so that all the logits never exist at once.

    The backward pass computes each chunk again, but for the last, which it reaches first.
    """
    places = (targets != IGNORED).nonzero()[:, 0]

    def of_chunk(rows: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        logits = head(rows).to(torch.promote_types(rows.dtype, torch.float32))
        return -functional.cross_entropy(logits, wanted, reduction="none"), logits.detach().max()

    size = CHUNK_ROWS if hidden.is_cuda else CPU_CHUNK_ROWS
    *earlier, last = zip(hidden.index_select(0, places).split(size), targets[places].split(size), strict=True)
    results = [checkpoint(of_chunk, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in earlier]
    logarithms, largest = zip(*results, of_chunk(*last), strict=True)
    return Likelihoods(places, torch.cat(logarithms), torch.stack(largest).max())
