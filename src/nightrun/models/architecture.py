"""What nightrun knows of one family of language models. This module and each family's `spec` import no torch."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

if TYPE_CHECKING:
    from nightrun.models.decoder import Decoder
    from nightrun.models.formats import Formats

Keys = dict[str, Any]


@dataclass(frozen=True)
class Spec(ABC):
    """Everything but the weights that is needed to rebuild a model, and the counts that follow from it.

    The fields mean what the config's `model` keys mean, and survive a trip through JSON.
    """

    architecture: ClassVar[str]

    vocab_size: int
    d_model: int
    n_layers: int
    n_heads: int
    dropout: float = 0.0
    attention: Literal["fused", "reference"] = "fused"
    seq_len: int = 2048
    """The length that the model was trained at."""
    max_length: int | None = None
    """The most tokens that the model accepts, if the checkpoint that it came from names a limit."""

    @abstractmethod
    def block_matrices(self) -> list[tuple[int, int]]:
        """Returns the outputs and inputs of each matrix in one block."""

    @abstractmethod
    def block_norm_parameters(self) -> int: ...

    @abstractmethod
    def block_activations(self) -> int:
        """Returns the values that a block keeps for the backward pass, for each token."""

    def frozen_block_activations(self) -> int:
        """Returns the part of those that a block keeps even if its weights get no gradient."""
        inputs = 2 * self.d_model + self.block_matrices()[-1][1]  # of the first products and of the last
        return self.block_activations() - inputs

    def attention_width(self) -> int:
        """Returns the width of all query heads together."""
        return self.d_model

    def lookup_parameters(self) -> int:
        """Returns the parameters that no product uses: those of an embedding that is not also the head."""
        return 0

    def vocabulary_parameters(self) -> int:
        return self.vocab_size * self.d_model + self.lookup_parameters()

    def parameters(self) -> int:
        block = sum(outputs * inputs for outputs, inputs in self.block_matrices()) + self.block_norm_parameters()
        return self.vocabulary_parameters() + self.n_layers * block + self.d_model

    def window(self) -> int | None:
        """Returns the longest context in which the model predicts well, or None if any length works."""
        return None

    def declared_length(self) -> int:
        """Returns the longest text that other tools are told of. They need one even if any length works."""
        return self.max_length or self.window() or max(8192, 2 * self.seq_len)

    def trained_at(self, seq_len: int) -> Self:
        """Returns the spec after further training at this length."""
        return replace(self, seq_len=seq_len)

    def as_json(self) -> Keys:
        return {"architecture": self.architecture, **asdict(self)}


class Preset(NamedTuple):
    """A named size, with the sequence length and the batch that suit it."""

    d_model: int
    n_layers: int
    n_heads: int
    seq_len: int
    batch_size: int
    keys: Mapping[str, Any] = {}
    """Values of the architecture's own keys. One that follows the width or the heads is dropped if those change."""


class Architecture(ABC):
    """One family of language models. `registry.py` lists them, and docs/architectures.md says how to add one."""

    name: ClassVar[str]
    """The value of `model.architecture`, which is also transformers' `model_type`."""
    title: ClassVar[str]
    spec_type: ClassVar[type[Spec]]
    keys: ClassVar[tuple[str, ...]]
    """The keys under `model` that shape it, beside the width, the layers and the heads."""
    presets: ClassVar[Mapping[str, Preset]]
    """From the smallest, which is the default, to the largest."""
    vocabulary_multiple: ClassVar[int] = 1
    """A new model's vocabulary is padded to a multiple of this."""
    longest_tuning_default: ClassVar[int | None] = None
    """Fine-tuning defaults to the length that the model was trained at, but to no more than this."""

    def complete(self, keys: Keys) -> Keys:
        """Returns the values of those of its keys that are open in `keys`. Raises `ValueError` if they do not fit."""
        return {}

    def narrowed(self, spec: Any, n_heads: int, head_width: int) -> Keys:
        """Returns the keys of a model with the proportions of `spec` and about these heads, for a scaling ladder."""
        return {"d_model": n_heads * head_width, "n_heads": n_heads}

    @abstractmethod
    def default_optimizer(self, d_model: int, tokens_per_step: int) -> str:
        """Returns the `optimizer.name` of a new model."""

    @abstractmethod
    def learning_rate(self, d_model: int, optimizer: str) -> float:
        """Returns the peak rate for a new model."""

    def recipe(self, d_model: int) -> Keys:
        """Returns the other `optimizer` keys whose default differs for a new model of this family."""
        return {}

    @abstractmethod
    def model_type(self) -> "type[Decoder]":
        """Imports and returns the module's class."""

    @abstractmethod
    def formats(self) -> "Formats":
        """Imports and returns the translation to and from transformers and GGUF."""

    @property
    def smallest_preset(self) -> Preset:
        return next(iter(self.presets.values()))

    def preset_near(self, d_model: int) -> Preset:
        return min(self.presets.values(), key=lambda preset: max(preset.d_model / d_model, d_model / preset.d_model))
