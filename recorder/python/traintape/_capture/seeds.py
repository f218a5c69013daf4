"""The source of events for a program that seeds PyTorch's random generators."""

from collections.abc import Callable
from typing import Any

import torch

from traintape import _torch
from traintape._runtime.events import SeedSet
from traintape._runtime.observers import Observer
from traintape._runtime.patches import Undo, wrap


class Seeds(Observer):
    def install(self) -> list[Undo]:
        return [wrap(torch.random, name, self._set) for name in ("manual_seed", "set_rng_state")]

    def _set(self, set_state: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = set_state(*args, **kwargs)
        if self.threads.has_current() and not _torch.is_in_backward():
            self.guard.run(self.emit, SeedSet)
        return result
