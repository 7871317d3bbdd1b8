"""A version that has been surveyed, and the runs that trials compare with it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

from truestep.capture.process.trial_limits import Stop
from truestep.tune.checks import Observed
from truestep.tune.race import Race, Runner, Scatter
from truestep.tune.runs import Runs, Survey
from truestep.tune.steadying import steadied
from truestep.tune.versions import Version
from truestep.tune.workload import Workload

# A run is taken to hang once it has lasted so many times as long as it should, and so many seconds more.
_OVERDUE, _GRACE = 4, 45.0
_TIME_TO_COMPILE = 900.0  # seconds: a large model takes many minutes, so as a rule the budget ends it first


@dataclass(eq=False)
class Entrant:
    """One version, as it is run up to one stop."""

    runs: Runs
    version: Version
    stop: Stop | None
    patience: float
    timings: list[Workload] = field(default_factory=list)

    def time(self) -> Workload:
        self.timings.append(self.runs.timed(self.version, self.stop, self.patience))
        return self.timings[-1]

    @cached_property
    def observed(self) -> Observed:
        run = partial(self.runs.watched, self.version, self.stop, 2 * self.patience)
        return Observed(run, str(self.runs.new_folder()))

    @property
    def start_up(self) -> float:
        """Noise only adds to it, and so does filling a cache that stays on disk."""
        return min(each.start_up for each in self.timings)


@dataclass(eq=False)
class Stage:
    runs: Runs
    version: Version
    survey: Survey
    has_ended: bool = False  # a run of it has come to the script's end, perhaps with its loops cut short
    entrants: dict[Stop | None, Entrant] = field(default_factory=dict)

    @property
    def workload(self) -> Workload:
        return self.survey.workload

    def seconds_to(self, stop: Stop | None) -> float:
        """That a process takes to get there."""
        return self.workload.start_up + self.workload.compiling + self.workload.seconds_until(stop)

    def patience(self, stop: Stop | None, compiles: bool = False) -> float:
        return (
            _OVERDUE * self.seconds_to(stop)
            + _GRACE
            + _TIME_TO_COMPILE * (compiles or self.workload.compiling > 0)
        )

    def entrant(self, stop: Stop | None) -> Entrant:
        return self.entrants.setdefault(stop, Entrant(self.runs, self.version, stop, self.patience(stop)))

    def race(
        self, scatter: Scatter, own: Entrant, other: Entrant, beyond: Workload, reuses: bool = False
    ) -> Race:
        """`beyond` stands for the other version in the loops that the stop leaves out."""
        spare = own.timings[-1:] if reuses else []  # the last race's last run is as fresh as a new one
        whole = self.survey.weighed

        def runner(run: Callable[[], Workload], rest: Workload) -> Runner:
            made: list[Workload] = []

            def times() -> list[float]:
                made.append(run())
                return [whole.scaled(each, own.timings[0], rest) for each in steadied(made)]

            return times

        before = runner(lambda: spare.pop() if spare else own.time(), whole)
        return Race(scatter, before, runner(other.time, beyond))
