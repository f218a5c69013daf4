"""The recorded models, and the names of their modules, parameters and buffers."""

import json
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor
from torch.nn import Module

from traintape import _native

# Wrappers whose attribute would otherwise show in every name, by class name.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}
_wrapped_attribute: weakref.WeakKeyDictionary[type, str | None] = weakref.WeakKeyDictionary()


def wrapped_by(module: Module) -> Module | None:
    """The module within a wrapper; None for any other module."""
    kind = type(module)
    if kind not in _wrapped_attribute:
        _wrapped_attribute[kind] = next(
            (_WRAPPERS[base.__name__] for base in kind.__mro__ if base.__name__ in _WRAPPERS), None
        )
    attribute = _wrapped_attribute[kind]
    return None if attribute is None else module._modules.get(attribute)


def unwrapped(module: Module) -> Module:
    while (inner := wrapped_by(module)) is not None:
        module = inner
    return module


def is_compiled(module: Module) -> bool:
    return type(module).__name__ == "OptimizedModule"


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


@dataclass(slots=True)
class Layer:
    module: weakref.ref[Module]
    name: str
    #: Whether its inputs and outputs are recorded.
    is_selected: bool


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

    def selects(self, name: str) -> bool:
        if name not in self._selected:
            self._selected[name] = self._core.selects(name)
        return self._selected[name]

    def add(self, model: Module, prefix: str) -> None:
        self._roots[prefix] = weakref.ref(unwrapped(model))
        self.scan()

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
                self._register(module, name, self.selects(name))
                self._core.module(name, json.dumps({"class": type(module).__name__}))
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
            module = unwrapped(module)
            if id(module) not in seen:
                seen.add(id(module))
                yield name, module
                waiting += [(join(name, key), child) for key, child in reversed(module._modules.items())]

    def _register(self, module: Module, name: str, is_selected: bool) -> Layer:
        key, layers = id(module), self.layers
        layers[key] = Layer(weakref.ref(module, lambda _: layers.pop(key, None)), name, is_selected)
        return layers[key]

    def identify(self, module: Module, caller: Layer | None) -> Layer | None:
        """The layer of a module that `layers` lacks: one that is new, a wrapper, or none of ours."""
        if id(module) in self._strangers:
            return None
        inner = unwrapped(module)
        has_parameters = next(inner.parameters(), None) is not None
        if has_parameters and id(inner) not in self.layers:
            self.scan()
        if (layer := self.layers.get(id(inner))) is not None:
            # A compiled module's hooks are traced away, so its wrapper stands in for it.
            return (
                layer
                if inner is module
                else self._register(module, layer.name, layer.is_selected and is_compiled(module))
            )
        if has_parameters and caller is not None and not self._shares_parameters(inner):
            # A layer kept in a plain list, which the model does not know that it has.
            self.add(inner, self.free_prefix(join(caller.name, f"<{type(inner).__name__}>")))
            return self.layers[id(inner)]
        self._strangers[id(module)] = module
        return None

    def _shares_parameters(self, module: Module) -> bool:
        """True of a container made on the fly, such as a slice of a `Sequential`."""
        return any(id(child) in self.layers for child in module.modules())


def unique(wanted: str, taken: set[str]) -> str:
    numbered = (f"{wanted}#{number}" for number in range(2, len(taken) + 3))
    return wanted if wanted not in taken else next(name for name in numbered if name not in taken)
