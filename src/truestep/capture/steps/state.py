"""The live state of a loop, of one epoch through it, and of one step."""

from dataclasses import dataclass, field

from truestep.capture.facts.batches import StepInput
from truestep.capture.stacks.libraries import Role
from truestep.capture.stacks.user_code import LoopStatement
from truestep.capture.steps.architectures import ArchitectureMap
from truestep.capture.steps.device_clock import DeviceMark
from truestep.capture.steps.rows import StepRows
from truestep.trace.saved.recording import (
    Compilation,
    LoaderRecord,
    LoopKind,
    LoopRecord,
    Samples,
    StepEvent,
    WindowRecord,
)


class LiveLoop:
    def __init__(self, at: LoopStatement, counted_by: StepEvent, kind: LoopKind | None) -> None:
        self.statement = at
        self.record = LoopRecord(frame=at.frame, last_line=at.last, counted_by=counted_by, kind=kind)
        self.rows = StepRows(self.record.rows)
        # Those that share its statement, itself included: one function often runs training and evaluation.
        self.siblings = [self]
        self.dropped = False  # it turned out to be part of another loop's step
        self.architectures: ArchitectureMap = {}
        self.calls_layers = False  # a step has begun with a bare layer, and not a model made of them
        self.calls_backward = False  # that of a tensor, which is the one that the hooks see
        self.steps = 0
        self.other_steps = 0  # those of the siblings that ran other models, which a limit counts too
        self.host_time = 0
        self.cycle = 1  # steps from one optimizer step to the next
        self.last_update = 0
        self.next_window = 0
        self.next_spot_check = 0
        self.next_reading = 0  # of memory: the soonest
        self.is_growing = False  # its memory, so that no stretch may pass a reading
        self.window_cost = 0
        self.overflows = 0  # windows that were full before a step had ended
        self.keeps_memory = False  # so much that the heap says nothing of a window's size
        self.size_scale = 1.0  # for `WindowSize`
        self.nodes_seen = (0, 0)  # its steps and the thread's autograd nodes, when a window was last offered
        self.retakes = 0  # windows that came early, as those before had held one step at most
        self.needs_pair = False  # the next is one of those
        self.uneven = False  # whether the steps of its last window differed much
        self.disturbed = 0  # coming steps that still feel the last window

    @property
    def is_real(self) -> bool:
        """A single call of a model or an optimizer is no loop."""
        return not self.dropped and self.steps >= (1 if self.record.counted_by == "loader" else 2)


@dataclass(slots=True)
class LiveStep:
    """One step, or on the fast path a stretch of them."""

    began: int  # when it last began or resumed
    edges: list[DeviceMark | None]  # each time it began or resumed, and was suspended or ended
    samples: Samples
    timed: bool = True
    count: int = 1
    exhausted: bool = False  # the loop may have ended here: unless the last step has `worked`, it is none
    last_began: int = 0  # in a stretch, when its last step began
    # Each sample of a stretch: the `count` when it was taken, its place, ticks and time.
    sampled: list[tuple[int, int, int, int]] = field(default_factory=list)
    longest: int = 0
    whole_in_window: int = 0  # where it broke a window off: the time of that one's quickest, slowed as it was
    worked: bool = False  # a model, backward or an optimizer ran
    updated: bool = False  # an optimizer ran
    kind: LoopKind | None = None
    host: int = 0
    fetch: int = 0
    restart: int = 0
    ticks: int = 0
    compiling: int = 0
    calls: int = 0  # of models, that were looked at
    architectures: ArchitectureMap = field(default_factory=dict)
    given: StepInput | None = None  # in the steps that are looked at
    is_spot_check: bool = False  # it is kept off the fast path for that
    fetched: dict[int, float] = field(default_factory=dict)  # samples, by the id of their iteration

    def split_off_last(self) -> "LiveStep":
        """End a stretch where its last step began, and return that. The device's lag is taken as steady."""
        last = LiveStep(self.last_began, self.edges[-1:], {}, exhausted=self.exhausted, worked=self.worked)
        for count, place, ticks, time in self.sampled:
            if count == self.count:
                self.ticks, last.ticks = self.ticks - ticks, last.ticks + ticks
                self.samples[place] -= time
                last.samples[place] = last.samples.get(place, 0) + time
        self.samples = {place: time for place, time in self.samples.items() if time}
        last.fetch = self.fetch // self.count
        self.fetch -= last.fetch
        self.host += self.last_began - self.began
        self.edges += last.edges
        self.count, self.exhausted, self.worked = self.count - 1, False, True
        return last


@dataclass(eq=False, slots=True)
class Epoch:
    """One entry into a loop statement."""

    loop: LiveLoop
    statement: LoopStatement
    scope: LoopStatement  # the epoch is over once the program is seen outside this
    step: LiveStep = field(init=False)
    loader: LoaderRecord | None = None
    source: int = 0  # the id of that loader
    samples: int | None = None  # in all its loader's batches
    role: Role | None = None  # where a known trainer runs it
    compilations: list[Compilation] = field(default_factory=list)  # not yet handed to the loop
    count: int = 0
    # Until a step shows whether the epoch trains, its loop is a guess, and what it records is held back.
    settled: bool = True
    held: list[LiveStep] = field(default_factory=list)
    held_windows: list[WindowRecord] = field(default_factory=list)
    worked: bool = False
    knows_model: bool = False
    # The time in no loop just before it.
    idle: int = 0
    idle_samples: Samples = field(default_factory=dict)
