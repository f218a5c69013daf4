"""PyTorch's FSDP. FSDP1 wraps modules and flattens their parameters; FSDP2 turns them into DTensors in place."""

from torch.nn import Module

from traintape._capture.parameter_source import FlattenedParameters
from traintape._inspect.objects import attributes, members
from traintape._integrations import Integration, ModuleWrapper, register


class Fsdp1Parameters(FlattenedParameters):
    why_hidden = "FSDP1 keeps parameters in flat copies"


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
