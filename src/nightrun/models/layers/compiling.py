"""`torch.compile` with settings under which every worker gets the same kernels, and so the same bits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar, cast

import torch
from torch import nn

from nightrun.models.layers.basic import Linear

F = TypeVar("F", bound=Callable[..., Any])

# Each of these lets a timing choose a kernel, and most can be switched on by an environment variable.
_TIMED = (
    *("max_autotune", "max_autotune_pointwise", "max_autotune_gemm", "coordinate_descent_tuning", "benchmark_fusion"),
    *("shape_padding", "dynamic_scale_rblock", "triton.autotune_pointwise", "triton.multi_kernel"),
)
_OPTIONS: dict[str, Any] = {
    **dict.fromkeys(_TIMED, False),
    "deterministic": True,
    "assume_aligned_inputs": True,  # or the kernels would depend on where the first call's tensors lay
    "triton.mix_order_reduction_allow_multi_stages": False,  # a wide model's norms would outgrow shared memory
    "compile_threads": 1,  # a pool would cost each worker 32 processes, and leave it looking idle to the watchdog
}


@cache
def compiled(function: F) -> F:
    """Compiles anew for each shape, as kernels for any shape would depend on which shapes had come before."""
    return cast(F, torch.compile(function, dynamic=False, options=_OPTIONS))


def outside_graph(function: F) -> F:
    """Keeps a function whose work depends on the data out of compiled code, which would need a variant for each."""
    return cast(F, torch.compiler.disable(function)) if torch.compiler.is_compiling() else function


@contextmanager
def matrices_as_autocast(module: nn.Module, device: str) -> Iterator[None]:
    """Under autocast, gives the linear layers their weights already rounded, as tensors that are no parameters.

    Sharding holds them in bf16, and otherwise they are in fp32. The compiler must not see that difference: it would
    fuse two graphs in two ways, with different bits.
    """
    unpacked = (each for each in module.modules() if isinstance(each, Linear) and "weight" in each._parameters)
    layers: list[Any] = list(unpacked) if torch.is_autocast_enabled(device) else []
    weights, dtype = [layer.weight for layer in layers], torch.get_autocast_dtype(device)
    try:
        for layer, weight in zip(layers, weights, strict=True):
            rounded = weight.view_as(weight) if weight.dtype == dtype else weight.to(dtype)
            layer._parameters["weight"] = rounded
        yield
    finally:
        for layer, weight in zip(layers, weights, strict=True):
            layer._parameters["weight"] = weight
