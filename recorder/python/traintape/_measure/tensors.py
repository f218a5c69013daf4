"""What kind of tensor something is, and which of its elements there are to measure."""

import torch
from torch import Tensor

from traintape import _torch
from traintape._inspect.wrappers import DISTRIBUTED_TENSORS
from traintape._measure import sparse
from traintape._measure.backends import backend_of
from traintape._native import is_tensor


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a distributed tensor, and a subclass's values without its methods."""
    kind = type(tensor)
    if kind is Tensor or kind is torch.nn.Parameter or torch.nn.parameter.is_lazy(tensor):
        return tensor
    if distributed := DISTRIBUTED_TENSORS.first(kind):
        return local(distributed.local(tensor))
    if _dispatches(kind):
        return tensor
    with _torch.unobserved():
        return Tensor.detach(tensor)


def _dispatches(kind: type[Tensor]) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def _runs_user_code(tensor: Tensor) -> bool:
    """Whether each op on it would. On other devices, such a class is how the backend is written."""
    kind = type(tensor)
    return _dispatches(kind) and not kind.__module__.startswith("torch.") and tensor.device.type in ("cpu", "cuda")


def is_distributed(tensor: Tensor) -> bool:
    return type(tensor) not in (Tensor, torch.nn.Parameter) and DISTRIBUTED_TENSORS.first(type(tensor)) is not None


def shard_of(tensor: Tensor) -> int | None:
    """Which part of a distributed tensor this rank holds. None if it holds the whole tensor."""
    distributed = DISTRIBUTED_TENSORS.first(type(tensor))
    return None if distributed is None else distributed.shard(tensor)


def whole_shape_of(tensor: Tensor) -> tuple[int, ...] | None:
    """None for a tensor that is neither sharded nor in a flat buffer."""
    distributed = DISTRIBUTED_TENSORS.first(type(tensor))
    return None if distributed is None else distributed.whole_shape(tensor)


def summands_of(tensor: Tensor) -> int:
    """The number of ranks whose parts must be added up to give a tensor's value."""
    distributed = DISTRIBUTED_TENSORS.first(type(tensor))
    return 1 if distributed is None else distributed.summands(tensor)


def has_no_values(tensor: Tensor) -> bool:
    """Lazy, fake and freed tensors, those whose ops are the user's, and those whose ops a graph would capture."""
    if torch.nn.parameter.is_lazy(tensor) or _runs_user_code(tensor) or _torch.is_fake(tensor):
        return True
    if not tensor.is_cpu and backend_of(tensor.device).is_capturing():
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


def as_ordinary(value: object) -> Tensor | None:
    """The value as a tensor on which ops run none of the user's code, if it is such a tensor."""
    return own if is_tensor(value) and not is_distributed(value) and is_ordinary(own := local(value)) else None


def unexpanded(tensor: Tensor, first_axis: int = 0) -> Tensor:
    """The tensor with a length of one along each axis that merely repeats its elements."""
    if tensor.layout == torch.strided and not tensor.is_nested:
        for axis, (length, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
            if stride == 0 and length > 1 and axis >= first_axis:
                tensor = tensor.narrow(axis, 0, 1)
    return tensor


def values_of(tensor: Tensor) -> Tensor:
    """A dense, real tensor with all the elements that may not be zero."""
    tensor = tensor.detach()
    if tensor.is_nested:
        tensor = (
            tensor.values()
            if tensor.layout == torch.jagged
            else torch.cat([row.reshape(-1) for row in tensor.unbind()])
        )
    elif tensor.layout in sparse.LAYOUTS:
        tensor = sparse.stored_values(tensor)
    elif tensor.layout != torch.strided:
        tensor = tensor.to_dense()  # It is dense already, in a library's own order.
    elif tensor.is_quantized:
        tensor = tensor.dequantize()
    return tensor.abs() if tensor.is_complex() else tensor.resolve_neg()


def fits(snapshot: Tensor, weight: Tensor) -> bool:
    """False once the weight has been moved, cast or resized."""
    weight = weight if type(weight) is torch.nn.Parameter else local(weight)
    return snapshot.shape == weight.shape and snapshot.dtype == weight.dtype and snapshot.device == weight.device
