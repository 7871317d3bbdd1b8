"""From the gaps between two runs to a verdict."""

import math
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from truestep.capture.results.seen import END, Look, Seen
from truestep.text import counted
from truestep.tune.checks.gaps import Distance, by_series, gaps_between
from truestep.tune.checks.rounding import Allowance, Noise
from truestep.tune.model import Verdict

_NOUNS = {
    "batch": "the batches differ",
    "output": "the model's outputs differ",
    "loss": "the loss differs",
    "gradient": "the gradients differ",
    "update": "the weights' updates differ",
    "read": "a number that the script reads differs",
}
_WHOLE = 100  # whole numbers, such as predictions and their counts, change by jumps: they get this much more
_SAME_SETTING = 1e-6  # a rate may be kept in single precision
# Where a nudged run goes astray, as by sampling another action, an edit may do so this many times sooner,
_SOONER, _FEWEST_AGREED = 20, 8  # once so many outputs and losses have agreed


class _Fault(NamedTuple):
    at: float
    reason: str
    gap: Distance | None = None


class Judge:
    def __init__(self, base: Seen, edited: Seen, allowance: Allowance, nudged: Seen | None = None) -> None:
        self._base, self._edited, self._nudged, self._allowance = base, edited, nudged, allowance
        self._noise = Noise(gaps_between(base, nudged) if nudged else [], allowance)
        self._gaps = gaps_between(base, edited)

    def verdict(self) -> Verdict:
        horizon = self._horizon()
        gaps = [gap for gap in self._gaps if gap.at < horizon]
        faults = [*self._single_faults(gaps), *self._lasting_faults(gaps), *self._other_updates(horizon)]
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
            if agreed >= _FEWEST_AGREED and self._step(first.gap.look) * _SOONER >= self._step(astray.look):
                return first.at
        return astray.at

    def _limit(self, gap: Distance) -> float:
        allowance, kind = self._allowance, gap.look.kind
        least = {"state": allowance.state, "gradient": allowance.once, "update": allowance.once}.get(kind)
        least = (least or allowance.value) * (1 if gap.is_float or kind == "batch" else _WHOLE)
        if self._base.updates and not self._base.is_held and kind != "batch":
            least *= self._step(gap.look)  # rounding builds up
        return max(least, allowance.margin * self._noise.most(gap))

    def _single_faults(self, gaps: list[Distance]) -> Iterator[_Fault]:
        noisy = {gap.look[1:] for gap in gaps if gap.look.kind == "gradient" and gap.own_size > 3 * gap.size}
        for gap in gaps:
            is_noise = gap.look.kind == "update" and gap.look[1:] in noisy  # which Adam makes as large as any
            if gap.size > (limit := self._limit(gap)) and not is_noise:
                yield _Fault(gap.at, self._clause(gap, gap.size, limit), gap)

    def _lasting_faults(self, gaps: list[Distance]) -> Iterator[_Fault]:
        """Gradients and updates that are a little off in most steps."""
        allowance, grouped = self._allowance, by_series(gaps)
        for (kind, name, path), series in grouped.items():
            if kind not in ("gradient", "update"):
                continue
            series = [gap for gap in series if gap.tells][: None if self._base.is_held else 3]
            least = allowance.gradient
            if kind == "update":  # it remembers earlier gradients
                worst = max((gap.own_size for gap in grouped.get(("gradient", name, path), [])), default=0.0)
                least = max(allowance.value, allowance.margin * worst)
            limit = max(least, allowance.margin * self._noise.usual(series[-1])) if series else math.inf
            if series and median(gap.size for gap in series) > limit:
                first = next(gap for gap in series if gap.size > limit)
                yield _Fault(first.at, self._clause(first, first.size, limit))

    def _other_updates(self, horizon: float) -> Iterator[_Fault]:
        base, edited = self._base, self._edited
        ours, theirs = ({update for _, update in each.settings} for each in (base, edited))
        places = {
            look.update: each.at for look, each in reversed(base.prints.items()) if look.kind == "gradient"
        }
        for key in base.settings | edited.settings:
            at, step = places.get(key[1], math.inf) - 0.5, f"in step {key[1] + 1:,}"
            if key[1] in ours and key[1] in theirs and at < horizon:
                if key not in base.settings or key not in edited.settings:
                    which = "is not" if key in base.settings else "is also"
                    yield _Fault(at, f"a weight of shape {key[0].rpartition(' ')[0]} {which} updated {step}")
                    continue
                for name, old in base.settings[key].items():
                    new = edited.settings[key].get(name, old)
                    if not all(
                        math.isclose(*pair, rel_tol=_SAME_SETTING) for pair in zip(old, new, strict=False)
                    ):
                        yield _Fault(
                            at, f"the optimizer's {name} is {_numbers(new)} {step}, not {_numbers(old)}"
                        )
        # Two runs may be stopped on either side of an update.
        if abs(base.updates - edited.updates) > 1 and (self._nudged or base).updates == base.updates:
            yield _Fault(math.inf, f"it makes {counted(edited.updates, 'update')}, not {base.updates:,}")

    def _steps_covered(self, gaps: list[Distance]) -> int:
        """Up to the last at which a difference of some percent would have shown."""
        sharp = 2 * self._allowance.gross
        told = [gap for gap in gaps if gap.tells and self._limit(gap) <= sharp]
        if self._base.updates:
            kinds = {gap.look.kind for gap in gaps if gap.tells}
            has_weights = kinds & ({"update"} if self._base.settings else {"state", "loss"})
            told = [gap for gap in told if gap.look.kind in ("loss", "output")] or [
                gap
                for gap in gaps
                if gap.tells and gap.look.kind == "gradient" and self._noise.most(gap) < sharp
            ]
            return (
                min(max((self._step(gap.look) for gap in told), default=0), self._base.updates)
                if has_weights
                else 0
            )
        outputs = [gap for gap in told if gap.look.kind == "output"]
        results = [gap for gap in told if gap.look.kind in ("read", "variable") and self._noise.moves(gap)]
        return max((self._step(gap.look) for gap in outputs or results), default=0)

    def _what_is_missing(self) -> str:
        results = [gap for gap in self._gaps if gap.look.kind in ("output", "loss", "update")]
        if any(
            not math.isfinite(each.norm)
            for look, each in self._base.prints.items()
            if look.kind in ("output", "loss")
        ):
            return "the results are not finite, with or without it"
        if any(gap.tells and self._noise.most(gap) > self._allowance.value for gap in results):
            return "two runs without it already differ too much to tell"
        if self._base.updates and any(gap.tells for gap in results):
            return "the weights' updates could not be compared"
        return "no outputs, losses or weights could be compared"

    def _step(self, look: Look) -> int:
        """Counted from one: updates, or in a script that makes none, the calls of its model."""
        if look.kind == "batch":
            return look.turn + 1
        if self._base.updates:
            return self._base.updates if look.update == END else look.update + (look.kind != "state")
        calls = (count for (kind, _, _), count in self._base.counts.items() if kind == "output")
        return max(calls, default=1) if look.update == END else look.turn + 1

    def _clause(self, gap: Distance, size: float, limit: float) -> str:
        look = gap.look
        subject = _NOUNS.get(look.kind) or f"`{look.name.partition(':')[2]}` differs"
        when = f"{'after' if look.kind in ('state', 'variable') else 'in'} step {self._step(look):,}"
        if math.isinf(size):
            return f"{subject} {when}, where only one side is finite"
        rounding = "" if look.kind == "batch" else f", where rounding gives {_share(limit)} at most"
        return f"{subject} by {_share(size)} {when}{rounding}"


def _share(part: float) -> str:
    return f"{float(f'{100 * part:.2g}'):.10f}".rstrip("0").rstrip(".") + "%"


def _numbers(numbers: tuple[float, ...]) -> str:
    return " and ".join(f"{each:g}" for each in numbers)
