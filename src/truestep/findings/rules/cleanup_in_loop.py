"""`gc.collect()` and `empty_cache()` in the loop, or between its epochs."""

from collections import defaultdict
from collections.abc import Iterator

from truestep.analysis.code.reporting import bare_calls
from truestep.analysis.ledger import Charge
from truestep.analysis.profile import LoopProfile
from truestep.analysis.replay.replay import Change
from truestep.analysis.sums import summed
from truestep.analysis.views.pauses import pauses_of
from truestep.analysis.views.statements import Statement, frames_of, stacks_of
from truestep.findings import places
from truestep.findings.fixes.cleaning import collecting_less, never_emptying
from truestep.findings.fixes.editing import or_trial
from truestep.findings.model import Explained, Finding, Fix
from truestep.findings.phrases import cost, line_name
from truestep.text import duration, listed

_COLLECTING = "`gc.collect()` walks every Python object in the process"
_EMPTYING = (
    "`empty_cache()` waits for the device and gives its memory back, to be allocated again straight after"
)
_NEEDLESS = "A tensor is freed when its last reference goes, and the allocator reuses its memory."
_EMPTIERS = {"torch.cuda.empty_cache", "torch.accelerator.empty_cache"}
_NOTABLE = 0.1  # of the step: the profiler slows the driver's calls, and can make up less


def cleanup_in_loop(loop: LoopProfile, _: Explained) -> Iterator[Finding]:
    if not loop.whole_run:
        yield from _from_calls(loop)
        return
    if statements := [statement for statement in loop.statements.all if _cause(loop, statement)]:
        yield _finding(loop, statements)


def cleanup_between_epochs(loop: LoopProfile, explained: Explained) -> Iterator[Finding]:
    for pause in pauses_of(loop):
        if explained.isdisjoint(pause.statement.lines) and (cause := _cause(loop, pause.statement)):
            why = f"{cause}. Between epochs that takes {duration(pause.each_ms)} each time."
            frame, fix = pause.statement.frame, _fix(loop, [pause.statement])
            yield Finding("cleanup-in-loop", frame, why, fix, Change(), between_ms=pause.step_ms)


def _cause(loop: LoopProfile, statement: Statement) -> str | None:
    names = bare_calls(statement.line)
    if not names <= {"gc.collect", *_EMPTIERS}:
        return None
    if names & _EMPTIERS and loop.on_device:
        return _EMPTYING
    # With Python's own collector off, nothing else frees cycles.
    return _COLLECTING if "gc.collect" in names and not loop.source.ever_calls("gc.disable") else None


def _finding(loop: LoopProfile, statements: list[Statement]) -> Finding:
    stacks = stacks_of(statements)
    causes = dict.fromkeys(str(_cause(loop, statement)) for statement in statements)
    allocating = _allocating(loop) if _EMPTYING in causes else {}

    def factor(charge: Charge) -> float:
        if charge.site.stack in stacks:
            return 0.0
        return 1 - allocating.get(charge.at, 0.0) if charge.basis == "host" else 1.0

    why = f"{', and '.join(causes)}. That holds the loop up for {cost(loop, sum(s.ms for s in statements))}."
    # What no window saw cannot be replayed.
    change = Change(factor, lambda wait: wait.site.stack in stacks, stalls=not statements[0].visits)
    return Finding(
        "cleanup-in-loop",
        statements[0].frame,
        why,
        _fix(loop, statements),
        change,
        covers=frames_of(statements),
    )


def _allocating(loop: LoopProfile) -> dict[int, float]:
    """The share of each stack's time that goes to getting memory from the driver."""
    shares: dict[int, float] = defaultdict(float)
    for window in loop.windows[:1]:
        clock = summed(
            (site.stack, ms * 1e6 * window.ledger.steps) for site, ms in window.ledger.clock.items()
        )
        for each in window.calls:
            stack, call = each.owner.clock.stack, each.call
            if call.name.endswith("Malloc") and clock[stack] and window.in_measured.at(call.start):
                shares[stack] = min(shares[stack] + (call.end - call.start) / clock[stack], 1.0)
    return shares


def _fix(loop: LoopProfile, statements: list[Statement]) -> Fix:
    lines = listed(line_name(statement.frame, statements[0].frame) for statement in statements)
    shown = Fix(f"Take out the call on {lines}. {_NEEDLESS} If memory then grows, make it far less often.")
    if emptying := [each.line for each in statements if _cause(loop, each) == _EMPTYING]:
        return or_trial(shown, never_emptying(emptying))
    return or_trial(shown, collecting_less(loop))


def _from_calls(loop: LoopProfile) -> Iterator[Finding]:
    """In a trace it shows as memory given back outside any operator, in every step."""
    for window in loop.windows:
        frees = [each.call for each in window.calls if each.role == "free" and each.own and not each.operator]
        steps = window.measured
        if len(steps) < 2 or not all(any(s.start <= call.start < s.end for call in frees) for s in steps):
            return
        calls = frees + [each.call for each in window.calls if each.call.name.endswith("Malloc")]
        ms = sum(window.in_measured.overlap(call.start, call.end) for call in calls) / 1e6 / len(steps)
        if ms > _NOTABLE * loop.step_ms:
            why = (
                "Every step gives device memory back to the driver outside any operator, as `empty_cache()` "
                f"does. Freeing and allocating take {cost(loop, ms)}, waits for the device included."
            )
            fix = Fix(f"If the loop calls `empty_cache()`, take that out. {_NEEDLESS}")
            freeing = (each for each in window.calls if each.role == "free" and not each.operator)
            place = places.busiest(loop, ((each.stack, 1) for each in freeing))
            yield Finding("cleanup-in-loop", None, why, fix, place=place)
