"""Finds the models and optimizers of a program that does not name them."""

import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from traintape import _torch
from traintape._frames import program_frames, variables
from traintape._graph import leaves_of
from traintape._naming import unique
from traintape._observe import Context
from traintape._optimizers import held_by, inner_optimizer
from traintape._patches import Undo, wrap
from traintape._wrappers import unwrapped

# A search takes a tenth of a second, and some programs make a copy of their model at each step.
_MOST_SEARCHES = 32


def _live_roots() -> list[Module]:
    """The modules with parameters that no other holds, the largest first.

    Only the heap knows them: a program may never call its outermost module.
    """
    modules = [item for item in gc.get_objects() if issubclass(type(item), Module) and "_modules" in vars(item)]
    held = {id(child) for module in modules for child in module._modules.values()}
    sized = [
        (len(list(root.parameters())), len(list(root.modules())), root) for root in modules if id(root) not in held
    ]
    return [root for *size, root in sorted(sized, key=lambda entry: entry[:2], reverse=True) if size[0]]


def _variable_names() -> dict[int, str]:
    """By each object's id. Outer frames win, since `generator` says more than `model` or `self`."""
    names = {}
    for frame in program_frames():
        for name, value in reversed(variables(frame)):
            if issubclass(type(value), Module | Tensor) and name != "self":
                names[id(unwrapped(value) if isinstance(value, Module) else value)] = name
    return names


class Discovery:
    def __init__(self, context: Context, models_changed: Callable[[bool], None]) -> None:
        self._context, self._models_changed = context, models_changed
        self._new: list[weakref.ref[Optimizer]] = []
        self._met: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._passed_over: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
        self._searches = 0
        #: Stands in for a model where a program trains bare tensors.
        self._tensors: Module | None = None

    def install(self) -> list[Undo]:
        before_step = _torch.uncompiled(lambda optimizer, *_: self._context.guard.run(self._before_step, optimizer))
        return [wrap(Optimizer, "__init__", self._built), register_optimizer_step_pre_hook(before_step).remove]

    def _built(self, build: Callable[..., None], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        build(optimizer, *args, **kwargs)
        self._meet(optimizer)

    def _meet(self, optimizer: Optimizer) -> None:
        if optimizer not in self._met:
            self._met.add(optimizer)
            self._new.append(weakref.ref(optimizer))

    def _before_step(self, optimizer: Optimizer) -> None:
        self._meet(optimizer)  # One that was unpickled has not been built.
        self._take_optimizers()

    def before_backward(self, roots: list[Tensor]) -> None:
        self._take_optimizers()
        if self._context.models.is_empty() and not self._context.optimizers:
            leaves = leaves_of(roots)
            self._take_models(leaves)
            if self._context.models.is_empty():
                self._take_tensors(leaves)

    def before_call(self, module: Module) -> None:
        """An outermost call."""
        if _torch.is_in_backward() or torch.utils.data.get_worker_info() is not None:
            return
        self._take_optimizers()
        models, module = self._context.models, unwrapped(module)
        if id(module) in models.layers or id(module) in self._passed_over:
            return
        parameters = list(module.parameters())
        trainable = [parameter for parameter in parameters if parameter.requires_grad and torch.is_grad_enabled()]
        if models.is_empty() and parameters:
            self._take_models(trainable)
            return
        self._passed_over[id(module)] = module
        if parameters:
            models.scan()
            if id(module) not in models.layers and not (self._is_open() and models.holds_a_layer(module)):
                self._take_called(module, parameters, trainable)

    def _is_open(self) -> bool:
        return self._context.core.path is not None

    def _take_called(self, module: Module, parameters: Sequence[Tensor], trainable: Sequence[Tensor]) -> None:
        if self._context.models.holds_a_layer(module):
            # What was taken for the model was a part of it, called while it was being built.
            self._take_models(trainable, from_scratch=True)
        else:
            self._take_models(parameters)

    def _take_optimizers(self) -> None:
        if not self._new:
            return
        context, new, self._new = self._context, self._new, []
        known = [optimizer for _, optimizer in context.optimizers.live()]
        fresh = [found for link in new if (found := link()) and inner_optimizer(found) is found and found not in known]
        if not fresh:
            return
        if not self._is_open():
            # Whatever ran so far was a trial, and the models can still be named anew.
            fresh = known + fresh
        self._take_models([tensor for optimizer in fresh for tensor in held_by(optimizer)], not self._is_open())
        for optimizer in fresh:
            context.optimizers.add(optimizer)

    def _take_models(self, tensors: Sequence[Tensor], from_scratch: bool = False) -> None:
        """Takes up the models that hold these tensors, in the tensors' order."""
        models = self._context.models
        if from_scratch and not self._is_open():
            self._context.guard.start_afresh()
            models.forget()
            self._context.optimizers.forget()
            self._passed_over.clear()
            self._models_changed(True)
        unplaced = {id(tensor): position for position, tensor in enumerate(tensors)}
        for tensor in models.scan().parameters.values():
            unplaced.pop(id(tensor), None)
        if not unplaced or self._searches >= _MOST_SEARCHES:
            return
        self._searches += 1
        found: dict[int, Module] = {}
        for root in _live_roots():
            if positions := [unplaced.pop(id(tensor)) for tensor in root.parameters() if id(tensor) in unplaced]:
                found[min(positions)] = root
        is_alone, names = len(found) == 1 and models.is_empty(), _variable_names()
        for _, root in sorted(found.items()):
            name = names.get(id(unwrapped(root)), type(unwrapped(root)).__name__)
            models.add(root, "" if is_alone else models.free_prefix(name))
        self._models_changed(False)

    def _take_tensors(self, leaves: list[Tensor]) -> None:
        self._tensors, names = Module(), _variable_names()
        held: dict[str, Any] = self._tensors._parameters
        for leaf in leaves:
            held[unique(names.get(id(leaf), "tensor"), set(held))] = leaf
        self._context.models.add(self._tensors, "")
        self._models_changed(False)
