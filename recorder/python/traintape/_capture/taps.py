"""The Python half of recording activations: hooks that take their gradients, and tensors that need torch ops.

The hooks sit on tensors and their autograd nodes. A module's own backward hooks would change gradient
bits, and raise on in-place layers.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from traintape import _native, _torch
from traintape._native import GradientHook, Reading, Samples, Tap
from traintape._runtime.context import Context
from traintape._runtime.observers import Observer
from traintape._runtime.patches import Undo


class _ViewWatch:
    """Tells whether a view was later changed in place, without keeping its memory alive."""

    def __init__(self, view: Tensor) -> None:
        with _torch.unobserved():
            self._counter = view.detach()
            self._counter.data = view.new_empty(0)
        self._version = self._counter._version

    def has_changed(self) -> bool:
        return self._counter._version != self._version


@functools.cache
def _sole_views() -> _native.SoleViews | None:
    """It learns from examples how this PyTorch counts references. Without it, every view is watched."""
    if _torch.next_node_number is None or _torch.is_symbolic():
        return None
    with _torch.unobserved(), torch.inference_mode(False), torch.enable_grad():
        leaf = torch.ones(1, device="cpu", requires_grad=True)
        held, viewed = leaf + 1, (leaf + 1).view(1)
        try:
            return _native.SoleViews(_torch.next_node_number, (leaf + 1).view(1), [held.view(1), viewed.view(1)])
        except AttributeError:
            return None


_call_natively = GradientHook.__call__


def _call_untraced(hook: GradientHook, gradients: Sequence[Tensor | None]) -> None:
    """Compiled autograd traces hooks, and cannot trace a native one."""
    if not (_torch.is_in_dynamo() or _torch.is_compiler_at_work()):
        _call_natively(hook, gradients)


GradientHook.__call__ = _call_untraced  # type: ignore[assignment]


class _HookTable(dict[int, Any]):
    __slots__ = ("__weakref__",)


def hook_natively() -> Undo:
    """Runs no Python code to hook a tensor or to take its gradient. It must be undone before the compiler runs."""
    owner, name = _torch.HOOK_REGISTRAR
    is_inherited = hasattr(owner, name) and name not in vars(owner)
    if is_inherited:
        setattr(owner, name, _native.HookRegistrar(getattr(owner, name), _HookTable))
    GradientHook.__call__ = _call_natively  # type: ignore[method-assign]

    def undo() -> None:
        GradientHook.__call__ = _call_untraced  # type: ignore[assignment]
        if is_inherited:
            delattr(owner, name)

    return undo


class Taps(Observer):
    """The native half calls `measure`, `units` and `attach` from outside the guard."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.activations = _native.Activations(self.core, self.guard.native, self, _sole_views())
        self._on_leaves: list[RemovableHandle] = []
        #: Whether a backward pass has run since the hooks on leaves were put on.
        self.were_leaves_used = False

    def install(self) -> list[Undo]:
        return [self._unhook_leaves, self.activations.forget]

    def measure(self, tensor: Tensor) -> Reading | None:
        return self.guard.run(self.meter.tensor, tensor)

    def units(self, tensor: Tensor, axis: int) -> tuple[Samples, int] | None:
        return self.guard.run(self._units, tensor, axis)

    def attach(self, tensor: Tensor, tap: Tap) -> None:
        self.guard.run(self._attach, tensor, tap)

    def _units(self, tensor: Tensor, axis: int) -> tuple[Samples, int] | None:
        """Which units are active, and how many units there are."""
        if tensor.is_nested or tensor.layout != torch.strided:
            return None
        base = tensor._base
        if base is not None and (tensor.dim(), base.dim() > 3, base.numel()) == (2, True, tensor.numel()):
            tensor, axis = base, 1  # Flattened feature maps, whose units are their channels.
        on = self.meter.units(tensor, axis % tensor.dim())
        return None if on is None else (on, tensor.shape[axis])

    def _attach(self, tensor: Tensor, tap: Tap) -> None:
        if tensor.grad_fn is None:
            self._attach_to_leaf(tensor, tap)
            return
        base, at_node = tensor._base, GradientHook(self.activations, tap, tensor.output_nr)
        if base is None or base.grad_fn is None or base.numel() != tensor.numel() or type(tensor) is not Tensor:
            tensor.grad_fn.register_prehook(at_node)
            return
        # Changing a view in place reroutes its gradient past its node, to the base's.
        watch, at_base = _ViewWatch(tensor), GradientHook(self.activations, tap, base.output_nr)
        tensor.grad_fn.register_prehook(lambda gradients: None if watch.has_changed() else at_node(gradients))
        base.grad_fn.register_prehook(lambda gradients: at_base(gradients) if watch.has_changed() else None)

    def _attach_to_leaf(self, leaf: Tensor, tap: Tap) -> None:
        """A leaf outlives its graph, so its hooks must be taken off, or they would pile up."""
        if self.were_leaves_used and not _torch.is_in_backward():
            self._unhook_leaves()
        take = GradientHook(self.activations, tap, 0)
        hook = unserializable_hook(lambda gradient: take((gradient,)))
        self._on_leaves.append(Tensor.register_hook(leaf, hook))  # type: ignore[no-untyped-call]

    def _unhook_leaves(self) -> None:
        while self._on_leaves:
            self._on_leaves.pop().remove()
        self.were_leaves_used = False
