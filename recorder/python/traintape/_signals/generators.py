"""The state of PyTorch's random generators: in each training pass, and when the program sets it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from traintape import _native, _torch
from traintape._measure.backends import accelerators_in_use, generators_of
from traintape._runtime.context import Context
from traintape._runtime.patches import Undo, wrap


def generator_states() -> dict[str, Tensor]:
    """By kind of device."""
    on_devices = generators_of(accelerators_in_use(only_current=True))
    return {"cpu": torch.default_generator.get_state()} | {own.device.type: state for own, state in on_devices.items()}


class Generators:
    def __init__(self, context: Context) -> None:
        self._context = context

    def install(self) -> list[Undo]:
        # Without these, a seed that is set at each step would look like a generator that is never used.
        return [wrap(torch.random, name, self._set) for name in ("manual_seed", "set_rng_state")]

    def _set(self, set_state: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = set_state(*args, **kwargs)
        if self._context.threads.has_current() and not _torch.is_in_backward():
            self._context.guard.run(self.sample, None)
        return result

    def sample(self, pass_: _native.Pass | None) -> None:
        self._context.core.generator(pass_, _native.hash_states(list(generator_states().values())))
