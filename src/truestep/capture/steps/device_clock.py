"""How far the device runs behind the host, from CUDA events that are never waited for."""

import time
from collections import deque
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any

from truestep.gpus import gpu_in_use

_LOOK_AGAIN = 1_000_000_000  # between looks for a device in use: each asks every device for its memory
# Seconds between polls. A window records every one, so they thin out as the wait goes on.
_SHORTEST_NAP, _LONGEST_NAP = 0.0005, 0.1
# The two clocks drift apart. Running the device's a little slow keeps the lag from creeping up, and it
# is put right whenever the device is idle.
_DRIFT = 0.9999


class DeviceError(Exception):
    """CUDA has told us of an error in the program's own work. That error is the cause."""


@dataclass(slots=True)
class DeviceMark:
    """A point in the device's queues: when the host put it there, and when the device reached it."""

    host: int
    events: list[Any]  # one for each stream in use
    not_before: int
    done: int | None = None


def key_of(stream: Any) -> tuple[int, int]:
    return stream.stream_id, stream.device_index


class DeviceClock:
    def __init__(self, cuda: Any) -> None:
        """`cuda` is `torch.cuda`."""
        self._cuda = cuda
        self.index: int | None = None
        self.hurried = False  # the program is being ended, so do not wait
        self._pending: deque[DeviceMark] = deque()
        self.captures: set[int] = set()  # the ids of the graphs that are being captured, on any thread
        self.streams: set[tuple[int, int]] = set()  # chosen since the last mark: each id, with its device
        self._unannounced: set[tuple[int, int]] = set()  # streams that were chosen where no hook sees it
        self._last: tuple[Any, int] | None = None  # the event that the device reached last, and when
        self._stream: Any = None  # the current one at the last mark
        self._spare: list[Any] = []
        self._looked = -_LOOK_AGAIN

    @property
    def name(self) -> str | None:
        return None if self.index is None else str(self._cuda.get_device_name(self.index))

    @property
    def is_behind(self) -> bool:
        """By the marks not reached at the last poll. Even a device that keeps up has a step's two."""
        return len(self._pending) > 2

    @property
    def capturing(self) -> bool:
        """While a CUDA graph is captured, asking about an event would break it."""
        return bool(self.captures or (self.index is not None and self._cuda.is_current_stream_capturing()))

    def mark(self, now: int) -> DeviceMark | None:
        if self.index is None and not self._find(now):
            return None
        try:
            if self.capturing:
                return None
            self._poll()
            mark = DeviceMark(now, [self._event_on(stream) for stream in self._streams_in_use()], now)
        except RuntimeError as error:
            raise DeviceError from error
        self._pending.append(mark)
        return mark

    def wait(self, seconds: float) -> bool:
        """Wait for every mark, in Python so that signals are handled. False if the time ran out."""
        began = time.monotonic()
        while self._pending and not self.capturing:
            try:
                self._poll()
            except RuntimeError as error:
                raise DeviceError from error
            if self._pending:
                waited = time.monotonic() - began
                if self.hurried or waited >= seconds:
                    break
                time.sleep(min(max(waited / 50, _SHORTEST_NAP), _LONGEST_NAP))
        return not self._pending

    def note_stream(self) -> None:
        """Work begins. `with torch.Stream()` is all in C, so only now can such a stream be seen."""
        if self._stream is not None:
            stream = self._cuda.current_stream(self.index)
            if stream.stream_id != self._stream.stream_id and key_of(stream) not in self.streams:
                self._unannounced.add(key_of(stream))

    def look_again(self) -> None:
        """If no device was in use at the last look, the next mark looks, however soon it comes."""
        self._looked = -_LOOK_AGAIN

    def find(self) -> int | None:
        """The device in use, looked for now if none has been seen."""
        if self.index is None:
            self.look_again()
            self._find(perf_counter_ns())
        return self.index

    def _find(self, now: int) -> bool:
        if not self._cuda.is_initialized() or now - self._looked < _LOOK_AGAIN:
            return False
        self._looked, self.index = now, gpu_in_use(self._cuda)
        return self.index is not None

    def _streams_in_use(self) -> list[Any]:
        current = self._cuda.current_stream(self.index)
        before, self._stream = self._stream, current
        if not (self.streams or self._unannounced):
            return [current]
        chosen, self.streams = self.streams | self._unannounced, set()
        if before is not None:
            chosen.add(key_of(before))
        # torch's own streams have odd ids. Any other but the default may have been destroyed since.
        return [current] + [
            self._cuda.Stream(stream_id=stream, device_index=index, device_type=current.device_type)
            for stream, index in list(chosen)
            if index == self.index and stream != current.stream_id and (stream % 2 or not stream)
        ]

    def _event_on(self, stream: Any) -> Any:
        event = self._spare.pop() if self._spare else self._cuda.Event(enable_timing=True)
        event.record(stream)
        return event

    def _poll(self) -> None:
        while self._pending:
            mark = self._pending[0]
            asked = perf_counter_ns()
            if not all(event.query() for event in mark.events):
                mark.not_before = asked
                return
            # A stream that was idle may have reached its event before the last mark was done.
            last, done = self._last or (mark.events.pop(), mark.not_before)
            events = [last, *mark.events]
            elapsed = [0.0, *(last.elapsed_time(event) for event in mark.events)]
            latest = events.pop(max(range(len(events)), key=elapsed.__getitem__))
            reached = done + int(max(elapsed) * 1e6 * _DRIFT)
            mark.done = max(done, min(max(reached, mark.not_before), perf_counter_ns()))
            self._last, mark.events = (latest, mark.done), []
            self._spare += events
            self._pending.popleft()
