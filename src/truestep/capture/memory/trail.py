"""Following one loop's memory: readings ever further apart, and a census where they show growth."""

from collections.abc import Callable
from operator import sub
from time import perf_counter_ns

from truestep.capture.memory.census import Census
from truestep.capture.memory.keepers import keepers_between
from truestep.capture.memory.tally import Scopes
from truestep.capture.memory.usage import heap_in_use, host_free, resident
from truestep.collecting import seldom_collecting
from truestep.trace.saved.memory import CensusRecord, MemoryLog, MemoryReading

# Readings lie at least and at most these parts of the steps so far apart: 60 to 300 for a million steps.
_SPACING, _WIDEST = 24, 6
_READING_COST = 1000  # between those, one waits for so many times as long as the last took
_WARM_UP = 2  # steps, in which libraries and optimizers set themselves up
_GROWTH = 500_000  # bytes, that call for a census. It takes four times as many after each that found nothing.
_FEWEST_STEPS, _CENSUS_SPACING = 3, 0.4  # between censuses; and at least this part of the growth's steps
_FIRST_CENSUSES = 3  # the fewest that show a trend: any change of that size calls for the second and third
_FREE_TIME, _CENSUS_COST = 30_000_000, 100  # later ones may take this long, and then one part in so many


class Trail:
    def __init__(self, log: MemoryLog) -> None:
        self.log = log
        self._next_reading = 0
        self._next_census = perf_counter_ns() - _CENSUS_COST * _FREE_TIME
        self._grown = [0, 0, 0]  # by each of a reading's measures, since the warm-up
        self._at_census = self._highest = [0, 0, 0]  # at the last census, and the most at any
        self._needed = _GROWTH
        self._onset = 0  # the step of the first census, or of one that found keepers after none were found
        self._scopes: Scopes = {}

    @property
    def soonest(self) -> int:
        """The first step at which a reading may be due."""
        last = self.log.readings[-1].step if self.log.readings else 0
        return last + last // _SPACING + 1

    @property
    def is_growing(self) -> bool:
        """Or may be. Then no reading is put off, since where that ends must not be missed."""
        if not (censuses := self.log.censuses):
            return False
        awaits_second = (
            len(censuses) == 1 and self.log.readings[-1].step < 2 * censuses[0].step + _FEWEST_STEPS
        )
        return bool(censuses[-1].keepers) or awaits_second

    def is_due(self, step: int) -> bool:
        last = self.log.readings[-1].step if self.log.readings else 0
        is_late = step > last + last // _WIDEST or perf_counter_ns() >= self._next_reading
        return step >= self.soonest and (is_late or self.is_growing)

    def read(self, step: int, allocated: int, joined: bool, quiet: bool) -> None:
        began, readings = perf_counter_ns(), self.log.readings
        new = MemoryReading(step, allocated, resident(), heap_in_use(), joined, quiet)
        if readings and (last := readings[-1]).step >= _WARM_UP:
            self._grown[0] += new.allocated - last.allocated
            self._grown[1] += (new.resident - last.resident) * quiet
            self._grown[2] += (new.heap - last.heap) * quiet
        readings.append(new)
        self._next_reading = began + _READING_COST * (perf_counter_ns() - began)

    def wants_census(self) -> bool:
        step, censuses = self.log.readings[-1].step, self.log.censuses
        last = censuses[-1].step if censuses else -_FEWEST_STEPS
        if step - last < max(_FEWEST_STEPS, _CENSUS_SPACING * (last - self._onset)):
            return False
        if 0 < len(censuses) < _FIRST_CENSUSES:
            return any(abs(each) >= self._needed for each in map(sub, self._grown, self._at_census))
        has_grown = max(map(sub, self._grown, self._highest)) >= self._needed
        return has_grown and perf_counter_ns() >= self._next_census

    @seldom_collecting()
    def count(self, take: Callable[[], Census]) -> None:
        began, log = perf_counter_ns(), self.log
        census, last = take(), log.readings[-1]
        record = CensusRecord(step=last.step, is_whole=census.is_whole)
        if log.censuses:
            record.keepers = keepers_between(self._scopes, census.scopes, last.step - log.censuses[-1].step)
            self._needed = _GROWTH if record.keepers else 4 * self._needed
        if not log.censuses or (record.keepers and log.censuses[1:] and not log.censuses[-1].keepers):
            self._onset = last.step
        log.censuses.append(record)
        log.host_free = host_free()
        self._scopes, self._at_census = census.scopes, list(self._grown)
        self._highest = list(map(max, self._grown, self._highest))
        del census
        self.read(last.step, last.allocated, joined=True, quiet=False)
        earliest = max(self._next_census, began - _CENSUS_COST * _FREE_TIME)
        self._next_census = earliest + _CENSUS_COST * (perf_counter_ns() - began)
