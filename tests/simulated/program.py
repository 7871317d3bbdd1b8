"""A simulated PyTorch loop, and the timeline that recording it would give."""

import json
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property

from tests.simulated.machine import AUTOGRAD_THREAD, LOOP_THREAD, Hardware, Machine
from tests.simulated.truth import Doing, truth_of
from truestep.trace.timeline import Frame, LineSpan, Op, Span, Stack, Timeline

FILE = "train.py"
MAIN_STREAM = 7
FETCH_LABEL = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
BYTES_A_MS = 10_000_000


def where(line):
    return f"{FILE}:{line}"


def line_of(timeline, site):
    """The innermost line of a site, or None."""
    return timeline.stacks[site.stack].frames[-1].line if site and site.stack >= 0 else None


class Program:
    """What a step can do. The first argument of each action is its line in `FILE`."""

    def __init__(self, machine):
        self.step = 0  # the number of the step under way
        self.hardware = Hardware(machine)
        self.ops, self.lines, self.fetches, self.doing = [], [], [], []
        self.stacks = {}
        self._callers = []  # (line, function) for each call under way
        self._fetching, self._library = False, ("", "")
        self._tape = []
        self._nodes = 0

    def python(self, line, ms):
        with self._line(line):
            self.hardware.spend(ms * 1000)

    def op(self, line, name, ms, *, kernels=1, backward_ms=None, stream=MAIN_STREAM, inputs=None):
        """An operator whose kernels take `ms` in all. `inputs` is (shapes, dtypes, values), as in a trace."""
        with self._operator(line, name) as op:
            op.inputs = inputs and json.dumps(inputs)
            self._compute(line, name, ms, kernels, stream)
        self._remember(line, op, backward_ms, kernels, stream)

    def conv(
        self,
        line,
        ms,
        data,
        weight,
        *,
        stride=1,
        backward_ms=None,
        benchmark=False,
        search_ms=0,
        dtype="float",
    ):
        """A padded `conv2d` with the records that cuDNN leaves. With `search_ms` it first tries others."""
        pairs = [f"[{value}, {value}]" for value in (stride, weight[-1] // 2, 1)]
        values = ["", "", "", *pairs, "False", "[0, 0]", "1", str(benchmark), "False"]
        inputs = json.dumps([[data, weight, *[[]] * 9], [dtype, dtype, *[""] * 9], values])
        with self._operator(line, "aten::conv2d") as op, ExitStack() as nested:
            op.inputs = inputs
            for name in ("convolution", "_convolution", "cudnn_convolution"):
                self.hardware.spend(0.1)
                nested.enter_context(self._record(f"aten::{name}")).inputs = inputs
            for _ in range(4 if search_ms else 0):
                self._compute(line, "candidate", search_ms / 4, 1, MAIN_STREAM)
                self.hardware.call("EventSynchronize", self.hardware.free_at(), "sync")
            self._compute(line, "conv", ms, 1, MAIN_STREAM)
        self._remember(line, op, backward_ms, 1, MAIN_STREAM)

    def graph(self, line, ms, *, kernels, stream=MAIN_STREAM):
        with self._line(line):
            self._launch(line, "GraphLaunch", [("kernel", "graphed", ms / kernels)] * kernels, stream)

    def backward(self, line):
        """The backward pass of every operator given a `backward_ms` since the last one."""
        hardware = self.hardware
        self.python(line, hardware.machine.python_us * hardware.tracing / 1000)
        hardware.thread = AUTOGRAD_THREAD if hardware.machine.device else LOOP_THREAD
        while self._tape:
            creator, forward, ms, kernels, stream = self._tape.pop()
            node = forward.name.removeprefix("aten::").title() + "Backward0"
            with (
                self._line(line, creator),
                self._record("autograd::engine::evaluate_function: " + node) as op,
            ):
                op.forward, op.sequence = forward, forward.sequence
                hardware.dispatch(hardware.machine.dispatch_us)
                with self._record(forward.name + "_backward"):
                    self._compute(creator, node, ms, kernels, stream)
        hardware.thread = LOOP_THREAD

    def upload(self, line, ms, *, blocking=True, stream=MAIN_STREAM):
        """`x.to(device)`, or with `blocking=False` a copy from pinned memory that is not waited for."""
        with self._operator(line, "aten::to"):
            copy = [("copy", f"Memcpy HtoD ({'Pageable' if blocking else 'Pinned'} -> Device)", ms)]
            ran = self._launch(line, "MemcpyAsync", copy, stream, "transfer", size=int(ms * BYTES_A_MS))
            if blocking:
                self.hardware.call("StreamSynchronize", ran.end, "copy", ran)

    def item(self, line, *, name="aten::item", ms=0.002, stream=MAIN_STREAM):
        """A read-back, such as `.item()` or `.cpu()`."""
        with self._operator(line, name):
            if self.hardware.machine.device:
                copy = [("copy", "Memcpy DtoH (Device -> Pageable)", ms)]
                size = int(ms * BYTES_A_MS)
                self._launch(line, "MemcpyAsync", copy, stream, "transfer", size=size, blocks="read-back")
                self.hardware.call("StreamSynchronize")

    def synchronize(self, line):
        with self._line(line):
            self.hardware.call("DeviceSynchronize", self.hardware.free_at(), "sync")

    def empty_cache(self, line):
        with self._line(line):
            self.hardware.call("Free", self.hardware.free_at(), "free")

    def all_reduce(self, line, ms, *, stream=20):
        """On its own stream, after what the main stream has been given. `wait_stream` joins it again."""
        with self._operator(line, "c10d::allreduce_"):
            self.hardware.join(stream, MAIN_STREAM)
            self._launch(
                line, "LaunchKernel", [("kernel", "ncclKernel_AllReduce", ms)], stream, "communication"
            )

    def wait_stream(self, line, other, *, stream=MAIN_STREAM):
        with self._line(line):
            self.hardware.join(stream, other)

    @contextmanager
    def call(self, line, function):
        """A call into one of the user's own functions."""
        self._callers.append((line, function))
        yield
        self._callers.pop()

    @contextmanager
    def fetch(self, line, waiting_ms=0.01):
        start, self._fetching = self.hardware.now, True
        with self._record(FETCH_LABEL, label=True):
            self.python(line, waiting_ms)
            with self.call(line, "__getitem__"):
                yield
        self._fetching = False
        self.fetches.append(Span(start, self.hardware.now))

    @contextmanager
    def library(self, entry, transform=""):
        """A call of a library's Python function. In a fetch, that may be one of torchvision's transforms."""
        self._library = entry, transform
        yield
        self._library = "", ""

    def label(self, name):
        """A `record_function`, such as "Optimizer.step#SGD.step"."""
        return self._record(name, label=True)

    def _remember(self, line, op, backward_ms, kernels, stream):
        if backward_ms is not None:
            op.sequence = self._nodes = self._nodes + 1
            self._tape.append((line, op, backward_ms, kernels, stream))

    @contextmanager
    def _record(self, name, label=False):
        op = Op(name, self.hardware.now, 0, self.hardware.thread, label)
        self.ops.append(op)
        yield op
        op.end = self.hardware.now

    @contextmanager
    def _line(self, line, pays=None):
        start = self.hardware.now
        yield
        lines = [*(at for at, _ in self._callers), line]
        functions = ["<module>", *(function for _, function in self._callers)]
        stack = Stack(tuple(Frame(FILE, *frame) for frame in zip(lines, functions, strict=True)))
        self.lines.append(LineSpan(start, self.hardware.now, self.stacks.setdefault(stack, len(self.stacks))))
        self.doing.append(Doing(start, self.hardware.now, line, pays or line, self._fetching, *self._library))

    @contextmanager
    def _operator(self, line, name):
        machine = self.hardware.machine
        self.python(line, machine.python_us * self.hardware.tracing / 1000)
        with self._line(line), self._record(name) as op:
            self.hardware.dispatch(machine.dispatch_us if machine.device else 0)
            yield op

    def _compute(self, line, name, ms, kernels, stream):
        if not self.hardware.machine.device:
            self.hardware.compute(ms, line=line, share=self._share("compute"), step=self.step)
            return
        for _ in range(kernels):
            self._launch(line, "LaunchKernel", [("kernel", f"{name}_kernel", ms / kernels)], stream)

    def _share(self, share):
        return "input" if self._fetching else share

    def _launch(self, line, call, works, stream, share="compute", **more):
        share = self._share(share)
        return self.hardware.launch(call, works, stream, line=line, share=share, step=self.step, **more)


@dataclass
class Run:
    timeline: Timeline
    program: Program
    steps: list  # every step's host span, the unrecorded ones too
    first: int  # the first measured step

    @cached_property
    def truth(self):
        return truth_of(self.program.hardware, self.program.doing, self.steps, self.first)

    def as_trace(self, marks=True):
        """The recording as torch.profiler alone would give it: no lines, and labels for steps and fetches."""
        window = self.timeline
        spans = enumerate(window.steps if marks else ())
        labels = [Op(f"ProfilerStep#{n}", span.start, span.end, LOOP_THREAD, True) for n, span in spans]
        copies = [Op(*(getattr(op, name) for name in Op.__struct_fields__)) for op in window.ops]
        for op in copies:
            op.forward = copies[op.forward] if op.forward >= 0 else -1
        return Timeline(ops=_indexed(labels + copies), calls=window.calls, work=window.work)


def simulate(step, *, steps=5, lead_in=2, unrecorded=0, machine=None, **settings):
    """Run `step(program)` unrecorded, then for the lead-in, then for the measured steps.

    Work launched by the unrecorded steps leaves no record. `settings` are those of `Machine`.
    """
    program = Program(machine or Machine(**settings))
    hardware, spans = program.hardware, []
    for program.step in range(unrecorded + lead_in + steps):
        start = hardware.now
        step(program)
        spans.append(Span(start, hardware.now))
    if hardware.machine.device:
        hardware.call("DeviceSynchronize", hardware.free_at(), "sync")  # as when a profiler stops
    begin = spans[unrecorded].start
    calls = [call for call in hardware.calls if call.start >= begin]
    recorded = {call.correlation for call in calls}
    timeline = Timeline(
        ops=_indexed([op for op in program.ops if op.start >= begin]),
        calls=calls,
        work=_in_order(work for work in hardware.work if work.correlation in recorded),
        device_name="simulated" if hardware.machine.device else None,
        thread=LOOP_THREAD,
        steps=spans[unrecorded:],
        lead_in=lead_in,
        fetches=[fetch for fetch in program.fetches if fetch.start >= begin],
        lines=[line for line in program.lines if line.start >= begin],
        stacks=list(program.stacks),
    )
    return Run(timeline, program, spans, unrecorded + lead_in)


def _in_order(events):
    return sorted(events, key=lambda event: (event.start, -event.end))


def _indexed(ops):
    """In order, with each backward node's forward operator replaced by its index."""
    ops = _in_order(ops)
    indexes = defaultdict(lambda: -1, {id(op): index for index, op in enumerate(ops)})
    for op in ops:
        op.forward = indexes[id(op.forward)]
    return ops
