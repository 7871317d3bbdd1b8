"""Stand-ins whose figures a test gives directly. In the product they are worked out from a recording."""

from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace

from truestep.analysis.arithmetic.amounts import UNCOUNTED, Arithmetic
from truestep.analysis.views.parts import Part
from truestep.analysis.views.progress import Throughput
from truestep.findings import model
from truestep.trace.saved.recording import LoopRecord
from truestep.trace.timeline import frame_at


@dataclass(eq=False)
class Loop:
    """What the renderers and `compare` read of a `LoopProfile`."""

    where: str | None
    steps: int
    warmup_steps: int
    startup_ms: float
    step_ms: float
    device_busy: float | None
    verdict: str
    share: dict
    sites: list
    kind: str | None = None
    last_line: int | None = None
    lines: list = field(default_factory=list)
    input: list = field(default_factory=list)
    fetch_ms: float | None = None
    window_slowdown: float | None = None
    series: object = None
    rank: int | None = None
    ranks: tuple = ()
    windows: tuple = ()
    module_spans: dict = field(default_factory=dict)
    training_loops: tuple = ()
    whole_run: bool = True
    turn: int = 0
    loaders: list = field(default_factory=list)
    counted_by: str = "loader"
    peak: object = None
    memory: object = None
    worker_memory: tuple = ()
    arithmetic: Arithmetic = UNCOUNTED
    # Nothing is known of what is inside its lines.
    modules = SimpleNamespace(
        all=[], others=[], by_type=[], tree=[], within=lambda *sites: [], types_of=lambda costs: []
    )
    operators = SimpleNamespace(of=lambda sites: [], all=[])
    functions = SimpleNamespace(of=lambda site: [], tree=lambda site: [])

    def sites_under(self, where):
        return []

    @property
    def role(self):
        return self.kind

    @property
    def throughput(self):
        return Throughput(self.step_ms * self.steps / 1000)

    @property
    def flame(self):
        return Part("loop", self.where or "step", self.step_ms)

    @cached_property
    def record(self):
        return LoopRecord(
            frame=frame_at(self.where),
            last_line=self.last_line,
            counted_by=self.counted_by,
            loaders=self.loaders,
        )


def finding(id, where, loop, saves, why, fix, **others):
    fix = model.Fix(fix) if isinstance(fix, str) else fix
    return model.Finding(id, frame_at(where), why, fix, loop=loop, saves=saves, **others)
