"""Reductions in torch ops, for any device. None of them makes the host wait.

Each returns 64-bit words, as the core's device module lays them out.
"""

import torch
from torch import Tensor

from traintape._native import CHUNK, GOLDEN, ROUNDS

_WIDER_THAN_FLOAT32 = {"float64", "int32", "int64", "uint32", "uint64"}
_WITHOUT_FLOAT64 = {"mps"}
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def working_dtype(tensor: Tensor) -> torch.dtype:
    is_wide = dtype_name(tensor) in _WIDER_THAN_FLOAT32 and tensor.device.type not in _WITHOUT_FLOAT64
    return torch.float64 if is_wide else torch.float32


def moments(tensor: Tensor) -> list[Tensor]:
    if not tensor.numel():
        return []
    return [_record(chunk.to(working_dtype(tensor))).view(torch.int64) for chunk in tensor.reshape(-1).split(CHUNK)]


def _record(x: Tensor) -> Tensor:
    finite = x.abs() < torch.inf
    low, high = x.where(finite, torch.inf).amin(), x.where(finite, -torch.inf).amax()
    # In units of the largest magnitude, squares neither overflow at 1e30 nor vanish at 1e-30.
    unit = torch.maximum(-low, high).clamp_min(torch.finfo(x.dtype).tiny)
    y = x.where(finite, 0) / unit
    total = y.sum()
    deviations = (y - total / finite.sum()).where(finite, 0).square().sum()
    counts = [mask.sum().to(x.dtype) for mask in (x != x, x == torch.inf, x == -torch.inf, x == 0)]
    return torch.stack([unit, total, deviations, y.abs().sum(), low, high, *counts])


def sample_bits(tensor: Tensor) -> tuple[Tensor, int]:
    """The elements as integers, a row for each sample, and the mask that undoes their sign's extension."""
    size = tensor.element_size()
    bits = tensor.reshape(-1).contiguous().view(_INTEGER_OF_SIZE[size])
    return bits.reshape(tensor.shape[0] if tensor.dim() else 1, -1), _signed((1 << 8 * size) - 1)


def fingerprints(tensor: Tensor) -> list[Tensor]:
    if not tensor.numel():
        return [torch.zeros(len(tensor), dtype=torch.int64, device=tensor.device)]
    bits, mask = sample_bits(tensor)
    salt = torch.arange(1, bits.shape[1] + 1, device=tensor.device) * _signed(GOLDEN)
    sums = []
    for chunk in bits.split(max(1, CHUNK // bits.shape[1])):
        words = (chunk.to(torch.int64) & mask) + salt
        for shift, multiplier in ROUNDS:
            # The mask makes the shift a logical one.
            words = (words ^ ((words >> shift) & ((1 << 64 - shift) - 1))) * _signed(multiplier)
        sums.append(words.sum(dim=1))
    return sums


def _signed(word: int) -> int:
    return word - (1 << 64) if word >> 63 else word


def units_on(tensor: Tensor, axis: int) -> Tensor:
    """A byte for each unit, eight to a word."""
    on = (tensor != 0).movedim(axis, 0).reshape(tensor.shape[axis], -1).any(dim=1).to(torch.uint8)
    return torch.nn.functional.pad(on, (0, -len(on) % 8)).view(torch.int64)


def tally_classes(targets: Tensor, classes: int, ignored: int | None) -> list[Tensor]:
    """The count of valid targets, the classes among them, and their entropy."""
    targets = targets.reshape(-1)
    is_valid = targets == targets if ignored is None else targets != ignored
    counts = targets.new_zeros(classes).scatter_add_(0, targets.clamp(0, classes - 1), is_valid.to(targets.dtype))
    shares = counts / counts.sum().clamp_min(1)
    return [counts.sum().float(), (counts > 0).sum().float(), -torch.xlogy(shares, shares).sum()]
