"""The recorded models, and the names of their modules, parameters and buffers."""

import json
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor
from torch.nn import Module

from traintape import _native
from traintape._inspect.naming import join, unique
from traintape._inspect.objects import (
    WeakIdentityMap,
    is_training,
    members,
    modules_in,
    parameters_in,
)
from traintape._inspect.roles import fan_in_of, has_modes, roles_of, unit_axis
from traintape._inspect.wrappers import is_compiled, unwrapped, wrapped_by, wrapper_of
from traintape._runtime.events import OwnerDied, WrapperFound
from traintape._runtime.observers import Events


@dataclass(slots=True)
class Layer:
    module: weakref.ref[Module]
    name: str
    #: Empty for a class that neither PyTorch nor an integration defines.
    roles: list[str]
    #: Whether its inputs and outputs are recorded.
    is_selected: bool
    has_modes: bool
    is_compiled: bool
    #: What the native hooks need to know of it.
    traits: _native.Traits
    described_as_training: bool | None = None


@dataclass(slots=True)
class NamedTensors:
    parameters: dict[str, Tensor]
    buffers: dict[str, Tensor]
    #: The id of the module that holds each.
    owners: dict[str, int]


class Models:
    """Holds modules weakly, and looks at them anew at each step, since programs replace layers,
    materialise lazy ones and shard parameters while they run."""

    def __init__(self, core: _native.Recorder, events: Events) -> None:
        self._core, self._events = core, events
        self._roots: dict[str, weakref.ref[Module]] = {}
        #: By a root's prefix, the modules that take its place if they outlive it.
        self._submodules: dict[str, list[tuple[str, weakref.ref[Module]]]] = {}
        #: The modules that belong to no recorded model, and whether each has trainable parameters.
        self.foreign: WeakIdentityMap[bool] = WeakIdentityMap()
        self._selected: dict[str, bool] = {}
        self.layers: dict[int, Layer] = {}

    def selects(self, name: str) -> bool:
        if name not in self._selected:
            self._selected[name] = self._core.selects(name)
        return self._selected[name]

    def add(self, model: Module, prefix: str) -> None:
        self._roots[prefix] = weakref.ref(self._unwrap(model))
        self.scan()

    def add_given(self, model: Module, prefix: str) -> None:
        """A model that the user gives may be a container that was made for the call, and is freed at once."""
        self.add(model, prefix)
        self._submodules[prefix] = [(name, weakref.ref(module)) for name, module in self._walk([(prefix, model)])]

    def add_replica(self, replica: Module, original: Module) -> None:
        if layer := self.layers.get(id(original)):
            self._register(replica, layer.name, layer.is_selected)

    def forget(self) -> None:
        for known in (self._roots, self.foreign, self.layers):
            known.clear()

    def _unwrap(self, module: Module) -> Module:
        while (wrapper := wrapper_of(module)) and (inner := wrapped_by(module)) is not None:
            self._events.emit_unguarded(WrapperFound, module, wrapper)
            module = inner
        return module

    def is_any_selected(self) -> bool:
        return any(map(self.selects, [*self.scan().parameters, *(layer.name for layer in self.layers.copy().values())]))

    def _named_roots(self) -> list[tuple[str, Module]]:
        found = []
        for prefix, link in self._roots.items():
            if (root := link()) is not None:
                found.append((prefix, root))
            else:
                found += [
                    (name, module) for name, part in self._submodules.get(prefix, ()) if (module := part()) is not None
                ]
        return found

    def roots(self) -> list[Module]:
        return [root for _, root in self._named_roots()]

    def root_of(self, layer: Layer) -> Layer | None:
        """The recorded model that a layer is part of."""
        around = [entry for entry in self._named_roots() if f"{layer.name}.".startswith(join(entry[0], ""))]
        return self.layers.get(id(max(around, key=lambda entry: len(entry[0]))[1])) if around else None

    def parameter_ids(self) -> set[int]:
        """Unlike `scan`, it leaves no mark in the trace, whichever thread asks and whenever."""
        return {id(tensor) for root in self.roots() for tensor in parameters_in(root)}

    def is_empty(self) -> bool:
        return not self._roots

    def free_prefix(self, wanted: str) -> str:
        """`wanted`, numbered if a model or a layer has that name."""
        taken = self._roots.keys() | {layer.name for layer in self.layers.copy().values()}
        return unique(wanted, taken)

    def scan(self) -> NamedTensors:
        """Names any new modules, and returns all tensors by name, shared ones once."""
        found = NamedTensors({}, {}, {})
        seen: set[int] = set()
        for name, module in self._walk(self._named_roots()):
            layer = self.layers.get(id(module))
            if layer is None or layer.name != name:
                layer = self._register(module, name, self.selects(name))
            if layer.described_as_training is not (training := is_training(module)):
                layer.described_as_training = training
                self._describe(module, name, training)
            for table, into in (("_parameters", found.parameters), ("_buffers", found.buffers)):
                for key, tensor in members(module, table):
                    if id(tensor) not in seen:
                        seen.add(id(tensor))
                        into[join(name, key)], found.owners[join(name, key)] = tensor, id(module)
        return found

    def _describe(self, module: Module, name: str, training: bool) -> None:
        what_it_is = {"class": type(module).__name__, "roles": roles_of(module), "fan_in": fan_in_of(module)}
        self._core.module(name, json.dumps(what_it_is | {"in_eval_mode": not training}))

    def _walk(self, roots: list[tuple[str, Module]]) -> Iterator[tuple[str, Module]]:
        seen: set[int] = set()
        waiting = roots[::-1]
        while waiting:
            name, module = waiting.pop()
            module = self._unwrap(module)
            if id(module) not in seen:
                seen.add(id(module))
                yield name, module
                waiting += [(join(name, key), child) for key, child in reversed(members(module, "_modules"))]

    def _register(self, module: Module, name: str, is_selected: bool) -> Layer:
        key, layers = id(module), self.layers

        def forget(_: object) -> None:
            layers.pop(key, None)
            self._events.emit_unguarded(OwnerDied, key)

        flags = (is_selected, has_modes(module), is_compiled(module))
        traits = _native.Traits(name, *flags, unit_axis(module))
        layers[key] = Layer(weakref.ref(module, forget), name, roles_of(module) or [], *flags, traits)
        return layers[key]

    def identify(self, module: Module, caller: Layer | None) -> Layer | None:
        """The layer of a module that `layers` lacks: one that is new, or a wrapper. None for a foreign module."""
        if self.foreign.get(module) is not None:
            return None
        inner = unwrapped(module)
        parameters = parameters_in(inner)
        if parameters and id(inner) not in self.layers:
            ours = self.parameter_ids()
            if any(id(tensor) in ours for tensor in parameters):
                self.scan()
            # A compiler's copies of layers share their parameters.
            parameters = [tensor for tensor in parameters if id(tensor) not in ours]
        if (layer := self.layers.get(id(inner))) is not None:
            self._unwrap(module)
            # A compiled module's hooks are traced away, so its wrapper stands in for it.
            return (
                layer
                if inner is module
                else self._register(module, layer.name, layer.is_selected and is_compiled(module))
            )
        if parameters and caller is not None and not self.holds_a_layer(inner):
            # A layer kept in a plain list, which the model does not know that it has.
            self.add(inner, self.free_prefix(join(caller.name, f"<{type(inner).__name__}>")))
            return self.layers[id(inner)]
        self.foreign[module] = any(tensor.requires_grad for tensor in parameters)
        return None

    def holds_a_layer(self, module: Module) -> bool:
        """True of a container made on the fly, such as a slice of a `Sequential`."""
        return any(id(child) in self.layers for child in modules_in(module))
