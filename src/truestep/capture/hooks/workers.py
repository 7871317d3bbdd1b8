"""Sampling and tracing inside DataLoader's worker processes, whether forked or spawned."""

import contextlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter_ns
from types import FrameType
from typing import Any

from torch.utils.data._utils.worker import _worker_loop

from truestep.capture.hooks.readers import ReaderHooks
from truestep.capture.memory.census import Census
from truestep.capture.memory.objects import variables_of
from truestep.capture.memory.trail import Trail
from truestep.capture.memory.usage import CPU
from truestep.capture.process.signals import hidden_handlers, uninterrupted
from truestep.capture.process.storage import has_room
from truestep.capture.stacks.places import Places
from truestep.capture.stacks.sampler import Sampler
from truestep.capture.stacks.user_code import UserCode
from truestep.capture.windows.line_tracer import LineTracer
from truestep.trace.saved.folder import write_worker
from truestep.trace.saved.memory import MemoryLog
from truestep.trace.saved.recording import WorkerRecord
from truestep.trace.timeline import LineSpan, Span

_TRACED_BATCH = 1  # the first bears the worker's start
_MOST_EVENTS = 100_000  # past this, tracing would hold the batch up, and samples name its lines anyway
_MOST_SPANS = 512  # a record is written whole at each save
# A worker may be killed at any time, so it saves soon, then after twice as long each time, up to the second.
_FIRST_SAVE, _LONGEST_UNSAVED = 50_000_000, 5_000_000_000
# Where `_worker_loop` takes its queues and its number.
_INDEX_QUEUE, _DATA_QUEUE, _WORKER_ID = 2, 3, 10
_HOLDERS = ("dataset", "collate_fn", "fetcher")  # its variables that lead to the user's objects


@dataclass
class WatchedWorker:
    """The target of a worker process. It can be pickled, and leaves the user's dataset as it is."""

    folder: Path
    loader_id: int
    start: str
    own: tuple[str, ...]

    def __call__(self, *given: Any, **kwargs: Any) -> None:
        args, recorder = list(given), None
        with contextlib.suppress(Exception):
            places = Places(UserCode(self.start, self.own), base=sys._getframe())
            record = WorkerRecord(loader_id=self.loader_id, worker=args[_WORKER_ID])
            recorder = _WorkerRecorder(self.folder, places, record)
            args[_INDEX_QUEUE] = _Queue(args[_INDEX_QUEUE], recorder)
            args[_DATA_QUEUE] = _Queue(args[_DATA_QUEUE], recorder)
        try:
            _worker_loop(*args, **kwargs)
        finally:
            if recorder:
                with contextlib.suppress(Exception):
                    recorder.stop()


class _WorkerRecorder:
    def __init__(self, folder: Path, places: Places, record: WorkerRecord) -> None:
        self._path = folder / f"{os.getpid()}-{perf_counter_ns()}.json"
        self._places = places
        self._record = record
        self._tracer = LineTracer(places)
        self._tracing = False
        record.memory = MemoryLog()
        self._trail = Trail(record.memory)
        self._readers: ReaderHooks | None = None
        self._began = 0
        self._saved = perf_counter_ns()
        self._unsaved = _FIRST_SAVE
        hidden_handlers.defer_with(lambda _handler: False)  # a dataset may limit its reads with an alarm
        self._sampler = Sampler(self._sample)
        self._sampler.start()

    def begin(self) -> None:
        record = self._record
        # One worker tracing one batch is enough to tell apart lines that samples cannot.
        if record.batches == _TRACED_BATCH and not record.traced and record.worker == 0:
            self._tracing = self._tracer.start()
            self._readers = ReaderHooks(self._tracer)
        self._began = perf_counter_ns()

    def end(self) -> None:
        record, now = self._record, perf_counter_ns()
        began, self._began = self._began, 0
        if not began:
            return
        if self._readers:
            record.reading, self._readers = self._readers.stop(), None
        if len(record.spans) < _MOST_SPANS:
            record.spans.append(Span(began, now))
        if self._tracing:
            self._tracing = False
            cut = self._tracer.events > _MOST_EVENTS
            lines = self._tracer.stop()
            record.traced, record.lines = 1, [] if cut else _merged(lines)
        else:
            record.batches += 1
            record.busy += now - began

    def follow_memory(self, frame: FrameType) -> None:
        """Between batches. `frame` is that of torch's loop."""
        record, trail = self._record, self._trail
        if trail.is_due(made := record.batches + record.traced):
            trail.read(made, 0, joined=True, quiet=made > _TRACED_BATCH + 1)
            if trail.wants_census():
                held = {name: value for name, value in variables_of(frame).items() if name in _HOLDERS}
                trail.count(lambda: Census(self._places.code, CPU).take((), held))

    def save_if_due(self) -> None:
        if perf_counter_ns() - self._saved > self._unsaved:
            self._unsaved = min(2 * self._unsaved, _LONGEST_UNSAVED)
            self._save()

    def stop(self) -> None:
        self._sampler.stop()
        self._tracer.halt()
        self._save()

    def _save(self) -> None:
        record, places = self._record, self._places
        record.stacks, record.places, record.sources = places.stacks, places.places, places.code.sources
        record.functions = places.functions
        self._saved = perf_counter_ns()
        if has_room(self._path.parents[1]):
            write_worker(self._path, record)

    @uninterrupted
    def _sample(self, frame: FrameType, ticks: int, time: int, late: bool) -> None:
        if self._tracing:
            if self._tracer.events > _MOST_EVENTS:
                self._tracer.halt()
        elif self._began:
            with contextlib.suppress(Exception):
                place, samples = self._places.place_at(frame, fetching=True, late=late), self._record.samples
                samples[place] = samples.get(place, 0) + time
                self._record.ticks += ticks
                self._sampler.pace(self._record.busy)


def _merged(lines: list[LineSpan]) -> list[LineSpan]:
    """Keep which line follows which, and how long each took in all, in a span or two for each such pair."""
    totals: dict[tuple[int, int], list[int]] = {}
    for span, following in zip(lines, [*lines[1:], *lines[-1:]], strict=True):
        total = totals.setdefault((span.stack, following.stack), [0, 0])
        total[0] += span.end - span.start
        total[1] += span.overhead
    merged, now = [], 0
    for (stack, following_stack), (length, overhead) in totals.items():
        merged += [
            LineSpan(now, now + length, stack, overhead),
            LineSpan(now + length, now + length, following_stack),
        ]
        now += length
    return merged


class _Queue:
    """A batch is made between taking its indexes from one queue and putting it on another."""

    def __init__(self, queue: Any, recorder: _WorkerRecorder) -> None:
        self._queue = queue
        self._recorder = recorder

    def get(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(Exception):
            self._recorder.follow_memory(sys._getframe(1))
            self._recorder.save_if_due()
        task = self._queue.get(*args, **kwargs)
        if type(task) is tuple:
            with contextlib.suppress(Exception):
                self._recorder.begin()
        return task

    def put(self, item: object) -> None:
        with contextlib.suppress(Exception):
            self._recorder.end()
        self._queue.put(item)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)
