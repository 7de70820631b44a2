"""Layers that hold their frozen weights packed, and unpack one only for as long as it is used.

A layer keeps its class as a parent, and `layer.weight` still gives the values, so a model's own code needs no change.
"""

from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from nightrun.kernels import products
from nightrun.models.layers.basic import Embedding, Linear
from nightrun.models.lora import packing


class Packed(NamedTuple):
    """How one weight is packed."""

    form: str
    shape: tuple[int, ...]
    transposed: bool = False
    """Whether it is packed as its transpose. bitsandbytes makes a `Conv1D` a `Linear` before it cuts the blocks."""

    @property
    def packed_shape(self) -> tuple[int, ...]:
        return self.shape[::-1] if self.transposed else self.shape

    def pack(self, weight: Tensor) -> Tensor:
        return packing.pack(weight.T if self.transposed else weight, self.form)

    def unpack(self, words: Tensor, dtype: torch.dtype) -> Tensor:
        weight = packing.unpack(words, self.form, self.packed_shape, dtype)
        return weight.T if self.transposed else weight


def is_conv1d(layer: nn.Module) -> bool:
    """Whether it is GPT-2's transposed `Linear`."""
    return type(layer).__name__ == "Conv1D"


def hold_packed(layer: Any, name: str, packed: Packed, words: nn.Parameter) -> None:
    """Replaces the layer's parameter `name` by `words`, which it then has as `name_packed`."""
    before = vars(layer).get("packed", {})
    own_class = type(layer).__bases__[1] if before else type(layer)
    del layer._parameters[name]
    layer.register_parameter(f"{name}_packed", words)
    layer.packed, layer._in_use = before | {name: packed}, {}
    layer.__class__ = _class_for(own_class, tuple(layer.packed))


@cache  # so that all blocks have the same classes, and share one compiled graph
def _class_for(own_class: Any, names: tuple[str, ...]) -> type:
    forward = own_class.forward
    kind: type[_PackedLayer]
    if forward in (nn.Linear.forward, Linear.forward) or forward.__qualname__ == "Conv1D.forward":
        kind = _PackedLinear
    else:
        kind = _PackedEmbedding if forward is nn.Embedding.forward else _AnyPackedLayer
    values = {name: property(partial(kind.values_of, name=name)) for name in names}
    return type(own_class.__name__, (kind, own_class), values)


def _product_dtype(device: torch.device) -> torch.dtype:
    has_autocast = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if has_autocast else torch.float32


class _PackedLayer(nn.Module):
    packed: dict[str, Packed]
    _in_use: dict[str, Tensor]

    def values_of(self, name: str) -> Tensor:
        words = getattr(self, f"{name}_packed")
        return self.packed[name].unpack(words, self.dtype_on(words.device))

    def dtype_on(self, device: torch.device) -> torch.dtype:
        return torch.float32


class _PackedLinear(_PackedLayer):
    """Its backward pass unpacks the weight again, and needs nothing else."""

    weight_packed: Tensor
    bias: Tensor | None

    def dtype_on(self, device: torch.device) -> torch.dtype:
        return _product_dtype(device)

    def forward(self, input: Tensor) -> Tensor:
        packed, dtype = self.packed["weight"], _product_dtype(input.device)
        # In bf16, evaluation must round where training does: DPO compares the two.
        if dtype == torch.float32 and not torch.is_grad_enabled():
            return super().forward(input)
        output = _product(input.to(dtype), self.weight_packed, packed.form, list(packed.packed_shape), True)
        if isinstance(self, Linear) and input.is_cpu and not torch.compiler.is_compiling():
            return output.float()  # as `project` does
        return output if self.bias is None else output + self.bias.to(output.dtype)


class _PackedEmbedding(_PackedLayer):
    """Widens only the rows that are looked up."""

    weight_packed: Tensor

    def dtype_on(self, device: torch.device) -> torch.dtype:
        """nightrun's own models read the whole weight only as a tied head."""
        return _product_dtype(device) if isinstance(self, Embedding) else torch.float32

    def forward(self, input: Tensor) -> Tensor:
        return functional.embedding(input, self.packed["weight"].unpack(self.weight_packed, torch.bfloat16)).float()


class _AnyPackedLayer(_PackedLayer):
    """A layer with unknown code, such as stacked experts. It is computed again in the backward pass."""

    def values_of(self, name: str) -> Tensor:
        values = self._in_use.get(name)  # in one step, as an evaluation's threads share the layer
        return super().values_of(name) if values is None else values

    def forward(self, *arguments: Any, **options: Any) -> Any:
        compute = partial(self._with_values, **options)
        return checkpoint(compute, *arguments, use_reentrant=False) if torch.is_grad_enabled() else compute(*arguments)

    def _with_values(self, *arguments: Any, **options: Any) -> Any:
        """A loop over experts reads the weights for each of them, so they are unpacked beforehand."""
        self._in_use = {name: self.values_of(name) for name in self.packed}
        try:
            return super().forward(*arguments, **options)
        finally:
            self._in_use = {}


# One operator, which the compiler cannot look into. It would unpack once and keep the result for the backward pass.
@torch.library.custom_op("nightrun::packed_product", mutates_args=())
def _product(inputs: Tensor, words: Tensor, form: str, shape: list[int], transposes: bool) -> Tensor:
    """Returns `inputs @ weight`, or `inputs @ weight.T`, in the type of the inputs."""
    with torch.autocast(inputs.device.type, enabled=False):
        weight = packing.unpack(words, form, shape, inputs.dtype)
        rows, matrix = inputs.reshape(-1, inputs.shape[-1]), weight.T if transposes else weight
        output = products.product(rows, matrix) if rows.is_cpu else torch.mm(rows, matrix)
    return output.view(*inputs.shape[:-1], matrix.shape[1]).detach()  # Autograd forbids adding into a view made here.


@_product.register_fake
def _product_shape(inputs: Tensor, words: Tensor, form: str, shape: list[int], transposes: bool) -> Tensor:
    return inputs.new_empty(*inputs.shape[:-1], shape[0 if transposes else 1])


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, words, ctx.form, ctx.shape, ctx.transposes = inputs
    ctx.save_for_backward(words)


def _backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
    return _product(output_grad, ctx.saved_tensors[0], ctx.form, ctx.shape, not ctx.transposes), None, None, None, None


_product.register_autograd(_backward, setup_context=_keep)
