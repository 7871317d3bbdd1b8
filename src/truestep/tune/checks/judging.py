"""From the gaps between two runs to a verdict."""

import math
from collections import defaultdict
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from truestep.capture.results.seen import Seen
from truestep.tune.checks.clauses import step_of, too_far
from truestep.tune.checks.gaps import Distance, by_series, gaps_between
from truestep.tune.checks.rounding import SINGLE, Allowance, Noise
from truestep.tune.checks.routine import other_counts, other_settings
from truestep.tune.model import Verdict

_WHOLE = 100  # whole numbers, such as predictions and their counts, change by jumps: they get this much more
_FIRST_UNHELD = 3  # updates, after which weights that are not held have drifted too far for a close look
# Where a nudged run goes astray, as by sampling another action, an edit may do so this many times sooner,
_SOONER, _FEWEST_AGREED = 20, 8  # once so many outputs and losses have agreed


class _Fault(NamedTuple):
    at: float
    reason: str
    gap: Distance | None = None


class Judge:
    def __init__(self, base: Seen, edited: Seen, allowance: Allowance, nudged: Seen | None = None) -> None:
        self._base, self._edited, self._nudged, self._allowance = base, edited, nudged, allowance
        self._noise = Noise(gaps_between(base, nudged, allowance.negligible) if nudged else [], allowance)
        self._gaps = gaps_between(base, edited, allowance.negligible)
        self._worst_gradients = defaultdict[str, float](float)
        for gap in (each for each in self._gaps if each.look.kind == "gradient"):
            self._worst_gradients[gap.look.name] = max(self._worst_gradients[gap.look.name], gap.own_size)

    def verdict(self) -> Verdict:
        horizon = self._horizon()
        gaps = [gap for gap in self._gaps if gap.at < horizon]
        faults = [*self._single_faults(gaps), *self._lasting_faults(gaps), *self._faults_of_routine(horizon)]
        if faults:
            return Verdict("different", min(faults, key=lambda fault: fault.at).reason)
        if not (steps := self._steps_covered(gaps)):
            return Verdict("unchecked", self._what_is_missing())
        is_exact = all(gap.is_exact for gap in self._gaps)
        return Verdict("identical" if is_exact else "rounding", steps=steps)

    def _horizon(self) -> float:
        """The place in the run's order from which nothing can be told."""
        astray = self._noise.astray
        if astray is None:
            return math.inf
        first = next(self._single_faults([gap for gap in self._gaps if gap.at < astray.at]), None)
        if first and first.gap and first.gap.size > self._allowance.gross / 2:
            agreed = sum(gap.at < first.at and gap.look.kind in ("output", "loss") for gap in self._gaps)
            ours, nudged = (step_of(each.look, self._base) for each in (first.gap, astray))
            if agreed >= _FEWEST_AGREED and ours * _SOONER >= nudged:
                return first.at
        return astray.at

    def _limit(self, gap: Distance) -> float:
        allowance, kind = self._allowance, gap.look.kind
        least = {"state": allowance.state, "gradient": allowance.once, "update": allowance.once}.get(kind)
        least = (least or allowance.value) * (1 if gap.is_float or kind == "batch" else _WHOLE)
        if self._base.updates and not self._base.is_held and kind != "batch":
            least *= step_of(gap.look, self._base)  # rounding builds up
        return max(least, allowance.margin * self._noise.most(gap))

    def _single_faults(self, gaps: list[Distance]) -> Iterator[_Fault]:
        for gap in gaps:
            if gap.size > (limit := self._limit(gap)) and not self._is_blurred(gap):
                yield _Fault(gap.at, too_far(gap, limit, self._base), gap)

    def _is_blurred(self, gap: Distance) -> bool:
        """Adam magnifies a gradient's noise, so an update tells only where its gradients agree."""
        return gap.look.kind == "update" and self._worst_gradients[gap.look.name] > SINGLE.gradient

    def _lasting_faults(self, gaps: list[Distance]) -> Iterator[_Fault]:
        """Gradients and updates that are a little off in most steps."""
        allowance = self._allowance
        for (kind, name, _), series in by_series(gaps).items():
            if kind not in ("gradient", "update") or self._is_blurred(series[0]):
                continue
            series = [gap for gap in series if gap.tells][: None if self._base.is_held else _FIRST_UNHELD]
            least = allowance.gradient
            if kind == "update":  # it remembers earlier gradients
                least = max(allowance.value, allowance.margin * self._worst_gradients[name])
            limit = max(least, allowance.margin * self._noise.usual(series[-1])) if series else math.inf
            if series and median(gap.size for gap in series) > limit:
                first = next(gap for gap in series if gap.size > limit)
                yield _Fault(first.at, too_far(first, limit, self._base))

    def _faults_of_routine(self, horizon: float) -> Iterator[_Fault]:
        prints = reversed(self._base.prints.items())
        places = {look.update: each.at for look, each in prints if look.kind == "gradient"}
        for update, reason in other_settings(self._base, self._edited):
            if (at := places.get(update, 0)) < horizon:
                yield _Fault(at - 1, reason)
        is_steady = not (self._nudged and other_counts(self._base, self._nudged))
        if is_steady and (counts := other_counts(self._base, self._edited)):
            yield _Fault(math.inf, counts)

    def _steps_covered(self, gaps: list[Distance]) -> int:
        """Up to the last at which a difference of some percent would have shown."""
        base, noise, told = self._base, self._noise, defaultdict(list)
        for gap in gaps:
            if gap.tells and self._allowance.margin * noise.most(gap) <= 2 * self._allowance.gross:
                told[gap.look.kind].append(gap)
        if not base.updates:
            # A variable may be mere data. A result is what moves with the weights.
            proofs = told["output"] or [gap for gap in told["read"] + told["variable"] if noise.moves(gap)]
        elif base.settings and not any(gap.tells and gap.look.kind == "update" for gap in gaps):
            return 0
        else:
            proofs = told["loss"] + told["gradient"] + told["output"] * bool(base.settings)
        last = max((step_of(gap.look, base) for gap in proofs), default=0)
        return min(last, base.updates or last)

    def _what_is_missing(self) -> str:
        results = ("output", "loss")
        if any(
            look.kind in results and not math.isfinite(each.norm) for look, each in self._base.prints.items()
        ):
            return "the results are not finite, with or without it"
        compared = [gap for gap in self._gaps if gap.tells and gap.look.kind in results]
        if any(self._noise.most(gap) > self._allowance.value for gap in compared):
            return "two runs without it already differ too much to tell"
        if self._base.updates and compared:
            return "the weights' updates could not be compared"
        return "no outputs, losses or weights could be compared"
