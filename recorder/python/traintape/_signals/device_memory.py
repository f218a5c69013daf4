"""The memory that is allocated on the model's GPUs after a step."""

import torch

from traintape._measure.backends import backend_of
from traintape._measure.memory import allocated_and_reserved
from traintape._native import Signal, read_number
from traintape._runtime.events import OptimizerStepped
from traintape._runtime.observers import Subscriber, on

DEVICE_MEMORY = Signal("device_memory")


class DeviceMemory(Subscriber):
    @on(OptimizerStepped)
    def _record(self, event: OptimizerStepped) -> None:
        if torch.cuda.is_initialized() and event.step.is_detailed:
            devices = [device for device in self.context.parameters.devices if device.type == "cuda"]
            allocated = [allocated_and_reserved(backend_of(device))[0] for device in devices or [torch.device("cuda")]]
            self.record(DEVICE_MEMORY, event, read_number(sum(allocated)))
