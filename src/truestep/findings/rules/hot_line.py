"""Side work, and input made by hand, that takes a real share of the step."""

from collections.abc import Iterator
from functools import partial

from truestep.analysis.code.reporting import can_run_less_often
from truestep.analysis.profile import LoopProfile
from truestep.analysis.replay.replay import Change
from truestep.analysis.sums import grouped, largest
from truestep.analysis.views.maths import call_of
from truestep.analysis.views.purposes import errand_of, is_needed
from truestep.analysis.views.statements import Statement, frames_of, leaving, main_of, stacks_of
from truestep.findings.fixes.cheaper import cheaper, is_closed
from truestep.findings.fixes.editing import or_trial
from truestep.findings.fixes.joins import joined_once
from truestep.findings.fixes.keeping import as_a_ring, copied_once
from truestep.findings.fixes.less_often import RARER, less_often
from truestep.findings.fixes.side_work import only_gathering
from truestep.findings.model import Explained, Finding
from truestep.findings.phrases import code_on, cost, library_name
from truestep.trace.saved.functions import GRAD_MODE, is_forward
from truestep.trace.timeline import Frame

# Every loop does a little besides its maths, and more of that with torch's operators than without. It also
# has to make its input. Random numbers are a model's inputs, made up or as noise.
_LEAST_SHARE = {"python": 0.10, "operators": 0.20, "input": 0.25, "random": 0.60}
_RANDOM = ("rand", "normal", "uniform", "bernoulli")
# On a tiny model, any line takes a share. One as quick as this many small operators is not at fault.
_LEAST_CALLS = 50
_MOVES = {"to", "cuda", "cpu", "item", "synchronize"}
_PYTHON = 0.75  # of a group's time: with less, its operators matter too
_NEARLY_ALL = 0.8  # of a group's time: lines with more stand for the whole group
_OFTEN = 8  # runs in a step: fewer may be calls from several places, and no inner loop

_Call = tuple[tuple[Frame, ...], str]


def hot_line(loop: LoopProfile, explained: Explained) -> Iterator[Finding]:
    if not can_tell(loop):
        return
    maths = [statement for statement in loop.statements.all if statement.is_maths]
    leading_to_maths = {call for stack in stacks_of(maths) for call in _calls(loop, stack)}

    def cause(each: Statement) -> object:
        """A helper function, or an inner loop, that holds no maths is one however many lines it has."""
        calls = _calls(loop, min(each.stacks)) if maths else []
        helper = next((call for call in calls if call not in leading_to_maths), None)
        return helper or each.inner_loop or each.open_block or each

    settled = explained - frames_of(each for each in loop.statements.all if _is_open(loop, each, explained))
    statements = [each for each in loop.statements.besides(settled) if _may_be_named(loop, each)]
    groups = list(grouped((cause(each), each) for each in statements).values())
    # What watches the model is one cause too, if that is worth a finding: several metrics, and their inputs.
    watching = [group for group in groups if all(_watches(loop, each) for each in group)]
    together = [each for each in statements if any(each in group for group in watching)]
    if any(_is_costly(loop, group) for group in watching) or _is_costly(loop, together, "operators"):
        groups = [together, *(group for group in groups if group not in watching)]
        yield _finding(loop, groups.pop(0))
    yield from (_finding(loop, group) for group in groups if _is_costly(loop, group))


def least_ms(loop: LoopProfile) -> float:
    """What takes less time is not worth naming, whatever its share."""
    return _LEAST_CALLS * loop.operations.floor / 1e6 if loop.operations else 0.0


def can_tell(loop: LoopProfile) -> bool:
    """With no undisturbed step there are no samples, which tell an optimizer's line from any other."""
    return bool(loop.timing.timed) and not loop.hides_device


def _may_be_named(loop: LoopProfile, statement: Statement) -> bool:
    # Without a window, a sample may be a line late unless it fell inside a library.
    is_placed = loop.windows or statement.share_in(_is_library) > 0.5
    return bool(is_placed) and not is_needed(loop, statement) and not _only_moves_or_waits(loop, statement)


def _is_open(loop: LoopProfile, statement: Statement, explained: Explained) -> bool:
    """Whether a library watches the model here, and what was found inside it is the lesser part of that."""
    inside = [
        each for each in explained.findings if not {each.frame, *each.covers}.isdisjoint(statement.lines)
    ]
    if not inside or not all(each.saves for each in inside) or statement.share_in(bool) < _NEARLY_ALL:
        return False
    saved = sum(each.saves or 0.0 for each in inside) * loop.step_ms
    return saved < statement.ms / 2 and not loop.on_device and _watches(loop, statement)


def _watches(loop: LoopProfile, statement: Statement) -> bool:
    errand = errand_of(loop, statement)
    is_side = errand is not None and errand.purpose == "side" and errand.follows_model
    return is_side and not can_run_less_often(loop, statement)


def _is_costly(loop: LoopProfile, group: list[Statement], kind: str = "") -> bool:
    if not (ms := sum(each.ms for each in group)):
        return False
    errand = errand_of(loop, group[0])
    if sum(map(_drawing_ms, group)) > ms / 2:
        kind = "random"
    elif errand and errand.purpose == "input":
        kind = "input"
    kind = kind or ("python" if sum(each.python_ms for each in group) > _PYTHON * ms else "operators")
    return ms >= max(_LEAST_SHARE[kind] * loop.step_ms, least_ms(loop))


def _is_library(entry: str) -> bool:
    return bool(entry) and not entry.startswith("torch.")


def _drawing_ms(statement: Statement) -> float:
    return sum(
        ms
        for name, ms in statement.operators.items()
        if name.startswith(_RANDOM) and name in statement.line.calls
    )


def _calls(loop: LoopProfile, stack: int) -> list[_Call]:
    """The user's functions that a stack is inside, outermost first."""
    frames = loop.stacks.frames(stack)
    return [call_of(frames[:end]) for end in range(2, len(frames) + 1)]


def _only_moves_or_waits(loop: LoopProfile, statement: Statement) -> bool:
    """Those are for the rules on transfers and waiting. The loop's own line also frees the last batch."""
    if statement.heads_step_loop and not statement.activity and not statement.entry:
        return True
    return loop.on_device and bool(statement.line.calls) and statement.line.calls <= _MOVES


def _functions_of(loop: LoopProfile, statement: Statement) -> list[str]:
    """The library functions that hold most of its time, outermost first."""
    sites = (site for site in loop.sites if any(each.stack in statement.stacks for each in site.members))
    parts = (part for site in sites for top in loop.functions.tree(site) for _, part in top.walk())
    return [part.name for part in parts if part.true_ms > statement.ms / 2]


def _inside(loop: LoopProfile, statement: Statement, functions: list[str]) -> str:
    """The library function or the operator in which it spends most of its time."""
    entry = statement.entry
    if statement.activity:
        return ""
    if is_closed(entry):
        return functions[-1] if functions else library_name(entry)
    if entry.startswith(GRAD_MODE):
        return next((name for name in statement.line.library_calls if "." in name), "")
    own = [each for each in functions if not each.startswith("torch.") and "._" not in each]
    if own and (is_forward(own[0]) or "." not in library_name(entry)):
        return own[0]
    if entry and library_name(entry) != "torch":
        return library_name(entry)
    is_work = statement.work_ms > statement.ms / 2 and statement.operators
    return largest(statement.operators) if is_work else ""


def _finding(loop: LoopProfile, group: list[Statement]) -> Finding:
    first, main, ms = group[0], main_of(group), sum(each.ms for each in group)
    errand, functions = errand_of(loop, first), _functions_of(loop, first)
    who = code_on([each.frame for each in main])
    if sum(each.ms for each in main) < _NEARLY_ALL * ms:
        who += ", with the lines that go with it," if errand else ", with the rest of its function or loop,"
    if first.activity:
        who = f"The trainer, with {first.activity},"
    inside = _inside(loop, first, functions)
    leading = "mostly" if first.ms > ms / 2 or not errand else "above all"
    why = f"{who} takes {cost(loop, ms)}{f', {leading} in `{inside}`' * bool(inside)}."
    if (runs := loop.statements.runs(first) or 0) >= _OFTEN:
        why += f" It runs {runs:,.0f} times a step."
    if _watches(loop, first) and loop.kind == "train":
        why += " It leads to no loss or update."
    found = partial(Finding, "hot-line", first.frame, why, covers=frames_of(group))
    rarer = [each for each in group if can_run_less_often(loop, each)]
    if sum(each.ms for each in rarer) > _NEARLY_ALL * ms and (fix := less_often(loop, first, loop.line)):
        return found(fix, Change(leaving(1 / RARER, rarer), stalls=not first.visits))
    closed = first.share_in(is_closed) > 0.5
    fix = joined_once(loop, first.line) or only_gathering(loop, first.line, functions)
    fix = fix or cheaper(first.line, inside if is_forward(inside) else first.entry, closed)
    fix = or_trial(fix, copied_once(loop, first.line) or as_a_ring(loop.source, first.line))
    change = Change(leaving(0.0, group), stalls=not first.visits)
    # A library's work that is not seen to watch the model or feed it may be the real work, as physics is.
    is_known = errand and (errand.follows_model or errand.purpose == "input" or first.activity)
    return found(fix, change, at_most=True, gain_unknown=closed and not is_known)
