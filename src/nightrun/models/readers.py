"""Feeds a batch of texts to a model for generation, with a cache so that each token is computed once."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from nightrun.models.layers.basic import project
from nightrun.models.layers.cache import KVCache

if TYPE_CHECKING:
    from nightrun.models.decoder import Decoder

CHUNK_TOKENS = 2048
"""A prompt is read this many tokens at a time, over all rows, which bounds the activations."""


class Reader(Protocol):
    """Reads a batch of texts whose rows are padded on the left. Use it in inference mode."""

    def read(self, ids: Tensor) -> Tensor:
        """Takes the new ids [rows, length], from any device, and gives the next token's logits [rows, vocabulary]."""

    def keep(self, length: int) -> int:
        """Forgets all but the first `length` tokens, or more if it must. Gives the number that it still has."""


def unpadded(pads: Tensor, length: int) -> Tensor:
    """Returns [rows, length], with 0 for a pad and 1 for a token."""
    return (torch.arange(length, device=pads.device) >= pads[:, None]).long()


class DecoderReader:
    """Reads with one of nightrun's own models.

    Rotary positions fail past the length that they were trained at. A text that outgrows the model's window loses its
    start, half a window at a time, and the rest is read again.
    """

    def __init__(self, module: "Decoder", pads: Sequence[int], capacity: int) -> None:
        self._module, self._window = module, module.spec.window()
        self._cache = KVCache(module.spec.n_layers, min(capacity, self._window or capacity))
        self._device = next(module.parameters()).device
        self._pads = torch.tensor(pads, device=self._device) if any(pads) else None
        self._ids = torch.zeros(len(pads), 0, dtype=torch.long, device=self._device)
        self._dropped = 0  # tokens before the first one in the cache

    def read(self, ids: Tensor) -> Tensor:
        ids, size = ids.to(self._device), max(1, CHUNK_TOKENS // len(ids))
        if self._window:
            self._ids = torch.cat([self._ids, ids], dim=1)
            stride, excess = max(1, self._window // 2), max(0, self._ids.shape[1] - self._window)
            if (dropped := -(-excess // stride) * stride) != self._dropped:
                self._dropped, ids = dropped, self._ids[:, dropped:]
                self._cache.keep(0)
        for chunk in ids.split(size, dim=1) if ids.shape[1] > size else [ids]:
            # The pads are a document of their own, so they neither shift positions nor get attention.
            length = self._cache.length + chunk.shape[1]
            documents = None if self._pads is None else unpadded(self._pads - self._dropped, length)
            hidden = self._module(chunk, self._cache, documents=documents, last_only=True, logits=False)
        return project(hidden[:, 0], self._module.head_weight())

    def keep(self, length: int) -> int:
        self._cache.keep(max(0, length - self._dropped))
        if not self._cache.length:
            self._dropped = 0
        self._ids = self._ids[:, : (kept := self._dropped + self._cache.length)]
        return kept
