"""The same work on the same inputs: in every step, or several times in one."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

from truestep.analysis.code.counters import fixed_numbers
from truestep.analysis.code.episodes import episode_length, episodes_in, is_given_anew
from truestep.analysis.flow.actions import Action, upstream
from truestep.analysis.flow.graph import DataFlow
from truestep.analysis.flow.linking import BLANK
from truestep.analysis.flow.repeats import Repeats
from truestep.analysis.flow.second_pass import run_again_after
from truestep.analysis.flow.stand_ins import beside_new_work, may_stand_in, on_a_stand_in
from truestep.analysis.flow.unused import unused_in
from truestep.analysis.profile import LoopProfile
from truestep.analysis.replay.replay import Change
from truestep.analysis.stacks import short_module
from truestep.analysis.sums import largest, ranked, summed
from truestep.findings.fixes.editing import or_trial
from truestep.findings.fixes.hoisting import ONCE, hoisted, in_library, where_it_stands
from truestep.findings.model import Explained, Finding, Fix
from truestep.findings.phrases import cost, line_name
from truestep.text import counted, listed
from truestep.trace.timeline import Frame

# Of the step. Most models build a mask or a table of positions anew, and on a tiny one that takes a share.
_LEAST_SHARE = 0.1
# With the Python that calls them, operators take at most so many times their own time. More is other Python.
_WITH_PYTHON = 8  # assigning to a slice takes six
_NEARLY_ALL = 0.95  # of a line's work, which leaves room for a stray operator
_NAMED, _MOST_NAMED = 0.15, 3  # a line or an operator is named from this part of the work up
_KEPT = "Keep the first result, and use it again."
_JOINED = " Add the losses up, and call `backward()` once."
_RETAINED = " Its first `backward()` then needs `retain_graph=True`."
_WITH_GRADIENTS = " It needs gradients on, for the later use."
_STAND_IN = "If the input only stands in for batches that change, there is nothing to gain."
_FEWER_STATISTICS = "Without it, batch norm would update its running statistics less often."

T = TypeVar("T")
Calls = tuple[Frame, ...]
Places = Mapping[tuple[Frame, bool], float]  # the time on each line, and whether that is all that it does


def repeated_work(loop: LoopProfile, _: Explained) -> Iterator[Finding]:
    if not (flow := loop.flow):
        return
    repeats = repeats_in(loop, flow)
    yield from _in_every_step(loop, flow, repeats)
    yield from _within_a_step(loop, flow, repeats)


def repeats_in(loop: LoopProfile, flow: DataFlow) -> Repeats:
    return Repeats(flow, fixed_numbers(loop))


def line_of(loop: LoopProfile, flow: DataFlow, actions: Collection[Action]) -> Frame | None:
    """The one whose call does most of this repeated work."""
    places = _places(loop, flow, flow.measured, _work(flow, actions))
    return largest(summed((frame, time) for (frame, _), time in places.items())) if places else None


def _in_every_step(loop: LoopProfile, flow: DataFlow, repeats: Repeats) -> Iterator[Finding]:
    """Of the whole window, or else of the longest part of it that is one prompt's or one episode's."""
    every, (*others, longest) = repeats.in_every_step, sorted(episodes_in(loop, flow), key=len)
    whole = range(len(flow.window.steps))
    is_anew = is_given_anew(loop, {each.site.stack for each in every if each.reads_weights})
    work = beside_new_work(flow, every, whole) - (set() if is_anew else on_a_stand_in(flow, repeats))
    doubt = not is_anew and may_stand_in(flow, repeats, work)
    length = episode_length(loop) if is_anew and not others else 0
    yield from (found := list(_across_steps(loop, flow, work, len(whole), length, doubt)))
    if others and not found:
        work = beside_new_work(flow, repeats.in_each_of(longest), longest) - every
        yield from _across_steps(
            loop, flow, work, len(longest), max(episode_length(loop), len(longest)), False
        )


def _across_steps(
    loop: LoopProfile, flow: DataFlow, work: set[Action], steps: int, length: int, doubt: bool
) -> Iterator[Finding]:
    """Its inputs change after `length` steps, if that is known."""
    told = (
        f"Each step repeats the same work on inputs that did not change in {counted(steps, 'step')} running"
    )

    def once(work: Collection[Action], places: Places) -> Fix:
        if doubt:
            return Fix(f"{ONCE} {_STAND_IN}")
        fix = _once(loop, work, places)
        return fix if fix.edits or fix.to_try else or_trial(fix, where_it_stands(loop, set(work)))

    found = _finding(loop, flow, work, [], told, once, 1 - 1 / length if length else 1.0)
    yield from (replace(each, at_most=doubt) for each in found)


def _within_a_step(loop: LoopProfile, flow: DataFlow, repeats: Repeats) -> Iterator[Finding]:
    firsts = repeats.within_a_step
    again = {each for each, first in firsts.items() if not _is_in_one_call(loop, first, each)}
    if not (again := again - repeats.in_every_step):
        return
    backward = flow.backward
    for waste in unused_in(flow, backward):  # it is told with those gradients
        again -= run_again_after(waste, backward, firsts)
    # A backward pass goes once through a result that is used twice. Two passes must be made one for that.
    passes = {each: (backward.passes_of(firsts[each]), backward.passes_of(each)) for each in again}
    apart = {(one, other) for first, own in passes.values() for one in first for other in own - first}
    can_join = all(one.is_only_added_to(other) for one, other in apart)
    nodes = [node for each in again if can_join for node in flow.backward_of(each)]
    advice = _KEPT + (_JOINED if can_join else _RETAINED) * bool(apart)
    advice += _WITH_GRADIENTS * any(firsts[each].index > each.index for each in again)
    told = "A step does work that it has done already, on the same inputs"
    yield from _finding(loop, flow, again, nodes, told, lambda _work, _places: Fix(advice))


def _is_in_one_call(loop: LoopProfile, first: Action, again: Action) -> bool:
    """Two parts of a library's module, such as two metrics, cannot be handed each other's results."""
    one, other, stack = loop.stacks.of(first.stack), loop.stacks.of(again.stack), again.site.stack
    is_once = first.site.stack == stack and round(loop.visits.get(stack, 0)) == 1
    return is_once and one.model == other.model and one.module != other.module


def _work(flow: DataFlow, actions: Collection[Action]) -> list[Action]:
    return [each for each in flow.measured if each in actions and each.gives and each.name not in BLANK]


def _finding(
    loop: LoopProfile,
    flow: DataFlow,
    actions: set[Action],
    nodes: list[Action],
    told: str,
    fix: Callable[[Collection[Action], Places], Fix],
    spared: float | None = None,
) -> Iterator[Finding]:
    """`nodes` is the backward work that goes with them. Of work across steps, only a part is `spared`."""
    work = _work(flow, actions)
    gone = [*work, *nodes]
    own = actions.union(nodes).intersection(flow.measured)
    steps = {each.step for each in (own if spared else flow.measured)}
    among = [each for each in flow.measured if each.step in steps]
    own_ms = sum(max(a.time, a.op.end - a.op.start) for a in own) / 1e6 / max(len(steps), 1)
    ms = min(whole := flow.ms(gone, among), _WITH_PYTHON * own_ms) * (spared or 1.0)
    if ms < _LEAST_SHARE * loop.step_ms or not (places := _places(loop, flow, among, work)):
        return
    factor = flow.without(gone, among).factor
    change = Change(lambda charge: 1 - (1 - factor(charge)) * ms / whole)
    frame, *others = _main(summed((frame, time) for (frame, _), time in places.items()))
    where = f", here and on {listed(line_name(each, frame) for each in others)}" if others else ""
    why = f"{told}: {_operators(loop, work)}{where}. That takes {cost(loop, ms)}."
    changes = any(each.statistics for each in work)
    why += f" {_FEWER_STATISTICS}" * changes
    covers = _lines(loop, flow, work)
    yield Finding("repeated-work", frame, why, fix(work, places), change, changes, covers=covers)


def _places(loop: LoopProfile, flow: DataFlow, among: Collection[Action], work: Collection[Action]) -> Places:
    """For each action, the outermost line in the loop that does nothing else, or else the innermost."""

    def by_call(actions: Collection[Action]) -> dict[Calls, float]:
        stacks = summed((each.site.stack, each.time or 1) for each in actions)
        frames = ((loop.stacks.frames(stack), time) for stack, time in stacks.items())
        return summed((each[: at + 1], time) for each, time in frames for at in range(len(each)))

    repeated = by_call(work)
    every = by_call([each for each in among if each.gives and not each.backward])
    # However little time it takes, a call that trains a layer on something new does not only repeat.
    training = by_call(flow.differentiated.intersection(among).difference(work))

    def place(stack: int) -> tuple[Frame, bool]:
        frames = loop.stacks.frames(stack)
        outward = (frames[: at + 1] for at in range(loop.depth_in(stack), len(frames)))
        calls = (each for each in outward if not training.get(each))
        whole = next((each for each in calls if repeated[each] >= _NEARLY_ALL * every[each]), None)
        return (whole or frames)[-1], whole is not None

    stacks = summed((each.site.stack, each.time or 1) for each in work).items()
    return summed((place(stack), time) for stack, time in stacks if loop.stacks.frames(stack))


def _main(times: Mapping[T, float]) -> list[T]:
    least = min(_NAMED * sum(times.values()), max(times.values()))
    return [each for each, time in ranked(times).items() if time >= least][:_MOST_NAMED]


def _lines(loop: LoopProfile, flow: DataFlow, work: Collection[Action]) -> frozenset[Frame]:
    """Those on which it is most of the work."""
    every, own = (
        summed((each.site.stack, each.time) for each in actions) for actions in (flow.measured, work)
    )
    return loop.stacks.lines(stack for stack, time in own.items() if 2 * time > every[stack])


def _operators(loop: LoopProfile, work: Collection[Action]) -> str:
    names = _main(summed((each.name.removeprefix("aten::"), each.time or 1) for each in work))
    named = listed(f"`{name}`" for name in names)
    module = loop.stacks.module_with_most(summed((each.stack, each.time) for each in work))
    return f"mostly {named}" + (f" in `{short_module(module)}`" if module else "")


def _once(loop: LoopProfile, work: Collection[Action], places: Places) -> Fix:
    if option := in_library(loop, work):
        return option
    whole = {frame: time for (frame, is_whole), time in places.items() if is_whole}
    if sum(whole.values()) < _NEARLY_ALL * sum(places.values()):
        return Fix(ONCE)
    # Weights may be loaded or averaged now and then, and a graph can be differentiated only once.
    weights = any(content.weight for each in upstream(work) for content in each.reads)
    moves = any(each.statistics for each in work)
    return hoisted(loop, whole, sure=not (moves or (weights and loop.kind == "train")))
