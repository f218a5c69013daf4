"""How many batches a loader's epoch has. `len(loader)` would run the user's sampler or data set."""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils import data

from traintape import _torch
from traintape._inspect.objects import WeakIdentityMap, stored
from traintape._runtime.patches import Undo, wrap, wrap_function


def _whole_number(value: Any) -> int | None:
    return value if type(value) is int else None


def batch_size(iterator: Any) -> int | None:
    return _whole_number(stored(stored(iterator, _torch.ITERATOR_SAMPLER), "batch_size"))


class Lengths:
    """PyTorch's own samplers ask their data set for its length as an epoch begins, and this listens in."""

    def __init__(self) -> None:
        self._samples: WeakIdentityMap[int] = WeakIdentityMap()

    def install(self) -> list[Undo]:
        undo = [wrap(data.SequentialSampler, "__iter__", self._in_order)]
        if getter := getattr(vars(data.RandomSampler).get("num_samples"), "fget", None):
            undo.append(wrap_function(getter, self._at_random))
        return undo

    def _in_order(self, iterate: Callable[[Any], Any], sampler: Any) -> Any:
        indices = iterate(sampler)
        self._samples[sampler] = operator.length_hint(indices)
        return indices

    def _at_random(self, count: Callable[[Any], Any], sampler: Any) -> Any:
        samples = count(sampler)
        if type(samples) is int:
            self._samples[sampler] = samples
        return samples

    def of(self, iterator: Any) -> int | None:
        """Once the epoch's first batch is there. None for a sampler that counts in a way of its own."""
        return self._length(stored(iterator, _torch.ITERATOR_SAMPLER))

    def _length(self, sampler: Any) -> int | None:
        method = getattr(type(sampler), "__len__", None)
        if method is data.BatchSampler.__len__:
            samples, size = self._length(stored(sampler, "sampler")), _whole_number(stored(sampler, "batch_size"))
            if samples is None or not size:
                return None
            return samples // size if stored(sampler, "drop_last") is True else -(-samples // size)
        if method in (data.SequentialSampler.__len__, data.RandomSampler.__len__):
            return self._samples.get(sampler)
        if method in (data.WeightedRandomSampler.__len__, data.DistributedSampler.__len__):
            return _whole_number(stored(sampler, "num_samples"))
        if method is data.SubsetRandomSampler.__len__:
            return self._length(stored(sampler, "indices"))
        is_plain = type(sampler) in (list, tuple, range, Tensor) or type(sampler).__module__ == "numpy"
        return len(sampler) if is_plain and method is not None else None
