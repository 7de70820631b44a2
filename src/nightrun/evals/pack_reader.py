"""Reads packs with a model, and scores their tokens."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from nightrun.evals.packs import Pack
from nightrun.models.branches import Branches, Tree
from nightrun.models.predictor import Predictor

_MOST_LOGITS = 2**27  # at a time. Those of one long text could fill any memory.


class PackReader:
    """Keeps what the model made of the last pack's trunk, which the next pack often shares."""

    def __init__(self, predictor: Predictor, pause: Callable[[], None]) -> None:
        self._predictor, self._pause = predictor, pause
        self._trunk: list[int] = []
        self._branches: Branches | None = None

    def _on_trunk(self, pack: Pack) -> tuple[Branches, Tree]:
        if self._branches is None or self._trunk != pack.trunk.tolist():
            self._trunk = pack.trunk.tolist()
            self._branches = self._predictor.branches(self._trunk)
        return self._branches, Tree(len(pack.trunk))

    def open(self, pack: Pack) -> tuple[Branches, Tree]:
        """Return the model after the pack's trunk, and the pack's tree, which it has yet to read."""
        branches, tree = self._on_trunk(pack)
        tree.grow(pack.tokens.tolist(), pack.parents.tolist())
        return branches, tree

    def score(self, pack: Pack) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """Return each target's log-likelihood, and whether the model would have chosen another token."""
        branches, tree = self._on_trunk(pack)
        nodes, rows = np.unique(pack.nodes, return_inverse=True)
        scores, misses = np.zeros(len(rows)), np.zeros(len(rows), bool)
        reach, step = self._predictor.reach, max(1, _MOST_LOGITS // self._predictor.vocab_size)
        if reach and len(pack.trunk) + len(pack.tokens) > reach:  # the model cannot go on from an earlier part
            step = len(nodes)
        for begin in range(0, len(nodes), step):
            wanted, first = nodes[begin : begin + step].tolist(), len(tree)
            tree.grow(pack.tokens[first : wanted[-1] + 1].tolist(), pack.parents[first : wanted[-1] + 1].tolist())
            logits = branches.logits(tree, first, wanted).float()
            # In fp32, as the harness takes it. A more exact sum differs from its scores by 1e-5 a token.
            torch.log_softmax(logits, 1, out=logits)
            part = (rows >= begin) & (rows < begin + step)
            places, targets = torch.from_numpy(np.stack([rows[part] - begin, pack.targets[part]])).to(logits.device)
            scores[part] = logits[places, targets].cpu().numpy()
            misses[part] = (logits.argmax(1)[places] != targets).cpu().numpy()
            self._pause()
        return scores, misses
