"""A saved run of a SIMULATED program.

truestep's own step timing, device clock and window schedule make it. Only what they talk to is simulated:
the clock, CUDA's events, the profiler, the line tracer and the sampler.
"""

import json
from contextlib import ExitStack
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

from tests.reports import report_from_path
from tests.simulated.machine import LOOP_THREAD, Machine
from tests.simulated.program import FILE, MAIN_STREAM, Program
from tests.simulated.truth import truth_of
from truestep.capture.process.limits import Limits
from truestep.capture.stacks.user_code import LoopStatement
from truestep.capture.steps import device_clock as device
from truestep.capture.steps import timing as steps
from truestep.capture.steps.state import Epoch
from truestep.capture.windows import schedule as windows
from truestep.trace.saved.facts import LoaderFacts, Settings
from truestep.trace.saved.folder import WINDOWS, write_recording
from truestep.trace.saved.recording import CLOCK_LABEL, LATE, LoaderRecord, Place, Recording
from truestep.trace.timeline import Op, Span

_TICK = 1_970_000
_CATEGORIES = {"kernel": "kernel", "copy": "gpu_memcpy", "memset": "gpu_memset"}


class _Event:
    def __init__(self, hardware):
        self._hardware = hardware
        self.reached = 0

    def record(self, _stream):
        self.reached = max(self._hardware.now, self._hardware.free_at(MAIN_STREAM))

    def query(self):
        return self._hardware.now >= self.reached

    def elapsed_time(self, other):
        return (other.reached - self.reached) / 1e6


def _cuda(hardware):
    return SimpleNamespace(
        Event=lambda enable_timing: _Event(hardware),
        current_device=lambda: 0,
        current_stream=lambda index: None,
        device_count=lambda: 1,
        is_current_stream_capturing=lambda: False,
        is_initialized=lambda: hardware.machine.device,
        memory_allocated=lambda index: 1,
    )


class _Tracer:
    displaced, is_tracing, events, calls, cost = False, True, 0, 0, 0

    def __init__(self, program):
        self.places, self.watched = None, {}
        self._program, self.line_events = program, {}

    def start(self, *_):
        self._first = len(self._program.lines)
        return True

    def stop(self, _models):
        return self._program.lines[self._first :]


class _Profiler:
    allowed, events = True, 0

    def __init__(self, program, folder, slowdown):
        self._program, self._hardware, self._folder = program, program.hardware, folder
        self._slowdown = slowdown

    def start(self, *_):
        self._hardware.spend(20_000)
        self._first = len(self._program.ops), len(self._hardware.calls), len(self._hardware.work)
        self._markers = [self._mark()]
        self._hardware.tracing = self._slowdown
        return True

    def stop(self, keep, count):
        hardware = self._hardware
        hardware.tracing = 1.0
        self._markers.append(self._mark())
        ops, calls, work = self._first
        events = [_op_event(op) for op in self._program.ops[ops:]]
        events += [
            _event("cuda_runtime", call, call.thread, correlation=call.correlation)
            for call in hardware.calls[calls:]
        ]
        events += [
            _event(
                _CATEGORIES[w.kind],
                w,
                w.stream,
                device=0,
                stream=w.stream,
                correlation=w.correlation,
                bytes=w.bytes,
            )
            for w in hardware.work[work:]
            if w.end <= hardware.now
        ]
        hardware.spend(30_000)
        if not keep:
            return None
        self._folder.mkdir(exist_ok=True)
        path = self._folder / f"{hardware.now}.json"
        path.write_text(json.dumps({"traceEvents": events}))
        return path.name, self._markers

    def _mark(self):
        start = self._hardware.now
        self._hardware.now += 3000
        self._program.ops.append(Op(CLOCK_LABEL, start + 1000, start + 2000, LOOP_THREAD))
        return Span(start, self._hardware.now)


def _event(category, record, thread, **args):
    times = {"ts": record.start / 1000, "dur": (record.end - record.start) / 1000}
    return {"ph": "X", "cat": category, "name": record.name, "pid": 1, "tid": thread, **times, "args": args}


def _op_event(op):
    args = {}
    if op.sequence >= 0:
        args = {"Sequence number": op.sequence, "Fwd thread id": int(isinstance(op.forward, Op))}
    if op.inputs:
        args |= zip(("Input Dims", "Input type", "Concrete Inputs"), json.loads(op.inputs), strict=True)
    return _event("user_annotation" if op.label else "cpu_op", op, op.thread, **args)


@dataclass
class Loop:
    """A loop statement on `line`. With `batch_size` a loader drives it, and `step` begins with a fetch."""

    step: object
    count: int
    line: int = 1
    last_line: int = 99
    kind: str = "train"
    batch_size: int | None = None
    dataset: str = "Data"
    facts: LoaderFacts | None = None


@dataclass
class Saved:
    folder: object
    recording: Recording

    def report(self):
        return report_from_path(self.folder)


def record(folder, loops, *, epochs=1, after_epoch=None, slowdown=1.5, source="", patience=2.0, **settings):
    """Run each of `loops` in turn, `epochs` times. A window slows Python and dispatch by `slowdown`."""
    program = Program(Machine(**settings))
    hardware = program.hardware

    def sleep(seconds):
        # Long backlogs pass in fewer naps.
        hardware.now += int(max(seconds * 1e9, min((hardware.free_at() - hardware.now) / 20, 5e7)))

    folder.mkdir(exist_ok=True)
    with ExitStack() as patches:
        for module in (device, steps, windows):
            patches.enter_context(mock.patch.object(module, "perf_counter_ns", lambda: hardware.now))
        clock = SimpleNamespace(monotonic=lambda: hardware.now / 1e9, sleep=sleep)
        patches.enter_context(mock.patch.object(device, "time", clock))
        patches.enter_context(mock.patch.object(windows, "settings", Settings))
        recorder = _Recorder(program, _Profiler(program, folder / WINDOWS, slowdown))
        for _ in range(epochs):
            for loop in loops:
                recorder.run(loop)
            if after_epoch:
                after_epoch(program)
        recorder.steps.finish(patience)
    recording = Recording(
        title=FILE,
        versions={"torch": "simulated"},
        finished=True,
        seconds=hardware.now / 1e9,
        device_name="simulated" if hardware.machine.device else None,
        loops=[loop.record for loop in recorder.steps.loops],
        stacks=list(program.stacks),
        places=list(recorder.places),
        sources={FILE: source.splitlines()},
    )
    write_recording(folder, recording)
    return Saved(folder, recording)


def unrecorded(loops, *, epochs=1, after_epoch=None, source="", **settings):
    """For each loop's last pass without truestep: the truth, less its first step, and the host's times."""
    program = Program(Machine(**settings))
    found = []
    for epoch in range(epochs):
        for loop in loops:
            first, spans = program.step, []
            for _ in range(loop.count):
                start = program.hardware.now
                loop.step(program)
                spans.append(Span(start, program.hardware.now))
                program.step += 1
            if epoch == epochs - 1:
                truth = truth_of(program.hardware, program.doing, [Span(0, 0)] * first + spans, first + 1)
                found.append((truth, [(span.end - span.start) / 1e6 for span in spans]))
        if after_epoch:
            after_epoch(program)
    return found


class _Recorder:
    def __init__(self, program, profiler):
        self.places = {}
        self._program, self._loops = program, {}
        self._due = _TICK
        clock = device.DeviceClock(_cuda(program.hardware))
        self._windows = windows.Windows(profiler, _Tracer(program), mock.Mock(), clock, print, Limits())
        self.steps = steps.StepTimer(None, clock, self._windows, self._skip)
        self.steps.memory.is_on = False

    def run(self, loop):
        statement = LoopStatement(FILE, loop.line, loop.last_line, loop.line, "<module>")
        feed = None
        if loop.batch_size:
            sizes = {"batch_size": loop.batch_size, "batches": loop.count, "workers": 0}
            kinds = {"loader": "DataLoader", "dataset": loop.dataset, "facts": loop.facts}
            feed = LoaderRecord(id=loop.line, persistent=False, pin_memory=False, **kinds, **sizes)
        if loop.line not in self._loops:
            beat = "loader" if feed else "model"
            self._loops[loop.line] = self.steps.new_loop(statement, beat, loop.kind)
        current = Epoch(self._loops[loop.line], statement, statement, loader=feed)
        self.steps.enter(current)
        self._skip()
        for index in range(loop.count):
            if index:
                self.steps.next_step()
            self._step(loop, current.step)
        if feed:
            self.steps.leave(exact=True)

    def _step(self, loop, step):
        program = self._program
        lines, fetches = len(program.lines), len(program.fetches)
        loop.step(program)
        program.step += 1
        step.worked, step.updated, step.kind = True, loop.kind == "train", loop.kind
        step.fetch += sum(fetch.end - fetch.start for fetch in program.fetches[fetches:])
        if self._windows.owner:
            self._windows.fetches += program.fetches[fetches:]
        for span, doing in zip(program.lines[lines:], program.doing[lines:], strict=True):
            if span.end >= self._due:
                late = span.end - self._due
                ticks = late // _TICK + 1
                self._due += ticks * _TICK
                part = ("dataset", f"{loop.dataset}.__getitem__") if doing.fetching else (None, "")
                part = ("transform", doing.transform) if doing.transform else part
                place = Place(span.stack, doing.entry, *part, late > LATE)
                self.steps.sample(self.places.setdefault(place, len(self.places)), ticks, ticks * _TICK)

    def _skip(self):
        self._due = self._program.hardware.now + _TICK // 2
