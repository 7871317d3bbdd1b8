"""The comparison. The terminal and the JSON only draw it. Times are milliseconds for a mean step."""

from dataclasses import dataclass
from typing import Literal

from truestep.analysis.ledger import Share
from truestep.compare.interval import Interval
from truestep.compare.memory import Footprint
from truestep.findings.memory import Leak

# edited: its line changed and it is still found. remains: it is still found, on the same line.
FindingStatus = Literal["gone", "edited", "remains", "new"]
Outcome = Literal["passed", "inconclusive", "failed"]


@dataclass
class LineChange:
    """The true time of a line, or of an operator where no line is known."""

    before_where: str | None
    after_where: str | None
    text: str
    change: Literal["same", "edited", "removed", "new"]
    before_ms: float
    after_ms: float


@dataclass
class FindingChange:
    id: str
    where: str | None  # in AFTER for a new finding, otherwise in BEFORE
    status: FindingStatus
    predicted: float | None  # share of the loop's time, for this change alone
    leak: Leak | None = None  # such a finding claims no time

    @property
    def acted_on(self) -> bool:
        return self.status in ("gone", "edited")


@dataclass
class LoopChange:
    name: str
    before_where: str | None
    after_where: str | None
    before_ms: float
    after_ms: float
    interval: Interval | None
    quickest_ratio: float  # after over before, in the quickest stretch of each side's first run
    total_ms: float  # of all its steps in a run of AFTER
    runs: tuple[int, int]
    batch_sizes: tuple[int | None, int | None]
    startup_ms: tuple[float, float]
    weight: float  # its share of the time in all loops, on the side where that is larger
    shares: dict[Share, tuple[float, float]]  # in milliseconds
    lines: list[LineChange]  # those that moved, the largest move first
    findings: list[FindingChange]
    memory: tuple[Footprint, Footprint] | None  # where both sides recorded it, on the same device

    @property
    def ratio(self) -> float:
        return self.after_ms / self.before_ms

    @property
    def sample_ratio(self) -> float | None:
        """The ratio for one sample, where the batch size changed."""
        before, after = self.batch_sizes
        return self.ratio * before / after if before and after and before != after else None

    @property
    def achieved(self) -> float:
        """The share of the loop's time that all changes together saved, on the same number of samples."""
        return 1 - (self.sample_ratio or self.ratio)


@dataclass
class Unmatched:
    side: str  # "BEFORE" or "AFTER"
    name: str
    where: str | None
    step_ms: float
    weight: float  # its share of the time in all loops of its side


@dataclass
class Gate:
    percent: float
    outcome: Outcome
    reasons: list[str]


@dataclass
class Comparison:
    titles: tuple[str, str]
    runs: tuple[int, int]
    loops: list[LoopChange]  # costliest first; never empty
    unmatched: list[Unmatched]
    differences: list[str]  # in conditions, such as "device"
    warnings: list[str]
    gate: Gate | None = None
