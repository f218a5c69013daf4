"""One face for `torch.cuda`, `torch.mps`, `torch.xpu` and their like, whose functions differ."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from traintape import _torch

_PRIVATE_USE_NAME = _torch.find("torch", "_C._get_privateuse1_backend_name") or (lambda: "privateuseone")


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


def accelerators_in_use(only_current: bool) -> list[Backend]:
    """Without starting any backend. MPS does not tell if it has started, so it counts once a tensor was seen."""
    found = [known for known in list(_backends.values()) if known.module and not known.has("is_initialized")]
    for name in ("cuda", "xpu", "mtia", _PRIVATE_USE_NAME()):
        module: Any = getattr(torch, name, None)
        if hasattr(module, "is_initialized") and hasattr(module, "get_rng_state") and module.is_initialized():
            indices = [module.current_device()] if only_current else range(module.device_count())
            found += [backend_of(torch.device(name, index)) for index in indices]
    return found


def generators_of(backends: Iterable[Backend]) -> dict[Backend, Tensor]:
    """The states of those that have a generator. They live on the host, so nothing waits."""
    return {own: own.call("get_rng_state") for own in backends if own.has("get_rng_state") and not own.is_capturing()}
