"""Timing steps. Epochs nest: an inner one suspends the step of the one around it."""

from collections import deque
from collections.abc import Callable
from time import perf_counter_ns

import torch

from truestep.capture.facts.batches import add_fetches
from truestep.capture.memory.watch import MemoryWatch
from truestep.capture.stacks.places import Places
from truestep.capture.stacks.user_code import LoopStatement
from truestep.capture.steps.architectures import RENEWED, ArchitectureMap, differ, remember
from truestep.capture.steps.device_clock import DeviceClock
from truestep.capture.steps.fast_path import EXACT_STEPS, FastPath
from truestep.capture.steps.rows import add_samples
from truestep.capture.steps.state import Epoch, LiveLoop, LiveStep
from truestep.capture.windows.schedule import Windows
from truestep.trace.saved.recording import Compilation, LoopKind, LoopRecord, Row, Samples, StepEvent

_MOST_HELD = 16  # steps that an epoch may run before it is taken not to train
# A model that is replaced sooner than this takes turns with others, in one loop.
_STEPS_OF_A_TRIAL = 8
_MOST_TRIALS = 64  # at one statement: a long sweep must not make a loop for each trial
_MOST_COMPILATIONS = 512  # kept for each loop, which may recompile in every step


class StepTimer:
    def __init__(
        self, places: Places, device: DeviceClock, windows: Windows, paused: Callable[[], None]
    ) -> None:
        """`paused` is called after truestep has taken time of its own."""
        self.places = places
        self.device = device
        self.windows = windows
        self.fast_path = FastPath()
        self.memory = MemoryWatch(places, device, windows)
        self.loops: list[LiveLoop] = []
        self.epochs: list[Epoch] = []
        self.outside: Samples = {}
        self.idle_samples: Samples = {}
        self.idle_since = perf_counter_ns()
        self.compiling = False
        self.ended = 0  # steps of any loop, counting a stretch of them as one
        self._compilations: list[Compilation] = []  # in no loop: they count for the next
        self._paused = paused
        self._unfinished: deque[tuple[LiveLoop, LiveStep]] = deque()

    def new_loop(self, at: LoopStatement, counted_by: StepEvent, kind: LoopKind | None = None) -> LiveLoop:
        self.loops.append(LiveLoop(at, counted_by, kind))
        return self.loops[-1]

    def enter(self, new: Epoch) -> None:
        now = perf_counter_ns()
        if self.epochs:
            self._suspend(self.epochs[-1].step, now)
            self.windows.interrupt(self.epochs[-1].step)
            if self.close_window():
                now = perf_counter_ns()
        else:
            new.idle, new.idle_samples, self.idle_samples = now - self.idle_since, self.idle_samples, {}
            new.compilations, self._compilations = self._compilations, []
        if new.loop.record.began is None:
            self._note_beginning(new, now)
        self.epochs.append(new)
        self.device.look_again()
        new.step = LiveStep(now, [self.device.mark(now)], {})
        self.memory.loop_changes(self.epochs[-2] if self.epochs[1:] else None)

    def _note_beginning(self, new: Epoch, now: int) -> None:
        record = new.loop.record
        record.began, record.earlier, record.own_before = now, dict(self.outside), self.windows.own_time
        for epoch in (*self.epochs, new):
            add_samples(record.earlier, epoch.idle_samples)
            if epoch is not new and not epoch.loop.is_real:
                add_samples(record.earlier, epoch.step.samples)

    def next_step(self, call: object = None) -> None:
        """`call` tells the event that began the step from others, for the fast path."""
        now = perf_counter_ns()
        current, windows = self.epochs[-1], self.windows
        step = current.step
        self._suspend(step, now)
        self._end(current, step)
        step = current.step = LiveStep(now, step.edges[-1:], {})
        if reading := self.memory.step_ended(current):
            windows.own_time += reading
            self.leave_out(reading)  # a heap of many scraps takes milliseconds to add up
            if self.memory.has_counted:
                self._paused()
                step.edges, step.timed = [], self.device.index is None  # a device has caught up meanwhile
                self._resume(step)
        if windows.owner is None:
            if current.loop.steps >= current.loop.next_window:
                self.offer_window()
        elif not windows.has_enough():
            step.timed = False
        else:
            self.close_window()
            step.edges = []
            self._resume(step)
        if current.loop.disturbed:
            current.loop.disturbed -= 1
            step.timed = False
        self.offer_fast_path(call)

    def offer_fast_path(self, call: object) -> None:
        """Begin a stretch with the step that `call` has just begun, if its loop is known well enough."""
        if call is not None and not self.device.is_behind:
            self.fast_path.begin(
                self.epochs[-1], call, self.windows.limits.last_step_of(self.epochs[-1].loop)
            )

    def offer_window(self) -> None:
        """Open a window on the step that has just begun, if one is due."""
        current = self.epochs[-1]
        if self.windows.is_due(current):
            self.device.look_again()
            self._suspend(current.step, perf_counter_ns())
            if self.windows.open(current):
                current.step.timed = False
            self._paused()
            self._resume(current.step)
            self.windows.step_began = current.step.began

    def close_window(self, wait: bool = True) -> bool:
        if self.windows.owner is None:
            return False
        self.windows.close(wait)
        self._paused()
        return True

    def close_full_window(self) -> None:
        """Not inside a backward pass, which would bring the profiler's session back."""
        if self.windows.owner and torch._C._current_graph_task_id() == -1 and self.windows.is_full():
            before = self.windows.own_time
            self.close_window()
            self.leave_out(self.windows.own_time - before)

    def leave(self, exact: bool, wait: bool = True) -> None:
        """End the innermost epoch. It is `exact` if the epoch ended just now, and not at some time before."""
        current = self.epochs[-1]
        if not exact and _has_whole_steps(current):
            whole, current.step = current.step, current.step.split_off_last()
            self._end(current, whole)
        step, now = current.step, perf_counter_ns()
        self._suspend(step, now)
        step.timed &= exact
        self._end(current, step, whole=exact)
        self.close_window(wait)
        self._settle(current, "eval" if current.worked else None)
        self.epochs.pop()
        self.memory.loop_changes(current)
        if not current.loop.is_real:
            record = current.loop.record
            (self.epochs[-1].compilations if self.epochs else self._compilations).extend(record.compilations)
            record.compilations, record.compiling, record.compiles = [], 0, 0
        if self.epochs:
            self._resume(self.epochs[-1].step)
            if exact and self.windows.may_resume(self.epochs[-1]):
                self.offer_window()
        elif current.loop.is_real:
            self.idle_since = perf_counter_ns()
        else:
            add_samples(self.idle_samples, step.samples)

    def leave_unless_inside(self, stack: int) -> None:
        while self.epochs and not self.places.is_inside(stack, self.epochs[-1].scope):
            self.leave(exact=False)

    def sample(self, place: int, ticks: int, time: int) -> None:
        self.fast_path.wake()
        samples = self.idle_samples
        if self.epochs:
            if self.compiling:
                return
            step = self.epochs[-1].step
            step.ticks += ticks
            samples = step.samples
            if step.last_began:
                step.sampled.append((step.count, place, ticks, time))
        samples[place] = samples.get(place, 0) + time

    def leave_out(self, time: int) -> None:
        """Take time of truestep's own out of the running step.

        A device may have worked meanwhile, but the step stays timed: the longer a step is, the likelier
        it is to be interrupted, so leaving such steps out would hide the stalls.
        """
        if self.epochs:
            step = self.epochs[-1].step
            step.began += time
            step.last_began += time * bool(step.last_began)

    def compiled(self, compilation: Compilation) -> None:
        """A compilation has ended, on any thread. What is left of its step is not typical either."""
        self.fast_path.end()
        if not self.epochs:
            self._compilations.append(compilation)
            del self._compilations[_MOST_COMPILATIONS:]
            return
        current = self.epochs[-1]
        loop, step = current.loop, current.step
        step.timed = False
        step.compiling += compilation.time
        compilation.step = loop.steps + len(current.held) + step.count - 1
        current.compilations.append(compilation)
        loop.next_window = max(loop.next_window, compilation.step + 2)

    def leave_all(self) -> None:
        while self.epochs:
            self.leave(exact=False, wait=False)

    def finish(self, patience: float) -> None:
        self.leave_all()
        self.device.wait(patience)
        self._commit()
        for loop, step in self._unfinished:
            if step.count:
                loop.record.unfinished += [step.host // step.count] * step.count
        self._unfinished.clear()

    def _resume(self, step: LiveStep) -> None:
        step.began = perf_counter_ns()
        step.edges.append(self.device.mark(step.began))

    def _suspend(self, step: LiveStep, now: int) -> None:
        self.fast_path.end()
        if step.last_began:
            step.longest = max(step.longest, now - max(step.last_began, step.began))
        step.host += now - step.began
        step.edges.append(self.device.mark(now))

    def _end(self, current: Epoch, step: LiveStep, whole: bool = True) -> None:
        step.count -= step.exhausted and not step.worked
        self.ended += step.worked
        if self.windows.owner is current and step.count:
            self.windows.step_ended(step, whole)
        current.worked |= step.worked
        current.held.append(step)
        current.count += step.count
        if current.settled or step.kind or len(current.held) >= _MOST_HELD:
            self._settle(current, step.kind or ("eval" if current.worked else None))

    def _settle(self, current: Epoch, kind: LoopKind | None) -> None:
        """Decide which of the loops at its statement an epoch belongs to, and hand over what it holds."""
        loop = current.loop
        architectures = current.held[-1].architectures if current.held else {}
        if kind and kind != loop.record.kind:
            if loop.record.kind is None or (current.settled and kind == "train"):
                loop.record.kind = kind
            elif not current.settled:
                loop = current.loop = self._sibling(loop, kind, architectures)
        if architectures:
            loop = self._follow_model(current, architectures)
        current.settled = True
        if current.held and current.count == sum(step.count for step in current.held):
            self._count_epoch(current)
        if current.held_windows:
            loop.record.windows += current.held_windows
            current.held_windows.clear()
        if current.compilations:
            _add_compilations(loop.record, current.compilations)
        for step in current.held:
            loop.steps += step.count
            loop.host_time += step.host - step.compiling
            if step.updated and loop.steps <= EXACT_STEPS:
                loop.cycle, loop.last_update = loop.steps - loop.last_update, loop.steps
            given, intake = step.given, loop.record.intake
            if given and given.call and (not step.last_began or loop.record.counted_by == "model"):
                given.add_to(intake, accumulates=not current.loader or current.role == "train")
                if not step.last_began:
                    add_fetches(intake, step.fetched)
                if intake.shape != intake.first_shape and not intake.varies:
                    loop.next_spot_check = loop.steps  # the next step tells whether it was a short batch
            self._unfinished.append((loop, step))
            loop.record.ended = step.began
        current.held.clear()
        if current.role == "sanity" and loop.record.epochs == 1:
            loop.record.sanity_steps = loop.steps
        self._commit()

    def _count_epoch(self, current: Epoch) -> None:
        record = current.loop.record
        if not any(step.count for step in current.held):
            return
        if record.epochs:
            add_samples(record.between, current.idle_samples)
        else:
            record.before = current.idle
        record.epochs += 1
        add_samples(self.outside, current.idle_samples)
        current.idle_samples = {}
        if current.loader and record.epochs == 1:  # it comes before those that are zipped with it
            record.epoch_samples = current.samples
            record.loaders = [current.loader, *(each for each in record.loaders if each != current.loader)]
        elif current.loader and current.loader not in record.loaders:
            record.loaders.append(current.loader)

    def _follow_model(self, current: Epoch, architectures: ArchitectureMap) -> LiveLoop:
        """Another model makes another loop: as a loader's epoch begins, or once the last has run a while."""
        loop = current.loop
        may_change = not current.knows_model if current.loader else loop.steps >= _STEPS_OF_A_TRIAL
        if may_change and differ(loop.architectures, architectures):
            # A model is seen as a stretch begins. Other events end one, most of which ran the last model.
            if current.held[-1].count > 1 and loop.record.counted_by != "model":
                loop.disturbed, current.held[-1].timed = 1, False
                return loop
            if loop.record.counted_by == "model":
                self._untime_last(loop)
            loop = current.loop = self._sibling(loop, loop.record.kind, architectures)
            if current.knows_model:  # with no loader, only now is a new epoch seen to have begun
                current.count, current.idle = sum(step.count for step in current.held), 0
            self.windows.abandon()
        elif RENEWED in architectures and loop.steps >= _STEPS_OF_A_TRIAL:
            loop.record.several_models = True
        current.knows_model = True
        remember(loop.architectures, architectures)
        return loop

    def _untime_last(self, loop: LiveLoop) -> None:
        """Its last step ran on until the next model was called, and so holds the making of that."""
        waiting = [step for each, step in self._unfinished if each is loop]
        if waiting:
            waiting[-1].timed = False
        elif loop.record.rows:
            loop.record.rows[-1].timed = False

    def _sibling(self, loop: LiveLoop, kind: LoopKind | None, seen: ArchitectureMap) -> LiveLoop:
        alike = [sibling for sibling in loop.siblings if sibling.record.kind == kind]
        sibling = next((each for each in reversed(alike) if not differ(each.architectures, seen)), None)
        if sibling is None and len(alike) >= _MOST_TRIALS:
            sibling = alike[-1]
        elif sibling is None:
            sibling = self.new_loop(loop.statement, loop.record.counted_by, kind)
            sibling.record.settings, sibling.siblings = loop.record.settings, loop.siblings
            sibling.record.began, sibling.record.own_before = perf_counter_ns(), self.windows.own_time
            loop.siblings.append(sibling)
        sibling.other_steps = sum(each.steps for each in alike if each is not sibling)
        return sibling

    def _commit(self) -> None:
        """Move the steps that the device has finished to their loops."""
        while self._unfinished:
            loop, step = self._unfinished[0]
            lag, time = 0, step.host
            for index, mark in enumerate(step.edges):
                if mark is None:
                    continue
                if mark.done is None:
                    return
                loop.record.on_device = True
                lag = mark.done - mark.host
                time += lag if index % 2 else -lag
            self._unfinished.popleft()
            time, count = max(time, 0), max(step.count, 1)
            row = Row(
                count=count,
                measured=count,
                timed=step.timed,
                step=time,
                longest=max(time // count, step.longest) if count > 1 else time,
                host=step.host,
                fetch=step.fetch,
                restart=step.restart,
                lag=lag * count,
                ticks=step.ticks,
                samples=step.samples,
                compiling=step.compiling,
            )
            if step.count:
                loop.rows.add(row)
            elif step.restart:
                loop.rows.lengthen(row)


def _has_whole_steps(current: Epoch) -> bool:
    """Whether a stretch can be timed up to its last step, where the device's lag was not taken."""
    step = current.step
    # An epoch may have only three rows, and its last holds the wait that brings the lag back to nothing.
    keeps_up = all(row.lag <= row.host for row in current.loop.record.rows[-6:])
    return step.count > 1 and step.last_began > step.began and keeps_up


def _add_compilations(record: LoopRecord, compilations: list[Compilation]) -> None:
    record.compiles += len(compilations)
    record.compiling += sum(compilation.time for compilation in compilations)
    record.compilations += compilations[: _MOST_COMPILATIONS - len(record.compilations)]
    compilations.clear()
