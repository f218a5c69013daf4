"""Backward passes: their roots, which make the loss, and the scale that they carry."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from traintape import _torch
from traintape._capture.extras import Extras
from traintape._capture.steps import Steps
from traintape._capture.taps import Taps
from traintape._inspect.graph import broadcast_size, leaves_of, nodes_of
from traintape._inspect.nested import tensors_in
from traintape._inspect.objects import stored
from traintape._native import Pass, Reading, read_number
from traintape._runtime.context import COMPILED, Context
from traintape._runtime.patches import Undo, wrap
from traintape._signals.batches import Batches
from traintape._signals.components import Components, Term, release, scalings
from traintape._signals.parameters import Gradients

_GRAD_PARAMETERS = ("outputs", "inputs", "grad_outputs", "retain_graph", "create_graph")


@dataclass(slots=True)
class _Scaled:
    """Left on the node of a loss that a scaler has multiplied."""

    loss: Reading
    scale: Reading


@dataclass(slots=True)
class _Running:
    scale: Reading | None
    terms: list[Term]


class Backward:
    def __init__(
        self, context: Context, taps: Taps, batches: Batches, components: Components, steps: Steps, extras: Extras
    ) -> None:
        self._context, self._taps, self._batches = context, taps, batches
        self._components, self._steps, self._extras = components, steps, extras
        self._key = f"traintape scale {id(self)}"
        self._running_threads: set[int] = set()
        self._has_run = self._has_scaled = False

    def install(self) -> list[Undo]:
        return [
            wrap(torch.autograd, "backward", self._backward),
            wrap(torch.autograd, "grad", self._grad),
            wrap(torch.amp.GradScaler, "scale", self._scale),
        ]

    def _scale(self, scale: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        if scaled is not outputs and self._context.threads.has_current():
            self._context.guard.run(self._mark_scaled, scaler, outputs, scaled)
        return scaled

    def _mark_scaled(self, scaler: Any, losses: Any, scaled: Any) -> None:
        meter, self._has_scaled = self._context.meter, True
        factor = stored(scaler, "_scale")
        if factor is None:
            self._context.guard.unseen("loss scale", "this PyTorch's GradScaler hides its scale")
            return
        for before, after in zip(tensors_in(losses), tensors_in(scaled), strict=False):
            if after.grad_fn is not None and (loss := meter.tensor(before)) and (scale := meter.tensor(factor)):
                metadata: Any = after.grad_fn.metadata
                metadata[self._key] = _Scaled(loss, scale)

    def _backward(self, backward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._run(backward, args, kwargs, args[0] if args else kwargs.get("tensors"), None)

    def _grad(self, grad: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if args[1:] and issubclass(type(args[1]), Iterator):
            # A generator, such as `model.parameters()`, can be read only once.
            args = (args[0], tuple(args[1]), *args[2:])
        elif issubclass(type(kwargs.get("inputs")), Iterator):
            kwargs["inputs"] = tuple(kwargs["inputs"])
        named = dict(zip(_GRAD_PARAMETERS, args, strict=False)) | kwargs
        if self._context.guard.run(self._is_for_training, named):
            return self._run(grad, args, kwargs, named.get("outputs"), tensors_in(named["inputs"]))
        return grad(*args, **kwargs)

    def _is_for_training(self, named: dict[str, Any]) -> bool:
        """Not so the gradients at inputs, nor those that a penalty or an inner loop builds on."""
        if named.get("create_graph") or named.get("retain_graph"):
            return False
        wanted = {id(tensor) for tensor in tensors_in(named.get("inputs"))}
        return not wanted.isdisjoint(self._context.models.parameter_ids()) and self._context.threads.join()

    def _run(
        self,
        engine: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        roots: Any,
        inputs: list[Tensor] | None,
    ) -> Any:
        guard, thread = self._context.guard, threading.get_ident()
        # Reentrant checkpoints run a backward pass within the program's own.
        running = None if thread in self._running_threads else guard.run(self._begin, roots)
        if running is None:
            return engine(*args, **kwargs)
        result = None
        self._running_threads.add(thread)
        self._taps.activations.listen(True)
        try:
            result = engine(*args, **kwargs)
            return result
        finally:
            self._running_threads.discard(thread)
            self._taps.activations.listen(False)
            guard.run(self._end, running, inputs, result)

    def _begin(self, given: Any) -> _Running | None:
        context, roots = self._context, tensors_in(given)
        if _torch.is_in_backward() or not any(root.requires_grad for root in roots):
            return None
        if not context.threads.has_current() and not context.threads.joins_by_backward(lambda: self._reaches(roots)):
            return None
        context.threads.note_trainer()
        if self._extras.discovery is not None:
            self._extras.discovery.before_backward(roots)
        context.on_training()
        self._steps.before_pass(differentiable=True)
        pass_ = context.core.current_pass(True)
        if pass_ is None:
            if not context.threads.has_other_trainer():  # Its step may have ended this thread's pass.
                context.guard.unseen(
                    "activations", "no module call was seen: the model is compiled, or used through its weights"
                )
            pass_, _ = context.core.enter("", True, True, False)
            self._batches.begin_pass(pass_, [])
        self._batches.before_backward(pass_)
        self._extras.generators.sample(pass_)
        if not self._has_run:
            self._has_run = True
            self._read_first_graph(pass_, roots)

        readings, scale, are_scaled = self._read_roots(roots)
        context.core.begin_backward(readings, scale, are_scaled, self._steps.is_repeating)
        self._steps.before_backward()
        return _Running(scale, self._components.find(roots[0]) if len(roots) == 1 else [])

    def _reaches(self, roots: list[Tensor]) -> bool:
        return not self._context.models.parameter_ids().isdisjoint(map(id, leaves_of(roots)))

    def _read_roots(self, roots: list[Tensor]) -> tuple[list[Reading], Reading | None, bool]:
        """Their readings, the loss scale, and whether the readings carry that."""
        scale = None
        if self._has_scaled:
            marks = [self._find_mark(root) for root in roots]
            scale = next((mark.scale for mark, _ in marks if mark is not None), None)
            if all(is_on_root for _, is_on_root in marks):
                return [mark.loss for mark, _ in marks if mark is not None], scale, False
        return [reading for root in roots if (reading := self._context.meter.tensor(root))], scale, scale is not None

    def _read_first_graph(self, pass_: Pass, roots: list[Tensor]) -> None:
        if any(type(node).__name__ == "CompiledFunctionBackward" for node in nodes_of(roots)):
            self._context.guard.unseen("activations", COMPILED)
        if size := broadcast_size(roots):
            self._context.core.signal(pass_, "broadcast", read_number(size))

    def _find_mark(self, root: Tensor) -> tuple[_Scaled | None, bool]:
        for node in scalings(root.grad_fn) if root.grad_fn is not None else ():
            metadata: Any = node.metadata
            if mark := metadata.get(self._key):
                return mark, node is root.grad_fn
        return None, False

    def _end(self, running: _Running, inputs: list[Tensor] | None, result: Any) -> None:
        release(running.terms)
        self._context.core.end_backward([(term.name, term.value, term.gradient) for term in running.terms])
        self._taps.after_backward()
        returned: Gradients | None = None
        if inputs is not None and isinstance(result, tuple):
            returned = {id(tensor): gradient for tensor, gradient in zip(inputs, result, strict=False)}
        self._steps.after_backward(running.scale, returned)
        self._extras.probe.after_backward(returned)
