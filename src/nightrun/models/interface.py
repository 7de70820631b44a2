"""The interface that training uses for every language model, whether it is nightrun's own or transformers'."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from nightrun.models.layers.likelihood import Likelihoods
from nightrun.models.layers.loss import LossSum

if TYPE_CHECKING:
    from nightrun.models.predictor import Predictor


class CausalLM(nn.Module, ABC):
    """A language model that can be trained. `model(input_ids, documents=...)` gives its logits."""

    @abstractmethod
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
        """Returns the summed cross-entropy. `targets[b, t]` is the token that follows `inputs[b, t]`, or `IGNORED`.

        `documents` has an integer for each token, and tokens attend only to equal ones. `pad_id` is the token that
        fills the end of a row, which a model's own loss terms leave out. `sparse_targets` says that the data
        ignores many targets, as chat data does.
        """

    @abstractmethod
    def log_likelihoods(
        self, inputs: Tensor, targets: Tensor, documents: Tensor | None = None, *, pad_id: int | None = None
    ) -> Likelihoods:
        """Returns the log-likelihood of each target that is not ignored. The arguments are those of `loss`."""

    @abstractmethod
    def blocks(self) -> list[nn.Module]:
        """Returns the layers that are sharded one at a time, and whose matrices Muon updates."""

    @abstractmethod
    def base_network(self) -> nn.Module:
        """Returns the module whose names the pinned weights and LoRA's adapters have."""

    @abstractmethod
    def predictor(self) -> "Predictor":
        """Returns the same weights behind the interface of generation and evaluation."""

    @abstractmethod
    def set_training_options(self, *, recompute: bool, compile: bool) -> None:
        """With `recompute`, a block keeps only its input for the backward pass. That changes no bit; `compile` does."""

    @abstractmethod
    def saved_spec(self) -> dict[str, Any]:
        """Returns the JSON that a checkpoint stores as `spec`. It is empty if the pinned model describes this one."""
