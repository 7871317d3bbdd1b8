"""Why a verdict is what it is, in words."""

import math

from truestep.capture.results.seen import END, Look, Seen
from truestep.tune.checks.gaps import Distance

_SUBJECTS = {
    "batch": "the batches differ",
    "output": "the model's outputs differ",
    "loss": "the loss differs",
    "gradient": "the gradients differ",
    "update": "the weights' updates differ",
    "read": "a number that the script reads differs",
}


def step_of(look: Look, seen: Seen) -> int:
    """Counted from one: updates, or in a script that makes none, the calls of its model."""
    if look.kind == "batch":
        return look.turn + 1
    if seen.updates:
        return seen.updates if look.update == END else look.update + (look.kind != "state")
    calls = (count for (kind, _, _), count in seen.counts.items() if kind == "output")
    return max(calls, default=1) if look.update == END else look.turn + 1


def too_far(gap: Distance, limit: float, seen: Seen) -> str:
    look = gap.look
    subject = _SUBJECTS.get(look.kind) or f"`{look.name.partition(':')[2]}` differs"
    when = f"{'after' if look.kind in ('state', 'variable') else 'in'} step {step_of(look, seen):,}"
    if math.isinf(gap.size):
        return f"{subject} {when}, where only one side is finite"
    rounding = "" if look.kind == "batch" else f", where rounding gives {_share(limit)} at most"
    return f"{subject} by {_share(gap.size)} {when}{rounding}"


def _share(part: float) -> str:
    """Two digits, however small it is."""
    return f"{float(f'{100 * part:.2g}'):.10f}".rstrip("0").rstrip(".") + "%"
