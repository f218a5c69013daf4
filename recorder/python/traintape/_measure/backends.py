"""One interface to `torch.cuda`, `torch.mps`, `torch.xpu` and their like, whose functions differ."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from traintape import _torch


def _takes(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # Native code may show no signature.
        pass
    return True


class Backend:
    """The functions of one device. Those of a backend with a single device, such as MPS, do not take it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.module = None if device.type in ("cpu", "meta") else getattr(torch, device.type, None)
        self._takes_device: dict[str, bool] = {}

    def has(self, name: str) -> bool:
        return hasattr(self.module, name)

    def call(self, name: str, *args: Any) -> Any:
        """Calls a function of the backend for this device. None if there is no such function."""
        function = getattr(self.module, name, None)
        if function is None:
            return None
        if name not in self._takes_device:
            self._takes_device[name] = _takes(function, len(args) + 1)
        return function(*args, self.device) if self._takes_device[name] else function(*args)

    def is_capturing(self) -> bool:
        """Whether ops go into a graph now, instead of running."""
        return bool(self.call("is_current_stream_capturing"))

    def record_event(self) -> Any:
        """An event behind the work on the device's current stream, or None where there is none to be had."""
        if (event_class := getattr(self.module, "Event", None)) is None:
            return None
        try:
            event = event_class()
            if "Event.record" not in self._takes_device:
                self._takes_device["Event.record"] = self.has("current_stream") and _takes(event.record, 1)
            event.record(*[self.call("current_stream")] if self._takes_device["Event.record"] else [])
        except NotImplementedError:  # MPS has events for its default stream only.
            return None
        return event

    @functools.cached_property
    def has_float64(self) -> bool:
        """MPS has none, nor have some of Intel's GPUs."""
        if self.device.type in ("cpu", "meta", "cuda"):
            return True
        try:
            torch.empty(1, dtype=torch.float64, device=self.device).abs()
        except (TypeError, RuntimeError):
            return False
        return True


_backends: dict[torch.device, Backend] = {}


def backend_of(device: torch.device) -> Backend:
    return _backends.get(device) or _backends.setdefault(device, Backend(device))


@functools.cache
def _lazy_backends(private_name: str, private: Any) -> list[tuple[str, Any]]:
    """The modules of the backends that start on first use, by name."""
    modules = [*((name, getattr(torch, name, None)) for name in ("cuda", "xpu", "mtia")), (private_name, private)]
    return [(name, module) for name, module in modules if hasattr(module, "is_initialized")]


def accelerators_in_use(only_current: bool) -> list[Backend]:
    """It starts no backend. MPS does not tell whether it has started, so it counts once a tensor on it was seen."""
    found = []
    for own in list(_backends.values()):
        if own.module and not own.has("is_initialized"):
            found.append(own)
    for name, module in _lazy_backends(private := _torch.private_backend_name(), vars(torch).get(private)):
        if module.is_initialized() and hasattr(module, "get_rng_state"):
            indices = [module.current_device()] if only_current else range(module.device_count())
            found += [backend_of(torch.device(name, index)) for index in indices]
    return found


def generators_of(backends: Iterable[Backend]) -> dict[Backend, Tensor]:
    """The states of those that have a generator. They live on the host, so nothing waits."""
    return {own: own.call("get_rng_state") for own in backends if own.has("get_rng_state") and not own.is_capturing()}


def generator_states(devices: Collection[torch.device]) -> dict[str, Tensor]:
    """The states of the random generators of the CPU and of a model's devices, by type of device.

    A further device of one type goes by its full name. For a type that the model is not on, it is the current device's.
    """
    states = {"cpu": torch.default_generator.get_state()}
    if current := accelerators_in_use(only_current=True):
        backends: list[Backend] = []
        for own in current:
            backends += [backend_of(device) for device in devices if device.type == own.device.type] or [own]
        for own, state in generators_of(backends).items():
            states[str(own.device) if own.device.type in states else own.device.type] = state
    return states
