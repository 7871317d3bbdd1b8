"""What `truestep run` records. These structures are the saved-run format: see docs/saved-runs.md.

A new field needs a default. Any other change needs a new format version and a migration in `saved`.
Times are nanoseconds, and moments are those of `time.perf_counter_ns`.
"""

from typing import Literal

from msgspec import Struct, field

from truestep.trace.saved.facts import Intake, LoaderFacts, Settings
from truestep.trace.saved.functions import LibraryFunction
from truestep.trace.saved.memory import MemoryLog, Shortage
from truestep.trace.saved.peaks import MeasuredPeak
from truestep.trace.saved.reading import ReadingLog
from truestep.trace.saved.window_facts import Size
from truestep.trace.timeline import Frame, LineSpan, Span, Stack

FORMAT = 1  # a reader refuses any later one

PartKind = Literal["dataset", "transform", "collate", "workers", "loader"]
LoopKind = Literal["train", "eval"]
StepEvent = Literal["loader", "optimizer", "backward", "model", "fetch"]
Ending = Literal["finished", "limit", "interrupted", "raised", "unfinished"]

# The names of the two parts of kind "workers".
STARTING_WORKERS = "starting and stopping workers"
WAITING_FOR_WORKERS = "waiting for workers"

# A sample later than this was held up by a call into C, and not just by the signal's delivery.
LATE = 150_000
CLOCK_LABEL = "truestep#clock"

# Sampled time by index in `places`.
Samples = dict[int, int]


class Place(Struct, frozen=True, array_like=True):
    """Where the sampler found a thread."""

    stack: int
    entry: str = ""  # the library function that the innermost user line had called, if it is Python
    part: PartKind | None = None  # set inside a fetch
    name: str = ""  # of the part
    late: bool = False  # the sample was taken more than `LATE` after it was due
    function: int = -1  # the innermost library function beneath that line, in `Recording.functions`


class Row(Struct, array_like=True, gc=False):
    """`count` consecutive steps. The sums cover `measured` of them."""

    count: int
    measured: int
    timed: bool  # False where recording disturbed the steps, or their end was not seen
    step: int  # from one completion to the next
    longest: int
    host: int
    fetch: int
    restart: int  # the part of `fetch` that opened or closed an epoch
    lag: int  # how far the device was behind at the end
    ticks: int  # how many samples were due
    samples: Samples
    compiling: int = 0  # the part of `step` that torch.compile took; such a row is not `timed`


class Compilation(Struct, kw_only=True):
    """One run of torch.compile's compiler."""

    time: int = 0
    step: int = 0  # of its loop, from 0
    stack: int = -1  # from where the compiled function was called
    function: str = ""
    defined: str = ""  # `path:line`, with no path for a library's function
    code: int = 0  # tells functions of one name apart
    guard: str = ""  # the one that failed, if this is a recompilation
    limit: int = 0  # how many versions of one function dynamo compiles before it gives up


class WindowRecord(Struct, kw_only=True):
    """A few steps under torch.profiler and the line tracer."""

    file: str  # the profiler's trace, in the run's `windows` folder
    first_step: int
    lead_in: int = 0
    steps: list[Span]
    fetches: list[Span]
    lines: list[LineSpan]
    # Around each `CLOCK_LABEL` in the trace, in order.
    markers: list[Span]
    # The lines come, in whole or in part, from the sampler: tracing was not possible, or too costly.
    coarse: bool = False
    # By stack, how often Python began its innermost line. Spans do not tell, as short ones are merged.
    line_events: dict[int, int] = {}
    # While it was open: the pages of fresh memory that the process touched, and its time in the kernel.
    page_faults: int = 0
    system_time: int = 0
    reading: ReadingLog | None = None


class LoaderRecord(Struct, kw_only=True):
    """A loader that a loop takes batches from."""

    id: int
    loader: str
    dataset: str
    batch_size: int | None
    batches: int | None
    workers: int
    persistent: bool
    pin_memory: bool
    facts: LoaderFacts | None = None
    # The stacks that created it, its dataset if that is a library's, and those transforms that are modules.
    made: int = -1
    dataset_made: int = -1
    transforms_made: dict[str, int] = {}
    remade: bool = False  # an epoch took a new one in place of the last
    held: Size = 0  # samples in the datasets of all the loaders that it stands for; 0 if unknown
    python_round: float = 0.0  # the time of a round of an empty `for` loop, which tells the machine's pace


_NAMES_ON_DISK = {
    "counted_by": "beat",
    "epochs": "passes",
    "loaders": "feeds",
    "several_models": "renewed",
    "sanity_steps": "rehearsed",
}


class LoopRecord(Struct, kw_only=True, rename=_NAMES_ON_DISK):
    frame: Frame | None  # the loop statement, or the user's line from which a library runs the loop
    last_line: int | None = None
    counted_by: StepEvent
    kind: LoopKind | None = None
    epochs: int = 0  # how often the loop was entered
    before: int = 0  # time in no loop, just before its first step
    began: int | None = None  # the moment at which its first step was seen
    ended: int = 0  # and its last
    earlier: Samples = {}  # the part of `Recording.outside` that came before it began
    own_before: int = 0  # and the part of `Recording.own_time`
    between: Samples = {}  # time in no loop, just before its later epochs
    on_device: bool = False
    settings: Settings | None = None
    loaders: list[LoaderRecord] = []
    epoch_samples: int | None = None  # in all the batches of the loader that counts its steps
    intake: Intake = field(default_factory=Intake)
    replays: bool = False  # its steps replay a CUDA graph of the script's own
    rows: list[Row] = []
    unfinished: list[int] = []  # the host's time in steps that the device had not finished at the end
    windows: list[WindowRecord] = []
    too_large: bool = False  # a step holds more operators than a window may
    several_models: bool = False  # it has run several models of one build, one after another
    sanity_steps: int = 0  # first steps that a trainer ran only to check that the loop works
    compiling: int = 0  # time in torch.compile's compiler, in the loop or just before it
    compiles: int = 0
    compilations: list[Compilation] = []  # the first of them
    unseen_device: str | None = None  # such as "mps": the work ran there, and the profiler cannot follow
    peak: MeasuredPeak | None = None  # of the device that it ran on
    memory: MemoryLog | None = None


class WorkerRecord(Struct, kw_only=True):
    """One worker process. Its indexes point into its own tables."""

    loader_id: int = field(name="feed")
    worker: int
    batches: int = 0  # untraced ones, which `busy`, `ticks` and `samples` cover
    busy: int = 0
    ticks: int = 0
    samples: Samples = {}
    traced: int = 0  # batches that `lines` covers
    lines: list[LineSpan] = []
    reading: ReadingLog | None = None  # of those
    spans: list[Span] = []  # its first batches
    memory: MemoryLog | None = None
    stacks: list[Stack] = []
    places: list[Place] = []
    functions: list[LibraryFunction] = []
    sources: dict[str, list[str]] = {}


class Outcome(Struct, frozen=True):
    ending: Ending
    error: str | None = None  # its type, and the first line of its message
    where: str | None = None  # the user's innermost line in its traceback
    shortage: Shortage | None = None  # where the error was a lack of memory


class Recording(Struct, kw_only=True):
    truestep_run: int = FORMAT
    title: str
    versions: dict[str, str] = {}
    command: list[str] = []  # the script and its arguments, with secrets masked
    folder: str | None = None  # in which it was started
    finished: bool = False
    outcome: Outcome | None = None
    began: int = 0
    seconds: float = 0.0
    own_time: int = 0  # that truestep took outside steps: to set up, to open and close windows, and to save
    cores: int = 1
    sampled: bool = True
    windowed: bool = True  # False with `--no-windows`
    device_name: str | None = None
    loops: list[LoopRecord] = []
    outside: Samples = {}
    stacks: list[Stack] = []
    places: list[Place] = []
    functions: list[LibraryFunction] = []
    sources: dict[str, list[str]] = {}
    warnings: list[str] = []
