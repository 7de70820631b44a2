"""A sharded model's parameters, which have their values only while they are needed."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import nan
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from nightrun.engine.backward import plain
from nightrun.engine.sharding.layout import Shard
from nightrun.engine.sharding.mesh import Mesh
from nightrun.errors import TaskError


class _Absent(nn.Parameter):
    """The class of a parameter while it is not whole. It tells its shape, type and device, and refuses to compute."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        uses_cache = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # the copy there has no memory
        try:
            with torch._C.DisableTorchFunctionSubclass():
                result = function(*args, **(kwargs or {}))
        finally:
            torch.set_autocast_cache_enabled(uses_cache)
        if any(isinstance(part, Tensor) for part in tree_leaves(result)):
            raise TaskError(
                "With sharding, a weight is whole only while its block runs, and the task's `loss` uses one at "
                "another time. Move that into the block's `forward`, or set `train.sharding: none`."
            )
        return result


def is_view_of_absent_weight(tensor: Tensor) -> bool:
    return isinstance(tensor._base, _Absent)


def _free(tensor: Tensor) -> None:
    """Take the memory from under a tensor and all its views, even those that autograd has saved."""
    tensor.untyped_storage().resize_(0)


def _allocate(tensor: Tensor) -> None:
    tensor.untyped_storage().resize_(tensor.nbytes)


class Weight:
    """One parameter, with this rank's rows of it: in fp32, or as they are if it is a packed, frozen one."""

    def __init__(self, given: nn.Parameter, dtype: torch.dtype, shard: Shard, device: torch.device) -> None:
        """`given` loses its values. It stays the model's parameter unless it is on the meta device."""
        rows, *others = given.shape
        padded = torch.empty(shard.count * shard.padded_rows(rows), *others, dtype=dtype, device=device)
        self.by_rank, self._whole, self._own_part = (
            padded.view(shard.count, -1),
            padded[:rows],
            padded[shard.rows(rows)],
        )
        self.own_rows = torch.empty_like(self._own_part, dtype=torch.float32 if dtype.is_floating_point else dtype)
        self._no_values = padded.new_full((), nan if dtype.is_floating_point else 0).expand(given.shape)
        self.parameter = nn.Parameter(self._no_values, given.requires_grad) if given.is_meta else given
        self._class, self.is_trained = type(self.parameter), given.requires_grad
        self._casts: set[Tensor] = set()
        _free(padded)
        self.parameter.data = self._no_values
        self.parameter.__class__ = _Absent

    def make_room(self) -> None:
        _allocate(self.by_rank)
        self._own_part.copy_(self.own_rows)

    def open(self) -> None:
        self.parameter.__class__ = self._class
        self.parameter.data = self._whole
        for cast in self._casts:
            _allocate(cast)
            cast.data.copy_(self._whole)  # through `data`, so that autograd does not see a change

    def close(self, *, keeps_casts: bool) -> None:
        self.parameter.data = self._no_values
        self.parameter.__class__ = _Absent
        for cast in self._casts:
            _free(cast)
        self._casts = self._casts if keeps_casts else set()

    def has_gradient(self) -> bool:
        with torch._C.DisableTorchFunctionSubclass():
            return self.parameter.grad is not None

    def take_gradient(self) -> Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            gradient, self.parameter.grad = self.parameter.grad, None
        if gradient is None:  # such as an expert that no token went to
            return self._no_values.new_zeros(self._no_values.shape)
        return plain(gradient)

    def cast(self) -> Tensor:
        """Return autocast's bf16 copy, which from now on has memory only while the weight is open.

        No other copy would do: the gradients of all its uses are summed in bf16, before they reach the weight.
        """
        if not torch.is_grad_enabled() or torch.is_inference_mode_enabled():
            return self.parameter.to(torch.bfloat16)
        saved: list[Tensor] = []  # torch shows the copy in no other way than as what a product of no size saves
        nothing = self._whole.new_empty(0, self._whole.shape[-1], dtype=torch.bfloat16, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: nothing):
            functional.linear(self.parameter, nothing)
        (cast,) = (each if each._base is None else each._base for each in saved if each.numel())
        saved.clear()  # the product's graph holds the list
        self._casts.add(cast)
        return cast

    def is_under_autocast(self) -> bool:
        device = self.own_rows.device.type
        is_bf16 = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.bfloat16
        return is_bf16 and self.by_rank.dtype == torch.float32


class Bundle:
    """Weights that are gathered together, straight into the parameters' own memory.

    Memory is freed only once its gather has ended. After an error it is left alone, as a call may still write to it.
    """

    def __init__(self, weights: Sequence[Weight], mesh: Mesh) -> None:
        self.weights, self._mesh = weights, mesh
        self.has_memory = self.is_open = False
        self._calls: list[Any] = []

    def start_gather(self) -> None:
        if not self.has_memory:
            self._make_room()
            if self.weights:
                self._calls = [self._mesh.shards.start_all_gather([each.by_rank for each in self.weights])]

    def fill_with_zeros(self) -> None:
        self._make_room()
        for weight in self.weights:
            weight.by_rank.zero_()

    def _make_room(self) -> None:
        self.has_memory = True
        for weight in self.weights:
            weight.make_room()

    def open(self) -> None:
        """Gather the weights unless that has been done, and let the model use them."""
        if not self.is_open:
            self.start_gather()
            self._wait()
            for weight in self.weights:
                weight.open()
            self.is_open = True

    def _wait(self) -> None:
        if self._calls:
            with self._mesh.waiting():
                self._mesh.shards.wait(self._calls)
            self._calls = []

    def take_over_cached_casts(self) -> None:
        """Let `close` free the copies in autocast's cache too. To clear that cache would move other weights' bits."""
        for weight in self.weights if torch.is_grad_enabled() else ():
            if weight.is_trained and weight.own_rows.ndim > 1 and weight.is_under_autocast():
                weight.cast()

    def close(self, *, for_backward: bool = False) -> None:
        for weight in self.weights if self.is_open else ():
            weight.close(keeps_casts=for_backward)
        self.is_open = False

    def free(self) -> None:
        self.close()
        self._wait()
        for weight in self.weights if self.has_memory else ():
            _free(weight.by_rank)
        self.has_memory = False


def shard_parameters(model: nn.Module, rounded: Iterable[Tensor], mesh: Mesh) -> dict[Tensor, Weight]:
    """Shard the model's parameters and move its buffers to the device. The result is keyed by the old parameters."""
    in_bf16, device = set(rounded), mesh.shards.device

    def gathered_as(weight: Tensor) -> torch.dtype:
        return weight.dtype if weight.dtype == torch.int32 else torch.bfloat16 if weight in in_bf16 else torch.float32

    weights: dict[Tensor, Weight] = {
        each: Weight(each, gathered_as(each), mesh.shard, device) for each in model.parameters()
    }
    new: dict[Any, Any] = {each: each.to(device) for each in model.buffers()}
    new |= {old: weight.parameter for old, weight in weights.items()}
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            tensors.update({name: new[each] for name, each in tensors.items() if each is not None})
    return weights


def take_over_casts(layers: Iterable[nn.Module], weights: Iterable[Weight]) -> None:
    """Have linear layers' bf16 copies freed with their weights. Autograd would keep those of the whole model."""
    unrounded = {id(each.parameter): each for each in weights if each.by_rank.dtype == torch.float32}
    for layer in layers:
        weight = unrounded.get(id(layer.weight)) if is_plain_linear(layer) else None
        if weight and not (weight.own_rows.is_cpu and getattr(layer, "rounds_by_itself_on_cpu", False)):
            layer.forward = partial(_forward_with_cast, layer, layer.forward, weight)


def is_plain_linear(layer: nn.Module) -> bool:
    """Whether a layer is known to use its weight only in a product. transformers' `Conv1D` is a transposed one."""
    source = type(layer).forward.__module__
    is_linear = isinstance(layer, nn.Linear) and source.startswith((nn.Linear.__module__, "nightrun."))
    is_conv1d = (type(layer).__name__, source) == ("Conv1D", "transformers.pytorch_utils")
    return (is_linear or is_conv1d) and "weight" in layer._parameters and "forward" not in vars(layer)


def _forward_with_cast(layer: Any, forward: Callable[..., Tensor], weight: Weight, *args: Any, **kwargs: Any) -> Tensor:
    if torch.compiler.is_compiling() or not weight.is_under_autocast():
        return forward(*args, **kwargs)
    layer._parameters["weight"] = weight.cast()
    try:
        return forward(*args, **kwargs)
    finally:
        layer._parameters["weight"] = weight.parameter
