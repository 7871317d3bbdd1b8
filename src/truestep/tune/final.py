"""Measuring the whole patch once more against the original, so that luck in a trial is not its figure."""

import math
from statistics import fmean

from truestep.capture.process.trial_limits import Stop
from truestep.tune.model import Gain, Tuning
from truestep.tune.race import FEWEST_FINAL_RUNS, Race, Scatter, quickest
from truestep.tune.stages import Entrant, Stage
from truestep.tune.steadying import steadied
from truestep.tune.versions import Version
from truestep.tune.wording import times

_LONGER = 2  # times a trial's steps: the figure matters more than any one decision
_WHOLE = 6  # times a trial's steps: a run that is no longer is timed whole, which shows any slowing down
_NOTABLE = 0.05  # of all loops' time: a loop with less is not worth reaching


class Final:
    def __init__(self, first: Stage, last: Stage, best: Version, tuning: Tuning, seconds: float) -> None:
        """`best` is the version of `last`, unless time ran out before it could be surveyed."""
        self._first, self._last, self._tuning = first, last, tuning
        self._stop = stop = self._chosen_stop(seconds)
        self._before = Entrant(first.runs, first.version, stop, first.patience(stop))
        compiles = any(each.compiles for each in tuning.kept)
        self._after = Entrant(first.runs, best, stop, first.patience(stop, compiles))
        self._race: Race | None = None
        self._is_complete = False

    @property
    def seconds_needed(self) -> float:
        return FEWEST_FINAL_RUNS * sum(stage.seconds_to(self._stop) for stage in (self._first, self._last))

    def measure(self, scatter: Scatter) -> None:
        if self._first.runs.seconds_left > 0:
            self._first.runs.progress.on_final()
        self._race = self._first.race(scatter, self._before, self._after, self._last.survey.weighed)
        self._race.measure()
        self._is_complete = True

    def conclude(self) -> None:
        """A measurement that was cut short counts if it confirms or refutes the trials' gain."""
        tuning, gain = self._tuning, self._race and self._race.gain
        _from_trials(tuning, self._first)
        if self._race and gain and gain.low > 1 and (self._race.runs > 1 or gain.high < tuning.gain.low):
            tuning.gain, tuning.runs = gain, self._race.runs
            tuning.before_ms, tuning.after_ms = (
                self._step_ms(self._first, self._before),
                self._step_ms(self._last, self._after),
            )
            tuning.start_up = (
                self._after.start_up - self._before.start_up + sum(e.compiling for e in tuning.kept)
            )
        elif gain and (self._is_complete or gain.ratio <= 1 or gain.high < tuning.gain.low):
            for trial in tuning.kept:
                trial.kept, trial.reason = (
                    False,
                    f"a second measurement did not confirm the patch: {times(gain)}",
                )
            tuning.gain, tuning.after_ms, tuning.start_up = Gain(), tuning.before_ms, 0.0
        workload = self._first.survey.weighed
        saved = (
            workload.seconds
            * (1 - 1 / tuning.gain.ratio)
            / workload.loops[self._first.workload.costliest].steps
        )
        tuning.start_up = max(tuning.start_up, 0.0)
        tuning.break_even = math.ceil(tuning.start_up / saved) if saved > 0 else None

    def _chosen_stop(self, seconds: float) -> Stop | None:
        workload, end = self._first.workload, self._first.survey.end
        if workload.seconds <= _WHOLE * seconds:
            return end
        near = [
            name
            for name, loop in workload.loops.items()
            if loop.seconds >= _NOTABLE * workload.seconds
            if workload.seconds_until(workload.stop_for([name], _LONGER * seconds, end)) <= _WHOLE * seconds
        ]
        edited = [name for each in self._tuning.kept for name in each.loops if name in workload.loops]
        stops = (
            workload.stop_for([name], _LONGER * seconds, end)
            for name in near + edited or [workload.costliest]
        )
        return max(stops, key=workload.seconds_until)

    def _step_ms(self, stage: Stage, entrant: Entrant) -> float | None:
        name = self._first.workload.costliest
        runs = [each for each in steadied(entrant.timings) if name in each.loops] or [stage.workload]
        times = [each.loops[name].step_ms for each in runs if name in each.loops]
        return fmean(quickest(times)) if times else None


def _from_trials(tuning: Tuning, first: Stage) -> None:
    """The gain as the kept trials found it, each against the one before."""
    gains = [each.gain for each in tuning.kept if each.gain]
    ratio = math.prod(each.ratio for each in gains)
    factor = math.exp(math.hypot(*(math.log(each.high / each.ratio) for each in gains)))
    tuning.gain = Gain.within(ratio, factor)
    own = (each.gain.ratio for each in tuning.kept if each.gain and first.workload.costliest in each.loops)
    tuning.after_ms = tuning.before_ms and tuning.before_ms / math.prod(own)
    tuning.start_up = sum(each.start_up + each.compiling for each in tuning.kept)
