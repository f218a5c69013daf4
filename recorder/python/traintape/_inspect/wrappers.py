"""Looks through the wrappers that libraries put around models and optimizers."""

from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from traintape._inspect.objects import modules_in, parameters_in, stored
from traintape._integrations import ByClass, ModuleWrapper, registered

_MODULE_WRAPPERS = ByClass(lambda integration: integration.module_wrappers)
_OPTIMIZER_WRAPPERS = ByClass(lambda integration: integration.optimizer_wrappers)
DISTRIBUTED_TENSORS = ByClass(lambda integration: integration.distributed_tensors)


def wrapper_of(module: Module) -> ModuleWrapper | None:
    """What kind of wrapper a module is, if it is one."""
    return _MODULE_WRAPPERS.first(type(module))


def wrapped_by(module: Module) -> Module | None:
    """The module within a wrapper; None for any other module."""
    wrapper = wrapper_of(module)
    return None if wrapper is None else stored(module, "_modules", {}).get(wrapper.attribute)


def unwrapped(module: Module) -> Module:
    while (inner := wrapped_by(module)) is not None:
        module = inner
    return module


def is_compiled(module: Module) -> bool:
    return (wrapper := wrapper_of(module)) is not None and wrapper.is_compiled


def is_sharded(model: Module) -> bool:
    """Whether a library has split up any of a model's parameters, or moved them out of their modules."""
    tests = [integration.is_sharded for integration in registered() if integration.is_sharded]
    for module in modules_in(model):
        if ((wrapper := wrapper_of(module)) and wrapper.parameter_source) or any(test(module) for test in tests):
            return True
    return any(DISTRIBUTED_TENSORS.all(type(parameter)) for parameter in parameters_in(model))


def inner_optimizer(optimizer: Any) -> Any:
    """The optimizer whose `step` runs the hooks: this one, or the one that it wraps."""
    while True:
        step = getattr(type(optimizer), "step", None)
        if attribute := _OPTIMIZER_WRAPPERS.first(type(optimizer)):
            inner = stored(optimizer, attribute)
        elif not getattr(step, "hooked", False):  # A wrapper that no integration knows.
            inner = stored(optimizer, "optimizer", stored(optimizer, "_optimizer"))
        else:
            return optimizer
        if not issubclass(type(inner), Optimizer) and not _OPTIMIZER_WRAPPERS.first(type(inner)):
            return optimizer
        optimizer = inner
