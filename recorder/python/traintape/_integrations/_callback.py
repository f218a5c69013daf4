"""What the callbacks for trainers have in common."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import sys
from typing import TYPE_CHECKING, Any, ClassVar

from traintape._integrations import registered
from traintape._launch.process import make_way_for_callback
from traintape._runtime.options import Options, OptionValues
from traintape._runtime.paths import trace_path
from traintape._tape import DEFAULT_PATH, Tape, record

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Callback:
    #: The library's own class of callbacks, as "module.Class", for each name that the library is published under.
    _library_bases: ClassVar[tuple[str, ...]]

    def __init__(self, path: str | os.PathLike[str] = DEFAULT_PATH, **options: Unpack[OptionValues]) -> None:
        Options.checked(options)
        self._path, self._options = trace_path(path), options
        self._tape: Tape | None = None

    def _start(self, model: Any, optimizers: Any, step: int) -> None:
        self._stop()
        if settings := make_way_for_callback(self._path, {"start_step": step, **self._options}):
            self._tape = record(model, optimizers, settings[0], **settings[1])

    def _stop(self, error: BaseException | None = None) -> None:
        if self._tape is not None:
            self._tape._close(error)
            self._tape = None


@functools.cache
def callback_class(name: str) -> type | None:
    """The public class of a registered callback. It is made on first use, since it derives from its library's."""
    own = next((own for integration in registered() for own in integration.callbacks if own.__name__ == name), None)
    if own is None:
        return None
    bases = dict(base.rsplit(".", 1) for base in own._library_bases)
    installed = [module for module in bases if importlib.util.find_spec(module.partition(".")[0])]
    if not installed:
        package = own._library_bases[0].partition(".")[0]
        raise ImportError(f"traintape.{name} needs {package}; run `pip install {package}`")
    # A library with two names takes only the callbacks of the name that it was imported under.
    in_use = [module for module in installed if module in sys.modules] or installed[:1]
    classes = [getattr(importlib.import_module(module), bases[module]) for module in in_use]
    return type(name, (own, *classes), {"__module__": "traintape", "__doc__": own.__doc__})
