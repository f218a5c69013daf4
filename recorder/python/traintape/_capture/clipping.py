"""The source of events for gradient clipping."""

import functools
from collections.abc import Callable
from typing import Any

from traintape import _torch
from traintape._runtime.events import GradientsClipping
from traintape._runtime.observers import Observer
from traintape._runtime.patches import Undo, wrap_undecorated


def report_clipping(observer: Observer, clip: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A wrapper for a function whose second parameter is `max_norm`."""
    if observer.threads.has_current():
        observer.guard.run(observer.emit, GradientsClipping, args[1] if args[1:] else kwargs.get("max_norm"))
    return clip(*args, **kwargs)


class Clipping(Observer):
    def install(self) -> list[Undo]:
        return [wrap_undecorated(*_torch.CLIP_FUNCTION, functools.partial(report_clipping, self))]
