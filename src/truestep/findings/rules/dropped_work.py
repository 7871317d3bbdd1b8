"""Layers whose results are then masked, cut away, or never read."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from statistics import fmean

from truestep.analysis.code.counters import fixed_numbers
from truestep.analysis.flow.actions import Action
from truestep.analysis.flow.graph import DataFlow
from truestep.analysis.flow.masked_rows import masked_rows
from truestep.analysis.flow.needs import Cause, NeededPart, Needs, is_costly, unread
from truestep.analysis.flow.padded import padded_inputs
from truestep.analysis.flow.sizes import on_fewer_rows
from truestep.analysis.profile import LoopProfile
from truestep.analysis.stacks import short_module
from truestep.analysis.sums import grouped, summed
from truestep.findings.fixes.selecting import select_first, unread_fix
from truestep.findings.model import Explained, Finding
from truestep.findings.phrases import cost, line_name
from truestep.trace.timeline import Frame

_ID = "dropped-work"
_MOST_USED = 0.35  # of a result: picking out more costs about what it saves
_LEAST_GAIN = 0.1  # the change is to the model's code, which few would make for less
_MOST_OF_IT = 0.75  # of the layers' time: a line that leads to this much stands for them all
_PAIR_COST = 30  # times that of an entry of a product: pairs are copied out, and multiplied one by one
_INPUT_COST = 20  # output channels: a convolution takes as long to go through its input
_HOW: dict[Cause, str] = {
    "picked": "{line} picks out only {part} of the result",
    "entries": "{line} picks out only {part} of the result",
    "diagonal": "{line} reads only the diagonal of the result",
    "ignored": "the loss on {line} ignores all but {part} of the positions",
    "masked": "the mask on {line} keeps only {part} of the rows",
    "channels": "{line} reads only {part} of its channels",
    "gated": "{line} keeps only {part} of the results, for the experts or branches that were chosen",
}


def dropped_work(loop: LoopProfile, _: Explained) -> Iterator[Finding]:
    if (flow := loop.flow) and flow.settled:
        yield from (*_unread(loop, flow), *_partly_used(loop, flow))


def _unread(loop: LoopProfile, flow: DataFlow) -> Iterator[Finding]:
    actions = unread(flow, loop.stacks)
    if layers := [each for each in actions if is_costly(each) and loop.stacks.of(each.stack).module]:
        why = (
            f"{_subject(loop, layers)} takes {cost(loop, flow.ms(actions, flow.settled))} for a result that "
            "nothing read in the recorded steps, before it was freed."
        )
        yield Finding(
            _ID,
            _frame(loop, layers),
            why,
            unread_fix(),
            loop.gains.if_on_record(flow.without(actions, flow.settled)),
            changes_results=any(_has_state(each) for each in actions),
            covers=loop.stacks.lines(each.site.stack for each in layers),
            least=_LEAST_GAIN,
        )


def _partly_used(loop: LoopProfile, flow: DataFlow) -> Iterator[Finding]:
    filled = min((each.mean / each.length for each in padded_inputs([flow.facts])), default=1.0)
    masked = masked_rows(flow, filled, fixed_numbers(loop))
    groups = [*_by_cause(Needs(flow, filled).of), *_by_cause(masked)]
    named: set[Action] = set()
    # A mask may also be seen as a gate or as a pick. The view that reaches more layers stands.
    for needs in sorted(groups, key=lambda each: -sum(map(is_costly, each))):
        if (layers := list(filter(is_costly, needs))) and named.isdisjoint(layers):
            named.update(layers)
            yield _finding(loop, flow, needs, masked)


def _by_cause(needs: dict[Action, NeededPart]) -> Iterator[dict[Action, NeededPart]]:
    small = (pair for pair in needs.items() if _left(pair[1]) <= _MOST_USED)
    return map(
        dict, grouped(((need.cause, need.by.site.stack), (each, need)) for each, need in small).values()
    )


def _left(need: NeededPart) -> float:
    if need.cause == "channels" and (channels := need.by.arguments[0].shape[1:2]):
        return (need.part * channels[0] + _INPUT_COST) / (channels[0] + _INPUT_COST)
    return need.part * (_PAIR_COST if need.cause == "entries" else 1)


def _finding(
    loop: LoopProfile, flow: DataFlow, needs: dict[Action, NeededPart], masked: dict[Action, NeededPart]
) -> Finding:
    layers = list(filter(is_costly, needs))
    main, operations = needs[max(layers, key=lambda each: each.time)], flow.operations
    # What drops the rest also fills it with zeros for the backward pass.
    parts = {need.by: need.part for need in needs.values()} | {
        each: _left(need) for each, need in needs.items()
    }
    left = dict(pair for each, part in parts.items() for pair in on_fewer_rows(flow, operations, each, part))
    dropping = loop.stacks.frames(main.by.site.stack)
    frame = _frame(loop, layers, len(dropping))
    # A call that mixes no rows can be given fewer as it is.
    inside = (each for each in flow.settled if frame in loop.stacks.frames(each.site.stack))
    is_whole = main.cause == "masked" and all(a in masked for a in inside if is_costly(a) and not a.backward)
    if not (is_whole or main.cause == "gated"):
        frame = _frame(loop, layers)
    line = line_name(dropping[-1], frame) if dropping and dropping[-1] != frame else "this line"
    part = fmean(needs[each].part for each in layers)
    how = _HOW[main.cause].format(line=line, part=f"{part:.0%}" if round(100 * part) else "a few elements")
    return Finding(
        _ID,
        frame,
        f"{_subject(loop, layers)} takes {cost(loop, flow.ms(left, flow.settled))}, but {how}.",
        select_first(main, loop.source.at(frame), loop.source.at(dropping[-1] if dropping else None)),
        loop.gains.if_on_record(flow.change(left, flow.settled)),
        changes_results=any("dropout" in each.name and each.gives for each in needs),  # other random draws
        covers=loop.stacks.lines(each.site.stack for each in layers),
        least=_LEAST_GAIN,
    )


def _has_state(action: Action) -> bool:
    return any(content.weight for content in action.gives)


def _subject(loop: LoopProfile, layers: list[Action]) -> str:
    """A module that holds them all, or else the first and the last to run."""
    name, in_order = loop.stacks.module_with_most, sorted(layers, key=lambda each: each.index)
    own = list(dict.fromkeys(filter(None, (name({each.stack: 1}) for each in in_order))))
    module = name(summed((each.stack, each.time) for each in layers)) or ""
    holds_all = all(fnmatchcase(f"{each}.", f"{module}.*") for each in own)
    if own[1:] and (module.endswith("*") or not holds_all):
        return f"The work from `{short_module(own[0])}` to `{short_module(own[-1])}`"
    return f"The module `{short_module(module)}`" if module else "This product"


def _frame(loop: LoopProfile, layers: list[Action], deepest: int | None = None) -> Frame | None:
    """The innermost line from which most of their time is reached."""
    stacks = ((loop.stacks.frames(each.site.stack)[:deepest], each.time or 1) for each in layers)
    times = summed((frames[: at + 1], time) for frames, time in stacks for at in range(len(frames)))
    most = _MOST_OF_IT * sum(each.time or 1 for each in layers)
    best = max(times, key=lambda frames: (min(times[frames], most), len(frames)), default=None)
    return best[-1] if best else None
