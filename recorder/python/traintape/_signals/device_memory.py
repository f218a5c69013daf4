"""The memory that is allocated on the GPU after a step."""

import torch

from traintape._native import Signal, read_number
from traintape._runtime.events import OptimizerStepped
from traintape._runtime.observers import Subscriber, on

DEVICE_MEMORY = Signal("device_memory")


class DeviceMemory(Subscriber):
    @on(OptimizerStepped)
    def _record(self, event: OptimizerStepped) -> None:
        if torch.cuda.is_initialized() and event.step.is_detailed:
            self.record(DEVICE_MEMORY, event, read_number(torch.cuda.memory_allocated()))
