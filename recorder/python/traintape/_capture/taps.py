"""The Python half of recording activations: hooks that take their gradients, and tensors on devices.

The hooks sit on tensors and their autograd nodes. A module's own backward hooks would change gradient
bits, and raise on in-place layers.
"""

import functools

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from traintape import _native, _torch
from traintape._native import Reading, Samples, Tap
from traintape._runtime.context import Context


class _ViewWatch:
    """Tells whether a view was later changed in place, without keeping its memory alive."""

    def __init__(self, view: Tensor) -> None:
        with _torch.unobserved():
            self._counter = view.detach()
            self._counter.data = view.new_empty(0)
        self._version = self._counter._version

    def has_changed(self) -> bool:
        return self._counter._version != self._version


class Taps:
    """The native half calls `measure`, `units` and `attach` from outside any guard."""

    def __init__(self, context: Context) -> None:
        self._guard, self._meter = context.guard, context.meter
        self.activations = _native.Activations(context.core, self, context.meter.reads_in_place)
        self._take = context.guard.native(self.activations.take)
        self._on_leaves: list[RemovableHandle] = []
        self._leaves_were_used = False
        #: `hook(tap, number)` is `partial(self._take, tap, number)`, the hook for a node's output with that
        #: number. As a method it would cost a Python frame for each tensor.
        self.hook = functools.partial(functools.partial, self._take)

    def measure(self, tensor: Tensor) -> Reading | None:
        return self._guard.run(self._meter.tensor, tensor)

    def units(self, tensor: Tensor, axis: int) -> tuple[Samples, int] | None:
        return self._guard.run(self._units, tensor, axis)

    def attach(self, tensor: Tensor, tap: Tap) -> None:
        self._guard.run(self._attach, tensor, tap)

    def _units(self, tensor: Tensor, axis: int) -> tuple[Samples, int] | None:
        """Which units are on, and how many there are."""
        if tensor.is_nested or tensor.layout != torch.strided:
            return None
        base = tensor._base
        if base is not None and (tensor.dim(), base.dim() > 3, base.numel()) == (2, True, tensor.numel()):
            tensor, axis = base, 1  # Flattened feature maps, whose units are their channels.
        on = self._meter.units(tensor, axis % tensor.dim())
        return None if on is None else (on, tensor.shape[axis])

    def _attach(self, tensor: Tensor, tap: Tap) -> None:
        if tensor.grad_fn is None:
            self._attach_to_leaf(tensor, tap)
            return
        base, at_node = tensor._base, self.hook(tap, tensor.output_nr)
        if base is None or base.grad_fn is None or base.numel() != tensor.numel() or type(tensor) is not Tensor:
            tensor.grad_fn.register_prehook(at_node)
            return
        # Changing a view in place reroutes its gradient past its node, to the base's.
        watch, at_base = _ViewWatch(tensor), self.hook(tap, base.output_nr)
        tensor.grad_fn.register_prehook(lambda gradients: None if watch.has_changed() else at_node(gradients))
        base.grad_fn.register_prehook(lambda gradients: at_base(gradients) if watch.has_changed() else None)

    def _attach_to_leaf(self, leaf: Tensor, tap: Tap) -> None:
        """A leaf outlives its graph, so its hooks must be taken off, or they would pile up."""
        if self._leaves_were_used and not _torch.is_in_backward():
            self.release()
        hook = unserializable_hook(lambda gradient: self._take(tap, 0, (gradient,)))
        self._on_leaves.append(Tensor.register_hook(leaf, hook))  # type: ignore[no-untyped-call]

    def after_backward(self) -> None:
        self._leaves_were_used = True

    def release(self) -> None:
        while self._on_leaves:
            self._on_leaves.pop().remove()
        self._leaves_were_used = False
