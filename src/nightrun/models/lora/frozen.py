"""`model.lora.base`: which frozen weights are rounded, and to what. Training packs them, and readers round alike."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nightrun.models.decoder import Decoder
from nightrun.models.lora import packing
from nightrun.models.lora.frozen_layers import Packed, hold_packed, is_conv1d

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d)


class FrozenWeight(NamedTuple):
    """A weight that is held in less than fp32."""

    owners: list[tuple[nn.Module, str]]
    """The layers that have it, and its name in each. A tied weight has several."""
    packed: Packed
    is_vocabulary: bool
    """Whether it is an embedding or the head."""

    def values(self) -> Tensor:
        return getattr(*self.owners[0])

    def hold(self) -> nn.Parameter:
        """Packs it in place, and returns the new parameter. One on the meta device stays there."""
        if self.values().is_meta:
            count = packing.word_count(math.prod(self.packed.shape), self.packed.form)
            words = torch.empty(count, dtype=torch.int32, device="meta")
        else:
            words = self.packed.pack(self.values())
        parameter = nn.Parameter(words, requires_grad=False)
        for layer, name in self.owners:
            hold_packed(layer, name, self.packed, parameter)
        return parameter

    def round(self) -> None:
        """Replaces it by a plain weight in fp32, with the values that it would have packed."""
        rounded = self.packed.unpack(self.packed.pack(self.values()), torch.float32).contiguous()
        parameter = nn.Parameter(rounded, self.values().requires_grad)
        for layer, name in self.owners:
            setattr(layer, name, parameter)


def _head_of(network: Any) -> nn.Module | None:
    return getattr(network, "lm_head", None) if isinstance(network, Decoder) else network.get_output_embeddings()


def linear_layers(network: nn.Module) -> dict[str, Any]:
    """Returns the layers that LoRA can adapt. The head and experts' routers are often read without being called."""
    head = _head_of(network)
    return {
        name: layer
        for name, layer in network.named_modules()
        if is_conv1d(layer)
        or (isinstance(layer, nn.Linear) and layer is not head and not name.endswith((".gate", ".router")))
    }


def frozen_weights(network: nn.Module, base: str) -> list[FrozenWeight]:
    """Linear layers and stacked experts take `base`, and embeddings and the head bf16. The small rest stays in fp32."""
    if base == "fp32":
        return []
    linears = {layer for name, layer in linear_layers(network).items() if ".lora_" not in name}
    head, owners = _head_of(network), dict[nn.Parameter, list[tuple[nn.Module, str]]]()
    for layer in network.modules():
        for name, weight in layer.named_parameters(recurse=False):
            owners.setdefault(weight, []).append((layer, name))
    found = []
    for weight, places in owners.items():
        layer, name = places[0]
        is_vocabulary = any(
            own == "weight" and (isinstance(each, nn.Embedding) or each is head) for each, own in places
        )
        is_stack = weight.ndim == 3 and min(weight.shape) > 1 and not isinstance(layer, _CONVOLUTIONS)
        if weight.numel() and (is_vocabulary or is_stack or (layer in linears and name == "weight")):
            packed = Packed("bf16" if is_vocabulary else base, tuple(weight.shape), is_conv1d(layer))
            found.append(FrozenWeight(places, packed, is_vocabulary))
    return found


def round_base(network: nn.Module, base: str) -> None:
    """Gives a model in fp32 the weights that a run with this `model.lora.base` trains its adapters on."""
    for weight in frozen_weights(network, base):
        weight.round()
