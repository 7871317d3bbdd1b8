"""The edits that a report gives reason to try, the likeliest gain first."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from truestep.capture.process.stretch import LoopName
from truestep.findings.model import Finding
from truestep.findings.options import options
from truestep.findings.options.doubts import doubted
from truestep.findings.trying import COMPILING, is_lower_precision, may_try
from truestep.report.model import Report

_GAINED = 0.3  # of what a setting touches, as a rule
_UNKNOWN = 0.15  # of the step: the gain of a fault with no prediction, which is a fault for being large
_LEAST_REACH = 0.03  # of all loops' time: no trial could show a gain in less


@dataclass(frozen=True)
class Candidate:
    finding: Finding
    loop: LoopName
    reach: float  # the share of all loops' time that it could take away
    likely: float  # and that it should

    @property
    def compiles(self) -> bool:
        return self.finding.id in COMPILING


def candidates(report: Report, lower_precision: bool) -> list[Candidate]:
    """Compiling comes last, since a profile cannot see into what is compiled."""
    found: dict[object, Candidate] = {}
    for each in sorted(_all(report), key=lambda each: (each.compiles, -each.likely)):
        is_allowed = may_try(each.finding) or (lower_precision and is_lower_precision(each.finding))
        if is_allowed and each.reach >= _LEAST_REACH:
            found.setdefault(tuple(each.finding.fix.edits), each)
    return list(found.values())


def _all(report: Report) -> Iterator[Candidate]:
    total = sum(loop.step_ms * loop.steps for loop in report.loops) or 1.0
    for index, loop in enumerate(report.loops):
        findings = [each for each in report.findings if each.loop == index]
        findings += [*doubted(findings)]
        # As with a rule, one that fails on some code must not cost the rest.
        with suppress(Exception):
            findings += options(loop)
        weight = loop.step_ms * loop.steps / total
        for each in findings:
            likely = each.saves or (_GAINED * each.touches if each.touches else _UNKNOWN)
            # A prediction may well be too low.
            reach = each.touches or min(2 * likely, 1.0)
            yield Candidate(each, LoopName.of(loop.record), weight * reach, weight * likely)
