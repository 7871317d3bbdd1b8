"""Batches that are mostly padding: to a length far beyond their longest row, or to one row far longer."""

from collections.abc import Iterator

from truestep.analysis.code.padding import Pad, pads_in
from truestep.analysis.flow.actions import Action, upstream
from truestep.analysis.flow.graph import DataFlow
from truestep.analysis.flow.lengths import Lengths
from truestep.analysis.flow.masking import Masking
from truestep.analysis.flow.padded import Padded, padded_inputs
from truestep.analysis.flow.sizes import on_fewer_rows, results_of
from truestep.analysis.profile import LoopProfile
from truestep.analysis.sums import grouped
from truestep.findings.fixes.editing import or_trial
from truestep.findings.fixes.trimming import by_length, to_longest, trimmed_at_call
from truestep.findings.model import Explained, Finding
from truestep.findings.phrases import cost
from truestep.trace.timeline import Frame

# A fixed length is too long where the longest row fills no more than this, and leaves more positions than
# rounding up to a multiple of 8 or 16 would.
_MOST_FILLED, _LEAST_SPARE = 0.7, 16
# Rows whose lengths are spread evenly fill over half of a batch, and few would trouble to group those.
_MOST_MEAN = 0.4
_GROUPED = 1.15  # times their mean length, to which rows that are sorted by length are still padded
_LEAST_GAIN = 0.1  # a few batches give the lengths only roughly
_PADDING = ("aten::pad", "aten::constant_pad_nd", "aten::pad_sequence")
_GATHERING = ("aten::stack", "aten::cat", "aten::index", "aten::index_select")


def padding(loop: LoopProfile, _: Explained) -> Iterator[Finding]:
    if not ((flow := loop.flow) and flow.settled):
        return
    every = list(padded_inputs([window.facts for window in loop.windows if window.facts]))
    trimmed = {each: each.longest / each.length for each in every if _is_too_long(each)}
    uneven = {
        each: _GROUPED * each.mean / each.length for each in every if each.mean <= _MOST_MEAN * each.length
    }
    for kept in filter(None, (trimmed, uneven)):
        steps = [Lengths(flow, step, kept) for step in range(len(flow.window.steps))]
        if any(each.inputs for each in steps) and not any(each.needs_length for each in steps):
            yield _finding(loop, flow, kept, steps, trims=kept is trimmed)
            return


def _is_too_long(padded: Padded) -> bool:
    return padded.is_fixed and padded.longest <= min(
        _MOST_FILLED * padded.length, padded.length - _LEAST_SPARE
    )


def _finding(
    loop: LoopProfile, flow: DataFlow, kept: dict[Padded, float], steps: list[Lengths], trims: bool
) -> Finding:
    main = max(kept, key=lambda each: (each.value.outermost, each.length - each.longest))
    left = _left(flow, steps)
    settled = steps[flow.settled[0].step]
    makers = _makers(main, settled)
    pad = _pad(loop, main, makers, settled)
    rows = f"the longest row of a batch has about {main.longest:.0f}, and the mean {main.mean:.0f}"
    if trims:
        why = f"Rows are padded to {main.length:.0f} positions, but {rows}."
        is_masked = not any(each.ends.left for each in kept) and Masking(settled).holds
        pads_batch = _pads_a_batch(loop, pad, makers)
        frames = {loop.stacks.frames(each.site.stack) for each in settled.left if _is_work(each, settled)}
        is_a_librarys = frames <= {loop.stacks.frames(main.value.stack)}
        fix = to_longest(loop, main, pad if pads_batch else None, is_masked, is_masked and is_a_librarys)
        if is_masked and not fix.edits:
            calling = loop.source.at(loop.stacks.frame(main.value.stack))
            fix = or_trial(fix, trimmed_at_call(calling, main.value.callee))
    else:
        why = f"Batches are {1 - main.mean / main.length:.0%} padding: {rows}."
        is_masked, fix = False, by_length(trains=bool(flow.differentiated))
    why += f" Work that grows with that length takes {cost(loop, flow.ms(left))}."
    frame = pad.frame if pad else _maker(loop, makers) or loop.stacks.frame(main.value.stack)
    change = loop.gains.if_on_record(flow.change(left))
    return Finding("padding", frame, why, fix, change, changes_results=not is_masked, least=_LEAST_GAIN)


def _is_work(action: Action, lengths: Lengths) -> bool:
    return any(each not in lengths.inputs for each in action.gives)


def _makers(padded: Padded, lengths: Lengths) -> set[Action]:
    """The actions that led to it."""
    numbers = {each.tensor for each in lengths.values if padded.is_at(each)}
    given = (argument for own in lengths.given.values() for argument, _ in own if argument.number in numbers)
    found = upstream(filter(None, (each.content.source for each in given)))
    return {each for each in found if each.step >= 0 and each.gives and not each.backward}


def _left(flow: DataFlow, steps: list[Lengths]) -> dict[Action, float]:
    left, operations = dict[Action, float](), flow.operations
    for lengths in steps:
        for action, part in lengths.left.items():
            left.update(on_fewer_rows(flow, operations, action, part))
            if len(nodes := flow.backward_of(action)) > max(lengths.sizes):  # a recurrent layer, unrolled
                left.update(_fewer_calls(nodes, part))
        stepped = [each for each in lengths.left if each in lengths.stepped]
        for action, stays in _fewer_calls(stepped, min(map(lengths.left.__getitem__, stepped), default=1.0)):
            left |= dict.fromkeys((action, *flow.backward_of(action)), stays)
    return left


def _fewer_calls(actions: list[Action], part: float) -> Iterator[tuple[Action, float]]:
    """A loop over the positions makes fewer rounds, so whole calls go. One that is made once only shrinks."""
    for calls in grouped(((each.key, each.name, each.op.inputs), each) for each in actions).values():
        for number, action in enumerate(calls):
            yield action, min(max(part * len(calls) - number, 0.0), 1.0)


def _pad(loop: LoopProfile, padded: Padded, makers: set[Action], lengths: Lengths) -> Pad | None:
    """The statement that is nearest to where the batch was made, and that names its length."""
    making = {frame for each in makers for frame in loop.stacks.frames(each.site.stack)}
    # By line, whether it pads to the final length or only part of the way.
    padding = {
        loop.stacks.where(each.site.stack): 1 if lengths.sizes.intersection(result.shape) else -1
        for each in sorted(makers, key=lambda each: each.index)
        if each.name in _PADDING
        for result in results_of(each)[:1]
    }
    functions = {
        (each.file, each.function.rpartition(".")[2]) for each in making if each.function != "<module>"
    }
    later = (each for each in lengths.left if each not in makers)
    statements = {loop.source.at(each).innermost for each in making}
    in_model = {loop.source.at(loop.stacks.frame(each.site.stack)).innermost for each in later} - statements

    def rank(pad: Pad) -> tuple[object, ...]:
        is_on_way = loop.source.at(pad.frame).innermost in statements
        is_near = (pad.frame.file, pad.frame.function) in functions
        names_length = padded.length in pad.numbers
        evidence = is_on_way + is_near + names_length + pad.is_plain + bool(pad.option)
        return padding.get(pad.frame.where, 0), evidence, -pad.frame.line

    pads = (each for each in pads_in(loop.source) if loop.source.at(each.frame).innermost not in in_model)
    return max(pads, key=rank, default=None)


def _pads_a_batch(loop: LoopProfile, pad: Pad | None, makers: set[Action]) -> bool:
    """Whether the model's input was made on that line, and not put together from rows made there."""
    made = {loop.source.at(loop.stacks.frame(each.site.stack)).innermost for each in makers}
    is_gathered = any(each.name in _GATHERING for each in makers)
    return bool(pad and loop.source.at(pad.frame).innermost in made and not is_gathered)


def _maker(loop: LoopProfile, makers: set[Action]) -> Frame | None:
    """The line that padded it, or else the first that worked on it."""
    ordered = sorted(makers, key=lambda each: (each.name not in _PADDING, each.index))
    return next(filter(None, (loop.stacks.frame(each.site.stack) for each in ordered)), None)
