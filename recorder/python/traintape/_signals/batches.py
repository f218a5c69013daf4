"""Each pass's batch: what a loader yielded for it, or else what the model was given."""

import threading
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from traintape import _torch
from traintape._capture.loaders import Loader
from traintape._inspect.nested import inputs_and_targets, tensors_in
from traintape._inspect.objects import TensorIdentity, WeakIdentityMap, is_tensor
from traintape._measure.padding import mask_in, pad_token_in, unpadded
from traintape._native import Pass, Reading, Samples
from traintape._runtime.context import Context
from traintape._runtime.events import (
    BatchContentsMatched,
    BatchCut,
    BatchDeclared,
    BatchLoaded,
    BatchMatched,
    EpochBegan,
    ForwardEnded,
    InputsReceived,
    InputsSeen,
    LossComputed,
)
from traintape._runtime.observers import Subscriber, on
from traintape._runtime.threads import Thread, current_thread

# More than any prefetcher or accumulation fetches ahead.
_MOST_WAITING = 1024

#: A tensor's statistics, its samples' fingerprints, and whether it was "computed" or "reused".
_Measured = tuple[Reading, Samples, str | None]


@dataclass(slots=True)
class _Batch:
    """A measured batch. It does not keep its tensors alive."""

    inputs: list[_Measured]
    targets: list[_Measured]
    identities: list[TensorIdentity]
    #: Its loader's queue, and that loader's epoch, number of batches and batch size.
    origin: tuple["_Queue", int, int | None, int | None] | None = None
    #: The batch itself, only while a subscriber wants it.
    contents: Any = None

    def shares_a_tensor_with(self, inputs: list[Tensor]) -> bool:
        return any(identity.is_of(whole) for whole in map(_whole, inputs) for identity in self.identities)

    def has_micro_batch(self, tensor: Tensor) -> bool:
        """Whether a tensor is some of the samples of one of its own."""
        whole = tensor._base
        if whole is None or tensor.is_nested or whole.is_nested or not 0 < tensor.numel() < whole.numel():
            return False
        is_by_rows = tensor.dim() == whole.dim() and tensor.shape[1:] == whole.shape[1:]
        return is_by_rows and any(identity.is_of(whole) for identity in self.identities)


@dataclass(slots=True)
class _Queue:
    """The batches of one loader that wait for their passes."""

    waiting: deque[_Batch] = field(default_factory=lambda: deque(maxlen=_MOST_WAITING))
    #: Given when a pass first takes one of its batches, since other runs' loaders are seen too.
    number: int | None = None
    #: The thread that fetched its latest batch.
    thread: Thread | None = None
    #: The token that the loader has been seen to pad with.
    pad_token: int | None = None


def _whole(tensor: Tensor) -> Tensor:
    """The tensor that this one merely reshapes, or itself."""
    base = tensor._base
    return base if base is not None and base.numel() == tensor.numel() else tensor


class Batches(Subscriber):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._contents_subscribers = context.events.subscribers[BatchContentsMatched]
        self._queues: WeakIdentityMap[_Queue] = WeakIdentityMap()
        self._numbered_queues = 0
        self._latest_queue: _Queue | None = None
        #: Its `queue` is that of the loader that yielded last on this thread.
        self._on_thread = threading.local()
        #: The last loaded batch that a pass took, until a loss or a backward pass uses it up.
        self._current: _Batch | None = None
        #: Whether the program calls `tape.batch`, and the declared batch that no pass has taken yet.
        self._are_declared = False
        self._declared: _Batch | None = None
        #: The pass that lacks targets, and whether its inputs came from a loader.
        self._without_targets: tuple[int, bool] | None = None
        self._are_inputs_received = self._is_cut = False
        #: The tensor that was last seen at each place of a batch, and its version.
        self._last_tensors: dict[tuple[bool, str, int], tuple[TensorIdentity, int]] = {}

    def _queue_of(self, loader: Loader) -> _Queue:
        if (queue := self._queues.get(loader)) is None:
            self._queues[loader] = queue = _Queue()
        return queue

    @on(EpochBegan)
    def _drop_unused_batches(self, event: EpochBegan) -> None:
        # Another thread may begin the next epoch while the last batches still wait for their passes.
        if not self.threads.is_prefetching():
            self._queue_of(event.loader).waiting.clear()

    @on(BatchLoaded)
    def _measure_loaded(self, event: BatchLoaded) -> None:
        loader, contents = event
        self._latest_queue = self._on_thread.queue = queue = self._queue_of(loader)
        queue.thread = current_thread()
        (inputs, targets), mask = ([], []) if self._are_declared else inputs_and_targets(contents), mask_in(contents)
        if loader.has_own_collate_function and queue.pad_token is None and mask is None and inputs:
            queue.pad_token = pad_token_in(inputs[0])
        queue.waiting.append(
            _Batch(
                self._measure(inputs, None, mask, queue.pad_token),
                self._measure(targets, None),
                list(map(TensorIdentity, map(_whole, inputs + targets))),
                (queue, loader.epoch, loader.batches, loader.batch_size),
                contents if self._contents_subscribers else None,
            )
        )

    @on(BatchDeclared)
    def _measure_declared(self, event: BatchDeclared) -> None:
        self._are_declared = True
        inputs, targets = _as_tensors(event.inputs), _as_tensors(event.targets)
        self._declared = _Batch(
            self._measure(inputs, "inputs", mask_in(event.inputs)),
            self._measure(targets, "targets"),
            [],
            contents=tuple(event) if self._contents_subscribers else None,
        )

    @on(InputsReceived)
    def _expect_received_inputs(self, _: InputsReceived) -> None:
        self._are_inputs_received = True

    @on(BatchCut)
    def _expect_micro_batch(self, _: BatchCut) -> None:
        self._is_cut = True

    @on(InputsSeen)
    def _record_inputs(self, event: InputsSeen) -> None:
        pass_, inputs, keywords, readings = event
        self._without_targets = None
        are_received, self._are_inputs_received = self._are_inputs_received, False
        self._current = loaded = self._take(inputs) if self._latest_queue else None
        self.emit(BatchMatched, pass_, None if loaded is None else self._note_loader(pass_, loaded))
        is_cut, self._is_cut = self._is_cut, False
        if loaded is not None and (is_cut or (inputs and loaded.has_micro_batch(inputs[0]))):
            self._current = loaded = None
        if self._are_declared:
            self._record_declared(pass_)
            return
        is_loaded = loaded is not None and bool(loaded.inputs or loaded.targets)
        if loaded is not None and is_loaded:
            measured, targets = loaded.inputs, loaded.targets
        elif keywords:
            keyword_inputs, keyword_targets = inputs_and_targets(keywords)
            measured = self._measure(keyword_inputs, "inputs", mask_in(keywords))
            targets = self._measure(keyword_targets, "targets")
        else:
            measured, targets = self._measure(inputs, "inputs"), []
            if inputs and len(measured) == len(inputs):
                readings.append(measured[0][0])
        if are_received and not is_loaded:
            measured = [(reading, samples, "computed") for reading, samples, _ in measured]
        self.core.batch(pass_, "inputs", measured)
        if targets:
            self.core.batch(pass_, "targets", targets)
        else:
            self._without_targets = (pass_.id, is_loaded)

    @on(LossComputed)
    def _record_targets(self, event: LossComputed) -> None:
        """A batch that showed no targets gets those of its first loss."""
        self._current = None
        if self._without_targets is None or self._without_targets[0] != event.pass_.id or not is_tensor(event.target):
            return
        is_loaded, self._without_targets = self._without_targets[1], None
        targets = self._measure([event.target], "targets")
        if is_loaded:
            targets = [(reading, samples, "computed") for reading, samples, _ in targets]
        self.core.batch(event.pass_, "targets", targets)

    @on(ForwardEnded)
    def _end_pass(self, event: ForwardEnded) -> None:
        self._current = None
        if self._are_declared:
            self._record_declared(event.pass_)  # It may have been declared after the forward pass.

    def _record_declared(self, pass_: Pass) -> None:
        if (declared := self._declared) is not None:
            self._declared = None
            self.core.batch(pass_, "inputs", declared.inputs)
            self.core.batch(pass_, "targets", declared.targets)
            self.emit(BatchContentsMatched, pass_, declared.contents)

    def _note_loader(self, pass_: Pass, batch: _Batch) -> int | None:
        """Returns the loader's batch size."""
        assert batch.origin is not None
        queue, epoch, batches, batch_size = batch.origin
        if queue.number is None:
            queue.number, self._numbered_queues = self._numbered_queues, self._numbered_queues + 1
        pass_.set_loader(queue.number, epoch, batches, batch_size)
        self.emit(BatchContentsMatched, pass_, batch.contents)
        return batch_size

    def _take(self, inputs: list[Tensor]) -> _Batch | None:
        """A loaded batch that holds one of the inputs.

        Prefetchers and copies to a device leave no such link. Then it is the oldest batch of the loader that
        yielded last.
        """
        if self._current is not None and self._current.shares_a_tensor_with(inputs):
            return self._current
        for queue in (self._latest_queue, *self._queues.values()):
            for position, batch in enumerate(queue.waiting if queue else ()):
                if queue and batch.shares_a_tensor_with(inputs):
                    return [queue.waiting.popleft() for _ in range(position + 1)][-1]
        latest, own = self._latest_queue, getattr(self._on_thread, "queue", None)
        if own is not None and own.waiting:
            latest = own
        if latest and latest.waiting and latest.thread and self.threads.may_be_helped_by(latest.thread):
            return latest.waiting.popleft()
        return self._current

    def _measure(
        self, tensors: list[Tensor], part: str | None, mask: Tensor | None = None, pad_token: int | None = None
    ) -> list[_Measured]:
        """`part` is given for tensors that come from no loader, and so may be computed or reused."""
        measured = []
        for index, tensor in enumerate(tensors):
            bare = tensor if mask is None and pad_token is None else unpadded(tensor, mask, pad_token)
            if (reading := self.meter.tensor(tensor)) and (samples := self.meter.samples(bare)):
                measured.append((reading, samples, part and self._role(tensor, part, index)))
        return measured

    def _role(self, tensor: Tensor, part: str, index: int) -> str | None:
        if not tensor.is_leaf:
            return "computed"
        key, whole = (torch.is_grad_enabled(), part, index), _whole(tensor)
        last, version = self._last_tensors.get(key), _torch.version(whole)
        self._last_tensors[key] = (TensorIdentity(whole), version)
        return "reused" if last is not None and last[0].is_of(whole) and last[1] == version else None


def _as_tensors(value: Any) -> list[Tensor]:
    if value is None:
        return []
    if tensors := tensors_in(value):
        return tensors
    try:
        return [torch.as_tensor(value, device="cpu")]
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(
            f"tape.batch() found no tensor in a {type(value).__name__}; "
            "give it tensors or arrays, alone or in lists, tuples or dicts"
        ) from None
