"""Finds each pass's batch: what a DataLoader yielded for it, or else what the model was given."""

import threading
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from traintape import _torch
from traintape._capture.lengths import Lengths, batch_size
from traintape._inspect.nested import children, tensors_in
from traintape._inspect.objects import TensorIdentity, WeakIdentityMap, is_tensor, stored
from traintape._measure.padding import mask_in, pad_token_in, unpadded
from traintape._native import Pass, Reading, Samples
from traintape._runtime import threads
from traintape._runtime.context import Context
from traintape._runtime.patches import Undo, wrap
from traintape._signals.outcomes import Outcomes

TARGET_KEYS = {"label", "labels", "target", "targets", "y", "start_positions", "end_positions"}
# More than any prefetcher or accumulation fetches ahead.
_MOST_WAITING = 1024

Measured = tuple[Reading, Samples, str | None]
#: The attention mask, and the pad token.
_Padding = tuple[Tensor | None, int | None]


@dataclass(slots=True)
class _Leaf:
    """A measured tensor of a batch. It does not keep the tensor alive."""

    #: Of the tensor that it merely reshapes, or of itself.
    whole: TensorIdentity
    measured: Measured
    is_target: bool


@dataclass(slots=True)
class _Loader:
    #: Given at its first batch that a pass takes, since other runs' loaders are seen too.
    number: int | None = None
    batches: int | None = None
    #: The batches of this epoch so far; None if it began before the recording.
    yielded: int | None = None
    #: The batches of the last epoch that was seen from end to end.
    counted: int | None = None
    #: Which has taken its latest batch.
    thread: threads.Thread | None = None
    batch_size: int | None = None
    epoch: int = -1
    #: Whether it collates in a way of its own, and the token that it has been seen to pad with.
    may_pad: bool = False
    pad_token: int | None = None
    waiting: deque["_Batch"] = field(default_factory=lambda: deque(maxlen=_MOST_WAITING))


@dataclass(slots=True)
class _Batch:
    leaves: list[_Leaf]
    #: Its loader, and that one's epoch, batches and batch size.
    source: tuple[_Loader, int, int | None, int | None] | None = None
    #: The batch itself, only where it may have to be dumped.
    contents: Any = None

    def shares_a_tensor_with(self, inputs: list[Tensor]) -> bool:
        return any(leaf.whole.is_of(whole) for whole in map(_whole, inputs) for leaf in self.leaves)


def _whole(tensor: Tensor) -> Tensor:
    """The tensor that this one merely reshapes, or itself."""
    base = tensor._base
    return base if base is not None and base.numel() == tensor.numel() else tensor


def _split(batch: Any) -> tuple[list[Tensor], list[Tensor]]:
    """Inputs and targets by custom: a mapping's targets go by key, and a sequence's come last."""
    items = children(batch)
    if any(type(key) is str for key, _ in items):
        targets = [at for at, (key, _) in enumerate(items) if type(key) is str and key.lower() in TARGET_KEYS]
    else:
        targets = [len(items) - 1] if len(items) > 1 and not issubclass(type(batch), Mapping) else []
    if len(targets) in (0, len(items)):
        return tensors_in(batch), []
    inputs = tensors_in([item for at, (_, item) in enumerate(items) if at not in targets])
    return inputs, tensors_in([items[at][1] for at in targets])


class Batches:
    def __init__(self, context: Context, outcomes: Outcomes) -> None:
        self._context, self._outcomes, self._lengths = context, outcomes, Lengths()
        self._loaders: WeakIdentityMap[_Loader] = WeakIdentityMap()
        self._iterators: WeakIdentityMap[_Loader] = WeakIdentityMap()
        self._loader_count = 0
        self._training_thread: int | None = None
        self._latest_loader: _Loader | None = None
        #: Its `loader` is the one that has yielded last on this thread.
        self._on_thread = threading.local()
        #: The last batch taken, until a loss or a backward pass uses it up.
        self._current: _Batch | None = None
        self._declared: _Batch | None = None
        self._is_told = False
        #: The size of the latest pass's batch, if its loader tells.
        self.batch_size: int | None = None
        #: The pass that lacks targets, and whether its inputs came from a loader.
        self._without_targets: tuple[int, bool] | None = None
        self._last_tensors: dict[tuple[bool, bool, int], tuple[TensorIdentity, int]] = {}

    def install(self) -> list[Undo]:
        self._iterator_class = iterator = _torch.find("torch.utils.data.dataloader", "_BaseDataLoaderIter")
        if iterator is None:
            self._context.guard.unseen("loaders", "this PyTorch's DataLoader cannot be observed")
            return []
        return [
            wrap(DataLoader, "__iter__", self._iterate),
            wrap(iterator, "__next__", self._next),
            *self._lengths.install(),
        ]

    def _may_be_own(self) -> bool:
        return self._context.threads.may_be_helped_by(threads.current_with_parent())

    def _iterate(self, iterate: Callable[..., Any], loader: DataLoader[Any]) -> Any:
        iterator = iterate(loader)
        if self._may_be_own():
            self._context.guard.run(self._start_epoch, loader, iterator)
        return iterator

    def _start_epoch(self, loader: DataLoader[Any], iterator: Any) -> None:
        if not issubclass(type(iterator), self._iterator_class):
            return
        # Loaders that are built anew for each epoch have their data set in common.
        key = stored(loader, "dataset")
        if is_tensor(key):
            key = key.untyped_storage() if key.layout == torch.strided and key._base is None else None
        state = self._loaders.get(key) or self._loaders.get(loader) or _Loader()
        try:
            self._loaders[key] = state
        except TypeError:  # A list, which cannot be held weakly.
            self._loaders[loader] = state
        state.epoch += 1
        state.may_pad = stored(loader, "collate_fn") is not default_collate
        state.batches, state.yielded, state.batch_size = None, 0, batch_size(iterator)
        # Another thread may begin the next epoch while the last batches still wait for their passes.
        if self._training_thread in (None, threading.get_ident()):
            state.waiting.clear()
        self._iterators[iterator] = state

    def _next(self, fetch: Callable[..., Any], iterator: Any) -> Any:
        try:
            batch = fetch(iterator)
        except StopIteration:
            if state := self._iterators.get(iterator):
                state.counted = state.yielded or state.counted
            raise
        if self._may_be_own():
            self._context.guard.run(self._yielded, iterator, batch)
        return batch

    def _yielded(self, iterator: Any, batch: Any) -> None:
        if (state := self._iterators.get(iterator)) is None:  # It was started before the recording.
            self._iterators[iterator] = state = _Loader(epoch=0, batch_size=batch_size(iterator))
        if state.batches is None:
            state.batches = self._lengths.of(iterator) or state.counted
        if state.yielded is not None:
            state.yielded += 1
        self._latest_loader = self._on_thread.loader = state
        state.thread = threads.current()
        (inputs, targets), mask = ([], []) if self._is_told else _split(batch), mask_in(batch)
        if state.may_pad and state.pad_token is None and mask is None and inputs:
            state.pad_token = pad_token_in(inputs[0])
        leaves = self._measure(inputs, targets, padding=(mask, state.pad_token))
        source = (state, state.epoch, state.batches, state.batch_size)
        state.waiting.append(_Batch(leaves, source, batch if self._outcomes.dumps else None))
        # A prefetching thread gets its batches in the middle of passes.
        if self._training_thread in (None, threading.get_ident()):
            self._context.core.end_pass()

    def declare(self, inputs: Any, targets: Any) -> None:
        self._is_told = True
        self._declared = _Batch(self._measure(_as_tensors(inputs), _as_tensors(targets), True, (mask_in(inputs), None)))
        self._declared.contents = (inputs, targets) if self._outcomes.dumps else None
        self._context.core.end_pass()

    def _measure(
        self, inputs: list[Tensor], targets: list[Tensor], mark: bool = False, padding: _Padding = (None, None)
    ) -> list[_Leaf]:
        meter, leaves = self._context.meter, []
        for is_target, tensors in ((False, inputs), (True, targets)):
            for index, tensor in enumerate(tensors):
                bare = tensor if is_target else unpadded(tensor, *padding)
                if (reading := meter.tensor(tensor)) and (samples := meter.samples(bare)):
                    role = self._role(tensor, is_target, index) if mark else None
                    leaves.append(_Leaf(TensorIdentity(_whole(tensor)), (reading, samples, role), is_target))
        return leaves

    def _role(self, tensor: Tensor, is_target: bool, index: int) -> str | None:
        if not tensor.is_leaf:
            return "computed"
        key, whole = (torch.is_grad_enabled(), is_target, index), _whole(tensor)
        last = self._last_tensors.get(key)
        self._last_tensors[key] = (TensorIdentity(whole), _torch.version(whole))
        return "reused" if last is not None and last[0].is_of(whole) and last[1] == _torch.version(whole) else None

    def _take(self, inputs: list[Tensor]) -> _Batch | None:
        """A batch that holds one of the inputs; or else, as prefetchers and copies to a device
        leave no such link, the oldest of the loader that yielded last."""
        if self._current is not None and self._current.shares_a_tensor_with(inputs):
            return self._current
        for loader in (self._latest_loader, *self._iterators.values()):
            for position, batch in enumerate(loader.waiting if loader else ()):
                if loader and batch.shares_a_tensor_with(inputs):
                    return [loader.waiting.popleft() for _ in range(position + 1)][-1]
        latest, own = self._latest_loader, getattr(self._on_thread, "loader", None)
        if own is not None and own.waiting:
            latest = own
        if latest and latest.waiting and latest.thread and self._context.threads.may_be_helped_by(latest.thread):
            return latest.waiting.popleft()
        return self._current

    def begin_pass(self, pass_: Pass, inputs: list[Tensor], keywords: dict[str, Any] | None = None) -> Reading | None:
        """Returns the first input's reading, if it has taken one."""
        self._training_thread = threading.get_ident()
        self._current = loaded = self._take(inputs) if self._latest_loader else None
        if loaded is not None and loaded.source is not None:
            loader = loaded.source[0]
            if loader.number is None:
                loader.number, self._loader_count = self._loader_count, self._loader_count + 1
            pass_.set_loader(loader.number, *loaded.source[1:])
        self._without_targets = None
        self.batch_size = loaded.source[3] if loaded is not None and loaded.source is not None else None
        self._outcomes.keep(pass_, inputs=keywords or inputs, batch=loaded.contents if loaded else None)
        if self._is_told:
            self._write_declared(pass_)
            return None
        is_loaded = loaded is not None and bool(loaded.leaves)
        given = _split(keywords) if keywords else (inputs, [])
        leaves = (
            loaded.leaves
            if loaded is not None and is_loaded
            else self._measure(*given, True, (mask_in(keywords) if keywords else None, None))
        )
        self._write(pass_, leaves)
        if not any(leaf.is_target for leaf in leaves):
            self._without_targets = (pass_.id, is_loaded)
        is_first = not is_loaded and inputs and not keywords and len(leaves) == len(inputs)
        return leaves[0].measured[0] if is_first else None

    def after_loss(self, pass_: Pass, target: Any) -> None:
        self._current = None
        self._outcomes.keep(pass_, targets=target)
        if self._without_targets is None or self._without_targets[0] != pass_.id or not is_tensor(target):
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
