"""Which threads work for which recording.

Hooks are global, and a loss, a batch or a backward pass does not say whose it is. Its thread does.
"""

import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from traintape import _torch
from traintape._inspect.objects import WeakIdentityMap
from traintape._runtime.patches import Undo, wrap


class _Lifetime:
    """Is freed when its thread ends."""


class Thread:
    def __init__(self, lifetime: _Lifetime) -> None:
        self.lifetime = weakref.ref(lifetime)
        self.parent: Thread | None = None
        #: The numbers of the recordings that it works for, and of those that it has started and that are open.
        self.works_for: set[int] = set()
        self.opened: set[int] = set()
        #: The numbers of the recordings whose parameters this thread's backward pass did not reach.
        self.ruled_out: set[int] = set()
        #: Whether it is known to run a model. Any other thread may be a helper of its parent's.
        self.has_own_work = False


class _Local(threading.local):
    def __init__(self) -> None:
        self.lifetime = _Lifetime()
        self.thread = Thread(self.lifetime)


_local = _Local()
_parents: WeakIdentityMap[Thread] = WeakIdentityMap()
_numbers = itertools.count()


def current_thread() -> Thread:
    return _local.thread


def current_thread_with_parent() -> Thread:
    thread = _local.thread
    if thread.parent is None and not thread.has_own_work:
        thread.parent = _parents.get(threading.current_thread())
    return thread


def _start(start: Callable[..., None], child: threading.Thread, /, *args: Any, **kwargs: Any) -> None:
    _parents[child] = current_thread_with_parent()
    start(child, *args, **kwargs)


class Threads:
    """One recording's threads: the one that started it, and those that use its models or optimizers."""

    def __init__(self, takes_all: bool) -> None:
        """The launcher's recording takes all threads."""
        self._takes_all, self._number = takes_all, next(_numbers)
        self._latest: Thread | None = None
        #: A recording on a worker thread is likely one of several runs, so an unknown thread is not its helper.
        self._takes_unknown_threads = takes_all or threading.get_ident() == threading.main_thread().ident
        self._trainers: tuple[Thread, ...] = ()
        #: The thread that began the latest pass.
        self._pass_thread: Thread | None = None

    def install(self) -> list[Undo]:
        if self._takes_all:
            return []
        opener, number = current_thread(), self._number
        opener.has_own_work = True
        for numbers in (opener.works_for, opener.opened):
            numbers.add(number)
        return [
            wrap(threading.Thread, "start", _start),
            lambda: opener.opened.discard(number),
            lambda: opener.works_for.discard(number),
        ]

    def has(self, thread: Thread) -> bool:
        return self._takes_all or self._number in thread.works_for

    def has_current(self) -> bool:
        return self._takes_all or self._number in _local.thread.works_for

    def may_be_helped_by(self, thread: Thread) -> bool:
        """Whether what the thread loads or logs may be this run's, as a prefetcher's batches are."""
        while not thread.has_own_work and thread.parent is not None:
            thread = thread.parent
        return self.has(thread) or (self._takes_unknown_threads and not thread.has_own_work)

    def join(self, is_trainable: Callable[[], bool] = lambda: True) -> bool:
        """The current thread uses a part of the run. False if it merely shares that part with the run."""
        thread = _local.thread
        if _torch.is_in_backward():
            # A device has one thread for the backward passes of all runs.
            return self.has(thread) or not thread.has_own_work
        if self._number in thread.opened:
            thread.works_for.add(self._number)
        elif not self.has(thread):
            if thread.has_own_work and not is_trainable():
                return False
            if thread.opened:
                self.note_trainer()
                return False
            thread.works_for.add(self._number)
            thread.has_own_work = True
        self._latest = thread
        return True

    def note_other_model(self) -> None:
        """The current thread trains what is not recorded here. Unless it runs this model too, it leaves."""
        thread = _local.thread
        thread.has_own_work = True
        if self._latest is not thread and self._number in thread.works_for:
            thread.works_for.discard(self._number)
            thread.ruled_out.discard(self._number)

    def joins_by_backward(self, reaches_parameters: Callable[[], bool]) -> bool:
        """For a thread that uses the weights and never calls the model. The graph is searched only once."""
        thread = _local.thread
        if self._number in thread.ruled_out:
            return False
        thread.ruled_out.add(self._number)
        thread.has_own_work = True
        return reaches_parameters() and self.join()

    def note_pass(self) -> None:
        self._pass_thread = _local.thread

    def is_prefetching(self) -> bool:
        """Whether the current thread loads batches for passes that another thread runs."""
        return self._pass_thread not in (None, _local.thread)

    def note_trainer(self, thread: Thread | None = None) -> None:
        thread = thread or _local.thread
        if thread not in self._trainers and not _torch.is_in_backward():
            self._trainers = (*(other for other in self._trainers if other.lifetime()), thread)

    def has_other_trainer(self) -> bool:
        """If so, that thread may free any gradient, at any moment."""
        thread = _local.thread
        if self._trainers == (thread,):
            return False
        others = sum(other is not thread and other.lifetime() is not None for other in self._trainers)
        # A device's thread works for a trainer, which waits for it.
        return others > (thread not in self._trainers and _torch.is_in_backward())
