"""Finds the models and optimizers of a program that does not name them."""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from traintape import _native, _torch
from traintape._capture import global_hooks
from traintape._capture.optimizers import held_by
from traintape._inspect.frames import program_frames, variables
from traintape._inspect.graph import leaves_of
from traintape._inspect.naming import unique
from traintape._inspect.objects import WeakIdentityMap, members, modules_in, parameters_in
from traintape._inspect.wrappers import inner_optimizer, unwrapped
from traintape._runtime.context import Context
from traintape._runtime.events import BackwardRequested, ModelsChanged, OutermostCallStarting, OutermostGraphStarting
from traintape._runtime.observers import Observer, on
from traintape._runtime.patches import Undo, wrap
from traintape._runtime.threads import Thread, current_thread

# A search takes a tenth of a second, and some programs make a copy of their model at each step.
_MOST_SEARCHES = 32
# After those, a called model is still taken up if it is trained. Its names must stay within the analyzer's limit.
_MOST_NAMES = 200_000


def _live_roots() -> list[Module]:
    """The modules with parameters that no other holds, the largest first.

    Only the heap knows them: a program may never call its outermost module.
    """
    modules = _native.instances(Module)
    held = {id(child) for module in modules for _, child in members(module, "_modules")}
    sized = [(len(parameters_in(root)), len(list(modules_in(root))), root) for root in modules if id(root) not in held]
    return [root for *size, root in sorted(sized, key=lambda entry: entry[:2], reverse=True) if size[0]]


def _variable_names() -> dict[int, str]:
    """By each object's id. Outer frames win, since `generator` says more than `model` or `self`."""
    names = {}
    for frame in program_frames():
        for name, value in reversed(variables(frame)):
            if issubclass(type(value), Module | Tensor) and name != "self":
                names[id(unwrapped(value) if issubclass(type(value), Module) else value)] = name
    return names


class Discovery(Observer):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        #: Each with the thread that built it.
        self._new: list[tuple[weakref.ref[Optimizer], int]] = []
        self._met: WeakIdentityMap[bool] = WeakIdentityMap()
        self._passed_over: WeakIdentityMap[bool] = WeakIdentityMap()
        self._searches = self._names = 0
        #: The thread that has brought in the latest model.
        self._finder: Thread | None = None
        #: Stands in for a model where a program trains bare tensors.
        self._tensors: Module | None = None

    def install(self) -> list[Undo]:
        before_step = self.guard(self._before_step)
        return [wrap(Optimizer, "__init__", self._built), global_hooks.steps.subscribe(before_step)]

    def _built(self, build: Callable[..., None], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        build(optimizer, *args, **kwargs)
        self._meet(optimizer)

    def _meet(self, optimizer: Optimizer) -> None:
        if not self._met.get(optimizer):
            self._met[optimizer] = True
            self._new.append((weakref.ref(optimizer), threading.get_ident()))

    def meet_live_optimizers(self) -> None:
        for optimizer in _native.instances(Optimizer):
            self._meet(optimizer)

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._meet(optimizer)  # One that was unpickled has not been built.
        self._take_optimizers(optimizer)

    @on(BackwardRequested)
    def _before_backward(self, event: BackwardRequested) -> None:
        self._take_optimizers()
        if self.models.is_empty() and not self.optimizers.tracked:
            leaves = leaves_of(event.roots)
            self._take_models(leaves)
            if self.models.is_empty():
                self._take_tensors(leaves)

    @on(OutermostGraphStarting)
    def _before_graph(self, _: OutermostGraphStarting) -> None:
        self._take_optimizers()

    @on(OutermostCallStarting)
    def _before_call(self, event: OutermostCallStarting) -> None:
        if _torch.is_in_backward() or torch.utils.data.get_worker_info() is not None:
            return
        self._take_optimizers()
        models, module = self.models, unwrapped(event.module)
        if id(module) in models.layers or self._passed_over.get(module):
            return
        parameters = parameters_in(module)
        trainable = [parameter for parameter in parameters if parameter.requires_grad and torch.is_grad_enabled()]
        if models.is_empty() and parameters:
            self._take_models(trainable)
            return
        if self._searches >= _MOST_SEARCHES and self._take_without_search(module, parameters):
            return
        self._passed_over[module] = True
        # A model that a helper thread merely runs is that thread's to change at any moment.
        if parameters and (trainable or not self.threads.has_other_trainer()):
            models.scan()
            if id(module) not in models.layers and not (self._is_open() and models.holds_a_layer(module)):
                self._take_called(module, parameters, trainable)

    def _take_without_search(self, module: Module, parameters: Sequence[Tensor]) -> bool:
        held = {id(tensor) for optimizer in self.optimizers.live() for tensor in held_by(optimizer)}
        if self._names >= _MOST_NAMES or held.isdisjoint(map(id, parameters)) or self.models.holds_a_layer(module):
            return False
        self._add_models([module])
        return True

    def _is_open(self) -> bool:
        return self.core.path is not None

    def _take_called(self, module: Module, parameters: Sequence[Tensor], trainable: Sequence[Tensor]) -> None:
        if self.models.holds_a_layer(module):
            # What was taken for the model was a part of it, called while it was being built.
            self._take_models(trainable, from_scratch=True)
        else:
            self._take_models(parameters)

    def _take_optimizers(self, stepping: Optimizer | None = None) -> None:
        if not self._new:
            return
        fresh = []
        for _ in range(len(self._new)):
            link, builder = entry = self._new.pop(0)
            if (found := link()) is None:
                continue
            if found is not stepping and builder not in (threading.get_ident(), threading.main_thread().ident):
                self._new.append(entry)  # Its own thread may still be setting it up.
            elif inner_optimizer(found) is found and held_by(found) and id(found) not in self.optimizers.tracked:
                fresh.append(found)
        known = self.optimizers.live()
        if not fresh:
            return
        if not self._is_open():
            # Whatever ran so far was a trial, and the models can still be named anew.
            fresh = known + fresh
        self._take_models([tensor for optimizer in fresh for tensor in held_by(optimizer)], not self._is_open())
        for optimizer in fresh:
            self.optimizers.add(optimizer)
        if self._searches >= _MOST_SEARCHES:
            self._passed_over.clear()  # A model may have been evaluated before it got its optimizer.

    def _take_models(self, tensors: Sequence[Tensor], from_scratch: bool = False) -> None:
        """Takes up the models that hold these tensors, in the tensors' order."""
        models = self.models
        if from_scratch and not self._is_open():
            self.guard.start_afresh()
            models.forget()
            self.optimizers.forget()
            self.trainers.forget()
            self._passed_over.clear()
            self.emit(ModelsChanged, True)
        unplaced = {id(tensor): position for position, tensor in enumerate(tensors)}
        for tensor in models.scan().parameters.values():
            unplaced.pop(id(tensor), None)
        if not unplaced or self._searches >= _MOST_SEARCHES:
            return
        self._searches += 1
        found: dict[int, Module] = {}
        for root in _live_roots():
            if positions := [unplaced.pop(id(tensor)) for tensor in parameters_in(root) if id(tensor) in unplaced]:
                found[min(positions)] = root
        self._add_models([root for _, root in sorted(found.items())])

    def _add_models(self, roots: list[Module]) -> None:
        models = self.models
        if roots:
            if self._finder not in (None, current_thread()) and not models.is_empty():
                self.threads.note_trainer(self._finder)
                self.threads.note_trainer()
            self._finder = current_thread()
        is_alone, names = len(roots) == 1 and models.is_empty(), _variable_names()
        for root in roots:
            name = names.get(id(unwrapped(root)), type(unwrapped(root)).__name__)
            models.add(root, "" if is_alone else models.free_prefix(name))
            self._names += len(parameters_in(root)) + len(list(modules_in(root)))
        self.emit(ModelsChanged, False)

    def _take_tensors(self, leaves: list[Tensor]) -> None:
        self._tensors, names = Module(), _variable_names()
        held: dict[str, Any] = self._tensors._parameters
        for leaf in leaves:
            held[unique(names.get(id(leaf), "tensor"), set(held))] = leaf
        self.models.add(self._tensors, "")
        self.emit(ModelsChanged, False)
