"""The finest lines, modules and operators that each hold a large part of a step."""

import re
from collections.abc import Iterator, Sequence
from operator import methodcaller
from typing import Literal, NamedTuple

from truestep.analysis import names
from truestep.analysis.arithmetic.counting import is_plain_or_solver
from truestep.analysis.arithmetic.peaks import rate_of
from truestep.analysis.ledger import BACKWARD
from truestep.analysis.profile import LoopProfile
from truestep.analysis.sums import grouped
from truestep.analysis.views.modules import Holder
from truestep.analysis.views.portions import Portion
from truestep.trace.timeline import CLIPPING, FETCHING, LOSS, OPTIMIZER, Frame

# Of the device's peak rate, or of its bandwidth. Layers of usual sizes reach this much.
_NEAR_RATE, _NEAR_BANDWIDTH = 0.25, 0.5
_NOTICEABLE = 0.1  # of a part: leaving out less hardly changes its figure
_NEARLY_ALL = 0.8  # of a line: a library with more stands for it
_PACKAGE = re.compile(r"torch\.distributions|(?!torch\.)\w+")  # modules and operators tell the rest of torch
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")

# block: a module with all that it holds. call: a line with the user's functions that it calls.
# library: every line that does little but call it.
TimeHolderKind = Literal["operator", "module", "type", "activity", "line", "block", "call", "library"]


class TimeHolder(NamedTuple):
    kind: TimeHolderKind
    name: str = ""
    frames: tuple[Frame, ...] = ()  # for an operator, none stands for every line


class LargePart(NamedTuple):
    holding: TimeHolder
    portions: list[Portion]
    is_rest: bool  # it also holds some of an earlier one, which is left out
    has_products: bool  # that run near the device's rate, and are left out too


def finest(loop: LoopProfile, portions: Sequence[Portion], least_ms: float) -> Iterator[LargePart]:
    """No two share a portion. A parent follows only if enough is left of it."""
    others = besides_products(loop, portions)
    held, kept = _held(loop, others), set(map(id, others))
    products = _held(loop, [each for each in portions if id(each) not in kept])
    sizes = {key: len(own) for key, own in held.items()}
    while large := {key: ms for key, own in held.items() if (ms := total_of(own)) >= least_ms}:
        # A slow product is one story, however many layers share it, and so is any operator on one line.
        slow = [key for key in large if key.kind == "operator" and (key.frames or names.is_layer(key.name))]
        smallest = min(slow or large, key=lambda key: round(large[key] / least_ms, 6))
        has_products = total_of(products.get(smallest, ())) > _NOTICEABLE * large[smallest]
        yield LargePart(smallest, held[smallest], len(held[smallest]) < sizes[smallest], has_products)
        taken = set(map(id, held[smallest]))
        held = {key: [each for each in held[key] if id(each) not in taken] for key in large}


def besides_products(loop: LoopProfile, portions: Sequence[Portion]) -> list[Portion]:
    """Without products and convolutions, unless they are seen to run far below the device's rate."""
    by_calls = grouped((each.calls and (each.calls.op.name, each.calls.op.inputs), each) for each in portions)
    return [each for key, own in by_calls.items() for each in _besides_products(loop, own, bool(key))]


def _besides_products(loop: LoopProfile, portions: list[Portion], is_one_operator: bool) -> list[Portion]:
    if not is_one_operator:  # kernels that no operator launched may be products too
        return [each for each in portions if each.charge.basis == "host"]
    cost = loop.operators.among(portions)[0]
    if cost.arithmetic.complete and not cost.arithmetic.counted_flops:
        return portions
    if not cost.arithmetic.complete and is_plain_or_solver(operator_of(portions[0])):
        return portions
    rate = rate_of(cost.arithmetic, cost.true_ms, loop.peak)
    is_known = cost.arithmetic.complete and rate.of_peak is not None and not rate.above_bandwidth
    is_slow = is_known and (rate.of_peak or 0) < _NEAR_RATE and (rate.of_bandwidth or 0) < _NEAR_BANDWIDTH
    return portions if is_slow else []


def operator_of(portion: Portion) -> str:
    """In backward, the forward operator. Empty for Python."""
    return names.site_name(portion.calls.op.name) if portion.calls else ""


def total_of(portions: Sequence[Portion]) -> float:
    return sum(each.ms for each in portions)


def _held(loop: LoopProfile, portions: Sequence[Portion]) -> dict[TimeHolder, list[Portion]]:
    libraries, whole_steps = grouped(_libraries(loop)), _whole_steps(loop)
    return grouped(
        (holding, portion)
        for cost in loop.modules.among(portions)
        for portion in cost.portions
        for holding in (*_holdings(loop, cost.holder, portion), *libraries.get(portion.charge.site.stack, ()))
        if holding not in whole_steps and not (holding.kind == "library" and portion.charge.share == "input")
    )


def _libraries(loop: LoopProfile) -> Iterator[tuple[int, TimeHolder]]:
    """The stacks that do little but call one, each with its own."""
    for statement in loop.statements.all:
        if not statement.activity and (package := _PACKAGE.match(statement.entry)):
            name = package[0]
            if statement.share_in(methodcaller("startswith", f"{name}.")) > _NEARLY_ALL:
                yield from ((stack, TimeHolder("library", name)) for stack in statement.stacks)


def _whole_steps(loop: LoopProfile) -> set[TimeHolder]:
    """The calls that lead to a backward pass. That training takes much of a step is no news."""
    ways = {loop.stacks.frames(site.stack) for site in loop.ledger.clock if site.op == BACKWARD}
    return {TimeHolder("call", "", frames[:end]) for frames in ways for end in range(1, len(frames))}


def _holdings(loop: LoopProfile, holder: Holder, portion: Portion) -> Iterator[TimeHolder]:
    """Of two that hold the same, the earlier says more."""
    stack = loop.stacks.of(portion.charge.site.stack)
    is_input = portion.charge.share == "input"
    if (operator := operator_of(portion)) and not is_input:
        yield from dict.fromkeys(
            [TimeHolder("operator", operator, stack.frames[-1:]), TimeHolder("operator", operator)]
        )
    if holder.model is not None:
        yield TimeHolder("module", holder.name)
        yield from [TimeHolder("type", holder.type)] if holder.type else ()
        parts = holder.name.split(".")
        paths = [".".join(parts[:end]) for end in range(len(parts), 0, -1)]
        for path in dict.fromkeys([*paths, *(_NUMBER.sub("*", each) for each in paths)]):
            yield TimeHolder("block", path)
    if stack.frames:
        yield TimeHolder("line", FETCHING if is_input else stack.activity, stack.frames[-1:])
    if holder.name in (OPTIMIZER, CLIPPING, LOSS, FETCHING):
        yield TimeHolder("activity", holder.name)
    body = loop.body_frame(portion.charge.site.stack)
    if body and not is_input and not stack.activity:
        for end in range(len(stack.frames), stack.frames.index(body), -1):
            if stack.frames[end - 1] != loop.frame:
                yield TimeHolder("call", "", stack.frames[:end])
