"""Limits that every format has: the range of its numbers, and the longest text."""

from torch import Tensor

from nightrun.errors import InputError
from nightrun.models.decoder import Decoder
from nightrun.models.loading.sources import Source

_SHORTEST_CONTEXT = 8192
_LONGEST_CONTEXT = 2**25


def check_finite(name: str, weight: Tensor) -> None:
    if not weight.isfinite().all():
        raise InputError(f"{name} is not finite, so the model is damaged. Export an earlier copy.")


def check_in_range(name: str, rounded: Tensor, dtype: str) -> None:
    if not rounded.isfinite().all():
        raise InputError(f"{name} is too large for {dtype}. Export with --dtype bf16 or fp32.")


def context_length(source: Source, wanted: int | None) -> int:
    """Returns the longest text that the export declares. The targets size tables or caches by it."""
    module, predictor = source.predictor.module, source.predictor
    if predictor.max_length or not isinstance(module, Decoder):
        if wanted is not None:
            raise InputError(
                f"{source.name} has a fixed number of positions, which sets its length. Leave out --context."
            )
        return predictor.max_length or _SHORTEST_CONTEXT
    if wanted is not None and not 1 <= wanted <= _LONGEST_CONTEXT:
        raise InputError(f"--context is {wanted:,}. Give 1 to {_LONGEST_CONTEXT:,} tokens.")
    return wanted or module.spec.declared_length()
