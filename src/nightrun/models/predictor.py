"""What generation and evaluation need from a network, whether it is ours or transformers'."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from torch import Tensor, nn

from nightrun.models.branches import Branches, DecoderBranches
from nightrun.models.loading.end_tokens import stop_ids_of
from nightrun.models.readers import DecoderReader, Reader

if TYPE_CHECKING:
    from nightrun.models.decoder import Decoder


class Predictor(Protocol):
    """A trained model, as generation and evaluation use it."""

    @property
    def module(self) -> nn.Module: ...

    vocab_size: int
    max_length: int | None
    """The most tokens that the model accepts."""
    window: int | None
    """The longest context in which it predicts well. A model with no `max_length` may still have one."""
    trained_length: int | None
    """The length of the sequences that it was trained on, if that is known."""
    reach: int | None
    """The most tokens that `branches` reads at once in a trunk and a tree. Past it, it reads a text at a time."""
    stop_ids: list[int]
    """Tokens that end a text, beside the tokenizer's end token."""

    def logits(self, input_ids: Tensor) -> Tensor: ...

    def reader(self, pads: Sequence[int], capacity: int) -> Reader:
        """Returns a reader for rows that start with so many pads, and will have about `capacity` tokens."""

    def takes_pads(self, length: int) -> bool:
        """Whether padded rows of this length give what each gives alone."""

    def branches(self, trunk: Sequence[int]) -> Branches: ...


class DecoderPredictor:
    """Predicts with one of nightrun's own models."""

    def __init__(self, module: "Decoder") -> None:
        self.module = module
        self.vocab_size, self.max_length, self.window = (
            module.spec.vocab_size,
            module.spec.max_length,
            module.spec.window(),
        )
        self.trained_length: int | None = module.spec.seq_len
        self.reach: int | None = None
        self.stop_ids = stop_ids_of(module)

    def logits(self, input_ids: Tensor) -> Tensor:
        return self.module(input_ids)

    def reader(self, pads: Sequence[int], capacity: int) -> Reader:
        return DecoderReader(self.module, pads, capacity)

    def takes_pads(self, length: int) -> bool:
        return length <= (self.window or length)

    def branches(self, trunk: Sequence[int]) -> Branches:
        return DecoderBranches(self.module, trunk)
