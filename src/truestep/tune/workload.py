"""What a run spent on each loop, and which stretch of it a trial must repeat to time that."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from truestep.analysis.sums import grouped
from truestep.analysis.whole_run.strays import real_loops
from truestep.analysis.whole_run.timing import timing_of
from truestep.capture.process.trial_limits import LoopName, Stop
from truestep.trace.saved.recording import LoopRecord, Recording

_FEWEST_STEPS = 6  # the first is warm-up, the last may be cut, and one odd step must not decide
# A stretch may be this many times as long as was asked, so as to hold whole epochs or the whole run.
_STRETCHED = 2.0
# A block is shorter than a burst of other work, but evens out the turns that a loader's workers take.
_MOST_BLOCKS, _STEPS_IN_A_BLOCK = 20, 3
_NOISE = 0.15  # of a loop's time: what two single runs with windows may differ by


class LoopTime(NamedTuple):
    steps: float  # whole, but in a workload that has been shrunk
    seconds: float  # as if every step went at the pace of those after the warm-up
    epochs: int
    began: float  # seconds into the run
    ended: float
    blocks: tuple[float, ...] = ()  # the mean step in each of some equal parts of its steps

    @property
    def step_ms(self) -> float:
        return 1000 * self.seconds / self.steps


@dataclass(frozen=True)
class Workload:
    loops: Mapping[LoopName, LoopTime]
    between: float  # seconds between their epochs
    compiling: float  # seconds in torch.compile's compiler
    whole: float  # seconds from the script's start to its end, without truestep's own
    records: Sequence[LoopRecord] = ()

    @classmethod
    def of(cls, recording: Recording) -> "Workload":
        real = (each for each in real_loops(recording) if each.rows)
        records = grouped((LoopName.of(each, recording.loops), each) for each in real)
        return cls(
            {name: _loop_time(own, recording.began) for name, own in records.items()},
            sum(time for own in records.values() for each in own for time in each.between.values()) / 1e9,
            sum(each.compiling for each in recording.loops) / 1e9,
            recording.seconds - recording.own_time / 1e9,
            recording.loops,
        )

    @property
    def seconds(self) -> float:
        """All that a longer run would have more of."""
        return sum(each.seconds for each in self.loops.values()) + self.between

    @property
    def start_up(self) -> float:
        """The rest, but for compiling."""
        return self.whole - self.seconds - self.compiling

    @property
    def costliest(self) -> LoopName:
        return max(self.loops, key=lambda name: self.loops[name].seconds)

    def shrunk_before(self, name: LoopName, share: float) -> "Workload":
        """The loops that were over before that one began count for this share."""
        began = self.loops[name].began if name in self.loops else -math.inf
        loops = {
            key: each._replace(steps=share * each.steps, seconds=share * each.seconds)
            if each.ended <= began
            else each
            for key, each in self.loops.items()
        }
        return replace(self, loops=loops)

    def stop_for(self, names: Iterable[LoopName], seconds: float, end: Stop | None) -> Stop | None:
        """Where a run has spent about so long in the last of these loops to begin. This one went to `end`."""
        name = max(names, key=lambda name: self.loops[name].began)
        loop = self.loops[name]
        if self.seconds <= _STRETCHED * seconds:
            return end
        epoch, pace = (
            loop.steps / max(loop.epochs, 1),
            max(loop.ended - loop.began, loop.seconds) / loop.steps,
        )
        # Between its epochs other loops may run, which cost the trial as much.
        steps = max(seconds / pace, min(epoch, 1000 * seconds / (loop.step_ms or 1)), _FEWEST_STEPS)
        if loop.epochs > 1 and name.kind == "train" and epoch <= _STRETCHED * steps:
            steps = max(round(steps / epoch), 1) * epoch + 1
        return Stop(name, math.ceil(min(steps, loop.steps)))

    def seconds_until(self, stop: Stop | None) -> float:
        """From the first step."""
        first = min(each.began for each in self.loops.values())
        if stop is None or stop.loop not in self.loops:
            return self.seconds
        loop = self.loops[stop.loop]
        return min(loop.began - first + (loop.ended - loop.began) * stop.steps / loop.steps, self.seconds)

    def scaled(self, stretch: "Workload", reference: "Workload", own: "Workload") -> float:
        """The seconds that this run's steps would take at the pace of a shorter `stretch` of some version.

        `reference` is the same stretch of this run's version. The loops that it does not reach are taken
        from `own`, a run as long as this one.
        """
        scales = {
            name: self.loops[name].steps / each.steps
            for name, each in reference.loops.items()
            if name in self.loops
        }
        usual = scales[max(scales, key=lambda name: self.loops[name].seconds)] if scales else 1.0
        total = stretch.between * usual
        for name, each in stretch.loops.items():
            # An edit may join an evaluation's steps, or make it rarer, but never spares training any.
            steps = reference.loops[name].steps if name.kind == "train" and name in scales else each.steps
            total += each.seconds * steps / each.steps * scales.get(name, usual)
        # The work of a loop that is no longer seen as one may have moved outside all loops.
        if lost := [scale for name, scale in scales.items() if name not in stretch.loops]:
            total += max(stretch.start_up - reference.start_up, 0.0) * max(lost)
        unreached = own.loops.keys() - reference.loops.keys() - stretch.loops.keys()
        return total + sum(self._beyond_noise(name, own.loops[name].seconds) for name in unreached)

    def _beyond_noise(self, name: LoopName, seconds: float) -> float:
        """No interval covers the loops that a race does not reach, so chance there must not make a gain."""
        before = self.loops[name].seconds if name in self.loops else seconds
        return before if abs(seconds - before) < _NOISE * before else seconds


def _loop_time(records: list[LoopRecord], began: int) -> LoopTime:
    return LoopTime(
        steps=sum(row.count for each in records for row in each.rows),
        seconds=sum(map(_seconds, records)),
        epochs=sum(each.epochs for each in records),
        began=(min(each.began or began for each in records) - began) / 1e9,
        ended=(max(each.ended for each in records) - began) / 1e9,
        blocks=tuple(time for each in records for time in _blocks(each)),
    )


def _blocks(record: LoopRecord) -> list[float]:
    """A step that was not timed counts as a mean one."""
    timing = timing_of(record)
    steps = np.full(timing.all_steps, timing.step_ms * 1e6)
    for first, row in timing.rows:
        # A stall ends its row. Elsewhere it does not matter which step was the longest.
        last = (
            row.longest
            if row.measured == row.count > 1 and row.longest < row.step
            else row.step / row.measured
        )
        steps[first : first + row.count] = (
            (row.step - last) / (row.measured - 1) if row.measured > 1 else last
        )
        steps[first + row.count - 1] = last
    count = min(max(len(steps) // _STEPS_IN_A_BLOCK, 1), _MOST_BLOCKS)
    return [float(each.mean()) for each in np.array_split(steps, count)]


def _seconds(record: LoopRecord) -> float:
    timing = timing_of(record)
    if timing.timed:
        return timing.step_ms * timing.all_steps / 1000
    return sum(row.step - row.compiling for row in record.rows) / 1e9
