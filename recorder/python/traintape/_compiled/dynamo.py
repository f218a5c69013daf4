"""Plans each graph that Dynamo gives to a backend, and tells the recordings whenever that graph runs.

Dynamo traces a function in every process, even if the backend then finds its code in a cache. What it traces, and
its guards, stay as they are.
"""

from collections.abc import Callable, Sequence
from threading import get_ident
from types import ModuleType
from typing import Any, NamedTuple, Protocol

from torch.fx import GraphModule

from traintape._compiled import taps
from traintape._compiled.inductor import Tapping
from traintape._compiled.plan import Plan, plan_for
from traintape._runtime.imports import ImportWatch
from traintape._runtime.patches import Undo, lock, wrap_in_compiler


class Run(NamedTuple):
    """What a recording makes of one call of a graph."""

    #: None if it wants no layer's tensors.
    on_product: Callable[..., object] | None
    #: Gets the graph's outputs.
    on_return: Callable[[Any], object]


class Listener(Protocol):
    def begin(self, plan: Plan, inputs: Sequence[Any]) -> Run | None: ...

    def absorbs(self, error: Exception) -> bool:
        """Whether compiling goes on without a plan, after this error in making one."""


_listeners: list[Listener] = []
_undo: list[Undo] = []


def subscribe(listener: Listener) -> Undo:
    """A graph serves all recordings, those that begin after it was compiled too."""
    with lock:
        if not _listeners:
            _undo.append(ImportWatch(["torch._dynamo.output_graph"], _hook).stop)
        _listeners.append(listener)

    def undo() -> None:
        with lock:
            _listeners.remove(listener)
            while _undo and not _listeners:
                _undo.pop()()

    return undo


def _hook(module: ModuleType) -> None:
    if hasattr(getattr(module, "OutputGraph", None), "call_user_compiler"):
        _undo.append(wrap_in_compiler(module.OutputGraph, "call_user_compiler", _compile))


def _compile(call_backend: Callable[..., Any], output: Any, module: GraphModule, /, *args: Any, **kwargs: Any) -> Any:
    plan = None
    try:
        # A graph that is exported or saved must not depend on this process.
        if not output.export and getattr(output, "package", None) is None:
            plan = plan_for(module, output.root_tx.f_code.co_varnames)
    except Exception as error:
        if not all(listener.absorbs(error) for listener in _listeners[:]):
            raise
    if plan is None or not (plan.layers or plan.losses or plan.misses_a_layer):
        return call_backend(output, module, *args, **kwargs)
    if not plan.layers:
        return _observed(call_backend(output, module, *args, **kwargs), plan)
    tapping = Tapping()
    with tapping.entered():
        compiled = call_backend(output, module, *args, **kwargs)
    plan.why_untapped = tapping.why_not
    return _observed(compiled, plan)


def _observed(compiled: Callable[..., Any], plan: Plan) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        runs = [run for listener in _listeners[:] if (run := listener.begin(plan, inputs))]
        if not runs and not taps.forward:
            return compiled(*inputs)
        thread = get_ident()
        outer = taps.forward.pop(thread, None)  # A custom operator may call another graph.
        if wanting := [run.on_product for run in runs if run.on_product]:
            taps.forward[thread] = wanting
        try:
            outputs = compiled(*inputs)
        finally:
            taps.forward.pop(thread, None)
            if outer is not None:
                taps.forward[thread] = outer
        for run in runs:
            run.on_return(outputs)
        return outputs

    return run
