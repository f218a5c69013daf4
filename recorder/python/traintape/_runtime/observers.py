"""Observers, and how they subscribe to events."""

from __future__ import annotations

import importlib
import inspect
import pkgutil
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, ParamSpec, TypeVar, overload

from traintape import _integrations, _native, _signals

if TYPE_CHECKING:
    from traintape._runtime.context import Context
    from traintape._runtime.guard import Guard
    from traintape._runtime.options import Options
    from traintape._runtime.patches import Undo

P = ParamSpec("P")
E = TypeVar("E")
F = TypeVar("F")
Self = TypeVar("Self", bound="Observer")
Handler = Callable[[Self, E], None]


class Events:
    """One recording's subscriptions.

    `emit(EventClass, *fields)` calls each subscriber inside the guard. One that fails costs only its own observation.
    """

    def __init__(self, guard: Guard) -> None:
        #: A list is changed in place and never replaced, since the native hooks hold on to it.
        self.subscribers: dict[object, list[Callable[[Any], None]]] = defaultdict(list)
        self.emit = _native.Emitter(guard.native, self.subscribers).emit

    def emit_unguarded(self, kind: Callable[P, object], /, *fields: P.args, **keywords: P.kwargs) -> None:
        """For an event that must arrive even while recording is paused, and that must not wait for the lock."""
        for subscriber in self.subscribers[kind][:]:
            subscriber(kind(*fields, **keywords))

    def unsubscribe_all(self) -> None:
        for subscribers in list(self.subscribers.values()):
            subscribers.clear()


@overload
def on(kind: type[E], /) -> Callable[[Handler[Self, E]], Handler[Self, E]]: ...
@overload
def on(kind: type[E], other: type[F], /) -> Callable[[Handler[Self, E | F]], Handler[Self, E | F]]: ...
def on(*kinds: type) -> Callable[[Any], Any]:
    """Subscribes a method of an `Observer` to a class of events, or to two."""

    def mark(method: Any) -> Any:
        method.events = kinds
        return method

    return mark


class Observer:
    """A part of one recording that hooks into PyTorch, subscribes to events, or does both."""

    def __init__(self, context: Context) -> None:
        self.context, self.core, self.options, self.guard = context, context.core, context.options, context.guard
        self.meter, self.threads, self.emit = context.meter, context.threads, context.events.emit
        self.models, self.optimizers, self.trainers = context.models, context.optimizers, context.trainers
        self._subscriptions: dict[type, list[Callable[[Any], None]]] = defaultdict(list)
        for name in dir(type(self)):
            for kind in getattr(inspect.getattr_static(type(self), name), "events", ()):
                self._subscriptions[kind].append(getattr(self, name))
        self.listen_to_all()

    def install(self) -> list[Undo]:
        """Puts in its hooks, and returns what to call when the recording ends."""
        return []

    def listen(self, kind: type, is_listening: bool) -> None:
        """Switches its subscription to a class of events on or off. An event without subscribers is never built."""
        subscribers = self.context.events.subscribers[kind]
        for method in self._subscriptions[kind]:
            if is_listening and method not in subscribers:
                subscribers.append(method)
            elif not is_listening and method in subscribers:
                subscribers.remove(method)

    def listen_to_all(self, is_listening: bool = True) -> None:
        for kind in self._subscriptions:
            self.listen(kind, is_listening)


class Subscriber(Observer):
    """An observer that every recording makes by itself. Deriving from this class is all that registers it.

    `self.record(signal, event, reading)` records a value of a declared signal, at the step, pass or call of the event.
    """

    classes: ClassVar[list[type[Subscriber]]] = []

    def __init_subclass__(cls) -> None:
        Subscriber.classes.append(cls)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.record = context.core.signal

    @classmethod
    def is_wanted(cls, options: Options) -> bool:
        """Whether a recording with these options has this subscriber."""
        return True


def subscribers_for(context: Context) -> list[Subscriber]:
    """One of each that `_signals` and `_integrations` define, in an order that is the same in every process."""
    for file in pkgutil.iter_modules(_signals.__path__):
        importlib.import_module(f"{_signals.__name__}.{file.name}")
    _integrations.registered()
    classes = sorted(Subscriber.classes, key=lambda kind: kind.__module__)
    return [kind(context) for kind in classes if kind.is_wanted(context.options)]
