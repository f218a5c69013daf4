"""Runs a model so that nothing of it, or of the process, has changed afterwards.

Modules get copies of their state and have the originals put back. Restoring values in place would
not do: it would invalidate a graph that is still to be used.
"""

import contextlib
import importlib
import inspect
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn
from torch.nn import Module
from torch.utils._python_dispatch import TorchDispatchMode

from traintape._checks import outer_state
from traintape._inspect.naming import join
from traintape._inspect.nested import tensors_in
from traintape._inspect.wrappers import is_sharded, unwrapped, wrapped_by
from traintape._measure.backends import accelerators_in_use, backend_of, generators_of
from traintape._runtime.guard import paused

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class CannotCheck(ValueError):
    """Its message names no path and no value, so that a trace may hold it."""


def checkable(model: Any) -> Module:
    if not isinstance(model, Module):
        raise TypeError(f"model is of type {type(model).__name__}; give a torch.nn.Module")
    if is_sharded(model):
        raise CannotCheck("the model is sharded; check it before sharding it")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise CannotCheck("the model has lazy layers that have not run; call it once before the check")
    return unwrapped(model)


def named_modules(model: Module, prefix: str = "") -> Iterator[tuple[str, Module]]:
    """As a trace names them: without wrappers."""
    model = unwrapped(model)
    yield prefix, model
    for name, child in model.named_children():
        yield from named_modules(child, join(prefix, name))


def as_arguments(model: Module, inputs: Any) -> Arguments:
    """Spreads a tuple, list or dict over the parameters of `forward` where they fit it."""
    whole: Arguments = ((inputs,), {})
    spread: Arguments = whole
    if isinstance(inputs, Mapping):
        spread = ((), dict(inputs))
    elif type(inputs) in (tuple, list):
        spread = (tuple(inputs), {})
    for args, kwargs in (whole, spread) if isinstance(inputs, list) else (spread, whole):
        with contextlib.suppress(TypeError, ValueError):
            inspect.signature(model.forward).bind(*args, **kwargs)
            return args, kwargs
    return spread


class _NoCollectives(TorchDispatchMode):
    """Ranks may run a check a different number of times, and would then wait for each other for ever."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in op.namespace:
            raise CannotCheck("the model communicates with other ranks in its forward pass")
        return op(*args, **kwargs or {})


@contextlib.contextmanager
def _same_generators(devices: Iterable[torch.device]) -> Iterator[None]:
    numpy = sys.modules.get("numpy")
    python_state, numpy_state = random.getstate(), numpy and numpy.random.get_state()
    host_state = torch.default_generator.get_state()
    device_states = generators_of([*map(backend_of, devices), *accelerators_in_use(only_current=False)])
    try:
        yield
    finally:
        torch.default_generator.set_state(host_state)
        for backend, state in device_states.items():
            backend.call("set_rng_state", state)
        random.setstate(python_state)
        if numpy:
            numpy.random.set_state(numpy_state)


def _without_compiling(stance: Literal["force_eager", "eager_on_recompile"]) -> contextlib.AbstractContextManager[Any]:
    """A check's shapes and hooks would use up the compiler's limit on recompiling. And a compiled
    function that meets a dispatch mode is, in some versions of PyTorch, never compiled again."""
    if hasattr(torch.compiler, "set_stance"):
        return cast(contextlib.AbstractContextManager[Any], torch.compiler.set_stance(stance))
    # Before PyTorch 2.6, each compiled function turns the compiler on by this name. False only runs what exists.
    frames = importlib.import_module("torch._dynamo.eval_frame")
    callback = None if stance == "force_eager" else False
    name = "_maybe_set_eval_frame" if hasattr(frames, "_maybe_set_eval_frame") else "set_eval_frame"
    original = getattr(frames, name)
    restore = contextlib.ExitStack()
    restore.callback(setattr, frames, name, original)
    setattr(frames, name, lambda wanted: original(wanted and callback))
    return restore


def _twin(value: Any, twins: dict[int, Any], is_changed: bool = True) -> Any:
    """Shared tensors get one twin, so that they stay shared."""
    if id(value) in twins:
        return twins[id(value)]
    twin = value
    if isinstance(value, nn.Parameter):
        twin = nn.Parameter(value.detach().clone(), value.requires_grad) if value.requires_grad or is_changed else value
    elif isinstance(value, Tensor):
        twin = value.detach().clone()
    return twins.setdefault(id(value), twin)


def _lend_scripted(module: Module, twins: dict[int, Any], with_parameters: bool) -> Callable[[], None]:
    own: dict[str, Any] = {"training": module.training, **dict(module.named_buffers(recurse=False))}
    own.update(module.named_parameters(recurse=False) if with_parameters else ())

    def assign(make: Callable[[Any], Any]) -> None:
        for name, value in own.items():
            setattr(module, name, make(value))

    assign(lambda value: _twin(value, twins))
    return lambda: assign(lambda value: value)


def _lend(module: Module, twins: dict[int, Any], with_parameters: bool) -> None:
    """Gives a module copies of its tensors. Its own come back with the rest of its Python state."""
    for owned in (module._buffers, vars(module)):
        owned.update({name: _twin(value, twins) for name, value in owned.items() if isinstance(value, Tensor)})
    if with_parameters:
        # An embedding with a largest norm rewrites its weight in each forward pass.
        is_changed = getattr(module, "max_norm", None) is not None
        module._parameters.update(
            {name: _twin(tensor, twins, is_changed) for name, tensor in module._parameters.items()}
        )


@contextlib.contextmanager
def sandbox(models: Iterable[Module], inputs: Any, runs_forward: bool = True) -> Iterator[None]:
    """Where no forward pass runs, a graph exists already, with the parameters and the compiled code that made it."""
    modules = {id(module): module for model in models for module in model.modules() if wrapped_by(module) is None}
    owned = [tensor for module in modules.values() for tensor in (*module.parameters(False), *module.buffers(False))]
    with contextlib.ExitStack() as stack:
        stack.enter_context(paused())
        stack.enter_context(_without_compiling("force_eager" if runs_forward else "eager_on_recompile"))
        stack.enter_context(_same_generators({tensor.device for tensor in (*owned, *tensors_in(inputs))}))
        stack.enter_context(outer_state.kept(modules.values()))
        stack.enter_context(torch.inference_mode(False))
        twins: dict[int, Any] = {}
        for module in modules.values():
            if isinstance(module, torch.jit.ScriptModule):
                stack.callback(_lend_scripted(module, twins, with_parameters=runs_forward))
            else:
                _lend(module, twins, with_parameters=runs_forward)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            stack.enter_context(_NoCollectives())  # type: ignore[no-untyped-call]
        yield


def ignore_the_batch(model: Module, which: Callable[[Module], bool] = lambda _: True) -> None:
    """Within a sandbox, makes batch norm layers use fixed statistics."""
    for module in filter(which, model.modules()):
        if "BatchNorm" in getattr(module, "original_name", "") or any(
            "BatchNorm" in base.__name__ for base in type(module).__mro__
        ):
            module.training = False
            if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.running_mean is None:
                like = module.weight if module.weight is not None else next(model.parameters(), torch.empty(0))
                module.running_mean, module.running_var = (
                    like.new_zeros(module.num_features),
                    like.new_ones(module.num_features),
                )


def watch_outputs(model: Module, prefix: str, watch: Callable[[str, Any, Any], Any]) -> None:
    """Within a sandbox, calls `watch(name, inputs, output)` after each module, and takes its result for the output."""
    # A shared module goes by its first name.
    distinct = {id(module): (name, module) for name, module in reversed(list(named_modules(model, prefix)))}
    for name, module in distinct.values():
        if not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_hook(
                lambda _, args, kwargs, output, name=name: watch(name, (args, kwargs), output), with_kwargs=True
            )
