"""PyTorch's DTensor, which FSDP2 and tensor parallelism shard parameters and activations with."""

import math
import operator
from typing import Any

from traintape._integrations import DistributedTensor, Integration, register


def _shard(tensor: Any) -> int | None:
    if all(placement.is_replicate() for placement in tensor.placements):
        return None
    mesh, part = tensor.device_mesh, 0
    for placement, size, position in zip(tensor.placements, mesh.shape, mesh.get_coordinate() or (), strict=False):
        part = part if placement.is_replicate() else part * size + position
    return part


def _whole_shape(tensor: Any) -> tuple[int, ...] | None:
    return None if _shard(tensor) is None else tuple(tensor.shape)


def _summands(tensor: Any) -> int:
    axes = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    return math.prod(size for placement, size in axes if placement.is_partial() and placement.reduce_op == "sum")


_DTENSOR = DistributedTensor(operator.attrgetter("_local_tensor"), _shard, _whole_shape, _summands)

register(Integration(distributed_tensors={"*.DTensor": _DTENSOR}))
