"""A line that looks slow only because it waits for other lines' work on the device."""

from collections.abc import Iterator
from itertools import islice

from truestep.findings.detail.phrases import duration, with_code
from truestep.findings.detail.waiting import (
    Spot,
    Waiting,
    clock_and_true,
    main_causes,
    spot_of,
    subject,
    timer_code,
    total_at,
    transfers,
    waiting_by_spot,
)
from truestep.findings.evidence import Evidence
from truestep.findings.gains import if_on_record
from truestep.findings.proposal import Cut, Proposal
from truestep.findings.rules.avoidable_sync import avoidable_spots

_NOTABLE = 0.1
_MISLEADING = 1.5  # clock over true
_MOST = 2


def misplaced_wait(evidence: Evidence) -> Iterator[Proposal]:
    if evidence.ledger.busy_ms is not None:  # without device records, nobody knows what a line costs
        spots = waiting_by_spot(evidence, lambda kind: kind != "queue-full").items()
        yield from islice(filter(None, (_proposal(evidence, *pair) for pair in spots)), _MOST)


def _proposal(evidence: Evidence, spot: Spot, waiting: Waiting) -> Proposal | None:
    ledger, frame = evidence.ledger, evidence.frame(waiting.site.stack)
    causes = {site: ms for site, ms in waiting.causes.items() if spot_of(evidence, site) != spot}
    if not sum(causes.values()) >= _NOTABLE * ledger.step_ms > 0:
        return None
    if waiting.kind == "sync" and frame is None and ledger.steps == 1:
        return None  # it only brackets what was profiled
    clock, true = clock_and_true(evidence, spot)
    if clock < _MISLEADING * true:
        return None
    seen = any(spot_of(evidence, wait.site) == spot for window in evidence.windows for wait in window.waits)
    # A line that runs too seldom for any window may as well be working, while the device catches up.
    meanwhile = "It waits for" if seen else "No detailed window saw it, but meanwhile the GPU runs"
    why = (
        f"{subject(evidence, waiting.site)} shows {duration(clock)} but costs {duration(true)}. {meanwhile} "
        f"work queued before it: {main_causes(evidence, causes, frame)}."
    )
    if waiting.kind == "copy" and (copying := total_at(evidence, spot, ledger.copying.items())):
        why += f" The copy itself takes {duration(copying)}."
    cut = if_on_record(evidence, Cut())
    if cut is None or not seen or spot in transfers(evidence) or spot in avoidable_spots(evidence):
        advice = "The wait belongs to the queued work."
    elif waiting.kind == "copy":
        advice = "A faster copy, or data kept on the GPU, would only move that wait."
    else:
        advice = "This line needs no change: without it, the wait would only move."
    line, code = timer_code(evidence, causes)
    fix = with_code(f"{advice} A Timer shows the time of the work itself.", *code)
    return Proposal("misplaced-wait", frame, why, fix, cut, explains=True, goes_at=[line])
