"""The source of events for gradient clipping."""

from collections.abc import Callable
from typing import Any

from traintape import _torch
from traintape._runtime.events import GradientsClipping
from traintape._runtime.observers import Observer
from traintape._runtime.patches import Undo, wrap


class Clipping(Observer):
    def install(self) -> list[Undo]:
        return [wrap(*_torch.CLIP_FUNCTION, self._clip)]

    def _clip(self, clip: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.threads.has_current():
            self.guard.run(self.emit, GradientsClipping, args[1] if args[1:] else kwargs.get("max_norm"))
        return clip(*args, **kwargs)
