"""Which edits `truestep tune` may try."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from truestep.analysis.profile import LoopProfile
from truestep.findings.model import Finding
from truestep.findings.options import options
from truestep.findings.options.doubts import doubted

_COMPILING = ("compile", "cuda-graphs")
_LOWER_PRECISION = ("mixed-precision", "tf32", "float64")
_HYPERPARAMETERS = ("evaluation-batch", "small-batch")
_GAINED = 0.3  # of what a setting touches, as a rule
_UNKNOWN = 0.15  # of the step: the gain of a fault with no prediction, which is a fault for being large
_LEAST_REACH = 0.03  # of all loops' time: no trial could show a gain in less


class Candidate(NamedTuple):
    finding: Finding
    loop: LoopProfile
    reach: float  # the share of all loops' time that it could take away
    likely: float  # and that it should

    @property
    def compiles(self) -> bool:
        return self.finding.id in _COMPILING


def candidates(
    loops: Sequence[LoopProfile], findings: Sequence[Finding], lower_precision: bool
) -> list[Candidate]:
    """The likeliest gain first. Compiling comes last, since a profile cannot see into what is compiled."""
    found: dict[object, Candidate] = {}
    for each in sorted(
        _all(loops, findings, lower_precision), key=lambda each: (each.compiles, -each.likely)
    ):
        found.setdefault(tuple(each.finding.fix.edits), each)
    return list(found.values())


def has_candidates(loops: Sequence[LoopProfile], findings: Sequence[Finding]) -> bool:
    return any(_all(loops, findings, lower_precision=False))


def may_try(finding: Finding) -> bool:
    is_harmless = not finding.changes_results and finding.id not in _HYPERPARAMETERS
    return bool(finding.fix.edits) and is_harmless and not finding.memory


def is_lower_precision(finding: Finding) -> bool:
    """Whether it may be tried with `--lower-precision`."""
    return bool(finding.fix.edits) and finding.id in _LOWER_PRECISION


def _all(
    loops: Sequence[LoopProfile], findings: Sequence[Finding], lower_precision: bool
) -> Iterator[Candidate]:
    """Those of the findings come first, since the options take time to write."""
    total = sum(loop.step_ms * loop.steps for loop in loops)
    for index, loop in enumerate(loops):
        if (weight := loop.step_ms * loop.steps / (total or 1)) < _LEAST_REACH:
            continue
        own = [each for each in findings if each.loop == index]
        for each in chain(own, doubted(own), options(loop)):
            likely = each.saves or (_GAINED * each.touches if each.touches else _UNKNOWN)
            reach = each.touches or min(2 * likely, 1.0)  # a prediction may well be too low
            is_allowed = may_try(each) or (lower_precision and is_lower_precision(each))
            if is_allowed and weight * reach >= _LEAST_REACH:
                yield Candidate(each, loop, weight * reach, weight * likely)
