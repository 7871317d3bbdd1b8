"""The memory of a process's loops, at the ends of their steps."""

import contextlib
import sys
from time import perf_counter_ns
from types import FrameType

import torch

from truestep.capture.facts.batches import batch_in, call_from
from truestep.capture.memory.census import Census
from truestep.capture.memory.objects import variables_of
from truestep.capture.memory.trail import Trail
from truestep.capture.memory.usage import GpuUsage, device_at, gpu_capacity, gpu_usage, heap_in_use, host_free
from truestep.capture.stacks.module_names import is_loss
from truestep.capture.stacks.places import Places
from truestep.capture.steps.device_clock import DeviceClock
from truestep.capture.steps.state import Epoch, LiveLoop
from truestep.capture.windows.schedule import Windows
from truestep.capture.windows.size import graph_nodes
from truestep.trace.saved.memory import MemoryLog

_LOOK_AGAIN = 10_000_000  # between looks at torch's peak where epochs are short: one takes about 30 µs
_FIRST_CALLS = 16  # of models, in which the batch of a first step is looked for


class MemoryWatch:
    def __init__(self, places: Places, device: DeviceClock, windows: Windows) -> None:
        self.is_on = True
        self.has_counted = False  # the last reading came with a census
        self.step_began = 0  # as a count of autograd's nodes
        # As the first backward pass began: the bytes in use on the GPU or the heap, and the batch size.
        self.before_backward = self.batch = 0
        self._has_changed = False
        self._places, self._device, self._windows = places, device, windows
        self._trails: dict[LiveLoop, Trail] = {}
        self._calls = self._changes = self._looked = 0
        self._peak: int | None = None  # torch's, unless other loops have run since it was read
        self._early_peak: int | None = None  # as the first model was called
        # For each loop at its last reading: `_changes`, and when the last window had opened if it was over.
        self._then: dict[LiveLoop, tuple[int, int | None]] = {}

    def loop_changes(self, ending: Epoch | None) -> None:
        """An epoch begins or ends, and `ending` is what has run until now."""
        self._changes += 1
        self._has_changed = True  # `step_began` waits for a model's call, since an error also ends an epoch
        if self._device.index is None or perf_counter_ns() < self._looked + _LOOK_AGAIN or not self.is_on:
            self._peak = None
        else:
            self._look(ending.loop if ending and _is_known(ending) else None)

    def model_begins(self, model: object, frame: FrameType) -> None:
        if self._has_changed:
            self.step_began, self._has_changed = graph_nodes(), False
        if self.is_on and not self.before_backward and self._calls < _FIRST_CALLS:
            self._calls += 1
            if self._calls == 1:
                self._early_peak = gpu_usage(self._device.find()).peak
            if not (is_loss(model) or (self.batch and not torch.is_grad_enabled())):
                self.batch = batch_in(model, call_from(frame))

    def backward_begins(self) -> None:
        if self.is_on and not self.before_backward:
            self.before_backward = self.in_use()

    def in_use(self) -> int:
        index = self._device.find()
        return heap_in_use() if index is None else gpu_usage(index).allocated

    def step_ended(self, epoch: Epoch) -> int:
        """Returns the time that it has taken, which is long only if it `has_counted`."""
        loop, self.step_began = epoch.loop, graph_nodes()
        if loop.steps < loop.next_reading and not epoch.held:
            return 0
        steps, windows = loop.steps + sum(each.count for each in epoch.held), self._windows
        if not (self.is_on and _is_known(epoch)):
            return 0
        if not (trail := self._trail(loop)).is_due(steps):
            return 0
        began, self.has_counted = perf_counter_ns(), False
        changes, opened = self._then.get(loop, (-1, None))
        self._then[loop] = self._changes, None if windows.owner else windows.opened
        is_quiet = opened == windows.opened and not windows.owner
        trail.read(steps, self._look(loop).allocated, changes == self._changes, is_quiet)
        if not (windows.owner or self._device.capturing):
            self._note_room(trail.log)
            if trail.wants_census():
                self.has_counted = True
                trail.count(self._census)
            loop.next_reading, loop.is_growing = trail.soonest, trail.is_growing
        return perf_counter_ns() - began

    def _census(self) -> Census:
        """Also from the call that the script is in: only a trainer or an iterator may hold its objects."""
        frames, callee = self._places.user_frames(sys._getframe()), sys._getframe()
        while frames and callee.f_back and callee.f_back is not frames[0]:
            callee = callee.f_back
        handed = variables_of(callee) if frames else {}
        return Census(self._places.code, device_at(self._device.index)).take(frames, handed)

    def _trail(self, loop: LiveLoop) -> Trail:
        if loop not in self._trails:
            loop.record.memory = MemoryLog()
            self._trails[loop] = Trail(loop.record.memory)
        return self._trails[loop]

    def _look(self, loop: LiveLoop | None) -> GpuUsage:
        """There is one peak for the whole process, and it is not ours to reset. So only a new one tells."""
        usage, self._looked = gpu_usage(self._device.index), perf_counter_ns()
        if loop and usage.peak:
            log = self._trail(loop).log
            log.device, log.reserved = f"cuda:{self._device.index}", max(log.reserved, usage.reserved)
            if not (log.readings or any(each.is_real for each in self._trails if each is not loop)):
                log.early_peak = usage.peak * (self._early_peak not in (None, usage.peak))
            if self._peak not in (None, usage.peak):
                if log.readings:
                    log.later_peak = max(log.later_peak, usage.peak)
                else:
                    log.first_peak = max(log.first_peak, usage.peak)
        self._peak = usage.peak
        return usage

    def _note_room(self, log: MemoryLog) -> None:
        if not log.host_free:
            log.host_free = host_free()
        if not log.capacity and self._device.index is not None:
            with contextlib.suppress(RuntimeError):
                log.capacity = gpu_capacity(self._device.index)[0]


def _is_known(epoch: Epoch) -> bool:
    """Whether its loop is. One that has not trained yet may be the evaluation that shares a statement."""
    return epoch.settled or epoch.loop.record.kind != "train"
