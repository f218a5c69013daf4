"""PyTorch's DTensor, which FSDP2 and tensor parallelism shard parameters and activations with."""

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


register(
    Integration(
        distributed_tensors={"*.DTensor": DistributedTensor(local=operator.attrgetter("_local_tensor"), shard=_shard)}
    )
)
