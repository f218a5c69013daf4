"""Which threads train which models. Those that have none in common get passes and steps of their own."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from traintape._inspect.objects import parameters_in
from traintape._runtime.threads import Thread, current_thread

if TYPE_CHECKING:
    from traintape import _native
    from traintape._capture.models import Layer, Models
    from traintape._runtime.observers import Observer

T = TypeVar("T")


@dataclass(eq=False)
class Trainer:
    """A thread, with any others that run its models."""

    number: int
    #: The thread that it was made for, or that trained last.
    thread: Thread | None = None
    has_trained: bool = False
    #: Whether two threads that were alive together have trained its models, as in Hogwild.
    is_shared: bool = False
    values: dict[object, Any] = field(default_factory=dict)

    def is_vacant(self) -> bool:
        return self.thread is None or self.thread.lifetime() is None


class _Local(threading.local):
    def __init__(self, first: Trainer) -> None:
        self.trainer, self.has_called = first, False
        self.evaluation: str | None = None


class Trainers:
    def __init__(self, core: _native.Recorder, models: Models) -> None:
        self._core, self._models = core, models
        self.forget()

    def forget(self) -> None:
        self._all = [Trainer(0)]
        self._latest = self._all[0]
        #: Its `trainer` is the current thread's.
        self.local = _Local(self._latest)
        self._root_names: dict[str, str] = {}
        #: By a model's name. None for a frozen model, which may serve all threads.
        self._of_models: dict[str, Trainer | None] = {}

    def note_call(self, layer: Layer, is_differentiable: bool, is_chained: bool) -> None:
        """Before an outermost call. It `is_chained` if an earlier call computed one of its inputs."""
        if (name := self._root_names.get(layer.name)) is None:
            name = self._root_names[layer.name] = (self._models.root_of(layer) or layer).name
        local, trainer = self.local, self._of_models.get(name)
        if trainer is None:
            trainer = local.trainer if local.has_called else self._latest if is_chained else self._free_trainer()
            if is_differentiable and name not in self._of_models:
                self._of_models[name] = trainer if self._is_trainable(layer) else None
        local.has_called = True
        self._join(trainer)
        if is_differentiable:
            self._note_training(trainer)

    def at_work(self) -> Trainer | None:
        """The current thread's, if that has trained. Any other thread may be a helper of any trainer."""
        return self.local.trainer if self.local.has_called and self.local.trainer.has_trained else None

    def note_update(self) -> Trainer:
        """Before a backward pass or a step, which a thread may run for another that has called the model."""
        if self.at_work() is None:
            self._join(self._latest)
        self._note_training(self.local.trainer)
        return self.local.trainer

    def own_parameter_ids(self) -> set[int]:
        """Those that lie in the current trainer's models, and in no other."""
        own: set[int] = set()
        others: set[int] = set()
        for root in self._models.roots():
            layer = self._models.layers.get(id(root))
            is_own = layer is not None and self._of_models.get(layer.name) is self.local.trainer
            (own if is_own else others).update(map(id, parameters_in(root)))
        return own - others

    def mark_evaluation(self, name: str | None) -> str | None:
        self.local.evaluation = name
        return self._core.mark_evaluation(name)

    def _is_trainable(self, layer: Layer) -> bool:
        model = (self._models.root_of(layer) or layer).module()
        return model is not None and any(parameter.requires_grad for parameter in parameters_in(model))

    def _free_trainer(self) -> Trainer:
        trainer = next((own for own in self._all if own.is_vacant() and not own.has_trained), None)
        if trainer is None:
            self._all.append(trainer := Trainer(len(self._all)))
        trainer.thread = current_thread()
        return trainer

    def _join(self, trainer: Trainer) -> None:
        local = self.local
        if trainer is not local.trainer:
            if local.evaluation is not None:
                self._core.mark_evaluation(None)
            local.trainer = trainer
            self._core.assign_thread(trainer.number)
            if local.evaluation is not None:
                self._core.mark_evaluation(local.evaluation)

    def _note_training(self, trainer: Trainer) -> None:
        if trainer.thread is not (thread := current_thread()):
            trainer.is_shared |= not trainer.is_vacant()
            trainer.thread = thread
        self._latest, trainer.has_trained = trainer, True


class OfTrainer(Generic[T]):
    """An observer's attribute about the pass or step under way. Each trainer has a value of its own."""

    def __init__(self, initial: Callable[[], T]) -> None:
        self._initial = initial

    def __get__(self, observer: Observer, _: object = None) -> T:
        values: dict[object, T] = observer.trainers.local.trainer.values
        return values[self] if self in values else values.setdefault(self, self._initial())

    def __set__(self, observer: Observer, value: T) -> None:
        observer.trainers.local.trainer.values[self] = value
