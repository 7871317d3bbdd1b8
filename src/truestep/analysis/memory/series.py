"""One measure of memory through a loop's steps, and what it shows of growth."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise, zip_longest
from statistics import median

from msgspec.structs import replace

from truestep.trace.saved.memory import MemoryLog, MemoryReading

_WARM_UP = 2  # steps, in which libraries and optimizers set themselves up
_FEWEST = 5  # stretches between readings: fewer show no trend
_LAST = 3  # stretches, which show whether something that grows in every step still does
_SOME = 0.25  # of the expected growth: with less, it has stopped
_OFTEN = 0.25  # of the stretches: what only scatters falls in half of them
_SLOWER = 0.75  # of the rate before: a steady growth differs by less from one quarter to the next
_CLEAR = 4  # times the usual scatter of a stretch


class Measure:
    def __init__(self, readings: Sequence[MemoryReading], read: Callable[[MemoryReading], int]) -> None:
        """Where truestep has taken memory of its own, neither the steps nor their growth count."""
        pairs = [
            (old, new) for old, new in pairwise(readings) if new.step > old.step >= _WARM_UP and new.quiet
        ]
        self._ends = [new.step for _, new in pairs]
        self._steps = [new.step - old.step for old, new in pairs]
        self._rises = [read(new) - read(old) for old, new in pairs]
        self._joined = [new.joined for _, new in pairs]
        self.levels = [0, *accumulate(self._rises)]

    def __bool__(self) -> bool:
        return len(self._steps) >= _FEWEST

    @cached_property
    def _noise(self) -> float:
        usual = median(rise / steps for rise, steps in zip(self._rises, self._steps, strict=True))
        return median(abs(rise - usual * steps) for rise, steps in zip(self._rises, self._steps, strict=True))

    def _rate(self, first: int, last: int | None = None) -> float:
        return sum(self._rises[first:last]) / (sum(self._steps[first:last]) or 1)

    def _from(self, share: float) -> int:
        """The first stretch after that share of the steps."""
        passed = list(accumulate(self._steps))
        return min(bisect_right(passed, share * passed[-1]), len(passed) - 1)

    @cached_property
    def _later_rates(self) -> list[float]:
        """Of each quarter of the steps but the first."""
        starts = sorted({self._from(share) for share in (1 / 4, 1 / 2, 3 / 4)})
        return [self._rate(first, last) for first, last in pairwise([*starts, len(self._steps)])]

    @property
    def slows(self) -> bool:
        """Whether it rises less and less, as a cache does that has ever more of what is asked for."""
        rates = self._later_rates if self else []
        is_slower = (0 <= new < _SLOWER * old for old, new in pairwise(rates))
        return len(rates) > 2 and all(is_slower) and not self.wanders(rates[0])

    @cached_property
    def steady_rate(self) -> float:
        """Bytes a step, where it has risen throughout and to the end. Otherwise 0."""
        if not self:
            return 0.0
        first, rates = self._from(1 / 4), self._later_rates
        rate, rise = self._rate(first), sum(self._rises[first:])
        is_steady = (
            len(rates) > 1 and not self.slows and min(rates) > _SOME * rate and rise > _CLEAR * self._noise
        )
        return rate if is_steady and not self.gives_back(rise / 2) and self.goes_on(rate, 0, True) else 0.0

    @property
    def rate_within_epochs(self) -> float:
        own = [at for at, joined in enumerate(self._joined) if joined]
        return sum(self._rises[at] for at in own) / (sum(self._steps[at] for at in own) or 1)

    @property
    def rises_within_epochs(self) -> bool:
        """And not mostly from one to the next."""
        between = (rise for rise, joined in zip(self._rises, self._joined, strict=True) if not joined)
        return 2 * sum(between) <= sum(self._rises) or 2 * self.rate_within_epochs > self._rate(0)

    @property
    def spans_epochs(self) -> bool:
        return not all(self._joined)

    def rate_after(self, step: int, expected: float) -> float:
        """Of a growth that began at or after that step. 0 if it does not stand out from the scatter."""
        later = range(bisect_right(self._ends, step), len(self._steps))
        began = next((at for at in later if self._rises[at] > _SOME * expected * self._steps[at]), None)
        if began is None or not self or sum(self._rises[began + 1 :]) <= _CLEAR**2 * self._noise:
            return 0.0
        return self._rate(began + 1)

    def climbs(self, rate: float, since: int) -> bool:
        """Whether it has risen at about that rate several times after a step, and not in one leap."""
        later = list(zip(self._rises, self._steps, strict=True))[bisect_right(self._ends, since) :]
        rises = [rise for rise, steps in later if rise > _SOME * rate * steps]
        return len(rises) >= _LAST and max(rises) < (1 - _SOME) * sum(rises)

    def gives_back(self, amount: float) -> bool:
        """Whether it has ever fallen by so much, beyond its scatter."""
        fall = max(top - level for top, level in zip(accumulate(self.levels, max), self.levels, strict=True))
        return bool(self) and fall > max(amount, 2 * _CLEAR * self._noise)

    @property
    def lasting_rate(self) -> float:
        """Of what was left after its deepest fall."""
        at = min(range(len(self._rises)), key=self._rises.__getitem__) + 1
        return self.levels[at] / sum(self._steps[:at])

    def wanders(self, amount: float) -> bool:
        """Whether it often falls by so much within an epoch, as it does with batches of many sizes."""
        own = [rise for rise, joined in zip(self._rises, self._joined, strict=True) if joined]
        return len(own) >= _FEWEST and sum(rise < -amount for rise in own) > _OFTEN * len(own)

    def goes_on(self, rate: float, since: int, is_smooth: bool) -> bool:
        """False if it shows that growth at this rate has stopped, after the step `since`."""
        if not self:
            return True
        after = bisect_right(self._ends, since)
        is_smooth = is_smooth and 3 * sum(rise > 0 for rise in self._rises) > 2 * len(self._rises)
        for first in (max(after, self._from(3 / 4)), *[max(after, len(self._steps) - _LAST)] * is_smooth):
            expected = rate * sum(self._steps[first:])
            if sum(self._rises[first:]) + _CLEAR * self._noise < _SOME * expected:
                return False
        return True


def measures_of(log: MemoryLog, on_gpu: bool) -> list[Measure]:
    """On the host, the heap shows arrays and tensors, and resident memory also small and shared objects."""
    if on_gpu:
        return [Measure(list(_between_windows(log.readings)), lambda reading: reading.allocated)]
    reads: list[Callable[[MemoryReading], int]] = [lambda each: each.heap, lambda each: each.resident]
    return [Measure(log.readings, read) for read in reads if any(map(read, log.readings))]


def _between_windows(readings: Sequence[MemoryReading]) -> Iterator[MemoryReading]:
    """truestep leaves nothing on a GPU, so there the readings on either side of a window can be compared."""
    joined = True
    for reading, following in zip_longest(readings, readings[1:]):
        joined &= reading.joined
        if reading.quiet or (following and following.quiet):
            yield replace(reading, joined=joined, quiet=True)
            joined = True
