"""A script whose runs take no time: each word in it is a cost, and an edit takes a word away."""

import io
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

from truestep.analysis.profile import LoopProfile
from truestep.analysis.stacks import Stacks
from truestep.capture.process.trial_limits import LoopName, Stop
from truestep.findings.model import Edit, Finding, Fix
from truestep.report.model import Report
from truestep.trace.saved.recording import LoopRecord
from truestep.trace.timeline import Frame
from truestep.tune.interrupts import Interrupts
from truestep.tune.model import OutOfTime, RunFailed, Verdict
from truestep.tune.progress import TuneProgress
from truestep.tune.runs import Survey
from truestep.tune.workload import LoopTime, Workload

LOOP = LoopName("train.py", "<module>", "train")
START_UP, SEEN, END = 3.0, 2000, 10**9  # seconds, the steps of a profile, and what follows the loop


@dataclass
class Cost:
    name: str
    ms: float  # that its edit really saves
    predicted: float = 0.3
    after: str | None = None  # a profile shows it only once this other one is gone
    verdict: Verdict = field(default_factory=lambda: Verdict("rounding", steps=20))
    crashes_at: int | None = None  # the step
    compiling: float = 0.0
    changes_results: bool = False


class SimulatedRuns:
    def __init__(self, costs, done=1.0, budget=600.0):
        """A profile sees the share `done` of the run."""
        Path("train.py").write_text("".join(f"{cost.name}()\n" for cost in costs))
        self.costs, self.done, self.deadline, self.clock = costs, done, budget, 0.0
        self.shown, self.interrupts = io.StringIO(), Interrupts()
        self.progress = TuneProgress(self.shown, budget)
        self.before_run = lambda version: 1.0  # gives a factor on its time, or raises
        self.is_final = self.cannot_be_cut = False
        self.progress.on_final = lambda: setattr(self, "is_final", True)

    @property
    def seconds_left(self):
        return self.deadline - self.clock

    def new_folder(self):
        return Path()

    def lines(self, version):
        return next(iter(version.files.values()), Path("train.py").read_bytes()).decode().splitlines()

    def cured(self, version):
        return [cost for cost in self.costs if f"{cost.name}()" not in self.lines(version)]

    def timed(self, version, stop, patience=0):
        steps, cured = stop.steps if stop else SEEN, self.cured(version)
        ms = 10 + sum(cost.ms for cost in self.costs if cost not in cured)
        seconds, compiling = self.before_run(version) * ms * steps / 1000, sum(c.compiling for c in cured)
        self.clock += (whole := START_UP + compiling + seconds)
        if self.clock > self.deadline:
            self.clock = self.deadline
            raise OutOfTime
        if any(cost.crashes_at is not None and cost.crashes_at <= steps for cost in cured):
            raise RunFailed("crashed at train.py:1 (ValueError: no)", version, "Traceback")
        loop = LoopTime(steps, seconds, 1, START_UP, START_UP + seconds)
        return Workload({LOOP: loop}, 0.0, compiling, whole)

    def hurried(self, version, look, patience):
        if self.cannot_be_cut or any(cost.crashes_at == END for cost in self.cured(version)):
            raise RunFailed("crashed at train.py:9 (KeyError: 'weight')", version)
        return True

    def survey(self, version, stop, look, patience):
        workload, lines, cured = self.timed(version, None), self.lines(version), self.cured(version)
        record = LoopRecord(frame=Frame("train.py", 1, "<module>"), counted_by="loader", kind="train")
        ledger = SimpleNamespace(steps=SEEN, step_ms=workload.loops[LOOP].step_ms)
        loop = LoopProfile(ledger=ledger, stacks=Stacks([]), record=record, kind="train")
        shown = (c for c in self.costs if c not in cured and c.after in (None, *(e.name for e in cured)))
        findings = [_finding(cost, lines.index(f"{cost.name}()") + 1) for cost in shown]
        report = Report("train.py", None, [loop], findings, sources={"train.py": lines})
        report.order = list(range(len(findings)))
        return Survey(report, workload, None if self.done == 1 else Stop(LOOP, SEEN), self.done)

    def verdict(self, edited, own, _lower_precision):
        new = (cost for cost in self.cured(edited.version) if cost not in self.cured(own.version))
        return min((cost.verdict for cost in new), key=lambda verdict: verdict.passes)


def _finding(cost, line):
    new = f"import truestep\nquick_{cost.name}()"
    fix = Fix(f"Mend {cost.name}.", [Edit("train.py", line, f"{cost.name}()", new, new)])
    frame = Frame("train.py", line, "<module>")
    return Finding(cost.name, frame, "", fix, saves=cost.predicted, changes_results=cost.changes_results)
