"""Generation and evaluation for a task's own language model, of which only `logits = model(ids)` is known."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nightrun.models.branches import Tree
from nightrun.models.interface import CausalLM
from nightrun.models.predictor import Predictor


def predictor_for(model: nn.Module, vocab_size: int, trained_length: int) -> Predictor:
    return model.predictor() if isinstance(model, CausalLM) else PlainPredictor(model, vocab_size, trained_length)


class PlainPredictor:
    """It has no cache, so each new token reads the text again, or as much of its end as the model was trained on."""

    def __init__(self, module: nn.Module, vocab_size: int, trained_length: int) -> None:
        self.module, self.vocab_size, self._length = module, vocab_size, trained_length
        self.max_length: int | None = None
        self.window: int | None = None  # it cuts a text to its trained length itself
        self.trained_length: int | None = trained_length
        self.reach: int | None = None
        self.stop_ids: list[int] = []

    def logits(self, input_ids: Tensor) -> Tensor:
        output = self.module(input_ids.to(next(self.module.parameters()).device))
        return getattr(output, "logits", output)

    def last_logits(self, ids: Sequence[int], count: int) -> Tensor:
        """Returns the logits after each of the last `count` tokens. A text that is cut gives only those of the last."""
        return self.logits(torch.tensor([ids[-self._length :]]))[0, -(count if len(ids) <= self._length else 1) :]

    def reader(self, pads: Sequence[int], capacity: int) -> "_Reader":
        return _Reader(self, pads)

    def takes_pads(self, length: int) -> bool:
        return True

    def branches(self, trunk: Sequence[int]) -> "_Branches":
        return _Branches(self, trunk)


class _Reader:
    def __init__(self, predictor: PlainPredictor, pads: Sequence[int]) -> None:
        self._predictor, self._pads = predictor, pads
        self._rows: list[list[int]] = [[] for _ in pads]

    def read(self, ids: Tensor) -> Tensor:
        self._rows = [row + new for row, new in zip(self._rows, ids.tolist(), strict=True)]
        texts = (row[pad:] for row, pad in zip(self._rows, self._pads, strict=True))
        return torch.cat([self._predictor.last_logits(text, 1) for text in texts])

    def keep(self, length: int) -> int:
        self._rows = [row[:length] for row in self._rows]
        return len(self._rows[0])


class _Branches:
    def __init__(self, predictor: PlainPredictor, trunk: Sequence[int]) -> None:
        self._predictor, self._trunk = predictor, list(trunk)

    def logits(self, tree: Tree, first: int, wanted: Sequence[int]) -> Tensor:
        left, found = set(wanted), dict[int, Tensor]()
        for node in sorted(wanted, key=tree.depths.__getitem__, reverse=True):
            if node in left:  # one pass serves the nodes above it too
                path = tree.path(node)
                logits = self._predictor.last_logits(self._trunk + [tree.tokens[each] for each in path], len(path))
                for each, row in zip(path[-len(logits) :], logits, strict=True):
                    if each in left:
                        left.remove(each)
                        found[each] = row.clone()
        return torch.stack([found[node] for node in wanted])
