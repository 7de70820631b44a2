"""A frozen weight in bf16 or NF4, as one flat tensor of 32-bit words.

Digests and sharding take such a tensor as it is, and as it holds integers, no cast of a model's floats can spoil it.

NF4 is bitsandbytes', without double quantisation: that takes a mean, whose bits depend on the number of threads. What
is left is a maximum and one product for each value, so any processor gives the same codes and reads the same values.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from nightrun.config.model import require_bitsandbytes
from nightrun.errors import RunFailed

_BLOCK = 64  # values that share a scale, as in QLoRA
_CODE_WORDS = _BLOCK // 8
_CHUNK_BLOCKS = 4096  # the quantiser makes several copies of what it is given
_REINSTALL = "Install bitsandbytes again for this torch, or start a run with `model.lora.base: bf16`."


def word_count(values: int, form: str) -> int:
    return -(-values // 2) if form == "bf16" else -(-values // _BLOCK) * (_CODE_WORDS + 1)


def pack(weight: Tensor, form: str) -> Tensor:
    """Rounds a weight on the CPU. One that is in bf16 already may share its memory with the result."""
    values = weight.detach().reshape(-1)
    if form == "bf16":
        return _padded(values.bfloat16(), 2).view(torch.int32)
    words = torch.empty(word_count(len(values), form), dtype=torch.int32)
    codes, scales = _codes_and_scales(words)
    for first in range(0, len(scales), _CHUNK_BLOCKS):
        chunk = _padded(values[first * _BLOCK : (first + _CHUNK_BLOCKS) * _BLOCK].float(), _BLOCK)
        own_codes, own_scales = _operators().quantize_4bit(chunk, _BLOCK, "nf4", torch.uint8)
        codes[first : first + _CHUNK_BLOCKS] = own_codes.view(-1, _BLOCK // 2)
        scales[first : first + _CHUNK_BLOCKS] = own_scales
    return words


def unpack(words: Tensor, form: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Returns the weight's values. From bf16 to bf16, that is a view."""
    if form == "bf16":
        return words.view(torch.bfloat16)[: math.prod(shape)].view(tuple(shape)).to(dtype)
    _check_kernel(words.device)
    return _dequantised(*_codes_and_scales(words), dtype).view(-1)[: math.prod(shape)].view(tuple(shape))


def _padded(values: Tensor, multiple: int) -> Tensor:
    return torch.cat([values, values.new_zeros(missing)]) if (missing := -len(values) % multiple) else values


def _codes_and_scales(words: Tensor) -> tuple[Tensor, Tensor]:
    blocks = len(words) // (_CODE_WORDS + 1)
    return words[:-blocks].view(torch.uint8).view(blocks, -1), words[-blocks:].view(torch.float32)


def _dequantised(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """A row is always one whole block, as the library has other code for rows of other lengths."""
    return _operators().dequantize_4bit(codes, scales, _BLOCK, "nf4", (len(scales), _BLOCK), dtype)


@cache
def _operators() -> Any:
    require_bitsandbytes()
    import bitsandbytes  # noqa: F401  # which registers them

    return torch.ops.bitsandbytes


@cache
def _check_kernel(device: torch.device) -> None:
    """Without its compiled library, bitsandbytes would go on in far slower Python and say nothing."""
    if device.type == "meta":
        return
    _operators()
    from bitsandbytes.functional import get_4bit_type

    if not torch._C._dispatch_has_kernel_for_dispatch_key("bitsandbytes::dequantize_4bit", device.type.upper()):
        raise RunFailed(f"bitsandbytes has no NF4 kernel for this {device.type} device. {_REINSTALL}")
    codes, scales = torch.arange(256).view(-1, _BLOCK // 2), torch.linspace(0.1, 3, 512 // _BLOCK)
    expected = get_4bit_type("nf4", "cpu")[torch.stack([codes >> 4, codes & 15], 2).flatten(1)] * scales[:, None]
    try:
        found = _dequantised(codes.to(device, torch.uint8), scales.to(device), torch.float32).cpu()
    except RuntimeError as error:
        raise RunFailed(f"bitsandbytes' NF4 kernel fails on {device}: {str(error)[:300]}. {_REINSTALL}") from error
    if not torch.allclose(found, expected, rtol=1e-6, atol=0):
        raise RunFailed(f"bitsandbytes' NF4 kernel gives wrong values on {device}. {_REINSTALL}")
