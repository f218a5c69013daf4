"""Triton kernels. Each program reduces one block, which it reads once, to a record of ten floats
as the core's device module lays them out. A step's records are merged in one further launch."""

import triton
import triton.language as tl

from traintape import _native
from traintape._measure import fused

BLOCK = tl.constexpr(fused.BLOCK)
RECORD = tl.constexpr(fused.RECORD)
#: The columns of a table of tensors: address, snapshot's address, elements, first block.
COLUMNS = tl.constexpr(4)
_MERGED_AT_ONCE = tl.constexpr(512)
_INF = tl.constexpr(float("inf"))
# Its inverse must not be subnormal, which a GPU's fast division would flush to 0.
_LARGEST_UNIT = tl.constexpr(2.0**126)
_TINY = tl.constexpr(2.0**-126)
_GOLDEN = tl.constexpr(_native.GOLDEN)
_FIRST, _SECOND = (tl.constexpr(multiplier) for _, multiplier in _native.ROUNDS[:2])


@triton.jit
def _store_record(x: tl.tensor, inside: tl.tensor, record: tl.tensor) -> None:
    finite = inside & (tl.abs(x) < _INF)
    low, high = tl.min(tl.where(finite, x, _INF), 0), tl.max(tl.where(finite, x, -_INF), 0)
    # In units of the largest magnitude, squares neither overflow at 1e30 nor vanish at 1e-30.
    unit = tl.minimum(tl.maximum(tl.maximum(-low, high), _TINY), _LARGEST_UNIT)
    y = tl.where(finite, x, 0.0) * (1.0 / unit)
    # A block's counts fit 16 bits each, so one sum takes all four.
    flags = (x != x).to(tl.int64) | (x == _INF).to(tl.int64) << 16 | (x == -_INF).to(tl.int64) << 32
    counts = tl.sum(tl.where(inside, flags | (x == 0.0).to(tl.int64) << 48, 0), 0)
    total = tl.sum(y, 0)
    deviation = tl.where(finite, y - total / tl.maximum(tl.sum(finite.to(tl.float32), 0), 1.0), 0.0)
    tl.store(record, unit)
    tl.store(record + 1, total)
    tl.store(record + 2, tl.sum(deviation * deviation, 0))
    tl.store(record + 3, tl.sum(tl.abs(y), 0))
    tl.store(record + 4, low)
    tl.store(record + 5, high)
    field = tl.arange(0, 4)
    tl.store(record + 6 + field, (counts >> (16 * field).to(tl.int64) & 0xFFFF).to(tl.float32))


@triton.jit(do_not_specialize=["elements"])
def reduce_one(tensor: tl.tensor, elements: tl.tensor, records: tl.tensor) -> None:
    block = tl.program_id(0).to(tl.int64)
    at = block * BLOCK + tl.arange(0, BLOCK)
    _store_record(tl.load(tensor + at, at < elements, 0).to(tl.float32), at < elements, records + block * RECORD)


@triton.jit(do_not_specialize=["tensors", "blocks"])
def reduce_many(
    table: tl.tensor,
    tensors: tl.tensor,
    blocks: tl.tensor,
    like: tl.tensor,
    records: tl.tensor,
    WITH_UPDATES: tl.constexpr,
) -> None:
    """All tensors have the dtype of `like`. The updates' records follow those of the weights."""
    block = tl.program_id(0).to(tl.int64)
    row, beyond = tl.full((), 0, tl.int32), tensors
    while beyond - row > 1:
        middle = (row + beyond) // 2
        is_reached = tl.load(table + middle * COLUMNS + 3) <= block
        row, beyond = tl.where(is_reached, middle, row), tl.where(is_reached, beyond, middle)
    entry = table + row * COLUMNS
    at = (block - tl.load(entry + 3)) * BLOCK + tl.arange(0, BLOCK)
    inside = at < tl.load(entry + 2)
    new = tl.load(tl.load(entry).to(like.dtype) + at, inside, 0)
    _store_record(new.to(tl.float32), inside, records + block * RECORD)
    if WITH_UPDATES:
        snapshot = tl.load(entry + 1).to(like.dtype) + at
        old = tl.load(snapshot, inside, 0)
        _store_record(new.to(tl.float32) - old.to(tl.float32), inside, records + (blocks + block) * RECORD)
        tl.store(snapshot, new, inside)


@triton.jit
def _finite_count(record: tl.tensor, index: tl.tensor, elements: tl.tensor) -> tl.tensor:
    inside = index * BLOCK < elements
    spoilt = tl.load(record + 6, inside, 0) + tl.load(record + 7, inside, 0) + tl.load(record + 8, inside, 0)
    return tl.where(inside, tl.minimum(elements - index * BLOCK, BLOCK).to(tl.float64) - spoilt.to(tl.float64), 0.0)


@triton.jit
def merge(table: tl.tensor, merged: tl.tensor) -> None:
    """A row of the table is the address of some blocks' records, and the elements that they cover.
    Sums are in float64, whose range holds the squares of any float32."""
    entry, result = table + tl.program_id(0) * 2, merged + tl.program_id(0) * RECORD
    records, elements = tl.load(entry).to(merged.dtype), tl.load(entry + 1)
    lanes, field = tl.arange(0, _MERGED_AT_ONCE).to(tl.int64), tl.arange(0, 4)
    zeros = tl.zeros((_MERGED_AT_ONCE,), tl.float64)
    count, total, magnitudes, deviations = zeros, zeros, zeros, zeros
    low, high = tl.full((_MERGED_AT_ONCE,), _INF, tl.float32), tl.full((_MERGED_AT_ONCE,), -_INF, tl.float32)
    counts = tl.zeros((4,), tl.float32)
    first = tl.full((), 0, tl.int64)
    while first * BLOCK < elements:
        index = first + lanes
        record, inside = records + index * RECORD, index * BLOCK < elements
        unit = tl.load(record, inside, 0).to(tl.float64)
        count += _finite_count(record, index, elements)
        total += unit * tl.load(record + 1, inside, 0).to(tl.float64)
        magnitudes += unit * tl.load(record + 3, inside, 0).to(tl.float64)
        low, high = (
            tl.minimum(low, tl.load(record + 4, inside, _INF)),
            tl.maximum(high, tl.load(record + 5, inside, -_INF)),
        )
        counts += tl.sum(tl.load(record[:, None] + 6 + field[None, :], inside[:, None], 0), 0)
        first += _MERGED_AT_ONCE
    mean = tl.sum(total, 0) / tl.maximum(tl.sum(count, 0), 1.0)
    first = tl.full((), 0, tl.int64)
    while first * BLOCK < elements:
        index = first + lanes
        record, inside = records + index * RECORD, index * BLOCK < elements
        unit, own_count = tl.load(record, inside, 0).to(tl.float64), _finite_count(record, index, elements)
        offset = unit * tl.load(record + 1, inside, 0).to(tl.float64) / tl.maximum(own_count, 1.0) - mean
        deviations += unit * unit * tl.load(record + 2, inside, 0).to(tl.float64) + own_count * offset * offset
        first += _MERGED_AT_ONCE
    least, most = tl.min(low, 0), tl.max(high, 0)
    common = tl.maximum(tl.maximum(-least, most), _TINY).to(tl.float64)
    tl.store(result, common.to(tl.float32))
    tl.store(result + 1, (tl.sum(total, 0) / common).to(tl.float32))
    tl.store(result + 2, (tl.sum(deviations, 0) / (common * common)).to(tl.float32))
    tl.store(result + 3, (tl.sum(magnitudes, 0) / common).to(tl.float32))
    tl.store(result + 4, least)
    tl.store(result + 5, most)
    tl.store(result + 6 + field, counts)


@triton.jit(do_not_specialize=["width", "blocks"])
def fingerprint(bits: tl.tensor, width: tl.tensor, blocks: tl.tensor, sums: tl.tensor, MASK: tl.constexpr) -> None:
    """Adds one block of one sample to that sample's sum. A sample has `width` elements in `blocks` blocks."""
    sample, block = (tl.program_id(0) // blocks).to(tl.int64), (tl.program_id(0) % blocks).to(tl.int64)
    at = block * BLOCK + tl.arange(0, BLOCK)
    word = (tl.load(bits + sample * width + at, at < width, 0).to(tl.int64) & MASK).to(tl.uint64)
    word += (at + 1).to(tl.uint64) * tl.full((), _GOLDEN, tl.uint64)
    word = (word ^ word >> 30) * tl.full((), _FIRST, tl.uint64)
    word = (word ^ word >> 27) * tl.full((), _SECOND, tl.uint64)
    tl.atomic_add(sums + sample, tl.sum(tl.where(at < width, (word ^ word >> 31).to(tl.int64), 0), 0))
