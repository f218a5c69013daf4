"""Brings a device's reduced numbers to the host: one non-blocking copy a step, read later."""

import threading
from collections import deque
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from traintape import _native
from traintape._measure import reduce

# Bounds what waits on the device during a long evaluation, which no step ends.
_MOST_PARTS = 16_384


class _Arrival(Protocol):
    def query(self) -> bool: ...
    def synchronize(self) -> None: ...


class _HelperThread:
    """For a backend without events: another thread does the waiting."""

    def __init__(self, backend: Any) -> None:
        self._thread = threading.Thread(target=getattr(backend, "synchronize", None), daemon=True)
        self._thread.start()

    def query(self) -> bool:
        return not self._thread.is_alive()

    def synchronize(self) -> None:
        self._thread.join()


class _Copy(NamedTuple):
    manifest: _native.Manifest
    words: Tensor
    arrival: _Arrival


class Outbox:
    """The readings that are pending on one device. Any thread may add to it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._backend = getattr(torch, device.type, None)
        self._lock = threading.RLock()
        self._manifest = _native.Manifest()
        self._parts: list[Tensor] = []
        self._streams: set[Any] = set()
        self._under_way: deque[_Copy] = deque()

    def moments(self, values: Tensor, of: Tensor) -> _native.Reading:
        """Reduces `values`, which are all the elements of the tensor `of` that may not be zero."""
        parts = reduce.moments(values)
        double = reduce.working_dtype(values) == torch.float64
        shape = [values.numel()] if of.is_nested else list(of.shape)
        with self._lock:
            reading = self._manifest.expect_moments(
                shape, reduce.dtype_name(of), str(of.device), values.numel(), double
            )
            self._add(parts)
        return reading

    def samples(self, tensor: Tensor) -> _native.Samples:
        return self.words(reduce.fingerprints(tensor))

    def words(self, parts: list[Tensor]) -> _native.Samples:
        with self._lock:
            samples = self._manifest.expect_samples(sum(map(len, parts)))
            self._add(parts)
        return samples

    def _add(self, parts: list[Tensor]) -> None:
        self._parts += parts
        if self._device.type == "cuda":
            self._streams.add(torch.cuda.current_stream(self._device))
        if self._device.type == "cpu" or len(self._parts) >= _MOST_PARTS:
            self.send()

    def send(self) -> None:
        """Reads the earlier copies that have arrived, and starts the next."""
        with self._lock:
            while self._under_way and self._under_way[0].arrival.query():
                self._deliver()
            manifest, self._manifest = self._manifest, _native.Manifest()
            parts, self._parts = self._parts, []
            if not parts or self._device.type == "meta":
                # A meta tensor has no numbers to bring; its readings count as lost.
                manifest.deliver([])
            elif self._device.type == "cpu":
                manifest.deliver(torch.cat(parts).tolist())
            else:
                self._join_streams(parts)
                words = torch.cat(parts).to("cpu", non_blocking=True)
                self._under_way.append(_Copy(manifest, words, self._mark_arrival()))

    def drain(self) -> None:
        """Waits for everything. Only the end of a recording may do that."""
        with self._lock:
            self.send()
            while self._under_way:
                self._under_way[0].arrival.synchronize()
                self._deliver()

    def _deliver(self) -> None:
        copy = self._under_way.popleft()
        copy.manifest.deliver(copy.words.tolist())

    def _join_streams(self, parts: list[Tensor]) -> None:
        """Makes the current stream, not the host, wait for parts that other streams made."""
        streams, self._streams = self._streams, set()
        if not streams:
            return
        current = torch.cuda.current_stream(self._device)
        if others := streams - {current}:
            for stream in others:
                current.wait_stream(stream)
            for part in parts:
                part.record_stream(current)

    def _mark_arrival(self) -> _Arrival:
        backend: Any = self._backend
        if not hasattr(backend, "Event"):
            return _HelperThread(backend)
        event = backend.Event()
        if hasattr(backend, "current_stream"):
            event.record(backend.current_stream(self._device))
        else:
            event.record()
        arrival: _Arrival = event
        return arrival
