"""The recorded models, and the names of their modules, parameters and buffers."""

import json
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn import Module

from traintape import _native
from traintape._naming import join, unique
from traintape._wrappers import HIDING, is_compiled, unwrapped, wrapped_by


def has_modes(module: Module) -> bool:
    """Whether it computes one thing in training mode and another in evaluation mode."""
    if isinstance(module, nn.modules.dropout._DropoutNd):
        return module.p > 0
    if isinstance(module, nn.MultiheadAttention | nn.RNNBase):
        return module.dropout > 0
    return isinstance(module, nn.modules.batchnorm._NormBase) and module.track_running_stats


def _unit_axis(module: Module) -> int | None:
    """The axis of its input that runs over units, where its class tells."""
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.modules.conv._ConvTransposeNd):
        return -1 - len(module.kernel_size)
    if isinstance(module, nn.modules.batchnorm._BatchNorm | nn.GroupNorm):
        return 1
    return -1 if isinstance(module, nn.Linear | nn.LayerNorm) else None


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


class Models:
    """Holds modules weakly, and looks at them anew at each step, since programs replace layers,
    materialise lazy ones and shard parameters while they run."""

    def __init__(self, core: _native.Recorder) -> None:
        self._core = core
        self._roots: dict[str, weakref.ref[Module]] = {}
        self._strangers: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
        self._selected: dict[str, bool] = {}
        self.layers: dict[int, Layer] = {}
        #: The library, if any, that keeps the parameters out of sight.
        self.hidden_by: str | None = None
        #: Called when a module dies, for whoever holds on to its tensors or to its address.
        self.on_death: Callable[[], None] = lambda: None

    def selects(self, name: str) -> bool:
        if name not in self._selected:
            self._selected[name] = self._core.selects(name)
        return self._selected[name]

    def add(self, model: Module, prefix: str) -> None:
        self._roots[prefix] = weakref.ref(self._unwrap(model))
        self.scan()

    def add_replica(self, replica: Module, original: Module) -> None:
        if layer := self.layers.get(id(original)):
            self._register(replica, layer.name, layer.is_selected)

    def forget(self) -> None:
        for known in (self._roots, self._strangers, self.layers):
            known.clear()

    def _unwrap(self, module: Module) -> Module:
        while (inner := wrapped_by(module)) is not None:
            hiding = (HIDING[base.__name__] for base in type(module).__mro__ if base.__name__ in HIDING)
            self.hidden_by, module = next(hiding, self.hidden_by), inner
        return module

    def is_any_selected(self) -> bool:
        return any(map(self.selects, [*self.scan().parameters, *(layer.name for layer in self.layers.values())]))

    def roots(self) -> list[Module | None]:
        return [root() for root in self._roots.values()]

    def is_empty(self) -> bool:
        return not self._roots

    def free_prefix(self, wanted: str) -> str:
        """`wanted`, numbered if a model or a layer has that name."""
        taken = self._roots.keys() | {layer.name for layer in self.layers.values()}
        return unique(wanted, taken)

    def scan(self) -> Tensors:
        """Names any new modules, and returns all tensors by name, shared ones once."""
        found = Tensors({}, {})
        seen: set[int] = set()
        for name, module in self._walk():
            layer = self.layers.get(id(module))
            if layer is None or layer.name != name:
                layer = self._register(module, name, self.selects(name))
            if layer.described_as_training is not module.training:
                layer.described_as_training = module.training
                self._core.module(
                    name, json.dumps({"class": type(module).__name__, "in_eval_mode": not module.training})
                )
            for owned, into in ((module._parameters, found.parameters), (module._buffers, found.buffers)):
                for key, tensor in owned.items():
                    if tensor is not None and id(tensor) not in seen:
                        seen.add(id(tensor))
                        into[join(name, key)] = tensor
        return found

    def _walk(self) -> Iterator[tuple[str, Module]]:
        seen: set[int] = set()
        waiting = [(prefix, root()) for prefix, root in reversed(self._roots.items())]
        while waiting:
            name, module = waiting.pop()
            if module is None:
                continue
            module = self._unwrap(module)
            if id(module) not in seen:
                seen.add(id(module))
                yield name, module
                waiting += [(join(name, key), child) for key, child in reversed(module._modules.items())]

    def _register(self, module: Module, name: str, is_selected: bool) -> Layer:
        key, layers = id(module), self.layers

        def forget(_: object) -> None:
            layers.pop(key, None)
            self.on_death()

        facts = (name, is_selected, has_modes(module), is_compiled(module))
        layers[key] = Layer(weakref.ref(module, forget), *facts, _native.Traits(*facts, _unit_axis(module)))
        return layers[key]

    def identify(self, module: Module, caller: Layer | None) -> Layer | None:
        """The layer of a module that `layers` lacks: one that is new, a wrapper, or none of ours."""
        if id(module) in self._strangers:
            return None
        inner = unwrapped(module)
        has_parameters = next(inner.parameters(), None) is not None
        if has_parameters and id(inner) not in self.layers:
            ours = {id(tensor) for tensor in self.scan().parameters.values()}
            # A compiler's copies of layers share their parameters.
            has_parameters = any(id(tensor) not in ours for tensor in inner.parameters())
        if (layer := self.layers.get(id(inner))) is not None:
            self._unwrap(module)
            # A compiled module's hooks are traced away, so its wrapper stands in for it.
            return (
                layer
                if inner is module
                else self._register(module, layer.name, layer.is_selected and is_compiled(module))
            )
        if has_parameters and caller is not None and not self.holds_a_layer(inner):
            # A layer kept in a plain list, which the model does not know that it has.
            self.add(inner, self.free_prefix(join(caller.name, f"<{type(inner).__name__}>")))
            return self.layers[id(inner)]
        self._strangers[id(module)] = module
        return None

    def holds_a_layer(self, module: Module) -> bool:
        """True of a container made on the fly, such as a slice of a `Sequential`."""
        return any(id(child) in self.layers for child in module.modules())
