"""Hooks that take the gradient at a module's inputs and outputs.

They sit on tensors and their autograd nodes. A module's own backward hooks would change gradient
bits, and raise on in-place layers.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from traintape import _torch
from traintape._native import Pass, Site
from traintape._observe import Context


@dataclass(slots=True)
class Tap:
    """All the sites that one tensor fills, so that its gradient is measured once."""

    pass_: Pass
    sites: list[Site] = field(default_factory=list)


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
    def __init__(self, context: Context) -> None:
        self._context = context
        self._take = context.guard(self._take_gradient)
        self._on_leaves: list[RemovableHandle] = []
        self._leaves_were_used = False
        #: False outside the program's own backward passes, as in a gradient penalty's.
        self.is_listening = False

    def attach(self, tensor: Tensor, pass_: Pass) -> Tap:
        tap, take = Tap(pass_), self._take
        if tensor.grad_fn is None:
            self._attach_to_leaf(tensor, tap)
            return tap
        base, number = tensor._base, tensor.output_nr
        if base is None or base.grad_fn is None or base.numel() != tensor.numel() or type(tensor) is not Tensor:
            tensor.grad_fn.register_prehook(lambda gradients: take(tap, gradients, number))
            return tap
        # Changing a view in place reroutes its gradient past its node, to the base's.
        watch, base_number = _ViewWatch(tensor), base.output_nr
        tensor.grad_fn.register_prehook(lambda gradients: None if watch.has_changed() else take(tap, gradients, number))
        base.grad_fn.register_prehook(
            lambda gradients: take(tap, gradients, base_number) if watch.has_changed() else None
        )
        return tap

    def _attach_to_leaf(self, leaf: Tensor, tap: Tap) -> None:
        """A leaf outlives its graph, so its hooks must be taken off, or they would pile up."""
        if self._leaves_were_used and not _torch.is_in_backward():
            self.release()
        hook = unserializable_hook(lambda gradient: self._take(tap, (gradient,), 0))
        self._on_leaves.append(leaf.register_hook(hook))

    def _take_gradient(self, tap: Tap, gradients: Sequence[Any], number: int) -> None:
        if not self.is_listening or gradients[number] is None:
            return
        gradient = gradients[number]
        reading = self._context.meter.tensor(gradient) if tap.sites else None
        self._context.core.gradient(tap.pass_, tap.sites, reading)

    def after_backward(self) -> None:
        self._leaves_were_used = True

    def release(self) -> None:
        for handle in self._on_leaves:
            handle.remove()
        self._on_leaves.clear()
        self._leaves_were_used = False
