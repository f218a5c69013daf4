"""Cuts a model's arguments down to a few short samples, for the probe.

Only the sizes of axes say which of them belong together. A wrong guess makes the model raise, and
the probe then takes the next larger slice.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from traintape._checks.experiment import batch_tensors
from traintape._checks.sandbox import Arguments
from traintape._inspect.nested import named_tensors, replaced, tensors_in

# The first that no other axis has is taken, since the checks know the samples' axis by its size.
_SAMPLE_COUNTS = (4, 3, 5, 6, 7, 9, 11, 13)
_SHORT_LENGTHS = (32, 24, 40, 48, 56, 28, 36, 44, 52, 60)
_LONGEST_UNCUT = 64
# Integers under these names are looked up in the model's tables, and not in its inputs.
_NO_INDICES = ("label", "position_ids", "cache_position")


@dataclass(frozen=True)
class Slice:
    arguments: Arguments
    #: An estimate.
    output_bytes: int


@dataclass(frozen=True)
class _Cut:
    """What is kept of the axes of one size."""

    size: int
    kept: range
    #: Where such an axis lies in the first input.
    axis: int

    def axes_of(self, tensor: Tensor) -> list[int]:
        if tensor.layout != torch.strided or tensor.is_nested:
            return []
        shape = tensor.shape
        axes = [axis for axis, size in enumerate(shape) if size == self.size]
        is_mask = tensor.dtype == torch.bool or (len(shape) == 4 and shape[1] == 1 and shape[2] == shape[3])
        if is_mask or (len(shape) == 2 and (not tensor.is_floating_point() or tensor.isinf().any())):
            return axes
        # Features may have the same size by chance.
        return [self.axis] if self.axis in axes else axes[:1]

    def __call__(self, tensor: Tensor) -> Tensor:
        kept, axes = slice(self.kept.start, self.kept.stop, self.kept.step), self.axes_of(tensor)
        if not axes:
            return tensor
        return tensor.detach()[
            tuple(kept if axis in axes else slice(None) for axis in range(tensor.dim()))
        ].contiguous()


def _is_integer(tensor: Tensor) -> bool:
    is_plain = tensor.layout == torch.strided and not tensor.is_nested and tensor.dim() > 0 and tensor.numel() > 0
    return is_plain and tensor.dtype in (torch.int32, torch.int64)


def _possible_indices(arguments: Arguments, first: Tensor) -> list[Tensor]:
    """An index past the end of a cut axis is no mere exception on CUDA: it ends the run."""
    return [
        tensor
        for name, tensor in named_tensors(arguments, "")
        if _is_integer(tensor) and tensor is not first and not any(word in name for word in _NO_INDICES)
    ]


def _may_point_past(cut: _Cut, tensor: Tensor) -> bool:
    return int(tensor.max()) <= cut.size and int(cut(tensor).max()) >= len(cut.kept)


def _sample_cut(model: Module, arguments: Arguments, axis: int, taken: set[int]) -> _Cut | None:
    first = batch_tensors(arguments, None)[0]
    size, count = first.shape[axis], next((count for count in _SAMPLE_COUNTS if count not in taken), math.inf)
    if count >= size:
        return None
    # Spread out, since neighbours may be alike.
    cut = _Cut(size, range(0, size, size // int(count))[: int(count)], axis)
    edges = [buffer for buffer in model.buffers() if _is_integer(buffer) and buffer.dim() == 2 and len(buffer) == 2]
    for tensor in (*_possible_indices(arguments, first), *edges):
        is_permutation = tensor.shape == (size,) and tensor.cpu().sort().values.tolist() == list(range(size))
        if (is_permutation or not cut.axes_of(tensor)) and _may_point_past(cut, tensor):
            return None
    return cut


def _most_varied_positions(tensors: list[Tensor], axis: int, length: int) -> range:
    """The stretch of positions in which the samples differ most and have labels: not padding, nor a shared prompt."""
    first = tensors[0].movedim(axis, 0)
    signs = [first != first[:1]]
    signs += [own.movedim(axis, 0) >= 0 for own in tensors[1:] if _is_integer(own) and own.shape == tensors[0].shape]
    counts = [sign.transpose(0, 1).flatten(1).cpu().count_nonzero(1).unfold(0, length, length).sum(1) for sign in signs]
    start = length * int(torch.stack(counts).amin(0).argmax())
    return range(start, start + length)


def _length_cuts(arguments: Arguments, axis: int, taken: set[int]) -> list[_Cut]:
    """For the first input's positions, and for other sequences of ids, such as a decoder's."""
    tensors = batch_tensors(arguments, None)
    first = tensors[0]
    sequences = [own for own in tensors if _is_integer(own) and own.dim() == 2 and own.shape[axis] == first.shape[axis]]
    sequences = [first, *sequences] if first.is_floating_point() and first.dim() == 3 else sequences
    sizes = [size for size in dict.fromkeys(own.shape[1 - axis] for own in sequences) if size > _LONGEST_UNCUT]
    cuts = []
    for size, length in zip(sizes, (length for length in _SHORT_LENGTHS if length not in taken), strict=False):
        is_firsts = sequences[0] is first and size == first.shape[1 - axis]
        cut = _Cut(size, _most_varied_positions(tensors, axis, length) if is_firsts else range(length), 1 - axis)
        if not any(_may_point_past(cut, tensor) for tensor in _possible_indices(arguments, first)):
            cuts.append(cut)
    return cuts


def _output_bytes(outputs: list[Tensor], cuts: list[_Cut]) -> int:
    def kept(tensor: Tensor) -> float:
        # An axis may have several folded into it.
        return math.prod(len(cut.kept) / cut.size for cut in cuts if tensor.numel() % cut.size == 0)

    return int(sum(tensor.numel() * tensor.element_size() * kept(tensor) for tensor in outputs))


def slices(model: Module, arguments: Arguments, output: Any, axis: int) -> list[Slice]:
    """A few short samples, a few whole ones, and the batch. `axis` of the first input runs over samples."""
    tensors = batch_tensors(arguments, None)
    outputs = [tensor for tensor in tensors_in(output) if tensor.layout == torch.strided and not tensor.is_nested]
    found = [Slice(arguments, _output_bytes(outputs, []))]
    if not tensors:
        return found
    weights = [tensor for tensor in model.parameters() if not torch.nn.parameter.is_lazy(tensor)]
    taken = {size for tensor in (*tensors, *outputs, *weights) for size in tensor.shape}
    made: list[_Cut] = []

    def add(cuts: list[_Cut]) -> None:
        smaller = found[0].arguments
        for cut in cuts:
            smaller = replaced(smaller, cut)
        if cuts:
            made.extend(cuts)
            found.insert(0, Slice(smaller, _output_bytes(outputs, made)))

    add([cut] if (cut := _sample_cut(model, arguments, axis, taken)) else [])
    add(_length_cuts(found[0].arguments, axis, taken))
    return found
