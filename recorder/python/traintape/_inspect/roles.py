"""What a module or an optimizer is, by its class. The roles and families are declared in `schemas/src/roles.rs`."""

import math
from typing import Any

from torch import nn, optim
from torch.nn import Module

from traintape import _torch
from traintape._inspect.objects import as_number, stored
from traintape._integrations import ByClass

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)

TORCH_ROLES: dict[str, tuple[Any, ...]] = {
    "embedding": (nn.Embedding, nn.EmbeddingBag),
    "linear": (nn.Linear,),
    "convolution": _CONVOLUTIONS,
    "recurrent": (nn.RNN, nn.GRU, nn.RNNCell, nn.GRUCell),
    "lstm": (nn.LSTM, nn.LSTMCell),
    "attention": (nn.MultiheadAttention,),
    "norm": (_torch.RUNNING_NORM, nn.LayerNorm, nn.GroupNorm, nn.LocalResponseNorm, getattr(nn, "RMSNorm", ())),
    "dropout": (_torch.DROPOUT,),
    "relu": (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.RReLU),
    "tanh": (nn.Tanh,),
    "sigmoid": (nn.Sigmoid,),
    "softmax": (nn.Softmax,),
    "softmax_variant": (nn.LogSoftmax, nn.Softmax2d, nn.AdaptiveLogSoftmaxWithLoss),
    "parameter_container": (nn.ParameterList, nn.ParameterDict, _torch.ATTENTION_OUTPUT_PROJECTION),
}
TORCH_FAMILIES: dict[str, tuple[type, ...]] = {
    "sgd": (optim.SGD, optim.ASGD),
    "adam": (optim.Adam, optim.AdamW, optim.NAdam, optim.Adamax, optim.SparseAdam),
    "radam": (optim.RAdam,),
    "rmsprop": (optim.RMSprop,),
    "lbfgs": (optim.LBFGS,),
}
_ROLES = ByClass(lambda integration: integration.module_roles)
_FAMILIES = ByClass(lambda integration: integration.optimizer_families)
_FAN_INS = ByClass(lambda integration: integration.fan_ins)


def roles_of(module: Module) -> list[str] | None:
    """None for a class that is not known, so that the analyzer guesses from its name."""
    kind = type(module)
    roles = {role for role, classes in TORCH_ROLES.items() if issubclass(kind, classes)} | set(_ROLES.all(kind))
    # That a module is sharded does not tell what it does.
    return sorted(roles) if roles - {"fully_sharded"} else None


def family_of(optimizer: optim.Optimizer) -> str | None:
    kind = type(optimizer)
    families = (family for family, classes in TORCH_FAMILIES.items() if issubclass(kind, classes))
    return _FAMILIES.first(kind) or next(families, None)


def _size(module: Module, attribute: str) -> int:
    """An attribute that is a whole number, or the product of a tuple of them. 0 for anything else."""
    value = stored(module, attribute)
    factors = value if type(value) is tuple else (value,)
    return math.prod(factors) if all(type(factor) is int for factor in factors) else 0


def fan_in_of(module: Module) -> int | None:
    """The number of inputs that one output unit sums over. None also for a lazy layer that has not run."""
    kind = type(module)
    if own := _FAN_INS.first(kind):
        return own(module)
    if issubclass(kind, nn.Linear):
        return _size(module, "in_features") or None
    if issubclass(kind, _CONVOLUTIONS):
        # A transposed convolution spreads its inputs out, so that on average fewer of them meet at one output.
        spread = _size(module, "stride") if stored(module, "transposed") is True else 1
        weights = _size(module, "in_channels") * _size(module, "kernel_size")
        return math.ceil(weights / max(1, _size(module, "groups") * spread)) or None
    return None


def has_modes(module: Module) -> bool:
    """Whether it computes one thing in training mode and another in evaluation mode."""
    kind = type(module)
    if issubclass(kind, (_torch.DROPOUT, nn.MultiheadAttention, nn.RNNBase)):
        probability = as_number(stored(module, "p", stored(module, "dropout")))
        return not isinstance(probability, float) or probability > 0
    return issubclass(kind, _torch.RUNNING_NORM) and bool(stored(module, "track_running_stats"))


def unit_axis(module: Module) -> int | None:
    """The axis of its input that runs over units, where its class tells."""
    kind = type(module)
    if issubclass(kind, _CONVOLUTIONS):
        return -1 - len(stored(module, "kernel_size", ()))
    if issubclass(kind, (_torch.BATCH_NORM, nn.GroupNorm)):
        return 1
    return -1 if issubclass(kind, nn.Linear | nn.LayerNorm) else None
