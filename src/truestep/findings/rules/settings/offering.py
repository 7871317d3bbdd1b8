"""What all settings share: the share of the step that they touch, and where they are placed."""

from collections.abc import Iterable, Sequence

from truestep.analysis.ledger import Site
from truestep.analysis.profile import LoopProfile
from truestep.analysis.sums import largest, summed
from truestep.analysis.views.portions import Portion
from truestep.findings import places
from truestep.findings.model import Finding, Fix
from truestep.findings.phrases import cost
from truestep.trace.timeline import Frame

# Parts of a step, in milliseconds.
Touched = Sequence[tuple[Site, float]]

# Of the step. A setting only shortens what it touches, so with less it would seldom gain 5%.
MUCH = 0.15


def touched_by(portions: Iterable[Portion]) -> Touched:
    return [(each.charge.site, each.ms) for each in portions]


def total(touched: Touched) -> float:
    return sum(ms for _, ms in touched)


def setting(
    loop: LoopProfile,
    name: str,
    touched: Touched,
    why: str,
    fix: Fix,
    frame: Frame | None = None,
    changes_results: bool = False,
) -> Finding:
    """With no `frame` to change, it is placed on the costliest line that it touches."""
    site = largest(summed(touched))
    return Finding(
        name,
        frame or loop.stacks.frame(site.stack),
        why,
        fix,
        changes_results=changes_results,
        kind="setting",
        place=places.costliest(loop, site.op),
        touches=min(total(touched) / loop.step_ms, 1.0),
    )


def process_setting(loop: LoopProfile, name: str, share: float, why: str, fix: Fix) -> Finding:
    """One that no line of the step stands for. `why` has a gap for the cost of that share."""
    why = why.format(cost(loop, (share := min(share, 1.0)) * loop.step_ms))
    return Finding(name, loop.frame, why, fix, kind="setting", touches=share)
