"""The modules that libraries wrap a model in, which a trace's names leave out."""

import weakref

from torch.nn import Module

from traintape._inspect.objects import stored

# Wrappers whose attribute would otherwise show in every name, by class name.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}
# Those among them that move parameters and gradients into flat copies.
HIDING = {"DeepSpeedEngine": "DeepSpeed", "FullyShardedDataParallel": "FSDP1"}
_wrapped_attribute: weakref.WeakKeyDictionary[type, str | None] = weakref.WeakKeyDictionary()


def wrapped_by(module: Module) -> Module | None:
    """The module within a wrapper; None for any other module."""
    kind = type(module)
    if kind not in _wrapped_attribute:
        _wrapped_attribute[kind] = next(
            (_WRAPPERS[base.__name__] for base in kind.__mro__ if base.__name__ in _WRAPPERS), None
        )
    attribute = _wrapped_attribute[kind]
    return None if attribute is None else stored(module, "_modules", {}).get(attribute)


def unwrapped(module: Module) -> Module:
    while (inner := wrapped_by(module)) is not None:
        module = inner
    return module


def is_compiled(module: Module) -> bool:
    return type(module).__name__ == "OptimizedModule"
