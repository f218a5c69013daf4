"""Sees module calls without PyTorch's hooks, for as long as that makes no difference but in time.

PyTorch calls a module much more slowly as soon as there is any global hook. So after a backward pass the hooks are
taken out, and the function that would run them gets code that reports each call itself. They come back for anything
that depends on them or on their order: the compiler, another hook, another recording or another thread.
"""

import types
from collections.abc import Callable
from threading import get_ident
from typing import Any

from torch.nn import Module

from traintape import _native, _torch
from traintape._capture import global_hooks
from traintape._capture.calls import EagerCalls
from traintape._capture.skipped_passes import SkippedPasses
from traintape._capture.taps import hook_natively
from traintape._runtime.context import Context
from traintape._runtime.events import BackwardEnded, OutermostCallStarting
from traintape._runtime.imports import ImportWatch
from traintape._runtime.observers import Observer, on
from traintape._runtime.patches import Undo, copy_of, lock, wrap_in_compiler


def _reporting_call(self: Module, /, *args: Any, _traintape: Any = None, **kwargs: Any) -> Any:
    """It runs with PyTorch's globals. No native frame may lie beneath `call`: Python ends a daemon thread by
    unwinding it, which aborts at such a frame."""
    call, begin_inner, end, call_otherwise = _traintape
    if not begin_inner(self, args):
        return call_otherwise(self, args, kwargs)
    try:
        output = call(self, *args, **kwargs)
    except BaseException:
        end(self, args, kwargs, None)
        raise
    end(self, args, kwargs, output)
    return output


_REPORTING_CODE = _reporting_call.__code__.replace(co_name=_torch.MODULE_CALL)
_torch.skip_frames(_REPORTING_CODE)


class DirectCalls(Observer):
    def __init__(self, context: Context, calls: EagerCalls, skipped: SkippedPasses | None) -> None:
        super().__init__(context)
        self._calls, self._skipped = calls, skipped
        self._function: Any = getattr(Module, _torch.MODULE_CALL, None)
        self._native = _native.DirectCalls(self.guard.native, calls.native, calls.after_call, _torch)
        #: PyTorch's own function, once it has been replaced.
        self._call: Any = None
        self._is_on = False
        self._threads_that_call: set[int] = set()
        self._undo: list[Undo] = []
        self.listen(BackwardEnded, type(self._function) is types.FunctionType and not self._function.__closure__)

    def install(self) -> list[Undo]:
        return [self._end, ImportWatch([_torch.TRACER_MODULE], self._watch_compiler).stop]

    def _end(self) -> None:
        self._stop()
        while self._undo:
            self._undo.pop()()

    def _watch_compiler(self, module: types.ModuleType) -> None:
        if hasattr(module, _torch.TRACER):
            self._undo.append(wrap_in_compiler(getattr(module, _torch.TRACER), "__init__", self._before_tracing))
        else:
            self.listen(BackwardEnded, False)
            self._stop()

    def _before_tracing(self, begin: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Compiled code depends on the hooks that there are, and would be compiled again once they came back."""
        self._stop()
        return begin(*args, **kwargs)

    @on(OutermostCallStarting)
    def _note_thread(self, _: OutermostCallStarting) -> None:
        """The hooks may be taken out only while no thread is between them."""
        if not _torch.is_in_backward():  # A device's thread works while the program's own waits.
            self._threads_that_call.add(get_ident())

    @on(BackwardEnded)
    def _start(self, _: BackwardEnded) -> None:
        if self._is_on or self._threads_that_call != {get_ident()} or self._calls.innermost() is not None:
            return
        with lock:
            if global_hooks.serve_one_recording() and not _torch.has_compiled():
                self._call, self._is_on = copy_of(self._function), True
                global_hooks.take_out(self._restore, hook_natively())
                parts = (self._call, self._native.begin_inner, self._native.end, self._call_otherwise)
                self._function.__kwdefaults__ = {"_traintape": parts}
                self._function.__code__ = _REPORTING_CODE

    def _stop(self) -> None:
        """A call that is under way still reports its end."""
        with lock:
            if self._is_on:
                global_hooks.put_back()

    def _restore(self) -> None:
        self._function.__code__, self._is_on = self._call.__code__, False
        self._function.__kwdefaults__ = self._call.__kwdefaults__
        self._calls.sees_inner_calls = True

    def _call_otherwise(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For an outermost call, and for any other that is not ordinary."""
        is_new_thread = get_ident() not in self._threads_that_call and _torch.graph_task_id() == -1
        if is_new_thread or self._native.needs_hooks(module):
            callback = _torch.set_frame_callback(None)
            self._stop()
            _torch.set_frame_callback(callback)
            return self._call(module, *args, **kwargs)
        is_alone = self._skipped is not None and self.guard.run(self._skipped.has_nothing_to_record_within, module)
        self.guard.run(self._calls.before_call, module, args)
        output = None
        try:
            if is_alone:
                self._see_inner_calls(False)
            output = self._call(module, *args, **kwargs)
            return output
        finally:
            if is_alone:
                self._see_inner_calls(True)
            self._native.end(module, args, kwargs, output)

    def _see_inner_calls(self, are_seen: bool) -> None:
        with lock:
            if self._is_on:
                self._function.__code__ = _REPORTING_CODE if are_seen else self._call.__code__
                self._calls.sees_inner_calls = are_seen


_torch.skip_frames(DirectCalls._call_otherwise.__code__)
