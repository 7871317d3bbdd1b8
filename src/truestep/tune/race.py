"""Timing two versions in turns, until an interval on the ratio of their times decides."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal

from truestep.compare.interval import student_t
from truestep.tune.model import Gain

Outcome = Literal["won", "hopeful", "lost"]
Runner = Callable[[], Sequence[float]]  # makes a run, and gives the times of all that it has made

_LEAST_GAIN = 1.03  # a smaller one is not worth a change to the code
# Until runs have been repeated, they are taken to scatter by this much, on the evidence of so many.
_PRIOR_SCATTER, _PRIOR_RUNS = 0.06, 2
_DISTURBED = 0.4  # of the runs, the slowest, are left out: other work can outlast a run, and only adds time
_SURELY = 1.01  # the interval must lie above this: it is looked at after each run, which favours chance
_PLAINLY = 1.15  # below this it takes a third run, since two say little of how runs scatter
_HOPELESS = 0.7  # no noise makes a gain look like this
_SMALL = 1.25  # lesser gains are proven more cheaply together than one by one
_HOPE = 1.05  # an edit is given up once its gain would not reach this even with one standard error more
# Of each version. A screening must leave time for other edits. Only noise makes a proof so long.
_MOST_SCREENING_RUNS, _MOST_RUNS = 5, 15
FEWEST_FINAL_RUNS = 3  # of each, so that the final interval rests on its own runs
_PRECISE = 0.05  # of the time, either way: the final interval need be no narrower


def quickest(times: Sequence[float]) -> list[float]:
    return sorted(times)[: len(times) - int(_DISTURBED * len(times))]


@dataclass
class Scatter:
    """How much repeated runs of one version have differed, in all races."""

    groups: list[list[float]] = field(default_factory=list)  # logarithms of times

    def variance(self, groups: Sequence[Sequence[float]] | None = None) -> tuple[float, int]:
        """With its degrees of freedom."""
        groups = [each for each in (self.groups if groups is None else groups) if each]
        # As in Yuen's test: a run that is left out counts as the slowest that is not.
        capped = [[min(value, quickest(each)[-1]) for value in each] for each in groups]
        squares = sum((value - fmean(each)) ** 2 for each in capped for value in each)
        freedom = _PRIOR_RUNS + sum(len(quickest(each)) - 1 for each in groups)
        return (_PRIOR_RUNS * _PRIOR_SCATTER**2 + squares) / freedom, freedom


class Race:
    def __init__(self, scatter: Scatter, before: Runner, after: Runner) -> None:
        self._scatter, self._runs = scatter, (before, after)
        self._times: tuple[list[float], list[float]] = ([], [])
        scatter.groups += self._times

    @property
    def runs(self) -> int:
        """That both versions have had."""
        return len(self._times[0])

    @property
    def gain(self) -> Gain | None:
        if not self.runs:
            return None
        ratio, (error, freedom) = self._ratio(), self._error()
        factor = math.exp(student_t(freedom) * error)
        return Gain.within(ratio, factor)

    def decide(self, is_screening: bool = False, check: Callable[[Gain], None] = lambda _: None) -> Outcome:
        """Whether the second version is faster by enough. Screening leaves a small gain `hopeful`.

        `check` may raise, once even the best that the interval allows is not worth further runs.
        """
        while self.runs < _MOST_RUNS:
            self._run_next()
            gain = self.gain
            assert gain
            # A second run shows the first one's noise, and the start-up once caches are filled.
            if self.runs == 1 and gain.ratio > _HOPELESS:
                continue
            if gain.ratio * math.exp(self._error()[0]) < _HOPE or self.runs == 1:
                break
            check(gain)
            if gain.low > _PLAINLY:
                return "won"
            # Disturbed runs may hide a large gain, and so are no reason to give an edit up.
            is_small = _LEAST_GAIN <= gain.ratio < _SMALL or gain.high < _SMALL
            if is_screening and (is_small or self.runs >= _MOST_SCREENING_RUNS):
                return "hopeful" if gain.ratio >= _LEAST_GAIN else "lost"
            if self.runs > 2 and gain.low > _SURELY and gain.ratio >= _LEAST_GAIN:
                return "won"
        return "lost"

    def measure(self) -> None:
        """It ends by the interval's width, and not by where that lies, so that the figure has no bias."""
        while self.runs < FEWEST_FINAL_RUNS or (self.runs < _MOST_RUNS and not self._is_precise()):
            self._run_next()

    def _is_precise(self) -> bool:
        gain = self.gain
        assert gain
        return (1 / gain.low - 1 / gain.high) / 2 <= min(_PRECISE, abs(1 - 1 / gain.ratio))

    def _run_next(self) -> None:
        """Of both versions: more runs show more of the noise, so only equal numbers compare."""
        for kept, times in zip(self._times, [run() for run in self._runs], strict=True):
            kept[:] = map(math.log, times)

    def _ratio(self) -> float:
        return math.exp(fmean(quickest(self._times[0])) - fmean(quickest(self._times[1])))

    def _error(self) -> tuple[float, int]:
        """A few runs can agree by luck, and one version can be noisier than the others."""
        variance, freedom = max(self._scatter.variance(), self._scatter.variance(self._times))
        return math.sqrt(sum(variance / len(quickest(each)) for each in self._times)), freedom
