"""The source of events for logged scalars: traintape's own, and those of the loggers that integrations name."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

from traintape import _integrations
from traintape._inspect.nested import children
from traintape._inspect.objects import as_number
from traintape._integrations import LogMethod
from traintape._runtime.context import Context
from traintape._runtime.events import ScalarLogged
from traintape._runtime.imports import ImportWatch
from traintape._runtime.observers import Observer
from traintape._runtime.patches import Undo, wrap
from traintape._runtime.threads import current_thread_with_parent

_logging_threads: set[int] = set()


@contextlib.contextmanager
def not_copied() -> Iterator[None]:
    """What this thread logs to other loggers meanwhile is in the trace already."""
    thread = threading.get_ident()
    is_outermost = thread not in _logging_threads
    _logging_threads.add(thread)
    try:
        yield
    finally:
        if is_outermost:
            _logging_threads.discard(thread)


def _text(name: Any) -> str | None:
    return str.__str__(name) if issubclass(type(name), str) else str(name) if type(name) is int else None


def _scalars(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if issubclass(type(value), Mapping):
        for key, item in children(value):
            if (part := _text(key)) is not None:
                yield from _scalars(f"{name}/{part}" if name else part, item)
    elif (number := as_number(value)) is not None and (isinstance(number, float) or number.numel() == 1):
        yield name, number


class Loggers(Observer):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._methods = [method for integration in _integrations.registered() for method in integration.log_methods]
        self._undo: list[Undo] = []

    def install(self) -> list[Undo]:
        modules = list(dict.fromkeys(method.module for method in self._methods))
        return [self._unwrap, ImportWatch(modules, self._imported).stop]

    def log(self, name: str, value: Any) -> None:
        if value is None:
            return
        try:
            reading = self.meter.number(float(value) if as_number(value) is None else value)
        except (TypeError, ValueError):
            raise TypeError(f"log({name}=...) got a {type(value).__name__}; give it a number or a tensor") from None
        if reading:
            self.emit(ScalarLogged, name, value, reading)

    def _unwrap(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _imported(self, module: ModuleType) -> None:
        for method in (method for method in self._methods if method.module == module.__name__):
            class_name, _, name = method.method.partition(".")
            owner = getattr(module, class_name, None)
            signature = list(inspect.signature(getattr(owner, name)).parameters) if hasattr(owner, name) else None
            if signature is not None and set(method.parameters or ()) <= set(signature):
                self._undo.append(wrap(owner, name, functools.partial(self._call, method, signature)))
            else:
                reason = f"scalars logged with {method.module}.{method.method} cannot be copied in this version"
                self.guard.unseen("logged scalars", reason)

    def _call(
        self, method: LogMethod, signature: list[str], log: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        is_own, parameters = self.threads.may_be_helped_by(current_thread_with_parent()), method.parameters
        if is_own and parameters and threading.get_ident() not in _logging_threads:
            given = dict(zip(signature, args, strict=False)) | kwargs
            if (name := _text(given.get(parameters[0])) if len(parameters) > 1 else "") is not None:
                self.guard.run(self._copy, name, given.get(parameters[-1]))
        # Another thread's recording may have wrapped the same method, further in.
        with not_copied() if is_own else contextlib.nullcontext():
            return log(*args, **kwargs)

    def _copy(self, name: str, value: Any) -> None:
        for scalar in _scalars(name, value):
            self.log(*scalar)
