"""Works through a tensor piece by piece, so that temporary copies stay small."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from traintape._measure.memory import is_out_of_memory

T = TypeVar("T")

# In elements. Smaller pieces take more launches.
_LARGEST = 1 << 22
_SMALLEST = 1 << 10
_sizes: dict[torch.device, int] = {}


def in_pieces(device: torch.device, work: Callable[[int], T]) -> T:
    """Calls `work` with the most elements that a piece may have. That shrinks for good once the device runs out."""
    while True:
        size = _sizes.get(device, _LARGEST)
        try:
            return work(size)
        except (RuntimeError, MemoryError) as error:
            if size <= _SMALLEST or not is_out_of_memory(error):
                raise
        _sizes[device] = size // 4


def stretch(tensor: Tensor, start: int, stop: int) -> Tensor:
    """`tensor.reshape(-1)[start:stop]`, without a copy of the whole."""
    if stop - start == tensor.numel():
        return tensor.reshape(-1)
    if tensor.dim() == 1 or tensor.is_contiguous():
        return tensor.reshape(-1)[start:stop]
    row = tensor.numel() // len(tensor)
    first, last = start // row, -(-stop // row)
    if row <= stop - start:
        return tensor[first:last].reshape(-1)[start - first * row : stop - first * row]
    return torch.cat(
        [stretch(tensor[at], max(start - at * row, 0), min(stop - at * row, row)) for at in range(first, last)]
    )
