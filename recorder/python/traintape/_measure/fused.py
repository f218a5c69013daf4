"""Launches the Triton kernels, on the current stream of a tensor's device."""

import contextlib
import functools
import importlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from traintape._measure import reduce
from traintape._native import CHUNK

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
#: The floats in a record, and the elements that one program reduces to one.
RECORD = 10
BLOCK = 4096
_RECORD_BYTES = 4 * RECORD
_OPTIONS = {"num_warps": 8, "enable_fp_fusion": True}


@functools.cache
def _kernels() -> Any:
    return importlib.import_module("traintape._measure.kernels")


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill a stretch of memory, in whatever order."""
    if tensor.is_contiguous():
        return True
    size = 1
    for stride, length in sorted(
        (stride, length) for stride, length in zip(tensor.stride(), tensor.shape, strict=True) if length > 1
    ):
        if stride != size:
            return False
        size *= length
    return True


def _blocks(elements: int) -> int:
    return -(-elements // BLOCK)


class Fused:
    """The records of one device that wait to be merged."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        #: They keep the records' memory until the merge.
        self.buffers: list[Tensor] = []
        self._chunks: list[tuple[int, int]] = []

    def _on_device(self) -> contextlib.AbstractContextManager[Any]:
        is_current = self._device.type != "cuda" or self._device.index == torch.cuda.current_device()
        return contextlib.nullcontext() if is_current else torch.cuda.device(self._device)

    def _table(self, rows: Sequence[Sequence[int]]) -> Tensor:
        # From pinned memory, the copy does not wait for the device.
        table = torch.tensor(rows, dtype=torch.int64, device="cpu", pin_memory=self._device.type == "cuda")
        return table.to(self._device, non_blocking=True)

    def _keep(self, records: Tensor, sizes: Iterable[int]) -> None:
        self.buffers.append(records)
        address = records.data_ptr()
        for size in sizes:
            for start in range(0, size, CHUNK):
                self._chunks.append((address, min(CHUNK, size - start)))
                address += _blocks(self._chunks[-1][1]) * _RECORD_BYTES

    def reduce(self, tensors: Sequence[Tensor], snapshots: Sequence[Tensor] = ()) -> None:
        """One launch for dense tensors of one dtype. With their snapshots, it reduces the changes
        too, after all the tensors, and refreshes the snapshots."""
        sizes, copies = [tensor.numel() for tensor in tensors], 2 if snapshots else 1
        blocks = sum(map(_blocks, sizes))
        records = torch.empty(copies * blocks * RECORD, dtype=torch.float32, device=self._device)
        with self._on_device():
            if len(tensors) == 1 and not snapshots:
                _kernels().reduce_one[(blocks,)](tensors[0], sizes[0], records, **_OPTIONS)
            else:
                rows, first = [], 0
                for tensor, snapshot, size in zip(tensors, snapshots or tensors, sizes, strict=True):
                    rows.append((tensor.data_ptr(), snapshot.data_ptr(), size, first))
                    first += _blocks(size)
                launch = _kernels().reduce_many[(blocks,)]
                launch(self._table(rows), len(rows), blocks, tensors[0], records, bool(snapshots), **_OPTIONS)
        self._keep(records, sizes * copies)

    def merge(self) -> Tensor:
        """One record for each chunk of each tensor so far, as words."""
        chunks, self._chunks = self._chunks, []
        merged = torch.empty(len(chunks) * RECORD, dtype=torch.float32, device=self._device)
        with self._on_device():
            _kernels().merge[(len(chunks),)](self._table(chunks), merged, **_OPTIONS)
        self.buffers = []
        return merged.view(torch.int64)

    def fingerprints(self, tensor: Tensor) -> Tensor:
        bits, mask = reduce.sample_bits(tensor)
        sums, blocks = torch.zeros(len(bits), dtype=torch.int64, device=self._device), _blocks(bits.shape[1])
        with self._on_device():
            _kernels().fingerprint[(len(bits) * blocks,)](bits, bits.shape[1], blocks, sums, mask, **_OPTIONS)
        return sums
