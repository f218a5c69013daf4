"""Measures how a tensor changes between forward passes, with one copy of it and two bytes for each change."""

from collections.abc import Iterator

import torch
from torch import Tensor

from traintape._measure.pieces import stretch

_PIECE = 1 << 18


def on_host(tensor: Tensor) -> Iterator[Tensor]:
    """Its elements in double precision, piece by piece. Some devices have no such dtype."""
    tensor, count = tensor.detach(), tensor.numel()
    for start in range(0, count, _PIECE):
        piece = stretch(tensor, start, min(start + _PIECE, count)).cpu()
        yield piece.to(torch.complex128 if piece.is_complex() else torch.float64)


def _finite(tensor: Tensor) -> Iterator[Tensor]:
    return (piece.nan_to_num(0, 0, 0) for piece in on_host(tensor))


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and tensor.numel() > 1


class Comparison:
    """One tensor in four passes: twice on the batch as it is, with one sample replaced, and with the others replaced.

    Every change is relative to the largest absolute value of the first pass.
    """

    def __init__(self, base: Tensor) -> None:
        # A copy, since later code may change it in place.
        self._base = base.detach().to("cpu", copy=True) if _is_plain(base) else None
        self._scale: float | None = None
        self.shape = torch.Size() if self._base is None else base.shape
        self.dtype = str(base.dtype).removeprefix("torch.")
        #: The largest change between the two passes on the same batch.
        self.noise = 0.0
        #: Each element's change with the sample replaced, and with the others replaced.
        self.changes: list[Tensor] = []

    @property
    def is_complete(self) -> bool:
        return len(self.changes) == 2

    def add(self, tensor: Tensor) -> None:
        """Takes the tensor of the next pass."""
        base = self._base
        if base is None or not _is_plain(tensor) or tensor.shape != self.shape:
            self._base = None
            return
        distances = ((own - other).abs() for own, other in zip(_finite(base), _finite(tensor), strict=True))
        if self._scale is None:
            self._scale = max(float(piece.abs().max()) for piece in _finite(base)) or 1.0
            self.noise = max(float(piece.max()) for piece in distances) / self._scale
            return
        # bfloat16 has the range and the two digits that are needed, in little memory.
        changes = torch.empty(self.shape, dtype=torch.bfloat16, device="cpu")
        for own, distance in zip(changes.view(-1).split(_PIECE), distances, strict=True):
            own.copy_(distance / self._scale)
        self.changes.append(changes)
        if self.is_complete:
            self._base = None
