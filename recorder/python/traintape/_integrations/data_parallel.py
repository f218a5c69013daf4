"""PyTorch's DistributedDataParallel and DataParallel."""

from collections.abc import Callable

from torch.nn import Module

from traintape._integrations import Integration, ModuleWrapper, register
from traintape._runtime.observers import Subscriber
from traintape._runtime.patches import Undo, wrap

_REPLICATE = "_replicate_for_data_parallel"


class Replicas(Subscriber):
    """DataParallel calls a fresh copy of each module on each device. The copies get their originals' names."""

    def install(self) -> list[Undo]:
        if hasattr(Module, _REPLICATE):
            return [wrap(Module, _REPLICATE, self._replicate)]
        self.guard.unseen("replicas", "this version of PyTorch does not show the replicas that DataParallel makes")
        return []

    def _replicate(self, replicate: Callable[[Module], Module], module: Module) -> Module:
        replica = replicate(module)
        self.guard.run(self.models.add_replica, replica, module)
        return replica


register(
    Integration(
        module_wrappers=dict.fromkeys(["*.DistributedDataParallel", "*.DataParallel"], ModuleWrapper("module")),
        identity_nodes=["_DDPSinkBackward"],
    )
)
