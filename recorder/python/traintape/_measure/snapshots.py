"""The copies of the weights that updates are measured against, and when there is room for them.

They are kept between steps only while they are next to nothing. On any other device they are
borrowed: taken just before the weights change, and freed before the next activations exist.
"""

import operator
import time
from collections import Counter, defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from traintape import _native, _torch
from traintape._capture.optimizers import TrackedOptimizer, ids_with_state
from traintape._measure.backends import backend_of
from traintape._measure.memory import free_bytes, has_room, is_out_of_memory
from traintape._measure.tensors import fits, has_no_values, local
from traintape._runtime.context import Context
from traintape._runtime.guard import warn

# In bytes. Where the free memory is unknown, an allocation tests it, and a device may cache that.
_LARGEST_TRIAL = 64 << 20
# After a query for the free memory, this many times its duration passes before the next.
_TIME_PER_MEMORY_QUERY = 200

Weights = dict[str, Tensor]
_bytes_of = operator.attrgetter("nbytes")


def _size(tensors: Iterable[Tensor]) -> int:
    if _native.are_on_cuda(tensors := list(tensors)):
        return sum(map(_bytes_of, tensors))
    return sum(part.numel() * part.element_size() for part in map(local, tensors))


def _by_device(weights: Weights) -> dict[torch.device, Weights]:
    groups: dict[torch.device, Weights] = defaultdict(dict)
    # A GPU waits for its host, so this usual case takes no Python call for each weight.
    if _native.are_on_cuda(tensors := list(weights.values())):
        for name, weight in zip(weights, tensors, strict=True):
            groups[weight.device][name] = weight
        return {device: group for device, group in groups.items() if not backend_of(device).is_capturing()}
    for name, weight in weights.items():
        if not has_no_values(part := local(weight)) and part.layout == torch.strided and not part.is_nested:
            groups[part.device][name] = weight
    return groups


def _packed(weights: Weights) -> Weights:
    """Room for CPU weights in one block, which goes back to the system as a whole. Many small ones would
    leave holes in the heap."""
    plain = {name: own for name, own in weights.items() if type(own) in (Tensor, torch.nn.Parameter)}
    groups: dict[torch.dtype, Weights] = defaultdict(dict)
    for name, weight in plain.items():
        if weight.is_cpu and weight.is_contiguous():
            groups[weight.dtype][name] = weight
    places: Weights = {}
    with torch.inference_mode(False):
        for dtype, group in groups.items():
            counts = [weight.numel() for weight in group.values()]
            parts = torch.empty(sum(counts), dtype=dtype, device="cpu").split(counts)
            places |= {name: part.view(weight.shape) for (name, weight), part in zip(group.items(), parts, strict=True)}
    return places


class Snapshots:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.copies: Weights = {}
        #: The devices with so little free memory that snapshots are only borrowed.
        self.tight_devices: set[torch.device] = set()
        #: The bytes kept on each other device, when they last grew.
        self._kept_sizes: Counter[torch.device] = Counter()
        self._is_lent_to_optimizer = False
        self._next_review = 0.0

    def keep(self, weights: Weights) -> None:
        """Gives these weights new snapshots, on the devices that have memory to spare."""
        if not weights or not self._context.options.updates:
            return
        for name in weights:
            self.copies.pop(name, None)
        with _torch.unobserved():
            for device, group in _by_device(weights).items():
                if device not in self.tight_devices:
                    held = [copy for copy in self.copies.copy().values() if copy.device == device]
                    self._kept_sizes[device] = _size([*held, *group.values()])
                    if not (self._can_keep(device) and self._take(group, together=False)):
                        self._stop_keeping(device)

    def refresh(self, name: str, weight: Tensor) -> None:
        copy = self.copies.get(name)
        if copy is not None and fits(copy, weight):
            self._context.meter.snapshot(weight, copy)
        elif copy is not None:
            self.keep({name: weight})

    def _can_keep(self, device: torch.device) -> bool:
        needed = _native.needed_to_keep(self._kept_sizes[device])
        if (free := free_bytes(device)) is not None:
            return free >= needed
        with _torch.unobserved():
            return (device.type == "cpu" or needed <= _LARGEST_TRIAL) and has_room(device, needed)

    def _stop_keeping(self, device: torch.device) -> None:
        self.tight_devices.add(device)
        del self._kept_sizes[device]
        self.give_back()

    def _take(self, weights: Weights, together: bool) -> bool:
        """False if the allocator refuses."""
        try:
            if together and _native.are_on_cuda(tensors := list(weights.values())):
                with torch.inference_mode(False), torch.no_grad():
                    self.copies.update(zip(weights, _torch.clone_all(tensors), strict=True))
                return True
            places = _packed(weights) if together else {}
            taken = {name: self._context.meter.snapshot(weight, places.get(name)) for name, weight in weights.items()}
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return False
        self.copies.update({name: copy for name, copy in taken.items() if copy is not None})
        return True

    def before_activations(self) -> None:
        """Frees those that are borrowed, and stops keeping them on the devices that have filled up."""
        if self._is_lent_to_optimizer:  # It runs the model within its step, as LBFGS does.
            self._go_without()
        if self.tight_devices:
            self.give_back()
        if (start := time.monotonic()) >= self._next_review:
            for device in list(self._kept_sizes):
                if not backend_of(device).is_capturing() and not self._can_keep(device):
                    self._stop_keeping(device)
            self._next_review = start + (time.monotonic() - start) * _TIME_PER_MEMORY_QUERY

    def borrow(self, weights: Weights, by: TrackedOptimizer | None) -> None:
        """Just before an optimizer, or else the program's own code, changes these weights."""
        self.give_back()
        with_state = ids_with_state(by.optimizer()) if by else set()
        # As plain SGD, which has stepped and still has none.
        makes_no_state = by is not None and by.last_step is not None and not with_state
        with _torch.unobserved():
            for device, group in _by_device(weights).items():
                if device in self.tight_devices:
                    stateless = [
                        weight for weight in group.values() if not makes_no_state and id(weight) not in with_state
                    ]
                    needed = _native.needed_to_borrow(_size(group.values()), _size(stateless))
                    if has_room(device, needed) and self._take(group, together=True):
                        self._is_lent_to_optimizer = by is not None
                    else:
                        self._go_without()

    def give_back(self) -> None:
        self._is_lent_to_optimizer = False
        for name, copy in self.copies.copy().items():
            if copy.device in self.tight_devices:
                self.copies.pop(name, None)

    def _go_without(self) -> None:
        reason = "at some steps there was too little free memory to copy the weights, so their updates are missing"
        if self._context.guard.unseen("updates", reason):
            warn(f"{reason}. Everything else is recorded.")

    def release(self) -> None:
        for known in (self.copies, self.tight_devices, self._kept_sizes):
            known.clear()
