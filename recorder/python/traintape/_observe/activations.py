"""A module call's tensors: their statistics, their units, and the taps for their gradients."""

import weakref

import torch
from torch import Tensor

from traintape._models import Layer
from traintape._native import Pass, Reading, Site
from traintape._observe import Context
from traintape._observe.taps import Tap, Taps


class Activations:
    """A tensor is often one module's output and then the next one's input, and is measured once."""

    def __init__(self, context: Context, taps: Taps) -> None:
        self._core, self._meter, self._taps = context.core, context.meter, taps
        #: The last tensor, its version and its pass, with its reading and its tap.
        self._last: tuple[weakref.ref[Tensor], int, Pass, Reading | None, Tap | None] | None = None

    def forget(self) -> None:
        self._last = None

    def record(
        self, pass_: Pass, layer: Layer, place: tuple[bool, int, int], tensor: Tensor, is_recomputed: bool
    ) -> None:
        """`place` is whether it is an output, the call's number and the tensor's index."""
        # Inference tensors keep no version, and so are measured each time.
        last, version, reading, tap = self._last, -1 if tensor.is_inference() else tensor._version, None, None
        if last is not None and last[0]() is tensor and last[1] == version >= 0 and last[2] is pass_:
            reading, tap = last[3:]
        if reading is None and not is_recomputed:
            reading = self._meter.tensor(tensor)
        site = self._core.activation(pass_, layer.name, place, reading)
        if tensor.requires_grad:
            if layer.unit_axis is not None and reading is not None and not place[0]:
                self._record_units(site, tensor, reading, layer.unit_axis)
            if torch.is_grad_enabled():
                tap = tap or self._taps.attach(tensor, pass_)
                tap.sites.append(site)
        self._last = (weakref.ref(tensor), version, pass_, reading, tap)

    def _record_units(self, site: Site, tensor: Tensor, reading: Reading, axis: int) -> None:
        if not self._core.is_rectified(site, reading) or tensor.is_nested:
            return
        base = tensor._base
        if base is not None and (tensor.dim(), base.dim() > 3, base.numel()) == (2, True, tensor.numel()):
            tensor, axis = base, 1  # Flattened feature maps, whose units are their channels.
        if on := self._meter.units(tensor, axis % tensor.dim()):
            self._core.units(site, on, tensor.shape[axis])
