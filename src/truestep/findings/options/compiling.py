"""Compiling what a step really calls: its models, their other methods, and functions such as a loss."""

import re
from collections.abc import Iterator, Mapping

from truestep.analysis.code.compilable import may_keep_tensors, whole_function
from truestep.analysis.profile import LoopProfile
from truestep.analysis.sums import grouped
from truestep.analysis.views.portions import Portion
from truestep.findings.fixes.models import can_compile_in_place, compile_models
from truestep.findings.model import Finding
from truestep.findings.phrases import cost
from truestep.findings.rules.settings.compiling import can_compile, would_join
from truestep.findings.rules.settings.offering import setting, total, touched_by
from truestep.trace.timeline import LOSS, Frame

# A model by its name, or a function by its heading.
_Unit = str | Frame

_NOTABLE = 0.2  # of the step: compiling takes long, and leaves much of what it touches
_WORTH_A_GRAPH = 0.05  # of the step, for one model or function: each is compiled on its own
_FEWEST_OPERATORS = 12  # with fewer, entering compiled code costs the host as much as calling them
_DISPATCH_MS = 0.015  # an operator on the CPU that takes less is mostly the cost of calling it
_MOST_ROUNDS = 50  # of a loop in it: the compiler writes every round out, and would take many minutes
_LAUNCH_BOUND = 0.15  # of the step in which the GPU waits for launches
_DRAWS = re.compile(r"aten::(normal|rand|uniform|exponential)")
_SAME_DRAWS, _GRAPHS = 'options={"fallback_random": True}', 'mode="reduce-overhead"'


def compile_options(loop: LoopProfile) -> Iterator[Finding]:
    if not can_compile(loop):
        return
    units = _units(loop)
    gaining = {unit: _gaining(loop, own) for unit, own in units.items() if not _unrolls(loop, own)}
    chosen = {unit: own for unit, own in gaining.items() if _share(loop, own) >= _WORTH_A_GRAPH}
    portions = [each for own in chosen.values() for each in own]
    if _share(loop, portions) < _NOTABLE:
        return
    why = f"Python and operators that a compiler can join take {cost(loop, total(touched_by(portions)))}."
    names = (each.calls.op.name for unit in chosen for each in units[unit] if each.calls)
    forms = [("compile", _SAME_DRAWS if any(map(_DRAWS.match, names)) else "")]
    if _share(loop, [p for p in portions if p.charge.basis == "host"]) >= _LAUNCH_BOUND and _may_replay(loop):
        forms.insert(0, ("cuda-graphs", _GRAPHS))
    models = [unit for unit in chosen if isinstance(unit, str)]
    functions = [unit for unit in chosen if isinstance(unit, Frame)]
    for name, arguments in forms:
        frame, fix = compile_models(loop, models, functions, arguments)
        yield setting(loop, name, touched_by(portions), why, fix, frame or next(iter(functions), None))


def _share(loop: LoopProfile, portions: list[Portion]) -> float:
    return sum(each.ms for each in portions) / loop.step_ms


def _units(loop: LoopProfile) -> Mapping[_Unit, list[Portion]]:
    """The step's portions, by the outermost thing around each that can be compiled whole."""
    outside = {each.stack for each in loop.portions.all if _is_beside_maths(loop, each)}
    barred = {line.function for stack in outside for line in loop.source_lines(stack)}
    units: dict[int, _Unit | None] = {}
    for stack in {each.stack for each in loop.portions.all} - outside:
        lines = loop.source_lines(stack)[loop.depth_in(stack) + 1 :]
        whole = next(filter(None, (whole_function(at) for at in lines if at.function not in barred)), None)
        model = loop.stacks.of(stack).model
        is_called = not whole or whole.function == "forward"
        units[stack] = model if model and is_called and can_compile_in_place(loop, [model]) else whole
    return grouped((unit, each) for each in loop.portions.all if (unit := units.get(each.stack)))


def _is_beside_maths(loop: LoopProfile, portion: Portion) -> bool:
    """Fetching, an update or the backward pass, which no function that is compiled should hold."""
    stack = loop.stacks.of(portion.stack)
    return portion.charge.share == "input" or (
        bool(stack.called) and stack.called != LOSS and not stack.model
    )


def _gaining(loop: LoopProfile, own: list[Portion]) -> list[Portion]:
    """Where it makes many calls, the host's time for them counts as well."""
    operators = {each.calls for each in own if each.calls and not each.charge.backward}
    is_long = len(operators) >= _FEWEST_OPERATORS
    if not loop.on_device:  # there its max pooling is no quicker than torch's, and in backward slower
        own = [each for each in own if "max_pool" not in (each.charge.site.op or "")]
    return [each for each in own if would_join(loop, each) or (is_long and _is_calling(loop, each))]


def _is_calling(loop: LoopProfile, portion: Portion) -> bool:
    if (calls := portion.calls) and not loop.on_device:
        return portion.ms < _DISPATCH_MS * calls.count * calls.weight
    return portion.charge.share == "host"


def _unrolls(loop: LoopProfile, own: list[Portion]) -> bool:
    counts = [each.calls.count for each in own if each.calls and not each.charge.backward]
    return bool(counts) and max(counts) > _MOST_ROUNDS * min(counts)


def _may_replay(loop: LoopProfile) -> bool:
    """A graph is recorded for each shape, and a call overwrites the results of the last."""
    intake = loop.record.intake
    is_steady = bool(intake.steps) and not intake.varies and intake.passes == intake.steps
    return loop.on_device and is_steady and not may_keep_tensors(loop.source)
