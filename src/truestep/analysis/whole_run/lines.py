"""Each line's real time on the host, from two witnesses that err in different ways.

Tracing puts time on exactly the right line, but for a few steps only, and it inflates lines that run much
Python. Sampling covers the whole run and inflates nothing, but it is noisy, and Python takes a signal only
at a call or a loop's end: the samples of `b = a @ a` land on a later line.

So traced time is followed from each line to where its samples would land. What lands on a line is then
fitted to that line's samples, as far as their number warrants, and the least certain parts move most.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from math import hypot
from typing import TypeVar

from msgspec import structs

from truestep.analysis.sums import summed
from truestep.analysis.whole_run.stack_table import StackTable
from truestep.trace.saved.recording import LATE, Place
from truestep.trace.timeline import LineSpan

K = TypeVar("K")

# How far a few steps may differ from the mean step.
WINDOW_NOISE = 0.15
# The least part of a traced time that is taken to be real: the overhead is an estimate, and may exceed it.
LEAST = 0.03
# With no samples, the most that traced times are stretched. More than that was not seen.
_MOST_STRETCH = 1.25
# Samples are followed from a line to those that come after at least this part of its time.
# A rare branch would otherwise draw samples that it seldom gets.
_LEAST_FLOW = 0.05
# Traced time less its overhead may be this many times the real step, before the overhead is doubted.
_MOST_LEFT = 2.0
_OVERHEAD_FACTORS = (1.5, 2, 3, 4, 6, 8)  # tried in turn, as the least that explains the time is the safest
# Time that flows back to an earlier line, as in a loop, moves on in the next sweep. It could circle for ever.
_SWEEPS = 4
# Tracing costs by the line and not by the time, so only quick Python has this share of overhead.
_DENSE = 0.4
# With this share of a line's samples late, the samples tell what strayed there better than the windows do.
_MOSTLY_LATE = 0.75


def _floats() -> dict[int, float]:
    return defaultdict(float)


@dataclass
class Traced:
    """Milliseconds in a mean traced step, by stack."""

    time: dict[int, float] = field(default_factory=_floats)
    overhead: dict[int, float] = field(default_factory=_floats)
    doubt: dict[int, float] = field(default_factory=_floats)  # beyond the usual noise
    visits: dict[int, float] = field(default_factory=_floats)
    # For each stack, its time by the stack that came next.
    flow: dict[int, dict[int, float]] = field(default_factory=lambda: defaultdict(_floats))

    def add(self, spans: Sequence[LineSpan], weight: float) -> None:
        self.add_visits(spans, weight)
        for span in spans:
            self.time[span.stack] += (span.end - span.start) * (weight / 1e6)

    def add_visits(self, spans: Sequence[LineSpan], weight: float) -> None:
        """All but `time`, for which a window's ledger is the better source."""
        to_ms = weight / 1e6
        for span in spans:
            self.visits[span.stack] += weight
            self.overhead[span.stack] += span.overhead * to_ms
        for span, following in pairwise(spans):
            if following.stack != span.stack:
                self.flow[span.stack][following.stack] += (span.end - span.start) * to_ms

    def estimate(self, stack: int) -> float:
        time = self.time.get(stack, 0.0)
        return max(time - self.overhead.get(stack, 0.0), LEAST * time)

    def explaining(self, total: float) -> "Traced":
        """With the overhead raised, if too much time is left without it. It costs more on a busy machine."""
        traced = self
        for factor in _OVERHEAD_FACTORS:
            if sum(map(traced.estimate, self.time)) < _MOST_LEFT * total:
                break
            traced = replace(self, overhead={stack: ms * factor for stack, ms in self.overhead.items()})
        return traced

    def is_dense(self, stack: int) -> bool:
        """Whether it is mostly quick Python, so that a sample never strays far from it."""
        return self.overhead.get(stack, 0.0) > _DENSE * self.time.get(stack, 0.0)

    def error(self, stack: int) -> float:
        """Beyond the noise that all lines share."""
        return hypot(self.overhead.get(stack, 0.0), self.doubt.get(stack, 0.0))


def by_line(samples: Mapping[int, float], places: Sequence[Place]) -> dict[Place, float]:
    """Samples by place, whatever library function they were in."""
    return dict(summed((structs.replace(places[index], function=-1), ms) for index, ms in samples.items()))


def reconcile(
    traced: Traced, samples: Mapping[Place, float], ticks: int, total: float, table: StackTable
) -> dict[int, float]:
    """Times by stack that add up to `total`, or to less if nothing explains the rest."""
    seen = sum(samples.values())
    if not (seen and ticks):
        prior = {stack: traced.estimate(stack) for stack in traced.time}
        total = min(total, _MOST_STRETCH * sum(traced.time.values()))
        return fit(prior, variances_of(prior, {stack: traced.error(stack) for stack in prior}), total)

    traced = traced.explaining(total)
    sampled = summed((place.stack, ms * total / seen) for place, ms in samples.items())
    late = summed((place.stack, ms * total / seen) for place, ms in samples.items() if place.late)
    tick, times = total / ticks, _floats()
    landed = _follow(traced, sampled, table)
    for stack in {*landed, *sampled}:
        prior = {stack: 0.0} | landed.get(stack, {})
        expected, found = sum(prior.values()), sampled.get(stack, 0.0)
        noise = max(found, expected, tick) * tick
        errors = {
            origin: traced.error(origin) * ms / (traced.estimate(origin) or 1) for origin, ms in prior.items()
        }
        # Samples beyond twice all that was expected here are a cost of this line that the windows missed.
        errors[stack] = hypot(traced.error(stack), max(found - 2 * expected, 0.0) if expected else found)
        variances = variances_of(prior, errors)
        # A gap far beyond the samples' noise shows that the windows were less typical than assumed.
        doubt = max(sum(variances.values()), (found - expected) ** 2 - noise)
        fitted = fit(prior, variances, expected + (found - expected) * doubt / (doubt + noise))
        times[stack] += sum(fitted.values())
        # A sample strays from a long operator by being late, so the late ones show how many can have.
        long = [origin for origin in fitted if origin != stack and not traced.is_dense(origin)]
        strayed = sum(fitted[origin] for origin in long)
        most = late[stack] + sum(traced.visits.get(origin, 0.0) for origin in long) * LATE / 1e6
        likely = (
            strayed if late[stack] > _MOSTLY_LATE * found else max(strayed, sum(prior[each] for each in long))
        )
        scale = min(likely, most, sum(fitted.values())) / strayed if strayed else 1.0
        for origin, ms in fitted.items():
            moved = min(ms * scale if origin in long else ms, times[stack])
            times[stack] -= moved
            times[origin] += moved
    # A line that ran keeps a trace of time, or its operators would be missing from their modules.
    times |= {stack: max(times[stack], LEAST**2 * traced.estimate(stack)) for stack in traced.time}
    reached = sum(times.values())
    return {stack: ms * total / reached for stack, ms in times.items() if ms > 0}


def variances_of(values: Mapping[K, float], errors: Mapping[K, float]) -> dict[K, float]:
    """Noise and overhead are shared, so a value's part of either grows with it, not with its square."""
    noise, overhead = WINDOW_NOISE**2 * sum(values.values()), sum(abs(errors[key]) for key in values)
    return {key: noise * value + overhead * abs(errors[key]) for key, value in values.items()}


def fit(values: Mapping[K, float], variances: Mapping[K, float], total: float) -> dict[K, float]:
    """Move `values` until they add up to `total`, each in proportion to its variance."""
    fitted, free = dict(values), {key for key in values if variances[key] > 0}
    while free:
        step = (total - sum(fitted.values())) / sum(variances[key] for key in free)
        spent = {key for key in free if fitted[key] + step * variances[key] < LEAST * values[key]}
        if not spent:
            for key in free:
                fitted[key] += step * variances[key]
            break
        for key in spent:
            fitted[key] = LEAST * values[key]
        free -= spent
    reached = sum(fitted.values())
    return {key: value * total / reached for key, value in fitted.items()} if reached else fitted


def _follow(traced: Traced, sampled: Mapping[int, float], table: StackTable) -> dict[int, dict[int, float]]:
    """For each stack, the traced time whose samples would land on it, by the stack that it came from."""
    landed: dict[int, dict[int, float]] = defaultdict(_floats)
    # On the way to a stack: by where it came from, and whether it arrives by returning from a function.
    arriving: dict[int, dict[tuple[int, bool], float]] = defaultdict(lambda: defaultdict(float))
    room = {stack: sampled.get(stack, 0.0) for stack in traced.time}

    def land(stack: int, origin: int, ms: float, can_pass: bool, returning: bool) -> None:
        depth, flow = len(table.frames(stack)), traced.flow.get(stack, {})
        dense = traced.is_dense(origin)
        onward = {
            to: time for to, time in flow.items() if dense or not returning or len(table.frames(to)) <= depth
        }
        onward = {to: time for to, time in onward.items() if time > _LEAST_FLOW * sum(onward.values())}
        stays = min(ms, max(room[stack], 0.0)) if can_pass and onward else ms
        if dense and sampled.get(stack, 0.0) > _LEAST_FLOW * ms:
            stays = ms
        landed[stack][origin] += stays
        room[stack] -= stays
        for to, time in onward.items() if ms > stays else ():
            part = (ms - stays) * time / sum(onward.values())
            arriving[to][origin, len(table.frames(to)) < depth] += part

    order = [*traced.flow, *(stack for stack in traced.time if stack not in traced.flow)]
    for sweep in range(_SWEEPS):
        for stack in (stack for stack in order if stack in room):
            leaks = not table.keeps_samples(stack)
            # Python takes no signal on returning from one of its own functions.
            for (origin, returning), ms in arriving.pop(stack, {}).items():
                land(stack, origin, ms, leaks or returning, returning)
            if not sweep:
                land(stack, stack, traced.estimate(stack), leaks, returning=False)
    for stack, packets in arriving.items():
        for (origin, _), ms in packets.items():
            landed[stack][origin] += ms
    return landed
