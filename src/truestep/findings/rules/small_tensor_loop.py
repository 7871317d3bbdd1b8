"""A Python loop over many small tensors, where one call could take them all."""

from collections.abc import Iterator

from truestep.analysis.flow.actions import Action
from truestep.analysis.flow.graph import DataFlow
from truestep.analysis.flow.joining import Joined, left_of
from truestep.analysis.flow.rounds import LikeRounds, independent_loops
from truestep.analysis.profile import LoopProfile
from truestep.analysis.views.call_sizes import size_of
from truestep.analysis.views.statements import stacks_of
from truestep.findings.fixes.averaging import is_averaging
from truestep.findings.fixes.foreach import all_at_once, with_foreach
from truestep.findings.model import Explained, Finding
from truestep.findings.phrases import cost
from truestep.findings.rules.slow_conversion import element_loops

_LEAST = 0.1  # of the step: the estimate is too rough to promise a smaller gain
_MOST_LEFT = 0.6  # of the loop's time: with more, its rounds do real work, which one call would do too
_FOREACH_ON_CPU = 0.35  # of the cost of calling: there a foreach operator only runs the same loop in C++
_IN_AVERAGE = 3  # operators in a moving average that is written out
_IN_TRAINING = 5  # the position of that argument of `batch_norm`
_SUBJECTS = {
    "written": "The loop on line {}",
    "callback": "The function that line {} calls again and again",
    "hook": "The hook on line {}",
    "library": "The library that line {} calls",
}
_LISTING = ("state_dict", "parameters", "buffers")  # the ends of `Module`'s methods that list its tensors


def small_tensor_loop(loop: LoopProfile, explained: Explained) -> Iterator[Finding]:
    if not (flow := loop.flow):
        return
    converting = stacks_of(element_loops(loop, explained))
    waiting = {wait.site.stack for wait in loop.ledger.waits if wait.kind == "read-back"}
    for rounds in independent_loops(loop, flow):
        stacks = {each.site.stack for each in rounds.actions}
        if stacks & waiting:
            continue  # its time is the wait for the GPU, which has rules of its own
        tensors = {given.number for each in rounds.actions for given in each.arguments if not given.is_number}
        if len(tensors) < rounds.count:
            continue  # one tensor is changed again and again, so there is nothing to batch
        if not (stacks <= converting or loop.stacks.lines(stacks) <= explained):
            yield from _finding(loop, flow, rounds)


def _is_over_weights(flow: DataFlow, rounds: LikeRounds) -> bool:
    """Whether each round has weights or gradients of its own, and multiplies no matrices."""
    weights = {block for each in flow.facts.weights for block in (each.block, each.gradient)}
    own = {
        content.block
        for each in rounds.actions
        for content in each.reads
        if content.block in weights or (content.source and content.source.backward)
    }
    multiplies = any(size_of(each[0], flow.window).products for each in rounds.alike)
    return 2 * len(own) >= rounds.count and not multiplies


def _listing(loop: LoopProfile, rounds: LikeRounds) -> set[int]:
    """The stacks beside a loop that list a model's tensors for it, which need be done only once."""
    return stacks_of(
        each
        for each in loop.statements.all
        if each.line.scope is rounds.heading.scope
        if each.entry.startswith("torch.nn.") and each.entry.endswith(_LISTING)
    )


def _mixes_samples(action: Action) -> bool:
    """Batch norm in training would take its statistics from all the rounds together."""
    return action.name == "aten::batch_norm" and action.inputs.values[_IN_TRAINING:][:1] != (False,)


def _finding(loop: LoopProfile, flow: DataFlow, rounds: LikeRounds) -> Iterator[Finding]:
    foreach = bool(rounds.inner.switch) or _is_over_weights(flow, rounds)
    if rounds.inner.kind in ("hook", "library") and not foreach:
        return
    calling_left = _FOREACH_ON_CPU * (foreach and not loop.on_device)
    if foreach and is_averaging(rounds):  # one operator then does the work of all those in a round
        calling_left /= _IN_AVERAGE
    left = left_of(flow, rounds, calling_left)
    joined = Joined(loop, flow, rounds, left, calling_left, _listing(loop, rounds) if foreach else ())
    if joined.left_ms < _MOST_LEFT * joined.ms:
        subject = _SUBJECTS[rounds.inner.kind].format(rounds.heading.number)
        why = (
            f"{subject} runs the same operators on {rounds.count:,} small "
            f"tensors in turn, and no round needs another's result. That takes {cost(loop, joined.ms)}, "
            f"mostly for making {rounds.calls / len(flow.window.measured):,.0f} calls."
        )
        fix = with_foreach(flow, rounds) if foreach else all_at_once(loop, rounds)
        yield Finding(
            "small-tensor-loop",
            joined.frame,
            why,
            fix,
            joined.change,
            changes_results=any(map(_mixes_samples, rounds.actions)),
            at_most=bool(fix.edits),  # they still list the tensors in each step
            covers=joined.covers,
            least=_LEAST,
        )
