"""The findings of a report, in order."""

from collections.abc import Sequence

from truestep.findings.evidence import Evidence
from truestep.findings.ranking import judge
from truestep.report.model import Finding


def findings_of(loops: Sequence[Evidence]) -> list[Finding]:
    """Largest gain first, unknown gains last. `loops` has the costliest first.

    A rule that fails adds to the warnings of its loop's ledger, so read those afterwards.
    """
    for evidence in loops[1:]:
        evidence.costliest = False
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
        )
        for index, each in judged
    ]
