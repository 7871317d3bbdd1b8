"""The report: a run's profiles with their findings. The terminal, the page and the JSON only draw it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from truestep.analysis.budget import Budget
from truestep.analysis.profile import Device, LoopProfile, RunProfile
from truestep.analysis.views.costs import Cause
from truestep.collecting import seldom_collecting
from truestep.findings.coverage import Coverage, coverage_of
from truestep.findings.engine import find, with_post_mortem
from truestep.findings.memory import OUT_OF_MEMORY
from truestep.findings.model import Finding


@dataclass(repr=False)
class Report:
    title: str  # the script or the trace
    device: Device | None
    loops: Sequence[LoopProfile]  # costliest first
    findings: Sequence[Finding] = ()  # largest gain first, unknown gains last
    warnings: Sequence[str] = ()
    # Sampled time outside every loop, for the whole run: imports, set-up, work between epochs.
    outside: Sequence[Cause] = ()
    sources: Mapping[str, Sequence[str]] = field(default_factory=dict)  # the lines of the user's files
    coverage: Mapping[LoopProfile, Coverage] = field(default_factory=dict)
    budget: Budget = field(default_factory=Budget)

    def seconds_saved(self, finding: Finding) -> float:
        """Of the whole run. `saves` is a share of the finding's own loop."""
        if not finding.saves:
            return 0.0
        loop = self.loops[finding.loop]
        with_pauses = 1 + finding.between_ms / loop.step_ms if finding.between_ms else 1
        return finding.saves * (loop.throughput.seconds or 0.0) * with_pauses

    @cached_property
    def order(self) -> list[int]:
        """The findings' indexes as people see them: a post-mortem, and then by the seconds saved."""
        keys = [(each.id != OUT_OF_MEMORY, -self.seconds_saved(each)) for each in self.findings]
        return sorted(range(len(keys)), key=keys.__getitem__)

    def number_of(self, index: int) -> int:
        """What the terminal and the page call a finding."""
        return self.order.index(index) + 1


@seldom_collecting()
def report_on(run: RunProfile) -> Report:
    findings, failures = find(run.loops)
    coverage = {loop: coverage_of(loop, bool(own)) for loop, own in zip(run.loops, failures, strict=True)}
    warnings = [*run.warnings, *run.doubts, *dict.fromkeys(each for own in failures for each in own)]
    findings = with_post_mortem(run, findings, warnings)
    return Report(
        run.title, run.device, run.loops, findings, warnings, run.outside, run.sources, coverage, run.budget
    )
