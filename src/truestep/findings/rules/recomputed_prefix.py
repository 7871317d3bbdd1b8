"""A model that is run on the whole of a growing sequence, for the sake of its newest positions."""

from collections.abc import Iterator, Mapping
from math import prod

from truestep.analysis.code.counters import is_in_a_loop
from truestep.analysis.flow.actions import Action, downstream, upstream
from truestep.analysis.flow.graph import DataFlow
from truestep.analysis.flow.growth import Lengthening, feeds_back, grown_layers
from truestep.analysis.ledger import Charge
from truestep.analysis.operator_sets import RECURRENT
from truestep.analysis.profile import LoopProfile
from truestep.analysis.replay.replay import Change
from truestep.analysis.sums import largest, summed
from truestep.findings.fixes.caching import cached_prefix
from truestep.findings.model import Explained, Finding
from truestep.findings.phrases import cost
from truestep.trace.saved.facts import IN_A_ROW, Intake
from truestep.trace.timeline import Frame

_BIDIRECTIONAL = 7  # the position of that argument of a recurrent layer
_FUSED_ATTENTION, _IS_CAUSAL = "aten::scaled_dot_product_attention", 5  # likewise
_ATTENDING = ("attention", "softmax", "_transformer_encoder_layer")
_WORD = 4  # bytes: weights of any type are read at about the pace of this one
# Where the device's pace is not known, a layer on one position takes about as long as this many of a batch.
_AS_POSITIONS = 8


def recomputed_prefix(loop: LoopProfile, _: Explained) -> Iterator[Finding]:
    if not (flow := loop.flow) or not (grown := grown_layers(flow)):
        return
    if not (_keeps_prefix(flow) or feeds_back(grown)) or _is_retrained(grown):
        return
    lengths = _lengths(flow, grown)
    left = {action: _left(loop, flow, action, growth) for action, growth in lengths.items()}
    left |= {node: part for action, part in left.items() for node in flow.backward_of(action)}
    change = _for_the_whole_run(loop, flow, flow.change(left), {each.site.stack for each in lengths})
    ms = loop.ledger.saved(change.factor)
    looks_ahead = _looks_ahead(lengths)
    why = (
        "The model is run on the whole sequence each time that it grows, though only its end is new. "
        f"That takes {cost(loop, ms)}."
    )
    frame, recurrent = _call(loop, grown), any(each.name in RECURRENT for each in lengths)
    fix = cached_prefix(loop, frame, recurrent, looks_ahead)
    covers = loop.stacks.lines(each.site.stack for each in lengths)
    yield Finding("recomputed-prefix", frame, why, fix, change, changes_results=looks_ahead, covers=covers)


def _keeps_prefix(flow: DataFlow) -> bool:
    """Whether a model was given its last input again, with more at the end."""
    return any(each.added and not each.dropped for each in flow.facts.values.given)


def _is_retrained(grown: Mapping[Action, Lengthening]) -> bool:
    """Whether the weights change from one call to the next, so that nothing could be kept."""
    weights = (
        ({c for c in a.reads if c.weight}, {c for c in g.earlier.reads if c.weight}) for a, g in grown.items()
    )
    return any(now != before for now, before in weights)


def _lengths(flow: DataFlow, grown: Mapping[Action, Lengthening]) -> dict[Action, Lengthening]:
    """The grown layers of the measured steps, and the work between them, each with the last one's growth."""
    layers = [each for each in flow.measured if each in grown]
    between, found, growth = downstream(layers) & upstream(layers), {}, None
    for action in flow.measured:
        growth = grown.get(action, growth)
        if growth and action in between and not action.backward:
            sizes = {size for argument in action.arguments for size in argument.shape}
            if action in grown or any(size and size % growth.length == 0 for size in sizes):
                found[action] = growth
    return found


def _left(loop: LoopProfile, flow: DataFlow, action: Action, growth: Lengthening) -> float:
    """On the new positions alone, a call still has its overhead, and still reads its weights."""
    floor = loop.operations.floor if loop.operations else 0
    calls = 1 if loop.on_device else max(len(flow.window.inside(action.operator)) / 3, 1)
    words = sum(each.elements for each in action.arguments if each.content.weight and len(each.shape) > 1)
    part = growth.added / growth.length
    if action.name == "aten::embedding":
        reading = 0.0
    elif loop.peak and loop.peak.bytes_per_s:
        reading = words * _WORD / loop.peak.bytes_per_s * 1e9
    else:
        reading = bool(words) * action.time * _AS_POSITIONS / growth.length
    fixed = min(floor * calls, action.time)
    return min((fixed + max(reading, part * (action.time - fixed))) / (action.time or 1), 1.0)


def _for_the_whole_run(loop: LoopProfile, flow: DataFlow, change: Change, stacks: set[int]) -> Change:
    """The sequence was shorter or longer in the window than in a mean step, and what is left would not be."""
    then = loop.timing.around(flow.window.first_step or 0) if loop.record.intake.reshaped else loop.step_ms
    own = sum(ms for charge, ms in loop.ledger.charges.items() if charge.site.stack in stacks)
    scale = max(then - (loop.step_ms - own), 0.0) / own if own and not loop.on_device else 1.0
    prompts = _in_prompts(loop.record.intake)

    def factor(charge: Charge) -> float:
        return min(change.factor(charge) * scale + prompts, 1.0) if charge.site.stack in stacks else 1.0

    return Change(factor)


def _in_prompts(intake: Intake) -> float:
    """The share of the work that is the first pass over each new sequence, which no cache spares."""
    steps, last = min(intake.steps, IN_A_ROW) - 1, prod(intake.shape)
    if not (last and steps / 2 < intake.lengthened <= steps):
        return 0.0
    return (1 - intake.lengthened / steps) * min(prod(intake.first_shape) / last, 1.0)


def _looks_ahead(lengths: Mapping[Action, Lengthening]) -> bool:
    """Whether an earlier position may depend on later ones. Then its results cannot be kept as they are."""
    if any(
        "conv" in each.name or (each.name in RECURRENT and _is_set(each, _BIDIRECTIONAL)) for each in lengths
    ):
        return True
    attends = [each for each in lengths if any(part in each.name for part in _ATTENDING)]
    is_masked = any(
        each.shape[-2:] == (growth.length, growth.length) and each.content.source not in lengths
        for action, growth in lengths.items()
        for each in action.arguments
    )
    is_causal = any(each.name == _FUSED_ATTENTION and _is_set(each, _IS_CAUSAL) for each in attends)
    return bool(attends) and not (is_causal or is_masked)


def _is_set(action: Action, position: int) -> bool:
    return action.inputs.values[position : position + 1] == (True,)


def _call(loop: LoopProfile, actions: Mapping[Action, Lengthening]) -> Frame | None:
    """The line in the innermost loop around them all, which is the one that lengthens the sequence."""
    frames = loop.stacks.frames(largest(summed((each.site.stack, each.time) for each in actions)))
    shared = {loop.stacks.frames(each.site.stack) for each in actions}
    for at in reversed(range(len(frames))):
        if all(each[: at + 1] == frames[: at + 1] for each in shared) and is_in_a_loop(loop, frames[at]):
            return frames[at]
    return loop.body_frame(next(iter(actions)).site.stack)
