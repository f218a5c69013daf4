"""Measures sparse tensors of every layout by their stored elements. Nothing here makes the host wait."""

import functools
import math

import torch
from torch import Tensor

from traintape._measure import reduce

_BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)
_IN_BLOCKS = (torch.sparse_bsr, torch.sparse_bsc)
LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, *_IN_BLOCKS)
# Beyond this, neither a sample nor a word for each sample is ever held densely.
_MOST_DENSE = 1 << 22
_ZEROS_AT_ONCE = 1 << 16


def _strides(shape: torch.Size) -> list[int]:
    """Of a dense tensor, wrapped to 64 bits."""
    return [reduce.signed(math.prod(shape[axis + 1 :]) % 2**64) for axis in range(len(shape))]


def _coordinates(tensor: Tensor) -> tuple[list[Tensor], Tensor]:
    """A COO tensor's indices along each sparse axis, and its values, with those of one index added up.

    `coalesce` would wait to learn how many indices are distinct. Here the places left over get zeros.
    """
    indices, values = tensor._indices(), tensor._values()
    if tensor.is_coalesced() or len(values) < 2:
        return list(indices), values
    shape = tensor.shape[: len(indices)]
    keys = indices.new_zeros(len(values))
    for index, stride in zip(indices, _strides(shape), strict=True):
        keys = keys + index * stride
    keys, order = keys.sort(stable=True)
    places = torch.nn.functional.pad((keys[1:] != keys[:-1]).cumsum(0), (1, 0))
    count, own_places = min(len(values), math.prod(shape)), torch.empty_like(places).scatter_(0, order, places)
    sums = values.new_zeros(count, *values.shape[1:]).index_add_(0, own_places, values)
    return list(indices.new_zeros(len(indices), count).scatter_(1, own_places.expand_as(indices), indices)), sums


def stored_values(tensor: Tensor) -> Tensor:
    return _coordinates(tensor)[1] if tensor.layout == torch.sparse_coo else tensor.values()


def _compressed_coordinates(tensor: Tensor) -> tuple[list[Tensor], Tensor]:
    """Like `_coordinates`. Each index broadcasts to the values' sparse axes: batch, entry and block."""
    by_rows, values = tensor.layout in _BY_ROWS, tensor.values()
    starts = (tensor.crow_indices() if by_rows else tensor.ccol_indices()).long().contiguous()
    plain = (tensor.col_indices() if by_rows else tensor.row_indices()).long()
    entries = torch.arange(plain.shape[-1], device=plain.device).expand_as(plain).contiguous()
    compressed = torch.searchsorted(starts, entries, right=True) - 1
    rows, columns = (compressed, plain) if by_rows else (plain, compressed)
    if tensor.layout in _IN_BLOCKS:
        height, width = values.shape[plain.dim() : plain.dim() + 2]
        rows = rows[..., None, None] * height + torch.arange(height, device=plain.device)[:, None]
        columns = columns[..., None, None] * width + torch.arange(width, device=plain.device)
    batches = [
        torch.arange(size, device=plain.device).reshape(-1, *[1] * (rows.dim() - axis - 1))
        for axis, size in enumerate(plain.shape[:-1])
    ]
    return [*batches, rows, columns], values


@functools.lru_cache(maxsize=64)
def _of_zeros(length: int) -> int:
    positions = torch.arange(length, device="cpu").split(_ZEROS_AT_ONCE)
    return reduce.signed(sum(int(reduce.mixed(0, part).sum()) for part in positions) % 2**64)


def fingerprints(tensor: Tensor) -> Tensor:
    """Those of the dense tensor: a sample of zeros has one sum, which each stored element then amends."""
    indices, values = (_coordinates if tensor.layout == torch.sparse_coo else _compressed_coordinates)(tensor)
    shape = tensor.shape
    if values.is_complex():
        values, shape = torch.view_as_real(values.resolve_conj()), torch.Size([*shape, 2])
    dense = shape[len(indices) :]
    # Where each stored element would lie in the dense tensor, by its sample and its position in that.
    indices = [index.reshape(*index.shape, *[1] * len(dense)) for index in indices] + [
        torch.arange(size, device=values.device).reshape(-1, *[1] * (len(dense) - axis - 1))
        for axis, size in enumerate(dense)
    ]
    sample = position = torch.zeros((), dtype=torch.int64, device=values.device)
    count = 1
    if shape and shape[0] <= _MOST_DENSE:
        sample, count, indices, shape = indices[0], shape[0], indices[1:], shape[1:]
    for index, stride in zip(indices, _strides(shape), strict=True):
        position = position + index * stride
    words, mask = reduce.sample_bits(values.reshape(1, -1))
    changes = reduce.mixed(words.reshape(values.shape).long() & mask, position) - reduce.mixed(0, position)
    length, sample = math.prod(shape), sample.expand_as(changes).reshape(-1)
    if length > _MOST_DENSE:
        sums = changes.new_zeros(count)
    elif len(shape) == 1 and tensor.dim() == 2 and tensor.dtype in reduce.TOKEN_DTYPES:
        # Zeros at the end of such a row are padding, so only those before its last other element count.
        ends = ((values != 0) * (position + 1)).reshape(-1)
        lengths = changes.new_zeros(count).scatter_reduce_(0, sample, ends, "amax")
        of_zeros = reduce.mixed(0, torch.arange(length, device=values.device)).cumsum(0)
        sums = torch.nn.functional.pad(of_zeros, (1, 0)).index_select(0, lengths)
    else:
        sums = changes.new_full((count,), _of_zeros(length))
    return sums.index_add_(0, sample, changes.reshape(-1))
