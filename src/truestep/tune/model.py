"""What the parts of `tune` hand to each other."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from truestep.capture.process.trial_limits import LoopName
from truestep.findings.model import Edit, Finding

ONE_PROCESS = (
    "tune cannot try a job of several processes yet. Give it the script with one device, and no launcher"
)

Results = Literal["identical", "rounding", "same-distribution", "lower-precision", "different", "unchecked"]


@dataclass(frozen=True)
class Verdict:
    """What an edit does to the program's results."""

    results: Results
    reason: str | None = None  # a clause, for `different` and `unchecked`: what differs, or what is missing
    steps: int = 0  # that the comparison covers

    @property
    def passes(self) -> bool:
        return self.results not in ("different", "unchecked")


class RunFailed(Exception):
    """The script crashed, hung or ran out of memory. The message says which, to follow "the script"."""

    def __init__(self, message: str, version: object = None, output: str = "") -> None:
        super().__init__(message)
        self.version, self.output = version, output  # the one that failed, and the end of what it printed


class Dropped(Exception):
    """An edit is given up. The message says why, as a clause."""


class OutOfTime(BaseException):
    """The budget is spent. Like KeyboardInterrupt, it passes `except Exception`."""


class Gain(NamedTuple):
    """How many times as fast, with a 95% interval."""

    ratio: float = 1.0
    low: float = 1.0
    high: float = 1.0

    @classmethod
    def within(cls, ratio: float, factor: float) -> "Gain":
        return cls(ratio, ratio / factor, ratio * factor)


@dataclass(eq=False)
class Trial:
    """Filled in as it goes, so that one which is cut short still says what it found."""

    finding: Finding  # its edits are to the version that was kept before it
    where: str | None  # in the files as the user has them
    loops: Sequence[LoopName]  # that it is meant for
    edits: Sequence[Edit] = ()  # to be shown: they too are numbered as the user's files are
    reach: float = 1.0  # the share of all loops' time that it could take away
    compiles: bool = False
    kept: bool = False
    was_unclear: bool = False  # it was dropped only for want of a gain
    gain: Gain | None = None
    verdict: Verdict = Verdict("unchecked")
    reason: str | None = None  # why it was dropped
    compiling: float = 0.0  # seconds that it adds, with no cache
    start_up: float = 0.0  # other seconds that it adds before the steps reach their pace

    @property
    def is_hopeful(self) -> bool:
        """It seemed to gain a little, and its results passed."""
        return self.was_unclear and self.verdict.passes and not self.kept


@dataclass
class Tuning:
    """The answer. Times are None where no loop was timed."""

    title: str
    protected: bool
    trials: list[Trial] = field(default_factory=list)
    ending: Literal["finished", "budget", "interrupted"] = "finished"
    tried_all: bool = False  # no candidate was left, however the final measurement ended
    loop: str | None = None  # the costliest, in words
    before_ms: float | None = None
    after_ms: float | None = None
    gain: Gain = Gain()  # noqa: RUF009
    runs: int = 0  # of each version in the final measurement; 0 where the gain is that of the trials
    start_up: float = 0.0  # seconds that the patch adds
    break_even: int | None = None  # the step of the costliest loop at which those are won back
    length: float | None = None  # seconds in all the unedited run's loops, where that is known
    unreached: bool = False  # no run took the patched script to its end, even with its loops cut short
    patch: bytes = b""
    root: str = "."  # where the patch applies
    untried: Sequence[Finding] = ()  # faults with no edit that may be tried, and lower precision
    warnings: list[str] = field(default_factory=list)

    @property
    def kept(self) -> list[Trial]:
        return [each for each in self.trials if each.kept]
