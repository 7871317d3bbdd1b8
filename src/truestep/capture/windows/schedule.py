"""Detailed windows: when to take one, and what goes into it."""

import math
from collections import defaultdict
from collections.abc import Callable
from operator import sub
from time import perf_counter_ns

import torch

from truestep.capture.facts.settings import settings
from truestep.capture.facts.usage import kernel_usage
from truestep.capture.facts.values import ValueWatcher
from truestep.capture.hooks.readers import ReaderHooks
from truestep.capture.process.limits import SECOND, Limits
from truestep.capture.stacks.module_names import ModelNames
from truestep.capture.steps.device_clock import DeviceClock, DeviceMark
from truestep.capture.steps.state import Epoch, LiveLoop, LiveStep
from truestep.capture.windows.line_tracer import LineTracer
from truestep.capture.windows.profiler import Profiler, leave_to_parent
from truestep.capture.windows.size import (
    MOST_EVENTS,
    WindowSize,
    backward_events,
    graph_nodes,
    heap_in_events,
)
from truestep.collecting import seldom_collecting
from truestep.trace.saved.recording import WindowRecord
from truestep.trace.timeline import LineSpan, Span

# The first step is not measured. It fills the device's queue, bears the profiler's own warm-up, and holds the
# forward pass of the next one's backward.
_LEAD_IN = 1
_STEPS = 3  # in a window, so that one odd step does not decide it
_LONG_ENOUGH = SECOND // 2  # fewer steps do, once they have taken this long
# One step shows nothing that repeats or grows. So many more windows try for two, with twice the room.
_MOST_RETAKES = 2
# Where gradients accumulate, a window covers whole cycles of the optimizer, if they are no longer than this.
_LONGEST_CYCLE, _LONGEST_CYCLE_TIME = 32, 10 * SECOND
_MANY_EVENTS = 3000  # closing works through each, so with more a window makes do with two steps
_MOST_LINES = 1_000_000  # line events, at 24 bytes each; samples take over from there
# On a device, the profiler can slow the steps after it, so some plain ones come first.
_FIRST_STEP, _FIRST_STEP_ON_DEVICE = 2, 12
_LONGEST_WAIT = 2 * SECOND  # a slower loop may be stopped before it gets that far
# The part of a loop's time that its windows may cost: up to the second, and after it.
_EARLY_BUDGET, _BUDGET = 0.01, 0.005
# A first window whose steps differ this much may have met a passing cost, so the second comes sooner.
_UNEVEN, _NOTICEABLE, _UNEVEN_BUDGET = 1.5, SECOND // 400, 0.2
_MOST_WINDOWS = 10  # for a loop: the report reads each
_NEVER = 2**62  # beyond any step or moment
# Ranks wait for each other, so a window on one would be in the timed steps of all the rest. Theirs come at
# steps that depend on no clock: the first, then these.
_FIRST_SHARED_STEP_ON_DEVICE = 4
_SHARED_STEPS = (256, 4096, 65_536, 1_048_576, _NEVER)
# A window that was full before its first step ended may only have seemed so. The next may grow this much.
# With less room to grow than the least, another try would end the same way.
_MOST_OVERFLOWS, _LEAST_GROWTH, _MOST_GROWTH = 3, 1.25, 8
# One call into C can take a window far past its limit. Beyond this many times, it is dropped unread.
# On a device, the buffers of CUDA's profiling library are on the heap too.
_OVERSIZED, _OVERSIZED_ON_DEVICE = 1.25, 4


class Windows:
    def __init__(
        self,
        profiler: Profiler,
        tracer: LineTracer,
        values: ValueWatcher,
        device: DeviceClock,
        warn: Callable[[str], None],
        limits: Limits,
    ) -> None:
        self.owner: Epoch | None = None
        self.step_began = 0
        self.own_time = 0  # all of `Recording.own_time`. Waiting for the device is the program's time.
        self.fetches: list[Span] = []
        self._profiler = profiler
        self._tracer = tracer
        self._values = values
        self._device = device
        self._warn = warn
        self.limits = limits
        self.opened = 0  # the moment at which the last one did
        self._abandoned_count = 0
        self._first_step = 0
        self._most = MOST_EVENTS
        self._behind = self._abandoned = False
        self._steps: list[tuple[Span, DeviceMark | None]] = []
        self._cut_step: tuple[Span, DeviceMark | None] | None = None
        self._sampled: list[LineSpan] | None = None
        self._sampled_until = 0
        self._size = WindowSize(tracer, False, 1.0)
        self._usage = (0, 0)
        self._readers: ReaderHooks | None = None
        self._shared = self._full = False
        self._models = defaultdict[LiveLoop, ModelNames](ModelNames)

    def is_due(self, current: Epoch) -> bool:
        loop = current.loop
        batches = current.loader.batches if current.loader else None
        if self.owner or loop.steps < loop.next_window or current.count == batches:
            return False
        # The first step of an epoch is not like the others, but will do to lead in.
        if not (current.count or batches == 1 or loop.needs_pair):
            return False
        taken = len(loop.record.windows)
        if self._outgrows_a_window(loop):
            return False
        if _has_peers():
            if not taken and self._is_early(current, _FIRST_SHARED_STEP_ON_DEVICE):
                return False
        elif taken and not loop.needs_pair:
            budget = _BUDGET if taken > 1 else _UNEVEN_BUDGET if loop.uneven else _EARLY_BUDGET
            if loop.window_cost * (1 + 1 / taken) > budget * loop.host_time:
                loop.next_window = loop.steps + 1 + loop.steps // 8  # asking ends a stretch, so ask rarely
                return False
        elif not (taken or self._device.is_behind) and loop.host_time < _LONGEST_WAIT:
            return not (self._is_early(current, _FIRST_STEP_ON_DEVICE) or self._device.capturing)
        return not self._device.capturing

    def may_resume(self, current: Epoch) -> bool:
        """Whether a window should begin where an inner loop has ended, which leaves it the most steps."""
        step = current.step
        return current.loop.needs_pair and 2 * step.host < (step.whole_in_window or _quickest_step(current))

    def open(self, current: Epoch) -> bool:
        self.opened = perf_counter_ns()
        current.loop.record.settings = current.loop.record.settings or settings()
        on_device, self._shared = self._device.index is not None, _has_peers()
        if not self._profiler.start(on_device):
            self._put_off(current.loop, 2 * current.loop.steps + 1)
            return False
        self.owner, self._abandoned, self._full = current, False, False
        self._first_step = current.loop.steps + len(current.held)
        self._most = MOST_EVENTS * (1 + current.loop.needs_pair)
        self._behind = self._device.is_behind and not self._shared
        self._steps, self._cut_step, self.fetches, self._sampled = [], None, [], None
        self._values.clear()
        self._readers = ReaderHooks(self._tracer)
        if not self._tracer.start():
            self._warn("A debugger or coverage tool holds line tracing, so lines were only sampled.")
            self._sample_lines()
        self._size = WindowSize(self._tracer, on_device, current.loop.size_scale)
        self._usage = kernel_usage()
        self.own_time += perf_counter_ns() - self.opened
        return True

    def is_full(self) -> bool:
        """Whether the open window must close now, in the middle of a step."""
        self._full = self._size.events > self._most and not self._device.capturing
        return self._full

    def sample(self, stack: int, waited: int) -> None:
        """Samples stand in for line events where those cannot be had."""
        self._size.waited += waited
        if self._abandoned:
            return
        if self._sampled is not None:
            now = perf_counter_ns()
            self._sampled.append(LineSpan(self._sampled_until, now, stack))
            self._sampled_until = now
        elif self._tracer.events > _MOST_LINES:
            self._tracer.halt()
            self._sample_lines()

    def abandon(self) -> None:
        """Stop tracing lines at once. The profiler runs to the step's end: this may be inside an operator."""
        if self.owner:
            self._abandoned = True
            self._tracer.halt()

    def interrupt(self, step: LiveStep) -> None:
        """An inner loop begins. Where one does that often, what has run of the step must do."""
        if self.owner:
            step.whole_in_window = min((span.end - span.start for span, _ in self._steps), default=0)
        if self.owner and self.owner.loop.needs_pair and _quickest_step(self.owner):
            self.step_ended(step, whole=bool(self.owner.loader and step.updated))

    def step_ended(self, step: LiveStep, whole: bool) -> None:
        self._abandoned |= step.compiling > 0
        ended = (Span(self.step_began, perf_counter_ns()), step.edges[-1])
        if whole:
            self._steps.append(ended)
        elif self.owner and 2 * step.host >= _quickest_step(self.owner):  # a mere scrap would mislead
            self._cut_step = ended
        self.step_began = ended[0].end
        self._values.next_step()

    def has_enough(self) -> bool:
        assert self.owner
        if self._abandoned:
            return not self._device.capturing
        if self._device.capturing or not self._steps:
            return False
        measured, loop = len(self._steps) - _LEAD_IN, self.owner.loop
        room = (MOST_EVENTS if measured else self._most) / (1 + 1 / len(self._steps))  # for one more step
        if self._size.events > room or self._is_oversized(loop):
            return True
        if self._device.index is None and not loop.keeps_memory and self._size.may_exceed(room):
            return True
        if measured < 1:
            return False
        # Not from the opening: CUDA's profiling library can take seconds to start.
        elapsed = 0 if self._shared else perf_counter_ns() - self._steps[0][0].start
        if measured % loop.cycle and loop.cycle <= _LONGEST_CYCLE and elapsed < _LONGEST_CYCLE_TIME:
            return False
        # Closing waits for the device, which takes long when it is behind, and works through every event.
        is_costly = self._behind or (not self._shared and self._size.events > _MANY_EVENTS)
        return measured >= _STEPS or elapsed > _LONG_ENOUGH or (is_costly and measured >= 2)

    @seldom_collecting()
    def close(self, wait: bool) -> None:
        current, self.owner = self.owner, None
        assert current
        ended, expected = perf_counter_ns(), (self._size.from_python, self._size.from_backward)
        page_faults, system_time = map(sub, kernel_usage(), self._usage)
        reading = self._readers.stop() if self._readers else None
        is_oversized = self._is_oversized(current.loop)
        lines = self._tracer.stop(self._models[current.loop]) + (self._sampled or [])
        self.own_time += perf_counter_ns() - ended
        try:
            is_idle = self._device.wait(math.inf if wait else 1.0)  # a program that is ending is not held up
            self._values.device_is_idle = is_idle and not (self._device.hurried or self._device.capturing)
        finally:
            waited = perf_counter_ns()
            steps = self._steps or ([self._cut_step] if self._cut_step else [])
            spans = [span for span, mark in steps if mark is None or mark.done is not None]
            keep = bool(spans) and not (self._tracer.displaced or self._abandoned or is_oversized)
            heap = heap_in_events() if is_oversized else 0.0
            if is_oversized:
                self._profiler.empty()
            saved = self._profiler.stop(keep, count=self._full and not is_oversized)
            self._values.clear()
            if saved:
                window = WindowRecord(
                    file=saved[0],
                    markers=saved[1],
                    first_step=self._first_step,
                    lead_in=min(_LEAD_IN, len(spans) - 1),
                    steps=spans,
                    fetches=self.fetches,
                    lines=lines,
                    coarse=self._sampled is not None,
                    line_events=self._tracer.line_events if self._sampled is None else {},
                    page_faults=page_faults,
                    system_time=system_time,
                    reading=reading,
                )
                (current.loop.record.windows if current.settled else current.held_windows).append(window)
            self.own_time += perf_counter_ns() - waited
        current.loop.needs_pair &= self._abandoned
        if self._abandoned:
            self._abandoned_count += 1
            self._put_off(current.loop, current.loop.steps + 2 ** (self._abandoned_count - 1))
        elif is_oversized:
            self._was_oversized(current.loop, freed=heap - heap_in_events())
        elif self._full and not self._steps:
            self._overflowed(current.loop, *expected)
        else:
            self._schedule(current, ended, kept=saved is not None)
            if self._profiler.events > MOST_EVENTS * max(len(self._steps), 1):
                current.loop.next_window = _NEVER
            elif _lacks_pair(current) and not self._shared:
                self._retake(current.loop, expected[0])

    def forget(self) -> None:
        """In a forked child, which would otherwise trace for ever."""
        if self.owner:
            self.owner = None
            self._tracer.halt()
            if self._readers:
                self._readers.stop()
            leave_to_parent()

    def _is_early(self, current: Epoch, on_device: int) -> bool:
        usual = _FIRST_STEP if self._device.index is None else on_device
        if current.role == "train" and not current.loop.last_update:
            usual = _LONGEST_CYCLE  # gradients accumulate, and the optimizer's first step sets it up
        # A short loop must still get its window, so that begins within the first third.
        lengths = (current.loader and current.loader.batches, self.limits.last_step_of(current.loop))
        known = [steps // 3 for steps in lengths if steps]
        return max(current.loop.steps, current.count) < min([usual, *known])

    def _outgrows_a_window(self, loop: LiveLoop) -> bool:
        """Whether the last step's graph alone shows that. Its forward pass may be one call into C."""
        (steps, nodes), loop.nodes_seen = loop.nodes_seen, (loop.steps, graph_nodes())
        if not steps or loop.steps != steps + 1 or not self._profiler.allowed:
            return False
        if backward_events(graph_nodes() - nodes, self._device.index is not None) <= MOST_EVENTS:
            return False
        self._give_up(loop)
        return True

    def _overflowed(self, loop: LiveLoop, from_python: float, from_backward: float) -> None:
        loop.overflows += 1
        room = (MOST_EVENTS - from_backward) / max(self._profiler.events, 1)
        if loop.overflows == _MOST_OVERFLOWS or room < _LEAST_GROWTH or not from_python:
            self._give_up(loop)
        else:
            loop.size_scale *= max(self._profiler.events / from_python, 1 / _MOST_GROWTH)
            self._put_off(loop, loop.steps + 1)

    def _retake(self, loop: LiveLoop, from_python: float) -> None:
        """The step was too large for two, or only seemed so, as in a trainer, or the next was broken off."""
        events = self._profiler.events
        if loop.size_scale == 1 and 0 < events < min(from_python, MOST_EVENTS / _STEPS):
            loop.size_scale = max(events / from_python, 1 / _MOST_GROWTH)
        loop.retakes, loop.needs_pair = loop.retakes + 1, True
        self._put_off(loop, loop.steps)

    def _is_oversized(self, loop: LiveLoop) -> bool:
        if loop.keeps_memory:
            return False
        if self._device.index is None:  # the heap counts as soon as the window has had time to fill
            return self._size.may_exceed(self._most, times=_OVERSIZED)
        return self._size.may_exceed(self._most * _OVERSIZED_ON_DEVICE)

    def _was_oversized(self, loop: LiveLoop, freed: float) -> None:
        """What dropping the window has freed, in events, shows whose the memory was."""
        loop.keeps_memory = freed < MOST_EVENTS
        loop.overflows += not loop.keeps_memory
        if loop.overflows >= _MOST_OVERFLOWS or (not loop.keeps_memory and len(self._steps) <= 1):
            self._give_up(loop)
        else:
            self._put_off(loop, loop.steps + 1)

    def _give_up(self, loop: LiveLoop) -> None:
        loop.next_window, loop.record.too_large = _NEVER, True
        loop.record.settings = loop.record.settings or settings()

    def _put_off(self, loop: LiveLoop, step: int, kept: bool = False) -> None:
        if not self._shared:
            loop.next_window = step
        elif kept or loop.record.windows:
            loop.next_window = next(shared for shared in _SHARED_STEPS if shared > loop.steps)
        else:
            loop.next_window = 1 << loop.steps.bit_length()

    def _sample_lines(self) -> None:
        self._sampled, self._sampled_until = [], perf_counter_ns()

    def _schedule(self, current: Epoch, ended: int, kept: bool) -> None:
        loop = current.loop
        plain = [row.host // row.measured for row in loop.record.rows[-64:] if row.timed]
        usual = min(plain[1:] or plain or [ended - self.opened])
        cost = max(perf_counter_ns() - self.opened - usual * len(self._steps), 0)
        loop.window_cost += cost
        times = [span.end - span.start for span, _ in self._steps[_LEAD_IN:]]
        loop.uneven = bool(times) and max(times) > max(_UNEVEN * min(times), min(times) + _NOTICEABLE)
        if len(loop.record.windows) >= _MOST_WINDOWS:
            loop.next_window = _NEVER
        else:
            # Ever further apart, so that they cover the whole run.
            self._put_off(loop, max(4 * loop.steps, loop.steps + 12) if kept else 2 * loop.steps + 1, kept)
        # Workers got ahead meanwhile, so the next fetches wait less than they would have.
        if current.loader:  # each has two batches ready, by default
            loop.disturbed = min(2 * current.loader.workers, round(cost / max(usual, 1)))


def _has_peers() -> bool:
    distributed = torch.distributed
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


def _lacks_pair(current: Epoch) -> bool:
    """Whether no window has held two steps, and another may. One ends with its epoch."""
    if current.loop.retakes >= _MOST_RETAKES or (current.loader and current.loader.batches == 1):
        return False
    return not any(window.steps[1:] for window in (*current.loop.record.windows, *current.held_windows))


def _quickest_step(current: Epoch) -> int:
    return min((row.host // row.measured for row in current.loop.record.rows[:64] if row.timed), default=0)
