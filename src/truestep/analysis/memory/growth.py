"""What a loop, or its workers, keep from step to step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from truestep.analysis.memory.series import Measure, measures_of
from truestep.analysis.sums import grouped
from truestep.trace.saved.memory import Keeper, MemoryLog

_LEAST_RATE = 2000  # bytes a step on the host: truestep's own record of a step takes about half of that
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
    steps: int
    end: int
    is_whole: bool


def growth_in(log: MemoryLog, in_workers: bool = False) -> Iterator[Growth]:
    """Not what has filled up and stays level."""
    has_gpu, steps = log.device != "cpu", log.readings[-1].step if log.readings else 0
    stretches = grouped(
        ((each.file, each.function, each.path), _Stretch(each, new.step - old.step, new.step, is_whole))
        for old, new in pairwise(log.censuses)
        if new.step > old.step
        for is_whole in [old.is_whole and new.is_whole]
        for each in new.keepers
    )
    for on_gpu in (True, False)[not has_gpu :]:
        measures = measures_of(log, on_gpu)
        own = (each for each in stretches.values() if (has_gpu and each[-1].keeper.device > 0) == on_gpu)
        found = [growth for each in own if (growth := _of_keeper(each, log, measures, on_gpu, in_workers))]
        steady = (
            measures[0].steady_rate if measures and (on_gpu or any(r.heap for r in log.readings)) else 0.0
        )
        lasting = [each for each in found if not each.is_released]
        # A graph's nodes are only estimated, and a census may have been cut short.
        if len(lasting) == 1 and steady > lasting[0].rate and (on_gpu or lasting[0].holds_graphs):
            found[found.index(lasting[0])] = _at_rate(lasting[0], steady, steps)
        elif (
            steady >= (1 if on_gpu else _LEAST_RATE)
            and sum(each.rate for each in found) < _EXPLAINED * steady
        ):
            rest = steady - sum(each.rate for each in found)
            within = measures[0].rises_within_epochs
            found.append(Growth(rest, on_gpu, rest * steps, None, False, within, in_workers))
        yield from found


def _at_rate(growth: Growth, rate: float, steps: int) -> Growth:
    size = max(growth.size, rate * steps)
    return Growth(rate, growth.on_gpu, size, growth.keeper, False, growth.within_epochs, growth.in_workers)


def _of_keeper(
    stretches: Sequence[_Stretch], log: MemoryLog, measures: Sequence[Measure], on_gpu: bool, in_workers: bool
) -> Growth | None:
    def change(each: _Stretch) -> int:
        return each.keeper.device if on_gpu else each.keeper.host + each.keeper.device * (log.device == "cpu")

    rising = [each for each in stretches if change(each) > 0]
    # A variable that holds a batch is larger one time and smaller the next.
    is_piling = any(each.keeper.items > 0 or each.keeper.nodes > 0 for each in rising)
    if not rising or not (is_piling or len(rising) == len(stretches) > 1):
        return None
    trusted, last = [each for each in rising if each.is_whole] or rising, rising[-1]
    rate, size = (
        median(change(each) / each.steps for each in trusted),
        float(max(e.keeper.size for e in rising)),
    )
    if len(rising) == len(stretches):
        rate = sum(map(change, trusted)) / sum(each.steps for each in trusted)
    is_smooth = last.keeper.items >= last.steps or last.keeper.nodes > 0
    is_released = len(rising) < len(stretches) or any(each.gives_back(size / 2) for each in measures[:1])
    if is_released:
        within = max((each.rate_within_epochs for each in measures[:1] if each), default=rate)
        tops = (max(each.levels) - min(each.levels) for each in measures[:1])
        return Growth(max(rate, within), on_gpu, max(size, *tops), last.keeper, True, True, in_workers)
    is_current = last.end == log.censuses[-1].step or not log.censuses[-1].is_whole or not is_smooth
    if not is_current or not any(each.goes_on(rate, last.end, is_smooth) for each in measures):
        return None
    size += rate * (log.readings[-1].step - last.end)
    return Growth(
        rate,
        on_gpu,
        size,
        last.keeper,
        False,
        all(each.rises_within_epochs for each in measures[:1]),
        in_workers,
    )
