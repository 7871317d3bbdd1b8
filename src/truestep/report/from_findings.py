"""The findings of a report, in order."""

from collections.abc import Sequence

from truestep.findings.coverage import coverage_of
from truestep.findings.evidence import Evidence
from truestep.findings.ranking import judge
from truestep.report.model import Coverage, Finding, Report


def add_findings(report: Report, loops: Sequence[Evidence]) -> Report:
    """With each loop's coverage, and a warning for each rule that failed. `loops` match the report's."""
    report.findings = _findings(loops)
    for loop, evidence in zip(report.loops, loops, strict=True):
        loop.coverage = Coverage(*coverage_of(evidence))
    report.warnings += dict.fromkeys(failure for evidence in loops for failure in evidence.failures)
    return report


def _findings(loops: Sequence[Evidence]) -> list[Finding]:
    """Largest gain first, unknown gains last."""
    for evidence in loops:
        evidence.costliest = evidence is loops[0]
        evidence.others = [other for other in loops if other is not evidence]
    judged = [(index, each) for index, evidence in enumerate(loops) for each in judge(evidence)]
    judged.sort(key=lambda pair: (pair[1].saves is None, -(pair[1].saves or 0.0), pair[0]))
    numbers = {each: number for number, (_, each) in enumerate(judged)}
    return [
        Finding(
            id=each.proposal.id,
            where=each.proposal.frame.where if each.proposal.frame else None,
            loop=index,
            saves=each.saves,
            why=each.proposal.why,
            fix=each.proposal.fix,
            changes_results=each.proposal.changes_results,
            overlaps=sorted(numbers[other] for other in each.overlaps),
            explains=each.proposal.explains,
            at_most=each.proposal.at_most and bool(each.saves),
        )
        for index, each in judged
    ]
