"""Reductions in torch ops, for any device. None of them makes the host wait.

Each returns 64-bit words, as the core's device module lays them out.
"""

import functools

import torch
from torch import Tensor

from traintape._measure.backends import backend_of
from traintape._measure.pieces import in_pieces, stretch
from traintape._native import CHUNK, GOLDEN, ROUNDS

TOKEN_DTYPES = (torch.int32, torch.int64)
_WIDER_THAN_FLOAT32 = {"float64", "int32", "int64", "uint32", "uint64"}
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def working_dtype(tensor: Tensor) -> torch.dtype:
    is_wide = dtype_name(tensor) in _WIDER_THAN_FLOAT32 and backend_of(tensor.device).has_float64
    return torch.float64 if is_wide else torch.float32


def moments(tensor: Tensor, minus: Tensor | None = None) -> list[Tensor]:
    """Of a tensor, or of its difference from another."""
    dtype, count = working_dtype(tensor), tensor.numel()

    def values(start: int, stop: int) -> Tensor:
        own = stretch(tensor, start, stop).to(dtype)
        return own if minus is None else own - stretch(minus, start, stop).to(dtype)

    def chunk(first: int, most: int) -> Tensor:
        last = min(first + CHUNK, count)
        bounds = [(start, min(start + most, last)) for start in range(first, last, most)]
        records = [_record(values(*own)) for own in bounds]
        return records[0] if len(records) == 1 else _merged(records, [stop - start for start, stop in bounds])

    return in_pieces(tensor.device, lambda most: [chunk(at, most).view(torch.int64) for at in range(0, count, CHUNK)])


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


def _merged(records: list[Tensor], sizes: list[int]) -> Tensor:
    """The record of several pieces together. All but the last have one size."""
    table = torch.stack(records)
    units, totals, deviations, magnitudes, lows, highs = table[:, :6].unbind(1)
    finite = sizes[0] - table[:, 6:9].sum(1)
    finite[-1:].sub_(sizes[0] - sizes[-1])
    unit = units.amax()
    scales = units / unit
    totals = totals * scales
    offsets = totals / finite.clamp_min(1) - totals.sum() / finite.sum().clamp_min(1)
    deviations = (deviations * scales.square() + finite * offsets.square()).sum()
    moments = [unit, totals.sum(), deviations, (magnitudes * scales).sum(), lows.amin(), highs.amax()]
    return torch.cat([torch.stack(moments), table[:, 6:].sum(0)])


def sample_bits(tensor: Tensor) -> tuple[Tensor, int]:
    """The elements as integers, a row for each sample, and the mask that undoes their sign's extension."""
    size = tensor.element_size()
    bits = tensor.reshape(-1).contiguous().view(_INTEGER_OF_SIZE[size])
    return bits.reshape(tensor.shape[0] if tensor.dim() else 1, -1), signed((1 << 8 * size) - 1)


def is_token_ids(tensor: Tensor) -> bool:
    """Zeros at the end of such rows are padding."""
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return is_plain and tensor.dtype in TOKEN_DTYPES and tensor.dim() == 2


def fingerprints(tensor: Tensor) -> list[Tensor]:
    if not tensor.numel():
        return [torch.zeros(len(tensor), dtype=torch.int64, device=tensor.device)]
    samples = tensor if tensor.dim() else tensor[None]
    width = samples.numel() // len(samples)

    def of_samples(rows: Tensor, most: int) -> Tensor:
        bits, mask = sample_bits(rows)
        is_padded = is_token_ids(tensor)
        lengths = ((bits != 0) * torch.arange(1, width + 1, device=tensor.device)).amax(1, True) if is_padded else None

        def hashed(block: Tensor, first: int) -> Tensor:
            positions = torch.arange(first, first + block.shape[1], device=tensor.device)
            words = mixed(block.to(torch.int64) & mask, positions)
            return (words if lengths is None else words * (positions < lengths)).sum(dim=1)

        return functools.reduce(torch.add, (hashed(bits[:, at : at + most], at) for at in range(0, width, most)))

    return in_pieces(
        tensor.device, lambda most: [of_samples(own, most) for own in samples.split(max(1, most // width))]
    )


def mixed(elements: Tensor | int, positions: Tensor) -> Tensor:
    """What elements with these bits, at these positions in their sample, add to its fingerprint."""
    words = (positions + 1) * signed(GOLDEN) + elements
    for shift, multiplier in ROUNDS:
        # The mask makes the shift a logical one.
        words = (words ^ ((words >> shift) & ((1 << 64 - shift) - 1))) * signed(multiplier)
    return words


def signed(word: int) -> int:
    return word - (1 << 64) if word >> 63 else word


def units_on(tensor: Tensor, axis: int) -> Tensor:
    """A byte for each unit, eight to a word."""
    units = tensor.movedim(axis, 0)

    def flags(most: int) -> list[Tensor]:
        groups = units.split(max(1, most * len(units) // units.numel()))
        return [(group != 0).reshape(len(group), -1).any(dim=1) for group in groups]

    on = torch.cat(in_pieces(tensor.device, flags)).to(torch.uint8)
    return torch.nn.functional.pad(on, (0, -len(on) % 8)).view(torch.int64)


def tally_classes(targets: Tensor, classes: int, ignored: int | None) -> list[Tensor]:
    """The count of valid targets, the classes among them, and their entropy."""
    targets = targets.reshape(-1)
    is_valid = targets == targets if ignored is None else targets != ignored
    counts = targets.new_zeros(classes).scatter_add_(0, targets.clamp(0, classes - 1), is_valid.to(targets.dtype))
    shares = counts / counts.sum().clamp_min(1)
    return [counts.sum().float(), (counts > 0).sum().float(), -torch.xlogy(shares, shares).sum()]
