"""PyTorch's FSDP. FSDP1 wraps modules and flattens their parameters; FSDP2 turns them into DTensors in place."""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn import Module

from traintape._capture.backward import report_scaling
from traintape._capture.clipping import report_clipping
from traintape._inspect.objects import attributes, members, stored
from traintape._integrations import Integration, ModuleWrapper, register
from traintape._integrations._parts import Part, PartSource, Placement, Stretch
from traintape._runtime.observers import Subscriber
from traintape._runtime.patches import Undo, Wrapper, wrap_once_imported


def _shard_of(link: weakref.ref[Any]) -> Tensor | None:
    """During a pass the flat parameter itself is gathered, and perhaps cast."""
    handle = link()
    return None if handle is None else stored(handle.flat_param, "_local_shard", handle.flat_param)


def _gradient_of(link: weakref.ref[Any], index: int, stretch: Stretch) -> Tensor | None:
    """Under `no_sync()`, gradients are not sharded yet."""
    if (handle := link()) is None:
        return None
    flat = handle.flat_param
    if flat._params is not None and stretch.count:
        # With `use_orig_params`, `zero_grad()` clears only these. The flat gradient follows at the next pass.
        if (gradient := flat._params[index].grad) is None:
            return None
        is_sharded = gradient.numel() == stretch.count
        return stretch.cut(gradient, 0 if is_sharded else flat._shard_param_infos[index].intra_param_start_idx)
    if flat.grad is None:
        return None
    size = flat._sharded_size.numel()
    return stretch.cut(
        flat.grad, stretch.start + (handle.rank * size if flat.grad.numel() > size and stretch.count else 0)
    )


class Fsdp1Parameters(PartSource):
    library = "FSDP1"

    def place(self, wrapper: Any, parts: dict[object, Part]) -> Iterator[Placement]:
        if (handle := attributes(wrapper)["_handle"]) is None:
            return
        flat, link = handle.flat_param, weakref.ref(handle)
        shard = handle.rank if handle.uses_sharded_strategy else None
        for index, (info, own) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
            if index not in parts:
                stretch = Stretch(tuple(flat._shapes[index]), shard, own.offset_in_shard or 0, own.numel_in_shard or 0)
                gradient = functools.partial(_gradient_of, link, index, stretch)
                parts[index] = Part.of(stretch, functools.partial(_shard_of, link), gradient)
            stand_in = flat if flat._params is None else flat._params[index]
            yield Placement(parts[index], id(info.module), info.param_name, id(stand_in), stand_in.requires_grad)


class Fsdp1Calls(Subscriber):
    """FSDP1 scales losses and clips gradients without calling PyTorch's usual functions."""

    def install(self) -> list[Undo]:
        clip = functools.partial(report_clipping, self)
        wrappers: dict[str, Wrapper] = {
            "sharded_grad_scaler:ShardedGradScaler.scale": functools.partial(report_scaling, self),
            "fully_sharded_data_parallel:FullyShardedDataParallel.clip_grad_norm_": clip,
        }
        return wrap_once_imported("torch.distributed.fsdp", wrappers)


def _is_sharded(module: Module) -> bool:
    """During a pass FSDP2 puts whole parameters in place, so only the class that it gives the module tells."""
    is_flattened = any("_fsdp_flattened" in attributes(tensor) for _, tensor in members(module, "_parameters"))
    return is_flattened or type(module).__name__.startswith("FSDP")


register(
    Integration(
        module_wrappers={
            "*.FullyShardedDataParallel": ModuleWrapper("_fsdp_wrapped_module", parameter_source=Fsdp1Parameters)
        },
        module_roles={"torch.*.FSDPModule": "fully_sharded"},
        is_sharded=_is_sharded,
    )
)
