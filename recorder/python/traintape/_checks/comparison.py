"""Compares a tensor across runs of a model, with one copy of it and a flag for each element."""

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
    """It takes a tensor as it is; again; with one sample changed; and with the others changed."""

    def __init__(self, base: Tensor) -> None:
        # A copy, since later code may change it in place.
        self._base = base.detach().to("cpu", copy=True) if _is_plain(base) else None
        self._tolerance: float | None = None
        self.shape = torch.Size() if self._base is None else base.shape
        #: The elements that changed with the sample, and those that changed with the others.
        self.changes: list[Tensor] = []
        #: By however little.
        self.differs_with_sample = False

    @property
    def is_complete(self) -> bool:
        return len(self.changes) == 2

    def add(self, run: Tensor) -> None:
        base = self._base
        if base is None or not _is_plain(run) or run.shape != self.shape:
            self._base = None
            return
        distances = ((own - other).abs() for own, other in zip(_finite(base), _finite(run), strict=True))
        if self._tolerance is None:
            rounding = (
                torch.finfo(base.dtype).eps * (64 if base.element_size() > 2 else 4) if base.is_floating_point() else 0
            )
            largest = max(float(piece.abs().max()) for piece in _finite(base))
            self._tolerance = max(4 * max(float(piece.max()) for piece in distances), rounding * largest)
            return
        flags = torch.empty(self.shape, dtype=torch.bool, device="cpu")
        for own, distance in zip(flags.view(-1).split(_PIECE), distances, strict=True):
            torch.gt(distance, self._tolerance, out=own)
            self.differs_with_sample |= not self.changes and bool(distance.any())
        self.changes.append(flags)
        if self.is_complete:
            self._base = None
