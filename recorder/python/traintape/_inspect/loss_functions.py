"""PyTorch's loss functions, and their arguments."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch.nn import functional

LOSS_FUNCTIONS = [
    name
    for name in vars(functional)
    if not name.startswith("_") and (name.endswith("_loss") or "cross_entropy" in name)
] + ["kl_div"]


@functools.cache
def _defaults(function: str) -> dict[str, Any]:
    return {
        name: parameter.default
        for name, parameter in inspect.signature(getattr(functional, function)).parameters.items()
    }


def named_arguments(function: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """All of a call's arguments, in the order of the function's parameters. The first is the prediction."""
    defaults = _defaults(function)
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


def has_weights(arguments: Mapping[str, Any]) -> bool:
    return arguments.get("weight") is not None or arguments.get("pos_weight") is not None
