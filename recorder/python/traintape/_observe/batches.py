"""Finds each pass's batch: what a DataLoader yielded for it, or else what the model was given."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from traintape import _torch
from traintape._native import Pass, Reading, Samples
from traintape._nested import children, tensors_in
from traintape._observe import Context
from traintape._observe.outcomes import Outcomes
from traintape._patches import Undo, wrap

_TARGET_KEYS = {"label", "labels", "target", "targets", "y", "start_positions", "end_positions"}
# More than any prefetcher or accumulation fetches ahead.
_MOST_WAITING = 1024

Measured = tuple[Reading, Samples, str | None]


@dataclass(slots=True)
class _Leaf:
    """A measured tensor of a batch. It does not keep the tensor alive."""

    tensor: weakref.ref[Tensor]
    measured: Measured
    is_target: bool


@dataclass(slots=True)
class _Loader:
    number: int
    batches: int | None = None
    batch_size: int | None = None
    epoch: int = -1
    waiting: deque["_Batch"] = field(default_factory=lambda: deque(maxlen=_MOST_WAITING))


@dataclass(slots=True)
class _Batch:
    leaves: list[_Leaf]
    source: tuple[int, int, int | None, int | None] | None = None
    #: The batch itself, only where it may have to be dumped.
    contents: Any = None

    def shares_a_tensor_with(self, inputs: list[Tensor]) -> bool:
        own = (leaf.tensor() for leaf in self.leaves)
        return any(tensor is not None and any(_whole(given) is _whole(tensor) for given in inputs) for tensor in own)


def _whole(tensor: Tensor) -> Tensor:
    """The tensor that this one merely reshapes, or itself."""
    base = tensor._base
    return base if base is not None and base.numel() == tensor.numel() else tensor


def _split(batch: Any) -> tuple[list[Tensor], list[Tensor]]:
    """Inputs and targets by custom: a mapping's targets go by key, and a sequence's come last."""
    items = children(batch)
    if any(isinstance(key, str) for key, _ in items):
        targets = [key for key, _ in items if str(key).lower() in _TARGET_KEYS]
    else:
        targets = [items[-1][0]] if len(items) > 1 and not isinstance(batch, Mapping) else []
    if len(targets) in (0, len(items)):
        return tensors_in(batch), []
    inputs = tensors_in([item for key, item in items if key not in targets])
    return inputs, tensors_in([item for key, item in items if key in targets])


class Batches:
    def __init__(self, context: Context, outcomes: Outcomes) -> None:
        self._context, self._outcomes = context, outcomes
        self._loaders: weakref.WeakKeyDictionary[Any, _Loader] = weakref.WeakKeyDictionary()
        self._iterators: weakref.WeakKeyDictionary[Any, _Loader] = weakref.WeakKeyDictionary()
        self._loader_count = 0
        self._lock = threading.Lock()
        self._training_thread: int | None = None
        self._latest_loader: _Loader | None = None
        #: The last batch taken, until a loss or a backward pass uses it up.
        self._current: _Batch | None = None
        self._declared: _Batch | None = None
        self._is_told = False
        #: The size of the latest pass's batch, if its loader tells.
        self.batch_size: int | None = None
        #: The pass that lacks targets, and whether its inputs came from a loader.
        self._without_targets: tuple[int, bool] | None = None
        self._last_tensors: dict[tuple[bool, bool, int], tuple[weakref.ref[Tensor], int]] = {}

    def install(self) -> list[Undo]:
        self._iterator_class = iterator = _torch.find("torch.utils.data.dataloader", "_BaseDataLoaderIter")
        if iterator is None:
            self._context.guard.unseen("loaders", "this PyTorch's DataLoader cannot be observed")
            return []
        return [wrap(DataLoader, "__iter__", self._iterate), wrap(iterator, "__next__", self._next)]

    def _iterate(self, iterate: Callable[..., Any], loader: DataLoader[Any]) -> Any:
        iterator = iterate(loader)
        self._context.guard.run(self._start_epoch, loader, iterator)
        return iterator

    def _start_epoch(self, loader: DataLoader[Any], iterator: Any) -> None:
        if not isinstance(iterator, self._iterator_class):
            return
        # Loaders that are built anew for each epoch have their data set in common.
        for key in (loader.dataset, loader):
            try:
                state = self._loaders.get(key) or self._loaders.setdefault(key, self._new_loader())
                break
            except TypeError:  # A list, which can be neither hashed nor held weakly.
                continue
        state.epoch += 1
        state.batches, state.batch_size = _length(iterator), _batch_size(iterator)
        with self._lock:
            # Another thread may begin the next epoch while the last batches still wait for their passes.
            if self._training_thread in (None, threading.get_ident()):
                state.waiting.clear()
            self._iterators[iterator] = state

    def _new_loader(self) -> _Loader:
        self._loader_count += 1
        return _Loader(self._loader_count - 1)

    def _next(self, fetch: Callable[..., Any], iterator: Any) -> Any:
        batch = fetch(iterator)
        self._context.guard.run(self._yielded, iterator, batch)
        return batch

    def _yielded(self, iterator: Any, batch: Any) -> None:
        if iterator not in self._iterators:  # It was started before the recording.
            with self._lock:
                self._iterators[iterator] = state = self._new_loader()
            state.epoch, state.batches, state.batch_size = 0, _length(iterator), _batch_size(iterator)
        self._latest_loader = state = self._iterators[iterator]
        leaves = [] if self._is_told else self._measure(*_split(batch))
        source = (state.number, state.epoch, state.batches, state.batch_size)
        with self._lock:
            state.waiting.append(_Batch(leaves, source, batch if self._outcomes.dumps else None))
        # A prefetching thread gets its batches in the middle of passes.
        if self._training_thread in (None, threading.get_ident()):
            self._context.core.end_pass()

    def declare(self, inputs: Any, targets: Any) -> None:
        self._is_told = True
        self._declared = _Batch(self._measure(_as_tensors(inputs), _as_tensors(targets), mark=True))
        self._declared.contents = (inputs, targets) if self._outcomes.dumps else None
        self._context.core.end_pass()

    def _measure(self, inputs: list[Tensor], targets: list[Tensor], mark: bool = False) -> list[_Leaf]:
        meter, leaves = self._context.meter, []
        for is_target, tensors in ((False, inputs), (True, targets)):
            for index, tensor in enumerate(tensors):
                if (reading := meter.tensor(tensor)) and (samples := meter.samples(tensor)):
                    role = self._role(tensor, is_target, index) if mark else None
                    leaves.append(_Leaf(weakref.ref(tensor), (reading, samples, role), is_target))
        return leaves

    def _role(self, tensor: Tensor, is_target: bool, index: int) -> str | None:
        if tensor.grad_fn is not None:
            return "computed"
        key, whole = (torch.is_grad_enabled(), is_target, index), _whole(tensor)
        last = self._last_tensors.get(key)
        self._last_tensors[key] = (weakref.ref(whole), _torch.version(whole))
        return "reused" if last is not None and last[0]() is whole and last[1] == _torch.version(whole) else None

    def _take(self, inputs: list[Tensor]) -> _Batch | None:
        """A batch that holds one of the inputs; or else, as prefetchers and copies to a device
        leave no such link, the oldest of the loader that yielded last."""
        if self._current is not None and self._current.shares_a_tensor_with(inputs):
            return self._current
        for loader in (self._latest_loader, *self._iterators.values()):
            for position, batch in enumerate(loader.waiting if loader else ()):
                if loader and batch.shares_a_tensor_with(inputs):
                    return [loader.waiting.popleft() for _ in range(position + 1)][-1]
        if self._latest_loader is not None and self._latest_loader.waiting:
            return self._latest_loader.waiting.popleft()
        return self._current

    def begin_pass(self, pass_: Pass, inputs: list[Tensor], keywords: dict[str, Any] | None = None) -> Reading | None:
        """Returns the first input's reading, if it has taken one."""
        self._training_thread = threading.get_ident()
        with self._lock:
            self._current = loaded = self._take(inputs) if self._latest_loader else None
        if loaded is not None and loaded.source is not None:
            pass_.set_loader(*loaded.source)
        self._without_targets = None
        self.batch_size = loaded.source[3] if loaded is not None and loaded.source is not None else None
        self._outcomes.keep(pass_, inputs=keywords or inputs, batch=loaded.contents if loaded else None)
        if self._is_told:
            self._write_declared(pass_)
            return None
        is_loaded = loaded is not None and bool(loaded.leaves)
        given = _split(keywords) if keywords else (inputs, [])
        leaves = loaded.leaves if loaded is not None and is_loaded else self._measure(*given, mark=True)
        self._write(pass_, leaves)
        if not any(leaf.is_target for leaf in leaves):
            self._without_targets = (pass_.id, is_loaded)
        is_first = not is_loaded and leaves and inputs and leaves[0].tensor() is inputs[0]
        return leaves[0].measured[0] if is_first else None

    def after_loss(self, pass_: Pass, target: Any) -> None:
        self._current = None
        self._outcomes.keep(pass_, targets=target)
        if self._without_targets is None or self._without_targets[0] != pass_.id or not isinstance(target, Tensor):
            return
        is_loaded, self._without_targets = self._without_targets[1], None
        leaves = self._measure([], [target], mark=True)
        for leaf in leaves if is_loaded else ():
            leaf.measured = (*leaf.measured[:2], "computed")
        self._write(pass_, leaves)

    def before_backward(self, pass_: Pass) -> None:
        self._current = None
        self._write_declared(pass_)  # It was declared after the forward pass.

    def _write_declared(self, pass_: Pass) -> None:
        if self._declared is not None:
            self._write(pass_, self._declared.leaves)
            self._outcomes.keep(pass_, batch=self._declared.contents)
            self._declared = None

    def _write(self, pass_: Pass, leaves: list[_Leaf]) -> None:
        for part, is_target in (("inputs", False), ("targets", True)):
            if measured := [leaf.measured for leaf in leaves if leaf.is_target == is_target]:
                self._context.core.batch(pass_, part, measured)


def _length(iterator: Any) -> int | None:
    try:
        return len(iterator)
    except (TypeError, NotImplementedError):
        return None


def _batch_size(iterator: Any) -> int | None:
    size = getattr(getattr(iterator, "_index_sampler", None), "batch_size", None)
    return size if isinstance(size, int) else None


def _as_tensors(value: Any) -> list[Tensor]:
    if value is None:
        return []
    if tensors := tensors_in(value):
        return tensors
    try:
        return [torch.as_tensor(value, device="cpu")]
    except (TypeError, ValueError, RuntimeError):
        message = f"tape.batch() found no tensor in a {type(value).__name__}; give it tensors or arrays, nested or not"
        raise TypeError(message) from None
