"""What a loop, or its workers, keep from step to step."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import median

from truestep.analysis.memory.series import Measure, measures_of
from truestep.analysis.sums import grouped
from truestep.trace.saved.memory import Keeper, MemoryLog

_LEAST_RATE = 2000  # bytes a step on the host: truestep's own record of a step takes about half of that
_ALIKE, _SAME = 1.5, 1.05  # factors between a keeper's rates: they show a trend, and they give its rate
_LEFT = 0.45  # of what a keeper would hold: if so much is left after a fall, it was another that let go
_ROUGH = 4  # the factor by which a few censuses may be off, where batches or steps differ
_EXPLAINED = 0.5  # of a steady growth: if keepers account for less, the rest has no known keeper


@dataclass(frozen=True, eq=False)
class Growth:
    rate: float  # bytes a step
    on_gpu: bool
    size: float  # bytes, the most that it was seen or is reckoned to have come to
    keeper: Keeper | None = None
    is_released: bool = False  # now and then, as at the end of each epoch
    within_epochs: bool = True  # False where it grows between them, as in another loop
    in_workers: bool = False
    spans_epochs: bool = False  # readings show what becomes of it when one ends

    @property
    def holds_graphs(self) -> bool:
        return bool(self.keeper and self.keeper.nodes > 0)

    @property
    def yet_to_come(self) -> float | None:
        """Where what keeps it has a limit of its own."""
        if not (keeper := self.keeper) or keeper.room is None:
            return None
        return keeper.room * (keeper.device + keeper.host) / max(keeper.items, 1)


@dataclass(frozen=True)
class _Stretch:
    """From one census to the next."""

    keeper: Keeper
    change: int
    start: int
    end: int
    is_whole: bool

    @property
    def rate(self) -> float:
        return self.change / (self.end - self.start)

    @property
    def is_piling(self) -> bool:
        return self.keeper.items > 0 or self.keeper.nodes > 0

    @property
    def is_smooth(self) -> bool:
        """Whether each step adds to it."""
        return self.keeper.items >= self.end - self.start or self.keeper.nodes > 0

    @property
    def size(self) -> float:
        """Of all that the keeper holds, the share in the memory that has changed by `change`."""
        return self.keeper.size * abs(self.change) / max(abs(self.keeper.device) + abs(self.keeper.host), 1)


def growth_in(log: MemoryLog, in_workers: bool = False) -> Iterator[Growth]:
    """Not what has filled up and stays level."""
    if not log.readings:
        return
    for on_gpu in (True, False) if log.device != "cpu" else (False,):
        if measures := measures_of(log, on_gpu):
            yield from (replace(each, in_workers=in_workers) for each in _on(log, measures, on_gpu))


def _on(log: MemoryLog, measures: Sequence[Measure], on_gpu: bool) -> list[Growth]:
    measure, steps = measures[0], log.readings[-1].step
    keepers = list(_stretches(log, on_gpu))
    kept = [(each, own) for own in keepers if (each := _of_keeper(own, keepers, log, measures, on_gpu))]
    is_exact = on_gpu or any(each.heap for each in log.readings)
    if steady := measure.steady_rate * is_exact:  # then what one keeper lets go of passes to another
        kept = [pair for pair in kept if not pair[0].is_released] or kept
    found = [each for each, _ in kept]
    if is_exact and len(kept) == 1 and not found[0].is_released:
        found = [_corrected(*kept[0], measure)]
    rest = steady - sum(each.rate for each in found)
    if steady and rest > (1 - _EXPLAINED) * steady:
        found.append(Growth(rest, on_gpu, rest * steps, within_epochs=measure.rises_within_epochs))
    least = 0 if on_gpu else _LEAST_RATE
    return [replace(each, spans_epochs=measure.spans_epochs) for each in found if each.rate >= least]


def _corrected(growth: Growth, stretches: Sequence[_Stretch], measure: Measure) -> Growth:
    """Readings see more steps than censuses do. And a graph's nodes are only estimated."""
    rate = measure.steady_rate or measure.rate_after(stretches[0].start, growth.rate)
    is_rough = not (_is_regular(stretches, _SAME) and all(each.is_whole for each in stretches))
    # In the one stretch that saw it, a keeper may have begun late, with an item in each step.
    most = max(_ROUGH * growth.rate, _ALIKE * stretches[0].change / max(stretches[0].keeper.items, 1))
    is_near = growth.rate / _ROUGH < rate < (_ROUGH * growth.rate if stretches[1:] else most)
    if not ((is_rough and is_near) or (growth.holds_graphs and measure.steady_rate > growth.rate)):
        return growth
    return replace(growth, rate=rate, size=max(growth.size, measure.levels[-1]))


def _stretches(log: MemoryLog, on_gpu: bool) -> Iterable[Sequence[_Stretch]]:
    """Those of each keeper."""
    return grouped(
        (each.kin, _Stretch(each, change, old.step, new.step, old.is_whole and new.is_whole))
        for old, new in pairwise(log.censuses)
        if new.step > old.step
        for each in new.keepers
        if (change := each.device if on_gpu else each.host + each.device * (log.device == "cpu"))
    ).values()


def _of_keeper(
    stretches: Sequence[_Stretch],
    keepers: Sequence[Sequence[_Stretch]],
    log: MemoryLog,
    measures: Sequence[Measure],
    on_gpu: bool,
) -> Growth | None:
    if not (rising := [each for each in stretches if each.change > 0]):
        return None
    measure, last, size = measures[0], rising[-1], max(each.size for each in rising)
    has_fallen = len(rising) < len(stretches)
    rate = median(each.rate for each in rising) if has_fallen else _rate_of(rising, log)
    if not _is_a_trend(rising, has_fallen, rate, measures):
        return None
    others = [own[-1].rate for own in keepers if own is not stretches and own[-1].is_piling]
    others = [each for each in others if each >= _LEAST_RATE]
    falls = measure.gives_back(size / 2) and not measure.wanders(rate)
    if has_fallen or (falls and not _is_left(rate, others, measure.lasting_rate)):
        rate = max(rate, measure.rate_within_epochs - sum(others) if measure else 0)
        return Growth(rate, on_gpu, max(size, max(measure.levels) - min(measure.levels)), last.keeper, True)
    is_current = last.end == log.censuses[-1].step or not log.censuses[-1].is_whole or not last.is_smooth
    goes_on = any(each.goes_on(rate, last.end, last.is_smooth) for each in measures)
    if measure.slows or not (is_current and goes_on):
        return None
    size += rate * (log.readings[-1].step - last.end)
    return Growth(rate, on_gpu, size, last.keeper, within_epochs=measure.rises_within_epochs)


def _is_left(rate: float, others: Sequence[float], lasting: float) -> bool:
    """Whether what outlasts a fall is this keeper's, so that it was another that let go."""
    is_nearest = all(abs(rate - lasting) <= abs(each - lasting) for each in others)
    return bool(others) and is_nearest and _LEFT < lasting / rate < _ALIKE


def _is_a_trend(
    rising: Sequence[_Stretch], has_fallen: bool, rate: float, measures: Sequence[Measure]
) -> bool:
    """What holds a batch is larger one time and smaller the next, and what is made once grows once."""
    measure, first = measures[0], rising[0]
    is_piling = any(each.is_piling for each in rising)
    if measure.wanders(rate):
        return not has_fallen and (_is_regular(rising, _ALIKE) or (is_piling and measure.steady_rate > 0))
    if rising[1:]:
        return is_piling or not has_fallen
    is_seen = any(each.climbs(rate, first.start) for each in measures) if measure else first.is_smooth
    return is_piling and is_seen


def _rate_of(rising: Sequence[_Stretch], log: MemoryLog) -> float:
    """What was not growing at first began somewhere within its first stretch."""
    if rising[1:] and rising[0].start > log.censuses[0].step:
        rising = rising[1:]
    trusted = [each for each in rising if each.is_whole] or rising
    return sum(each.change for each in trusted) / sum(each.end - each.start for each in trusted)


def _is_regular(rising: Sequence[_Stretch], factor: float) -> bool:
    rates = [each.rate for each in rising]
    return len(rates) > 1 and max(rates) < factor * min(rates)
