"""The repeats of a side, taken together."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from statistics import fmean

from truestep.analysis.profile import LoopProfile
from truestep.analysis.sums import summed
from truestep.compare.lines import LineMap
from truestep.compare.memory import Footprint, mean_footprint
from truestep.compare.model import FindingChange, FindingStatus
from truestep.compare.pairing import pair_loops
from truestep.compare.runs import Run
from truestep.findings.memory import Leak
from truestep.report.wording import loop_name

# A line as (where, None), or an operator with no line as (None, op).
SiteKey = tuple[str | None, str | None]


class Side:
    """BEFORE or AFTER. `loops` follows the loops of `first`, the repeat that has most."""

    def __init__(self, name: str, runs: list[Run]) -> None:
        self.name, self.runs = name, runs
        self.first = first = max(runs, key=lambda run: len(run.loops))
        self.report = first.report
        self.loops = [RepeatedLoop(self, loop) for loop in first.loops]
        for run in [first, *(run for run in runs if run is not first)]:
            lines = LineMap(run.report.sources, first.report.sources)
            pairs = {i: i for i in range(len(run.loops))} if run is first else pair_loops(run, first, lines)
            for index, ours in pairs.items():
                self.loops[ours].add(run, index, lines)
        self.total_ms = sum(loop.total_ms for loop in self.loops)


class RepeatedLoop:
    """A loop in each repeat that has it. Lines are named as in the first of them."""

    def __init__(self, side: Side, first: LoopProfile) -> None:
        self.side, self.first, self.name = side, first, loop_name(first)
        self.repeats: list[LoopProfile] = []
        self.first_dimensions: list[set[int]] = []
        self._sites: list[dict[SiteKey, float]] = []
        self._gains: dict[tuple[str, str | None], list[float | None]] = defaultdict(list)
        self._leaks: dict[tuple[str, str | None], Leak] = {}
        self._footprints: list[Footprint | None] = []

    def add(self, run: Run, index: int, lines: LineMap) -> None:
        self.repeats.append(run.loops[index])
        self.first_dimensions.append(run.first_dimensions[index])
        self._footprints.append(run.footprints[index])
        sites = ((lines.find(site.where), site) for site in run.loops[index].sites)
        self._sites.append(
            summed(((where, None if where else site.op), site.true_ms) for where, site in sites)
        )
        for finding in run.findings[index]:
            key = finding.id, lines.find(finding.where)
            self._gains[key].append(finding.saves)
            if isinstance(finding.memory, Leak):
                self._leaks.setdefault(key, finding.memory)

    @property
    def footprint(self) -> Footprint | None:
        return mean_footprint(self._footprints)

    @property
    def step_ms(self) -> float:
        return self.mean(lambda loop: loop.step_ms)

    @property
    def total_ms(self) -> float:
        return self.mean(lambda loop: loop.step_ms * loop.steps)

    @property
    def weight(self) -> float:
        return self.total_ms / (self.side.total_ms or 1)

    @property
    def batch_sizes(self) -> set[int | None]:
        return {_only({loader.batch_size for loader in loop.record.loaders}) for loop in self.repeats}

    @property
    def batch_size(self) -> int | None:
        return _only(self.batch_sizes)

    def mean(self, of: Callable[[LoopProfile], float]) -> float:
        return fmean(map(of, self.repeats))

    def sites(self) -> dict[SiteKey, list[float]]:
        """The true time of each site in each repeat."""
        keys = {key for sites in self._sites for key in sites}
        return {key: [sites.get(key, 0.0) for sites in self._sites] for key in keys}

    def findings(self, status: FindingStatus) -> Iterator[FindingChange]:
        """Those made in at least half of the repeats, each with its mean gain."""
        for (name, where), gains in self._gains.items():
            known = [gain for gain in gains if gain is not None]
            mean = fmean(known) if known else None
            if 2 * len(gains) >= len(self.repeats) and mean != 0:
                yield FindingChange(name, where, status, mean, self._leaks.get((name, where)))


def _only(sizes: set[int | None]) -> int | None:
    return next(iter(sizes)) if len(sizes) == 1 else None
