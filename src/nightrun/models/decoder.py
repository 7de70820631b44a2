"""The pre-norm decoder that nightrun's own architectures share: the pass, the loss, dropout and recomputation."""

import hashlib
from abc import abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from nightrun.models.architecture import Architecture, Spec
from nightrun.models.interface import CausalLM
from nightrun.models.layers.basic import project
from nightrun.models.layers.cache import KVCache, LayerCache
from nightrun.models.layers.compiling import compiled, matrices_as_autocast
from nightrun.models.layers.documents import DocumentMask
from nightrun.models.layers.likelihood import Likelihoods, log_likelihoods
from nightrun.models.layers.loss import LossSum, head_cross_entropy
from nightrun.models.layers.tree import TreeMask
from nightrun.models.predictor import DecoderPredictor
from nightrun.models.registry import ARCHITECTURES

Mask = DocumentMask | TreeMask | None


def seeded_generator(seed: int, name: str) -> torch.Generator:
    """Returns a generator on the CPU that depends only on the seed and a weight's name."""
    return torch.Generator().manual_seed(int.from_bytes(hashlib.sha256(f"{seed}/{name}".encode()).digest()[:8]))


def _dropped(hidden: Tensor, rate: float) -> Tensor:
    return functional.dropout(hidden, rate) if rate else hidden  # In decoding, even a call that does nothing shows.


def _added(hidden: Tensor, branch: Tensor) -> Tensor:
    """Adds into the branch where that is possible, as its memory is still in the cache."""
    return branch.add_(hidden) if branch.dtype == hidden.dtype else hidden + branch


class Block(nn.Module):
    """Adds attention and then a feed-forward layer to the residual stream. Each normalises its own input."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.dropout = spec.dropout
        self.is_compiled = False

    @abstractmethod
    def attend(self, hidden: Tensor, cache: LayerCache | None, layout: Any) -> Tensor:
        """`layout` is what the model's `layout` returned for this pass."""

    @abstractmethod
    def feed_forward(self, hidden: Tensor) -> Tensor: ...

    def forward(self, hidden: Tensor, cache: LayerCache | None, layout: Any) -> Tensor:
        # Each shape is compiled anew, which pays only for training's microbatches.
        if self.is_compiled and torch.is_grad_enabled() and cache is None and hidden.shape[1] > 2:
            with matrices_as_autocast(self, hidden.device.type):
                return compiled(_computed)(self, hidden, layout)
        return self.compute(hidden, cache, layout)

    def compute(self, hidden: Tensor, cache: LayerCache | None, layout: Any) -> Tensor:
        rate = self.dropout if self.training else 0.0
        hidden = _added(hidden, _dropped(self.attend(hidden, cache, layout), rate))
        return _added(hidden, _dropped(self.feed_forward(hidden), rate))


def _computed(block: Block, hidden: Tensor, layout: Any) -> Tensor:
    """The block is an argument, so that all blocks share one graph."""
    return block.compute(hidden, None, layout)


class Decoder(CausalLM):
    """A model of one of nightrun's own architectures. Its weights are unset until `initialize` or `load_state_dict`."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        self.inherited: dict[str, dict[str, Any]] = {}
        """Special tokens and sampling settings of the checkpoint that it came from, by the file that held them."""
        self._recompute = self._compiles = False

    @abstractmethod
    def embedding(self) -> nn.Embedding: ...

    @abstractmethod
    def final_norm(self) -> nn.Module: ...

    @abstractmethod
    def head_weight(self) -> Tensor: ...

    @staticmethod
    @abstractmethod
    def starting_weight(spec: Any, seed: int, name: str, shape: torch.Size) -> Tensor:
        """Returns a whole fp32 tensor on the CPU, whatever device or shard it is meant for."""

    def layout(self, hidden: Tensor, cached: int, mask: Mask) -> Any:
        """Returns what the blocks of one pass share about the tokens' positions and which of them see which.

        Whatever is built once for a pass belongs here, as the first block would otherwise need a graph of its own.
        """
        return mask

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.spec.architecture]

    @classmethod
    def from_weights(cls, spec: Spec, weights: Mapping[str, Tensor]) -> Self:
        """Returns a model in evaluation mode that uses these tensors without a copy."""
        with torch.device("meta"):
            model = cls(spec)
        model.load_state_dict(weights, assign=True)
        return model.eval()

    @torch.no_grad()
    def initialize(self, seed: int) -> None:
        for name, parameter in self.named_parameters():
            parameter.copy_(self.starting_weight(self.spec, seed, name, parameter.shape))

    def forward(
        self,
        input_ids: Tensor,
        cache: KVCache | None = None,
        *,
        documents: Tensor | None = None,
        tree: TreeMask | None = None,
        last_only: bool = False,
        logits: bool = True,
        embedding_grad_scale: float = 1.0,
    ) -> Tensor:
        """Returns logits [batch, length, vocabulary] for ids [batch, length], which follow those already in `cache`.

        `documents` has an integer for each token, the cached ones included, and tokens attend only within their
        document. With `logits=False` the result is what the head would be given.
        """
        cached = cache.length if cache else 0
        if documents is not None and documents.shape != (shape := (len(input_ids), cached + input_ids.shape[1])):
            raise ValueError(f"documents needs an id for each of {shape} tokens, not {tuple(documents.shape)}")
        hidden = self.embedding()(input_ids)
        if embedding_grad_scale != 1 and hidden.requires_grad:
            hidden.register_hook(lambda gradient: gradient * embedding_grad_scale)
        hidden = _dropped(hidden, self.spec.dropout if self.training else 0.0)
        layout = self.layout(hidden, cached, tree if documents is None else DocumentMask(documents))
        for index, block in enumerate(self.blocks()):
            if self._recompute and torch.is_grad_enabled():
                hidden = checkpoint(block, hidden, None, layout, use_reentrant=False)
            else:
                hidden = block(hidden, cache.layers[index] if cache else None, layout)
        hidden = self.final_norm()(hidden[:, -1:] if last_only else hidden)
        return project(hidden, self.head_weight()) if logits else hidden

    def loss(
        self,
        inputs: Tensor,
        targets: Tensor,
        documents: Tensor | None = None,
        *,
        z_loss: float = 0.0,
        embedding_grad_scale: float = 1.0,
        pad_id: int | None = None,
        sparse_targets: bool = False,
    ) -> LossSum:
        hidden = self(inputs, documents=documents, logits=False, embedding_grad_scale=embedding_grad_scale)
        options = {"sparse_targets": sparse_targets, "compiles": self._compiles}
        return head_cross_entropy(hidden.flatten(0, 1), self.head_weight(), targets.flatten(), z_loss, **options)

    def log_likelihoods(
        self, inputs: Tensor, targets: Tensor, documents: Tensor | None = None, *, pad_id: int | None = None
    ) -> Likelihoods:
        hidden = self(inputs, documents=documents, logits=False).flatten(0, 1)
        return log_likelihoods(hidden, partial(project, weight=self.head_weight()), targets.flatten())

    def base_network(self) -> nn.Module:
        return self

    def predictor(self) -> DecoderPredictor:
        return DecoderPredictor(self)

    def set_training_options(self, *, recompute: bool, compile: bool) -> None:
        self._recompute, self._compiles = recompute, compile
        block: Any
        for block in self.blocks():
            block.is_compiled = compile

    def saved_spec(self) -> dict[str, Any]:
        return self.spec.as_json()


def decoder_type(spec: Spec) -> type[Decoder]:
    return ARCHITECTURES[spec.architecture].model_type()
