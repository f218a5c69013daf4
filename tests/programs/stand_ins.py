"""Gives the simulated device the functions of a real backend, each with the signature that the installed PyTorch has.

A function that the real backend lacks is missing here too. `bare` has no events, streams or memory queries.
"""

import inspect
import math
import weakref

import torch

import simulated_device
from traintape._measure import backends, pieces

KINDS = ("cuda", "mps", "xpu", "bare")


class Memory:
    """Counts the device's live bytes, and refuses those beyond its budget."""

    def __init__(self, budget):
        self.budget, self.peak, self.live = budget, 0, {}

    @property
    def used(self):
        return sum(self.live.values())

    def __call__(self, values):
        storage = values.untyped_storage()
        if id(storage) not in self.live:
            if self.used + storage.nbytes() > self.budget:
                raise torch.cuda.OutOfMemoryError("simulated device out of memory")
            self.live[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self.live.pop, id(storage))
            self.peak = max(self.peak, self.used)


def like(real, behaviour):
    signature = inspect.signature(real)

    def function(*args, **kwargs):
        signature.bind(*args, **kwargs)
        return behaviour(*args[:1])

    function.__signature__ = signature
    return function


def refuse_float64(values):
    if values.dtype == torch.float64:
        raise TypeError("this device has no float64")


def finish_copies(*_):
    while simulated_device.under_way:
        target, values = simulated_device.under_way.pop(0)
        target.copy_(values)


def become(kind, budget=math.inf):
    """Returns the device's memory and its generator."""
    backend, memory, generator, stream = torch.simulated, Memory(budget), torch.Generator(), object()
    total = min(budget, 1 << 40)
    simulated_device.allocators[:] = [refuse_float64, memory] if kind == "mps" else [memory]
    backends._backends.clear()
    pieces._sizes.clear()
    vars(backend).clear()
    if hasattr(type(backend), "Event"):
        del type(backend).Event
    if kind == "bare":
        backend.synchronize = finish_copies
        return memory, generator
    real = getattr(torch, kind)
    behaviours = {
        "current_stream": lambda *_: stream,
        "synchronize": lambda *_: simulated_device.seen["blocking"].append("synchronize"),
        "is_current_stream_capturing": lambda: False,
        "get_rng_state": lambda *_: generator.get_state(),
        "set_rng_state": generator.set_state,
        "mem_get_info": lambda *_: (total - memory.used, total),
        "get_per_process_memory_fraction": lambda *_: 1.0,
        "memory_allocated": lambda *_: memory.used,
        "memory_reserved": lambda *_: memory.used,
        "current_allocated_memory": lambda: memory.used,
        "recommended_max_memory": lambda: total,
    }
    vars(backend).update(
        {name: like(getattr(real, name), own) for name, own in behaviours.items() if hasattr(real, name)}
    )
    record = like(real.Event.record, simulated_device.Event.record)
    backend.Event = type("Event", (simulated_device.Event,), {"record": record})
    return memory, generator


def move(model, place=simulated_device.OnDevice):
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, torch.nn.Parameter(place(parameter.detach())))
    return model
