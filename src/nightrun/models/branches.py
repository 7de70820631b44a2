"""Many texts that begin alike, read as a tree, so that each shared token is computed once."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nightrun.models.layers.cache import KVCache
from nightrun.models.layers.tree import TreeMask

if TYPE_CHECKING:
    from nightrun.models.decoder import Decoder

TRUNK = -1
"""The parent of a token that follows the trunk directly."""


class Tree:
    """Tokens, each after its parent, on top of a trunk that all of them share. It only grows."""

    def __init__(self, trunk_length: int) -> None:
        self.trunk_length = trunk_length
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.depths: list[int] = []  # from the trunk's end

    def __len__(self) -> int:
        return len(self.tokens)

    def grow(self, tokens: Sequence[int], parents: Sequence[int]) -> None:
        self.tokens += tokens
        self.parents += parents
        for parent in parents:
            self.depths.append(0 if parent == TRUNK else self.depths[parent] + 1)

    @property
    def is_one_text(self) -> bool:
        return self.depths[-1] == len(self) - 1

    def path(self, node: int) -> list[int]:
        nodes = []
        while node != TRUNK:
            nodes.append(node)
            node = self.parents[node]
        return nodes[::-1]

    def positions(self, device: torch.device) -> Tensor:
        """Returns the position of each token of the trunk and of the tree, in its own text."""
        depths = torch.tensor(self.depths) + self.trunk_length
        return torch.cat([torch.arange(self.trunk_length), depths]).to(device)

    def visible(self, first: int, device: torch.device) -> Tensor:
        """Marks each node's ancestors and itself, as [nodes from `first` on, trunk and nodes]."""
        rows = np.zeros((len(self) - first, self.trunk_length + len(self)), bool)
        rows[:, : self.trunk_length] = True
        own = rows[:, self.trunk_length :]
        for row, parent in enumerate(self.parents[first:]):
            if parent >= first:
                own[row] = own[parent - first]
            else:
                own[row, self.path(parent)] = True
            own[row, first + row] = True
        return torch.from_numpy(rows).to(device)


class Branches(Protocol):
    """A network that has read a trunk, and reads one tree after another on it. Use it without gradients."""

    def logits(self, tree: Tree, first: int, wanted: Sequence[int]) -> Tensor:
        """Reads the nodes from `first` on, 0 for a new tree, and gives the logits after each of the wanted ones."""


class DecoderBranches:
    """Reads trees with one of nightrun's own models, whose cache keeps the trunk."""

    def __init__(self, module: "Decoder", trunk: Sequence[int]) -> None:
        self._module, self._cache = module, KVCache(module.spec.n_layers)
        self._device = next(module.parameters()).device
        if trunk:
            module(torch.tensor([trunk], device=self._device), self._cache, logits=False)

    def logits(self, tree: Tree, first: int, wanted: Sequence[int]) -> Tensor:
        device = self._device
        self._cache.keep(tree.trunk_length + first)
        mask = None if tree.is_one_text else TreeMask(tree.visible(first, device), tree.positions(device))
        ids = torch.tensor([tree.tokens[first:]], device=device)
        hidden = self._module(ids, self._cache, tree=mask, logits=False)[0]
        return functional.linear(hidden[torch.tensor(wanted, device=device) - first], self._module.head_weight())
