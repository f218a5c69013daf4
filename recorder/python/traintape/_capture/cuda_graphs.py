"""Says in the trace that CUDA graphs are replayed. No hook runs for the work in them."""

from collections.abc import Callable
from typing import Any

import torch

from traintape._runtime.observers import Observer
from traintape._runtime.patches import Undo, wrap

_REPLAYED = "a CUDA graph was replayed; the module calls, backward passes and optimizer steps in it are not recorded"


class CudaGraphs(Observer):
    def install(self) -> list[Undo]:
        return [wrap(torch.cuda.CUDAGraph, "replay", self._replay)]

    def _replay(self, replay: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.guard.run(self.guard.unseen, "CUDA graphs", _REPLAYED)
        return replay(*args, **kwargs)
