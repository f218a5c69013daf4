"""Brings the numbers that torch ops have reduced on a device to the host: one non-blocking copy a step, read later."""

import contextlib
import threading
import time
from collections import deque
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from traintape import _native
from traintape._measure import landing, reduce
from traintape._measure.backends import Backend, backend_of

# Bounds what waits on the device during a long evaluation, which no step ends.
_MOST_PARTS = 16_384
# In seconds. Bounds what a kill costs in a long step.
_LONGEST_WAIT = 1.0
# In seconds. A device that hangs must not hold up the exit.
_LONGEST_DRAIN = 3.0


class _Arrival(Protocol):
    def query(self) -> bool: ...


class _Landing:
    """For a backend without events: a copy has arrived once it has overwritten its target."""

    def __init__(self, words: Tensor) -> None:
        self._words = words

    def query(self) -> bool:
        return landing.landed(self._words) is not None


def _finish_work(backend: Backend) -> None:
    # If the device has failed, the program's own next op says so.
    with contextlib.suppress(Exception):
        backend.call("synchronize")


class _Copy(NamedTuple):
    manifest: _native.Manifest
    words: Tensor
    arrival: _Arrival
    #: What other streams made. They must not reuse its memory before the copy is done.
    foreign_parts: list[Tensor]


class Outbox:
    """The readings that are pending on one device. Any thread may add to it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._backend = backend_of(device)
        self._lock = threading.RLock()
        self._manifest = _native.Manifest()
        self._parts: list[Tensor] = []
        self._streams: list[Any] = []
        self._send_at: float | None = None
        self._under_way: deque[_Copy] = deque()
        if device.type not in ("cpu", "meta"):
            landing.watch(self)

    @property
    def is_idle(self) -> bool:
        return self._send_at is None and not self._under_way

    def moments(self, values: Tensor, of: Tensor, minus: Tensor | None = None, repeats: int = 1) -> _native.Reading:
        """Reduces `values`, which, `repeats` times over, are all the elements of `of` that may not be zero."""
        parts = reduce.moments(values, minus)
        double = reduce.working_dtype(values) == torch.float64
        shape = [values.numel()] if of.is_nested else list(of.shape)
        with self._lock:
            reading = self._manifest.expect_moments(
                shape, reduce.dtype_name(of), str(of.device), values.numel(), double
            )
            self._manifest.repeat_last(repeats)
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
        stream = self._backend.call("current_stream")
        if hasattr(stream, "wait_stream") and stream not in self._streams:
            self._streams.append(stream)
        now = time.monotonic()
        if self._send_at is None:
            self._send_at = now + _LONGEST_WAIT
        if self._device.type == "cpu" or len(self._parts) >= _MOST_PARTS or now >= self._send_at:
            self.send()

    def receive(self) -> bool:
        """Reads the copies that have arrived. True if no other is under way."""
        with self._lock:
            while self._under_way and self._under_way[0].arrival.query():
                self._deliver()
            return not self._under_way

    def send(self) -> None:
        """Reads the earlier copies that have arrived, and starts the next."""
        if self._backend.is_capturing():
            return  # A graph would capture the copy, and a query would end the capture.
        with self._lock:
            self.receive()
            manifest, self._manifest = self._manifest, _native.Manifest()
            parts, self._parts, self._send_at = self._parts, [], None
            foreign_parts = parts if self._join_streams() else []
            if not parts or self._device.type == "meta":
                # A meta tensor has no numbers to bring; its readings count as lost.
                manifest.deliver([])
            elif self._device.type == "cpu":
                manifest.deliver(torch.cat(parts).tolist())
            else:
                words = landing.start_copy(torch.cat(parts))
                self._under_way.append(_Copy(manifest, words, self._mark_arrival(words), foreign_parts))

    def drain(self) -> None:
        """Waits, for a bounded time, for everything. Only the end of a recording may do that."""
        deadline = time.monotonic() + _LONGEST_DRAIN
        try:
            self.send()
            while not self.receive() and time.monotonic() < deadline:
                time.sleep(0.001)
        finally:
            self.salvage()

    def salvage(self) -> None:
        """Reads what has reached the host. It takes no lock, which a thread that hangs may hold;
        a manifest ignores a second delivery."""
        for copy in self._under_way.copy():
            if (words := landing.landed(copy.words)) is not None:
                copy.manifest.deliver(words)

    def _deliver(self) -> None:
        copy = self._under_way.popleft()
        copy.manifest.deliver(copy.words.tolist())

    def _join_streams(self) -> bool:
        """Makes the current stream, not the host, wait for the others that made parts. True if there are any."""
        streams, self._streams = self._streams, []
        current = self._backend.call("current_stream")
        others = [stream for stream in streams if stream != current]
        for stream in others:
            current.wait_stream(stream)
        return bool(others)

    def _mark_arrival(self, words: Tensor) -> _Arrival:
        event: _Arrival | None = self._backend.record_event()
        if not self._backend.has("Event") and self._backend.has("synchronize"):
            # Such a device may put its work off until somebody waits for it.
            threading.Thread(target=_finish_work, args=[self._backend], daemon=True).start()
        return _Landing(words) if event is None else event
