"""Chooses how each tensor is measured: in place by the CPU kernel, or with torch ops."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from traintape import _native, _torch
from traintape._measure import reduce
from traintape._measure.transfer import Outbox
from traintape._native import Reading, Samples


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a distributed tensor, and any other tensor as it is."""
    if type(tensor) is not Tensor and is_distributed(tensor):
        part: Tensor = tensor._local_tensor  # type: ignore[attr-defined]
        return part
    return tensor


def is_distributed(tensor: Tensor) -> bool:
    return type(tensor).__name__ == "DTensor"


def shard_of(tensor: Any) -> int | None:
    """Which part of a sharded tensor this rank holds. Replicas of one part have one number."""
    if not is_distributed(tensor) or all(placement.is_replicate() for placement in tensor.placements):
        return None
    mesh, part = tensor.device_mesh, 0
    for placement, size, position in zip(tensor.placements, mesh.shape, mesh.get_coordinate() or (), strict=False):
        part = part if placement.is_replicate() else part * size + position
    return part


def _has_no_values(tensor: Tensor) -> bool:
    """Lazy, fake and freed tensors, and those whose ops a CUDA graph would capture."""
    fake = sys.modules.get("torch._subclasses.fake_tensor")
    if torch.nn.parameter.is_lazy(tensor) or (fake is not None and fake.is_fake(tensor)):
        return True
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        return True
    has_storage = (
        type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
    )
    return (
        has_storage
        and tensor.numel() > 0
        and (tensor.is_cpu or tensor.is_cuda)
        and not tensor.untyped_storage().nbytes()
    )


def _is_ordinary(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested and not is_distributed(tensor)
    return is_dense and not _has_no_values(tensor) and tensor.numel() > 0


def _values(tensor: Tensor) -> Tensor:
    """A dense, real tensor with all the elements that may not be zero."""
    tensor = tensor.detach()
    if tensor.is_nested:
        tensor = (
            tensor.values()
            if tensor.layout == torch.jagged
            else torch.cat([row.reshape(-1) for row in tensor.unbind()])
        )
    elif tensor.is_sparse and tensor.is_cpu:
        tensor = tensor.coalesce().values()
    elif tensor.layout != torch.strided:
        # On a device, coalescing would wait to learn how many indices are distinct.
        tensor = tensor.to_dense()
    elif tensor.is_quantized:
        tensor = tensor.dequantize()
    return tensor.abs() if tensor.is_complex() else tensor.resolve_neg()


class Meter:
    """Its methods return None for a tensor that has no values."""

    def __init__(self) -> None:
        self._outboxes: dict[torch.device, Outbox] = {}

    def _outbox(self, device: torch.device) -> Outbox:
        return self._outboxes.get(device) or self._outboxes.setdefault(device, Outbox(device))

    def tensor(self, tensor: Tensor) -> Reading | None:
        return _native.read(tensor) or self._reduce(local(tensor))

    def _reduce(self, tensor: Tensor) -> Reading | None:
        with _torch.unobserved():
            if _has_no_values(tensor):
                return None
            return _native.read(tensor.detach()) or self._outbox(tensor.device).moments(_values(tensor), of=tensor)

    def number(self, value: Any) -> Reading | None:
        return self.tensor(value) if isinstance(value, Tensor) else _native.read_number(float(value))

    def samples(self, tensor: Tensor) -> Samples | None:
        if samples := _native.read_samples(tensor):
            return samples
        with _torch.unobserved():
            tensor = local(tensor)
            if _has_no_values(tensor):
                return None
            plain = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
            plain = _values(plain.to_dense() if plain.is_sparse else plain)
            return _native.read_samples(plain) or self._outbox(plain.device).samples(plain)

    def units(self, tensor: Tensor, axis: int) -> Samples | None:
        """Which units along an axis are on for any sample."""
        if on := _native.read_units(tensor, axis):
            return on
        with _torch.unobserved():
            if not _is_ordinary(tensor):
                return None
            return self._outbox(tensor.device).words([reduce.units_on(tensor.detach(), axis)])

    def classes(self, targets: Tensor, classes: int, ignored: int | None) -> Sequence[Reading | None]:
        """The count of valid targets, the classes among them, and their entropy."""
        if tally := _native.read_classes(targets, ignored):
            return tally
        with _torch.unobserved():
            parts = reduce.tally_classes(targets, classes, ignored) if _is_ordinary(targets) else []
        return [self.tensor(part) for part in parts]

    def snapshot(self, weight: Tensor, earlier: Tensor | None = None) -> Tensor | None:
        """A copy of a weight on its own device, in the memory of an earlier one if that fits."""
        with _torch.unobserved(), torch.inference_mode(False):
            weight = local(weight)
            if _has_no_values(weight) or weight.layout != torch.strided:
                return None
            return (
                earlier.copy_(weight.detach())
                if earlier is not None and fits(earlier, weight)
                else weight.detach().clone()
            )

    def update(self, weight: Tensor, snapshot: Tensor) -> tuple[Reading | None, Reading | None]:
        """The weight and its change since `snapshot`, which becomes a copy of it."""
        weight = local(weight)
        if both := _native.read_update(weight, snapshot):
            return both
        with _torch.unobserved():
            dtype = weight.dtype if weight.is_complex() else reduce.working_dtype(weight)
            change = weight.detach().to(dtype) - snapshot.to(dtype)
            snapshot.copy_(weight)
        return self.tensor(weight), self.tensor(change)

    def send(self) -> None:
        """Starts each device's copy to the host."""
        for outbox in list(self._outboxes.values()):
            with _torch.unobserved():
                outbox.send()

    def drain(self) -> None:
        for outbox in list(self._outboxes.values()):
            with _torch.unobserved():
                outbox.drain()


def fits(snapshot: Tensor, weight: Tensor) -> bool:
    """False once the weight has been moved, cast or resized."""
    weight = local(weight)
    return snapshot.shape == weight.shape and snapshot.dtype == weight.dtype and snapshot.device == weight.device
