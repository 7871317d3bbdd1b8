"""Running the rules on a loop, and keeping what is worth saying."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import combinations

from truestep.findings.evidence import Evidence
from truestep.findings.fix_code import finished
from truestep.findings.gains import Gains
from truestep.findings.proposal import WORTH, Proposal
from truestep.findings.rules import RULES
from truestep.trace.timeline import Frame

# Two changes compete if together they gain this much less than their sum.
_OVERLAP = 0.01
_BLIND = " With no detailed window, this time may be a wait for the GPU, or hidden by its work."


@dataclass(eq=False)
class Judged:
    proposal: Proposal
    saves: float | None
    overlaps: "list[Judged]" = field(default_factory=list)


def judge(evidence: Evidence) -> list[Judged]:
    """A rule that fails leaves a warning in the evidence's `failures`."""
    kept: list[Judged] = []
    if not evidence.ledger.step_ms > 0:
        return kept
    gains = Gains(evidence)
    evidence.named.clear()
    for rule in RULES:
        with _surviving(evidence, f"The check for {rule.__name__.replace('_', ' ')}"):
            for proposal in rule(evidence):
                new = Judged(proposal, _saves(evidence, gains, proposal))
                proposal.fix = finished(evidence, proposal)
                if proposal.explains:
                    kept.append(new)
                elif (new.saves is None or new.saves >= proposal.least) and not _repeats(gains, new, kept):
                    kept.append(new)
                    evidence.named.update(_lines(proposal))
    for each in kept:
        if each.proposal.gain_unknown or evidence.blind:
            each.saves = None
        each.proposal.why += _BLIND * evidence.blind
    with _surviving(evidence, "The check for overlapping gains"):
        for first, second in combinations(kept, 2):
            if _shared(gains, first, second) > _OVERLAP:
                first.overlaps.append(second)
                second.overlaps.append(first)
    return kept


@contextmanager
def _surviving(evidence: Evidence, subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # rules read code of every kind, and the report matters more than any one
        evidence.failures.append(
            f"{subject} failed ({type(error).__name__}: {error}), so the findings may be incomplete."
        )


def _saves(evidence: Evidence, gains: Gains, proposal: Proposal) -> float | None:
    if proposal.cut is None or evidence.ledger.incomplete:
        return None
    step_ms = evidence.ledger.step_ms
    return (max(round(gains.of(proposal.cut), 9), 0.0) * step_ms + proposal.between_ms) / (
        step_ms + proposal.between_ms
    )


def _lines(proposal: Proposal) -> frozenset[Frame]:
    return proposal.covers | {proposal.frame} if proposal.frame else proposal.covers


def _shared(gains: Gains, first: Judged, second: Judged) -> float:
    """The share of the step that both count as their gain."""
    one, other = first.proposal, second.proposal
    if not (first.saves and second.saves and one.cut and other.cut) or one.between_ms or other.between_ms:
        return 0.0
    return first.saves + second.saves - gains.of(one.cut, other.cut)


def _repeats(gains: Gains, new: Judged, kept: list[Judged]) -> bool:
    """Whether an earlier, more specific finding already gives this time on this line."""
    if not new.saves or new.proposal.frame is None or new.proposal.alternative:
        return False
    same_line = (each for each in kept if each.proposal.frame == new.proposal.frame)
    return any(new.saves - _shared(gains, each, new) < WORTH for each in same_line)
