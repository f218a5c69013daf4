"""Trains on a simulated device with real values, and prints what crossed to the host as JSON.

Like CUDA, the device runs backward passes on another thread, and a non-blocking copy holds
nothing new until its event has passed. With `fail` or `hang` as its first argument, the device does
that after three steps. With `long`, it hangs there too, and every step counts as a long one.
"""

import json
import math
import sys
import threading

import torch
from torch.utils._pytree import tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten
seen = {"blocking": [], "copies": [], "waits": 0, "threads": set()}
under_way, events, faults = [], [], set()
#: Each sees every new tensor's values, and may refuse them.
allocators = []


class Event:
    """Passes at its second query, so that results come a step late."""

    def record(self):
        self.copies, self.queries = under_way[:], 0
        under_way.clear()
        events.append(self)

    def query(self):
        if "fail" in faults:
            raise RuntimeError("device-side assert triggered")
        if "hang" in faults:
            return False
        self.queries += 1
        if self.queries > 1:
            self.arrive()
        return self.queries > 1

    def synchronize(self):
        seen["waits"] += 1
        if "hang" in faults:
            threading.Event().wait()
        self.arrive()

    def arrive(self):
        for target, values in self.copies:
            target.copy_(values)


class Backend(_DummyBackendModule):
    Event = Event


_setup_privateuseone_for_python_backend("simulated", Backend())
DEVICE = torch.device("simulated:0")


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        for allocate in allocators:
            allocate(values)
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        tensor.held = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        seen["threads"].add(threading.get_ident())
        if "fail" in faults:
            raise RuntimeError("device-side assert triggered")
        kwargs = dict(kwargs or {})
        if op is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            return to_host(torch.full_like(args[0].held, 77), args[0].held, kwargs.get("non_blocking"))
        if op is aten.copy_.default and not isinstance(args[0], OnDevice):
            return to_host(args[0], args[1].held, args[2:] == (True,))
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags):
            seen["blocking"].append(str(op))
        if "device" in kwargs:
            kwargs["device"] = "cpu"
        args, kwargs = tree_map(lambda item: item.held if isinstance(item, OnDevice) else item, (args, kwargs))
        return tree_map(lambda item: OnDevice(item) if isinstance(item, torch.Tensor) else item, op(*args, **kwargs))


def to_host(target, values, non_blocking):
    if not non_blocking:
        seen["blocking"].append("copy")
        return target.copy_(values)
    seen["copies"].append(values.numel())
    under_way.append((target, values.clone()))
    return target


# Ops that make a tensor from nothing have no argument to dispatch on.
library = torch.library.Library("aten", "IMPL")
for name in ("arange", "arange.start", "arange.start_step", "empty.memory_format", "empty_strided", "scalar_tensor"):
    packet, _, overload = name.partition(".")
    op = getattr(getattr(aten, packet), overload or "default")
    library.impl(name, lambda *args, op=op, **kwargs: OnDevice(op(*args, **kwargs | {"device": "cpu"})), "PrivateUse1")


def go_wrong(fault):
    """The earlier steps' copies have landed, but nobody has been told."""
    for event in events:
        event.arrive()
    faults.add(fault)
    if fault == "hang":
        print("hanging", flush=True)
        sys.stdin.read()
        raise KeyboardInterrupt


def train(place, path, fault=None):
    import traintape
    from harness import batches, mlp
    from traintape._measure import transfer

    transfer._LONGEST_WAIT = 0.0 if fault == "long" else math.inf
    torch.manual_seed(0)
    model = mlp(torch.nn.LayerNorm(32), torch.nn.ReLU())
    model[1].bias.data[:8], model[1].bias.data[8:] = -100, 1  # A quarter of the units are off.
    for module in model:
        for name, parameter in list(module.named_parameters()):
            setattr(module, name, torch.nn.Parameter(place(parameter.detach())))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    with traintape.record(model, optimizer, path, strict=fault is None) as tape:
        for step, (images, labels) in enumerate(batches(6)):
            optimizer.zero_grad()
            error = torch.nn.functional.cross_entropy(model(place(images)), place(labels))
            penalty = model[0].weight.square().sum()
            if fault and step == 3:
                go_wrong("hang" if fault == "long" else fault)
            (error + 0.01 * penalty).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            tape.log(tensor=error)
        return {**seen, "copies": seen["copies"][:], "threads": len(seen["threads"])}


if __name__ == "__main__" and sys.argv[1] in ("fail", "hang", "long"):
    train(OnDevice, sys.argv[2], fault=sys.argv[1])
elif __name__ == "__main__":
    train(lambda tensor: tensor, sys.argv[1])
    print(json.dumps(train(OnDevice, sys.argv[2])))
