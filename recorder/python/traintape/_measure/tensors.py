"""What kind of tensor something is, and which of its elements there are to measure."""

import sys
from typing import Any

import torch
from torch import Tensor


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a distributed tensor, and any other tensor as it is."""
    if type(tensor) is not Tensor and is_distributed(tensor):
        part: Tensor = tensor._local_tensor  # type: ignore[attr-defined]
        return part
    return tensor


def is_distributed(tensor: Tensor) -> bool:
    return type(tensor).__name__ == "DTensor"


def shard_of(tensor: Any) -> int | None:
    """Which part of a sharded tensor this rank holds. Replicas of one part have one number."""
    if not is_distributed(tensor) or all(placement.is_replicate() for placement in tensor.placements):
        return None
    mesh, part = tensor.device_mesh, 0
    for placement, size, position in zip(tensor.placements, mesh.shape, mesh.get_coordinate() or (), strict=False):
        part = part if placement.is_replicate() else part * size + position
    return part


def has_no_values(tensor: Tensor) -> bool:
    """Lazy, fake and freed tensors, and those whose ops a CUDA graph would capture."""
    fake = sys.modules.get("torch._subclasses.fake_tensor")
    if torch.nn.parameter.is_lazy(tensor) or (fake is not None and fake.is_fake(tensor)):
        return True
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        return True
    has_storage = (
        type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
    )
    return (
        has_storage
        and tensor.numel() > 0
        and (tensor.is_cpu or tensor.is_cuda)
        and not tensor.untyped_storage().nbytes()
    )


def is_ordinary(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested and not is_distributed(tensor)
    return is_dense and not has_no_values(tensor) and tensor.numel() > 0


def values_of(tensor: Tensor) -> Tensor:
    """A dense, real tensor with all the elements that may not be zero."""
    tensor = tensor.detach()
    if tensor.is_nested:
        tensor = (
            tensor.values()
            if tensor.layout == torch.jagged
            else torch.cat([row.reshape(-1) for row in tensor.unbind()])
        )
    elif tensor.is_sparse and tensor.is_cpu:
        tensor = tensor.coalesce().values()
    elif tensor.layout != torch.strided:
        # On a device, coalescing would wait to learn how many indices are distinct.
        tensor = tensor.to_dense()
    elif tensor.is_quantized:
        tensor = tensor.dequantize()
    return tensor.abs() if tensor.is_complex() else tensor.resolve_neg()


def fits(snapshot: Tensor, weight: Tensor) -> bool:
    """False once the weight has been moved, cast or resized."""
    weight = weight if type(weight) is torch.nn.Parameter else local(weight)
    return snapshot.shape == weight.shape and snapshot.dtype == weight.dtype and snapshot.device == weight.device
