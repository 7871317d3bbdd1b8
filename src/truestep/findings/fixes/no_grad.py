"""Turning gradients off for code that needs no graph."""

from collections.abc import Iterable

from truestep.analysis.code.branches import needed_for
from truestep.analysis.code.gradients import (
    differentiating,
    every_backward_ran,
    is_cut_off,
    may_reach_backward,
    may_store_results,
    never_differentiates,
)
from truestep.analysis.code.reach import is_shared
from truestep.analysis.flow.graphs import nodes_made
from truestep.analysis.profile import LoopProfile
from truestep.findings.fixes.editing import Insert, fix, sketch
from truestep.findings.fixes.rewriting import Rewrite, indented
from truestep.findings.model import Fix
from truestep.source import SourceLine
from truestep.trace.timeline import Frame

_OFF = "torch.no_grad()"
_WHENEVER = "Turn gradients off whenever this loop only evaluates."
_MOST_LINES = 3  # that each get a `with` of their own: for more, one around them all reads better


def evaluate_without_graph(loop: LoopProfile, frame: Frame | None) -> Fix:
    if flow := loop.flow:
        made = nodes_made(flow.actions)
        starts = {loop.body_frame(each.site.stack) for each in made if each.reads_weights}
        inside = all(loop.line.loop in loop.source.at(each).path for each in starts)
        if inside and (inserts := _only_to_train(loop, starts)):
            return fix(_WHENEVER, *inserts)
        if inside and (inserts := _under_no_grad(loop, starts)):
            return fix("Turn gradients off for the model's call.", *inserts)
        if not loop.line.loop and never_differentiates(loop) and (inserts := without_gradients([loop.line])):
            return fix("Turn gradients off around the loop.", *inserts)
    if any(each.frame == loop.frame for each in loop.training_loops):
        code = "with torch.set_grad_enabled(is_training):\n    ...  # the model's call, as before"
        return sketch(_WHENEVER, code, at=loop.source.at(frame))
    header = loop.line.text.strip().partition("  #")[0]
    plain = header.startswith(("for ", "while ")) and header.endswith(":")
    body = f"{header}\n        ...  # as before" if plain else "...  # the loop, as before"
    advice = "Turn gradients off around the loop, and around no code that calls `backward()`."
    return sketch(advice, f"with torch.no_grad():\n    {body}", at=loop.source.at(frame))


def run_without_graph(loop: LoopProfile, frames: Iterable[Frame]) -> Fix:
    lines = [loop.source.at(each) for each in frames]
    inserts = _under_no_grad(loop, frames)
    is_seen = every_backward_ran(loop) or all(is_cut_off(e) and not may_store_results(loop, e) for e in lines)
    if inserts and is_seen and not any(map(may_reach_backward, lines)):
        return fix("Turn gradients off for it.", *inserts)
    advice = "Turn gradients off for it, unless a step that was not recorded differentiates its result."
    pieces: list[Insert | str] = [*inserts] or ["with torch.no_grad():\n    ...  # as before"]
    return sketch(advice, *pieces, at=lines[0])


def without_gradients(lines: Iterable[SourceLine]) -> list[Insert]:
    return _under(_OFF, lines)


def _under_no_grad(loop: LoopProfile, frames: Iterable[Frame | None]) -> list[Insert]:
    """Empty if another caller may need the graph of any."""
    lines = list(map(loop.source.at, frames))
    shared = (each for each in lines if is_shared(loop, each))
    is_needed = any(may_reach_backward(each) or may_store_results(loop, each) for each in shared)
    return [] if is_needed and not never_differentiates(loop) else without_gradients(lines)


def _only_to_train(loop: LoopProfile, frames: Iterable[Frame | None]) -> list[Insert]:
    """Where every backward pass is in this loop, under a condition that holds for all of it."""
    needs = [list(needed_for(loop, each)) for each in differentiating(loop)]
    if not (test := next((e for own in needs[:1] for e in own if all(e in each for each in needs)), None)):
        return []
    # Any caller may have turned them off already.
    return _under(
        f"torch.set_grad_enabled(torch.is_grad_enabled() and bool({test}))", map(loop.source.at, frames)
    )


def _under(manager: str, lines: Iterable[SourceLine]) -> list[Insert]:
    """Empty unless they are a few simple statements."""
    own = {line.statement: line for line in lines}
    if None in own or len(own) > _MOST_LINES:
        return []
    return [
        Insert(line, f"with {manager}:\n{indented(line, Rewrite(line).insert().code)}")
        for line in sorted(own.values(), key=lambda line: line.number)
    ]


def without_create_graph() -> Fix:
    return Fix("Leave out `create_graph`, unless a step that was not recorded differentiates the gradients.")
