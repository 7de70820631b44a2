"""The loss with which transformers' mixtures of experts spread tokens evenly over their experts."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

_FUNCTION = "load_balancing_loss_func"  # Each family has its own copy, under this name.
_COEFFICIENTS = ("router_aux_loss_coef", "aux_loss_coef")


def balancing_weight(network: Any) -> float | None:
    """The weight that the model gives its balancing loss: 0 if that is switched off, and None if it has none."""
    config = network.config.get_text_config()
    weights = (getattr(owner, key, None) for owner in (network, config) for key in _COEFFICIENTS)
    weight = next((each for each in weights if isinstance(each, int | float)), None)
    if weight is None or _module_of(network) is None:
        return None
    return float(weight) if getattr(config, "output_router_logits", False) else 0.0


@contextmanager
def balancing_without(padding: Tensor, network: Any) -> Iterator[None]:
    """Leaves the padding out of the model's balancing loss, if it has one.

    The model would read that from `attention_mask`, but a mask of padding stops it from keeping packed examples apart.
    """
    if (module := _module_of(network)) is None:
        yield
        return
    function = getattr(module, _FUNCTION)

    def without_padding(*arguments: Any, **named: Any) -> Any:
        call = inspect.signature(function).bind(*arguments, **named)
        call.arguments["attention_mask"] = (~padding).long()
        return function(**call.arguments)

    setattr(module, _FUNCTION, without_padding)
    try:
        yield
    finally:
        setattr(module, _FUNCTION, function)


def _module_of(network: Any) -> Any:
    """The Python module that holds the function. A model's own class may inherit the `forward` that calls it."""
    for module in (sys.modules.get(each.__module__) for each in type(network).__mro__ if "forward" in vars(each)):
        if (function := getattr(module, _FUNCTION, None)) and "attention_mask" in inspect.signature(
            function
        ).parameters:
            return module
    return None
