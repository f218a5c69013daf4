"""The recorded models, and the names of their modules, parameters and buffers."""

import json
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn import Module

from traintape import _native
from traintape._inspect.naming import join, unique
from traintape._inspect.objects import (
    WeakIdentityMap,
    as_number,
    is_training,
    members,
    modules_in,
    parameters_in,
    stored,
)
from traintape._inspect.wrappers import HIDING, is_compiled, unwrapped, wrapped_by


def has_modes(module: Module) -> bool:
    """Whether it computes one thing in training mode and another in evaluation mode."""
    kind = type(module)
    if issubclass(kind, nn.modules.dropout._DropoutNd | nn.MultiheadAttention | nn.RNNBase):
        probability = as_number(stored(module, "p", stored(module, "dropout")))
        return not isinstance(probability, float) or probability > 0
    return issubclass(kind, nn.modules.batchnorm._NormBase) and bool(stored(module, "track_running_stats"))


def _unit_axis(module: Module) -> int | None:
    """The axis of its input that runs over units, where its class tells."""
    kind = type(module)
    if issubclass(kind, nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.modules.conv._ConvTransposeNd):
        return -1 - len(stored(module, "kernel_size", ()))
    if issubclass(kind, nn.modules.batchnorm._BatchNorm | nn.GroupNorm):
        return 1
    return -1 if issubclass(kind, nn.Linear | nn.LayerNorm) else None


@dataclass(slots=True)
class Layer:
    module: weakref.ref[Module]
    name: str
    #: Whether its inputs and outputs are recorded.
    is_selected: bool
    has_modes: bool
    is_compiled: bool
    #: All that and more, for the native hooks.
    traits: _native.Traits
    described_as_training: bool | None = None


@dataclass(slots=True)
class Tensors:
    parameters: dict[str, Tensor]
    buffers: dict[str, Tensor]
    #: The id of the module that holds each.
    owners: dict[str, int]


class Models:
    """Holds modules weakly, and looks at them anew at each step, since programs replace layers,
    materialise lazy ones and shard parameters while they run."""

    def __init__(self, core: _native.Recorder) -> None:
        self._core = core
        self._roots: dict[str, weakref.ref[Module]] = {}
        #: By a root's prefix, the modules that take its place if they outlive it.
        self._heirs: dict[str, list[tuple[str, weakref.ref[Module]]]] = {}
        #: The modules that are none of ours, and whether each has trainable parameters.
        self.strangers: WeakIdentityMap[bool] = WeakIdentityMap()
        self._selected: dict[str, bool] = {}
        self.layers: dict[int, Layer] = {}
        #: The library, if any, that keeps the parameters out of sight.
        self.hidden_by: str | None = None
        #: Called with a module's id when it dies.
        self.on_death: Callable[[int], None] = lambda _: None

    def selects(self, name: str) -> bool:
        if name not in self._selected:
            self._selected[name] = self._core.selects(name)
        return self._selected[name]

    def add(self, model: Module, prefix: str) -> None:
        self._roots[prefix] = weakref.ref(self._unwrap(model))
        self.scan()

    def add_given(self, model: Module, prefix: str) -> None:
        """The user's may be a container that was made for the call, and dies at once."""
        self.add(model, prefix)
        self._heirs[prefix] = [(name, weakref.ref(module)) for name, module in self._walk([(prefix, model)])]

    def add_replica(self, replica: Module, original: Module) -> None:
        if layer := self.layers.get(id(original)):
            self._register(replica, layer.name, layer.is_selected)

    def forget(self) -> None:
        for known in (self._roots, self.strangers, self.layers):
            known.clear()

    def _unwrap(self, module: Module) -> Module:
        while (inner := wrapped_by(module)) is not None:
            hiding = (HIDING[base.__name__] for base in type(module).__mro__ if base.__name__ in HIDING)
            self.hidden_by, module = next(hiding, self.hidden_by), inner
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
                    (name, module) for name, heir in self._heirs.get(prefix, ()) if (module := heir()) is not None
                ]
        return found

    def roots(self) -> list[Module]:
        return [root for _, root in self._named_roots()]

    def parameter_ids(self) -> set[int]:
        """Unlike `scan`, it leaves no mark in the trace, whichever thread asks and whenever."""
        return {id(tensor) for root in self.roots() for tensor in parameters_in(root)}

    def is_empty(self) -> bool:
        return not self._roots

    def free_prefix(self, wanted: str) -> str:
        """`wanted`, numbered if a model or a layer has that name."""
        taken = self._roots.keys() | {layer.name for layer in self.layers.copy().values()}
        return unique(wanted, taken)

    def scan(self) -> Tensors:
        """Names any new modules, and returns all tensors by name, shared ones once."""
        found = Tensors({}, {}, {})
        seen: set[int] = set()
        for name, module in self._walk(self._named_roots()):
            layer = self.layers.get(id(module))
            if layer is None or layer.name != name:
                layer = self._register(module, name, self.selects(name))
            if layer.described_as_training is not (training := is_training(module)):
                layer.described_as_training = training
                self._core.module(name, json.dumps({"class": type(module).__name__, "in_eval_mode": not training}))
            for table, into in (("_parameters", found.parameters), ("_buffers", found.buffers)):
                for key, tensor in members(module, table):
                    if id(tensor) not in seen:
                        seen.add(id(tensor))
                        into[join(name, key)], found.owners[join(name, key)] = tensor, id(module)
        return found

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
            self.on_death(key)

        facts = (name, is_selected, has_modes(module), is_compiled(module))
        layers[key] = Layer(weakref.ref(module, forget), *facts, _native.Traits(*facts, _unit_axis(module)))
        return layers[key]

    def identify(self, module: Module, caller: Layer | None) -> Layer | None:
        """The layer of a module that `layers` lacks: one that is new, a wrapper, or none of ours."""
        if self.strangers.get(module) is not None:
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
        self.strangers[module] = any(tensor.requires_grad for tensor in parameters)
        return None

    def holds_a_layer(self, module: Module) -> bool:
        """True of a container made on the fly, such as a slice of a `Sequential`."""
        return any(id(child) in self.layers for child in modules_in(module))
