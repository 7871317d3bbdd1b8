"""`LoopProfile`: all that is known of one loop, whether it came from a run, a trace or a job.

Times are milliseconds in a mean step. What was not recorded is empty or None.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from truestep.analysis.arithmetic.amounts import Arithmetic
from truestep.analysis.arithmetic.peaks import Peak, peak_of
from truestep.analysis.budget import Budget, budget_of
from truestep.analysis.flow.graph import DataFlow
from truestep.analysis.ledger import Ledger, Share
from truestep.analysis.memory.use import MemoryUse
from truestep.analysis.replay.gains import Gains
from truestep.analysis.stacks import Stacks
from truestep.analysis.views import costs
from truestep.analysis.views.fetching import Fetching
from truestep.analysis.views.flame import flame_of
from truestep.analysis.views.function_times import FunctionTimes
from truestep.analysis.views.functions import Functions
from truestep.analysis.views.modules import Modules
from truestep.analysis.views.operations import Operations
from truestep.analysis.views.operators import Operators
from truestep.analysis.views.parts import Part
from truestep.analysis.views.portions import Portions
from truestep.analysis.views.progress import Role, Throughput, role_of, throughput_of
from truestep.analysis.views.sequences import Sequences
from truestep.analysis.views.series import Series
from truestep.analysis.views.statements import Statements
from truestep.analysis.views.waiting import Waits
from truestep.analysis.whole_run.fetches import FetchPart
from truestep.analysis.whole_run.timing import Timing
from truestep.analysis.window.analyse import Window
from truestep.source import Source, SourceLine
from truestep.trace.saved.functions import LibraryFunction
from truestep.trace.saved.memory import MemoryLog
from truestep.trace.saved.recording import LoopKind, LoopRecord, Place, Recording
from truestep.trace.timeline import Frame, LineSpan

if TYPE_CHECKING:
    from truestep.analysis.ranks.lateness import Lateness


class RankTime(NamedTuple):
    """One rank's step. Its time on collectives is in two parts, each None where ranks cannot be compared."""

    rank: int
    steps: int
    step_ms: float
    communication_ms: float | None  # what they would take if no rank were late
    waiting_ms: float | None  # the rest
    own_ms: float | None = None  # the step less both: the slowest rank has the most
    share: Mapping[Share, float] = {}
    verdict: Share = "unknown"
    device_busy: float | None = None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LoopProfile:
    ledger: Ledger
    stacks: Stacks
    source: Source = field(default_factory=lambda: Source({}))
    windows: Sequence[Window] = ()  # the one that stands for most of the run first
    series: Series | None = None
    kind: LoopKind | None = None
    fetch_ms: float | None = None  # the host's time inside fetches

    # From the whole-run tier. Without it, the ledger holds the profiler's overhead.
    whole_run: bool = False
    record: LoopRecord = field(default_factory=lambda: LoopRecord(frame=None, counted_by="model"))
    timing: Timing = field(default_factory=Timing)
    places: Sequence[Place] = ()  # by the numbers that rows give them
    library_functions: Sequence[LibraryFunction] = ()  # by the numbers that places give them
    samples: Mapping[Place, float] = field(default_factory=dict)
    fetch_parts: Sequence[FetchPart] = ()
    # A window's lines again, with stacks that also name the module. The ledger is by line.
    module_spans: Mapping[Window, Sequence[LineSpan]] = field(default_factory=dict)
    visits: Mapping[int, float] = field(default_factory=dict)  # of each stack, in a step of the windows
    host_scale: Mapping[int, float] = field(default_factory=dict)  # takes tracing out of a stack's host time
    window_slowdown: float | None = None  # a step in a window over a plain one
    typical_windows: bool = True  # False where their inputs were of another size than most steps' are
    was_stopped: bool = False  # the program had not come to its end
    cores: int = 1  # that the process can count on
    worker_memory: Sequence[MemoryLog] = ()

    # From the run's other loops.
    weight: float = 1.0  # its share of all loops' time
    turn: int = 0  # how many loops of its kind the same statement had run before
    loop_frames: frozenset[Frame | None] = frozenset()
    training_loops: "Sequence[LoopProfile]" = ()  # for a loop that does not train itself
    evaluations: "Sequence[LoopProfile]" = ()  # for a loop that trains: those that only evaluate
    # Only the costliest loop answers for the time between the epochs of these.
    repeated_loops: Sequence[LoopRecord] = ()

    # From a job's other ranks.
    rank: int | None = None  # the one that all the above is about
    ranks: Sequence[RankTime] = ()
    lateness: "Sequence[Lateness]" = ()

    @property
    def frame(self) -> Frame | None:
        """The loop statement, or the user's line from which a library runs the loop."""
        return self.record.frame

    @property
    def where(self) -> str | None:
        return self.frame.where if self.frame else None

    @property
    def line(self) -> SourceLine:
        return self.source.at(self.frame)

    @property
    def steps(self) -> int:
        return self.ledger.steps

    @property
    def step_ms(self) -> float:
        return self.ledger.step_ms

    @property
    def warmup_steps(self) -> int:
        return self.ledger.warmup_steps

    @property
    def startup_ms(self) -> float:
        return self.ledger.startup_ms

    @property
    def device_busy(self) -> float | None:
        busy_ms = self.ledger.busy_ms
        return None if busy_ms is None or not self.step_ms else min(1.0, busy_ms / self.step_ms)

    @cached_property
    def device_window(self) -> Window | None:
        """The most typical window that shows a device's work."""
        return next((window for window in self.windows if window.on_device), None)

    @property
    def on_device(self) -> bool:
        return self.device_window is not None

    @property
    def hides_device(self) -> bool:
        """Whether it used a device that no window shows. What that hides or waits for is unknown."""
        return bool((self.record.on_device or self.record.unseen_device) and not self.windows)

    def body_frame(self, stack: int) -> Frame | None:
        """The line in the loop's own body from which a stack was reached, or else its innermost line."""
        if (head := self.frame) and (last := self.record.last_line):
            for frame in reversed(self.stacks.frames(stack)):
                if frame.file == head.file and head.line <= frame.line <= last:
                    return frame
        return self.stacks.frame(stack)

    def source_lines(self, stack: int) -> list[SourceLine]:
        """Those of a stack's frames, outermost first."""
        return [self.source.at(frame) for frame in self.stacks.frames(stack)]

    def depth_in(self, stack: int) -> int:
        """How many of a stack's frames only lead to the loop's function."""
        frames, head = self.stacks.frames(stack), self.frame
        own = (
            at for at, f in enumerate(frames) if head and (f.file, f.function) == (head.file, head.function)
        )
        return max(own, default=0)

    @cached_property
    def body_frames(self) -> Mapping[int, Frame | None]:
        """For each stack that is charged."""
        return {stack: self.body_frame(stack) for stack in {each.site.stack for each in self.ledger.charges}}

    def sites_under(self, where: str) -> list[costs.SiteCost]:
        """Those that are reached from one line of the loop's body alone, with that line's own."""
        inside = {stack for stack, frame in self.body_frames.items() if frame and frame.where == where}
        return [s for s in self.sites if s.members and inside.issuperset(each.stack for each in s.members)]

    @cached_property
    def share(self) -> Mapping[Share, float]:
        return costs.shares_of(self.ledger)

    @property
    def verdict(self) -> Share:
        return "unknown" if self.ledger.incomplete else costs.verdict_of(self.share)

    @cached_property
    def sites(self) -> Sequence[costs.SiteCost]:
        """Costliest first."""
        return costs.sites_of(self.ledger, self.stacks)

    @cached_property
    def lines(self) -> Sequence[costs.LineCost]:
        return costs.lines_of(self.ledger, self.stacks)

    @cached_property
    def input(self) -> Sequence[costs.InputCost]:
        """Costliest first."""
        return costs.input_of(self.fetch_parts, self.stacks)

    @cached_property
    def portions(self) -> Portions:
        return Portions(self)

    @cached_property
    def operators(self) -> Operators:
        return Operators(self.portions)

    @cached_property
    def modules(self) -> Modules:
        return Modules(self)

    @cached_property
    def function_times(self) -> FunctionTimes:
        return FunctionTimes(self)

    @cached_property
    def functions(self) -> Functions:
        return Functions(self)

    @cached_property
    def flame(self) -> Part:
        """The step by line, then by module or library function, then by operator and kernel."""
        return flame_of(self)

    @property
    def arithmetic(self) -> Arithmetic:
        """Of a step, backward included."""
        return self.portions.arithmetic

    @cached_property
    def peak(self) -> Peak | None:
        return peak_of(self)

    @cached_property
    def sequences(self) -> Sequences | None:
        """Those of the most typical window."""
        return Sequences(self.windows[0]) if self.windows else None

    @cached_property
    def role(self) -> Role | None:
        return role_of(self)

    @cached_property
    def throughput(self) -> Throughput:
        return throughput_of(self)

    @cached_property
    def statements(self) -> Statements:
        return Statements(self)

    @cached_property
    def operations(self) -> Operations | None:
        """Those of the most typical window."""
        return Operations(self.windows[0]) if self.windows else None

    @cached_property
    def flow(self) -> DataFlow | None:
        """That of the most typical window whose tensors were followed, over several steps if any was."""
        for window in sorted(self.windows, key=lambda window: len(window.steps) < 2):
            if window.facts and not self.ledger.incomplete:
                return DataFlow(window, window.facts, self.module_spans.get(window, ()), self.ledger)
        return None

    @cached_property
    def fetching(self) -> Fetching | None:
        """None unless samples show it taking batches from a loader."""
        return Fetching(self) if self.record.loaders and any(part.ms for part in self.fetch_parts) else None

    @cached_property
    def memory(self) -> MemoryUse | None:
        return MemoryUse(self, self.record.memory) if self.record.memory else None

    @cached_property
    def waits(self) -> Waits:
        return Waits(self)

    @cached_property
    def gains(self) -> Gains:
        return Gains(self.ledger, self.device_window, self.host_scale)


class Device(NamedTuple):
    name: str | None
    kernels: int
    busy_ms: float


@dataclass(frozen=True, repr=False)
class RunProfile:
    """The loops of a run, a trace or a job, and what belongs to none of them."""

    title: str  # the script or the trace
    device: Device | None = None
    loops: Sequence[LoopProfile] = ()  # costliest first
    warnings: Sequence[str] = ()  # about the recording
    doubts: Sequence[str] = ()  # about its loops' figures
    outside: Sequence[costs.Cause] = ()  # sampled time outside every loop, for the whole run
    sources: Mapping[str, Sequence[str]] = field(default_factory=dict)  # the lines of the user's files
    recording: Recording | None = None  # of a job's first rank; None for a trace
    ranks: int = 1  # that were found
    world_size: int = 0  # of the job that it is a rank of, where that is known

    @cached_property
    def source(self) -> Source:
        return self.loops[0].source if self.ranks == 1 and self.loops else Source(self.sources)

    @cached_property
    def budget(self) -> Budget:
        return budget_of(self)


def by_cost(loops: Sequence[LoopProfile]) -> list[LoopProfile]:
    return sorted(loops, key=lambda loop: -loop.step_ms * loop.steps)


def device_of(loops: Sequence[LoopProfile], name: str | None = None) -> Device | None:
    windows = [window for loop in loops for window in loop.windows if window.timeline.work]
    if not windows:
        return None
    kernels, busy_ms = sum(each.kernels for each in windows), sum(each.busy_ms for each in windows)
    return Device(name or windows[0].timeline.device_name, kernels, busy_ms)
