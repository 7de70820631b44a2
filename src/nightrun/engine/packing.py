"""Tensors of any type as 32-bit words, so that digests, collectives and checkpoints deal only in fp32."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Layout = list[list[Any]]
"""For each packed tensor, as JSON: its name, its type, its shape and its first word."""

_ALIGNMENT = 16  # words; as much as a tensor of its own has, since a kernel's bits may depend on the address


def type_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def word_count(dtype: str, shape: Sequence[int]) -> int:
    """Return the words that a tensor fills, which is at least one."""
    return max(1, -(-math.prod(shape) * getattr(torch, dtype).itemsize // 4))


def from_words(words: Tensor, dtype: str, shape: Sequence[int]) -> Tensor:
    """Return a view of the first words as a tensor of this type and shape."""
    kind = getattr(torch, dtype)
    return words.view(torch.uint8)[: math.prod(shape) * kind.itemsize].view(kind).view(tuple(shape))


def as_words(tensor: Tensor) -> Tensor:
    """Return a tensor's bits as a flat fp32 tensor, which may or may not share its memory."""
    tensor = tensor.detach()
    if tensor.dtype in (torch.float32, torch.int32) and tensor.numel():
        return tensor.contiguous().view(-1).view(torch.float32)
    words = torch.zeros(word_count(type_name(tensor), tensor.shape), device=tensor.device)
    from_words(words, type_name(tensor), tensor.shape).copy_(tensor)
    return words


def pack(tensors: Mapping[str, Tensor]) -> tuple[Tensor, Layout]:
    """Copy the tensors into one flat fp32 tensor on the CPU."""
    layout, end = [], 0
    for name, tensor in tensors.items():
        layout.append([name, type_name(tensor), list(tensor.shape), end])
        end += -(-word_count(type_name(tensor), tensor.shape) // _ALIGNMENT) * _ALIGNMENT
    words = torch.zeros(end)
    for name, view in unpack(words, layout).items():
        view.copy_(tensors[name].detach())
    return words, layout


def unpack(words: Tensor, layout: Layout) -> dict[str, Tensor]:
    """Return views of the packed tensors."""
    return {name: from_words(words[start:], dtype, shape) for name, dtype, shape, start in layout}
