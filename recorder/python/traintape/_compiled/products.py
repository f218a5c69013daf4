"""Turns what a library call read and wrote into the tensors that the module would show in eager mode.

Inductor flattens a matrix product's leading axes and may pad the rest with zeros. It may add the bias in a later
kernel, or add a residual in this one.
"""

import math

from torch import Tensor

from traintape._compiled.layers import Kind

#: Inductor pads a matrix's sides to a multiple of 16 bytes.
_MOST_PADDING = 15

Sizes = tuple[int, ...] | None


def columns_of(kind: Kind, shape: Sizes) -> int | None:
    """The length of a row, if a tensor of this shape is laid out as a matrix. A 1 x 1 convolution may be one."""
    return None if not shape else shape[1] if kind is Kind.CONVOLUTION else shape[-1]


def unpadded(tensor: Tensor, shape: Sizes, columns: int | None, may_be_transposed: bool = False) -> Tensor | None:
    """None if the tensor cannot be the one with this shape."""
    if shape is None or tensor.numel() == math.prod(shape):
        return tensor
    if not columns or tensor.dim() != 2:
        return None
    rows = math.prod(shape) // columns
    fitting = [
        matrix[:rows, :columns]
        for matrix in ((tensor, tensor.t()) if may_be_transposed else (tensor,))
        if 0 <= len(matrix) - rows <= _MOST_PADDING and 0 <= matrix.shape[1] - columns <= _MOST_PADDING
    ]
    return fitting[0] if len(fitting) == 1 else None


def shaped(tensor: Tensor, shape: Sizes) -> Tensor:
    return tensor if shape is None or tensor.shape == shape else tensor.reshape(shape)


def with_bias(product: Tensor, bias: Tensor, kind: Kind) -> Tensor:
    further_axes = product.dim() - 2 if kind is Kind.CONVOLUTION else 0
    return product + bias.to(product.dtype).view(-1, *[1] * further_axes)
