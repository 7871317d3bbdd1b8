"""Memory that each step keeps, so that a run which is long enough has none left."""

from collections.abc import Iterator
from functools import cache
from itertools import islice
from math import inf

from truestep.analysis.code.bounds import Bounds
from truestep.analysis.code.frames import frame_of
from truestep.analysis.code.keeper_uses import Ran
from truestep.analysis.code.keeping import Keeping, keeping_of
from truestep.analysis.memory.growth import Growth
from truestep.analysis.memory.use import MemoryUse
from truestep.analysis.profile import LoopProfile
from truestep.analysis.sums import grouped
from truestep.findings.fixes.releasing import release
from truestep.findings.memory import MEMORY_GROWTH, Leak
from truestep.findings.model import Finding
from truestep.findings.phrases import line_name
from truestep.text import counted, duration, size
from truestep.trace.saved.memory import ITEM, Keeper

# Bytes: in all so far, and in a step. A few numbers for each step, kept for a plot, are no fault.
_LEAST_SIZE, _LEAST_RATE = 1e6, 20e3
_SLOW_SIZE, _SLOW_RATE = 10e6, 4e3  # more than a few numbers, for so long that it has added up
_MUCH = 0.25  # of the free memory: what is gathered for one epoch is worth naming from there on
_MOST_LEAKS = 3  # in a loop


def memory_growth(loop: LoopProfile) -> Iterator[Finding]:
    if not (use := loop.memory):
        return
    lines = cache(lambda: _lines_of(loop))
    own = grouped(
        (each.keeper.kin if each.keeper else each, each) for each in use.growths if _matters(use, each)
    )
    growths = (max(both, key=lambda each: each.on_gpu) for both in own.values())  # a graph fills the host too
    yield from islice(filter(None, (_finding(loop, use, each, lines()) for each in growths)), _MOST_LEAKS)


def _finding(loop: LoopProfile, use: MemoryUse, growth: Growth, ran: Ran) -> Finding | None:
    keeping = keeping_of(loop.source, growth.keeper, ran) if growth.keeper else None
    bounds = Bounds(loop.source, growth.keeper, ran) if growth.keeper else None
    if bounds and growth.yet_to_come is None and _is_by_design(growth, bounds, keeping):
        return None
    if growth.yet_to_come is None and not _lasts_too_long(loop, use, growth, bounds):
        return None
    leak = _leak(loop, use, growth, keeping)
    frame, fix = leak.kept or leak.made or loop.frame, release(loop, growth, keeping, bounds)
    return Finding(MEMORY_GROWTH, frame, _why(loop, leak), fix, memory=leak)


def _lines_of(loop: LoopProfile) -> set[tuple[str, int]]:
    """Those that are known to run in its steps, or in its workers."""
    stacks = {span.stack for window in loop.windows for span in window.timeline.lines}
    stacks |= {place.stack for place in loop.samples} | {each.site.stack for each in loop.ledger.charges}
    found = {(frame.file, frame.line) for stack in stacks for frame in loop.stacks.frames(stack)}
    if head := loop.frame:
        found |= {(head.file, line) for line in range(head.line, (loop.record.last_line or 0) + 1)}
    return found


def _matters(use: MemoryUse, growth: Growth) -> bool:
    free = use.free(growth.on_gpu) or inf
    if growth.size < _LEAST_SIZE or (growth.yet_to_come is not None and growth.yet_to_come <= free):
        return False
    is_quick = growth.rate >= (_SLOW_RATE if growth.size >= _SLOW_SIZE else _LEAST_RATE)
    return is_quick or growth.holds_graphs or growth.size > free


def _is_by_design(growth: Growth, bounds: Bounds, keeping: Keeping | None) -> bool:
    """Whether it is a buffer, what a few steps gather, or a variable that is given ever larger batches."""
    if bounds.is_trimmed:
        return True
    if not growth.holds_graphs:
        return bounds.is_renewed_in_steps or not (keeping or (growth.keeper and growth.keeper.items))
    if not keeping:
        return growth.is_released
    return bounds.is_added_to(keeping.line) and bounds.is_renewed_in_steps and bounds.is_differentiated


def _lasts_too_long(loop: LoopProfile, use: MemoryUse, growth: Growth, bounds: Bounds | None) -> bool:
    batches = next((each.batches for each in loop.record.loaders), None) or 0
    if not _ends_with_epoch(loop, growth, bounds):
        return True
    # Graphs that a rollout keeps are for its update.
    is_counted = loop.record.counted_by == "loader" or loop.role in ("train", "eval")
    most = growth.size if growth.is_released else max(growth.size, growth.rate * batches)
    room = (use.free(growth.on_gpu) or inf) + growth.size
    return (growth.holds_graphs and is_counted) or most > _MUCH * room


def _ends_with_epoch(loop: LoopProfile, growth: Growth, bounds: Bounds | None) -> bool:
    """Several epochs show whether it does. Otherwise the source tells, or the loop's purpose."""
    if growth.in_workers:
        return False
    if growth.is_released or (bounds and bounds.is_by_sample):
        return True
    if loop.record.epochs > 1 and growth.spans_epochs:
        return False
    if bounds and bounds.is_renewed:
        return True
    gathers = bool(bounds and bounds.is_read)
    return loop.kind != "train" and (bool(loop.record.loaders) or loop.role == "generation" or gathers)


def _leak(loop: LoopProfile, use: MemoryUse, growth: Growth, keeping: Keeping | None) -> Leak:
    free = use.free(growth.on_gpu)
    name = keeping.name if keeping else _name_of(growth.keeper) if growth.keeper else None
    steps_left = None if free is None or growth.is_released else free / growth.rate
    kept = frame_of(keeping.line) if keeping else None
    return Leak(growth, use.device if growth.on_gpu else "cpu", name, kept, use.made_by(growth), steps_left)


def _name_of(keeper: Keeper) -> str:
    name = "".join("[...]" if each == ITEM else f".{each}" for each in keeper.path)[1:]
    return f"{name.removesuffix('[...]')}[{keeper.key!r}]" if keeper.key else name


def _why(loop: LoopProfile, leak: Leak) -> str:
    growth, here = leak.growth, leak.kept or leak.made
    place = "on the GPU" if growth.on_gpu else "in a worker" if growth.in_workers else "of the host's memory"
    each = "batch" if growth.in_workers else "step"
    when = "" if growth.within_epochs else " on average, between epochs"
    sentences = [
        f"Each {each} keeps {size(growth.rate)} {place}{when}, which has come to {size(growth.size)}."
    ]
    graphs = ", with the graph behind it" * growth.holds_graphs
    if leak.kept:
        sentences.append(f"This line keeps it in `{leak.name}`{graphs}.")
    elif leak.name:
        sentences.append(f"It is in `{leak.name}`{graphs}, but the line that puts it there was not found.")
    else:
        sentences.append("None of the script's variables was seen to lead to it.")
    if leak.made and leak.made.where != (leak.kept and leak.kept.where):
        sentences.append(f"It is made on {line_name(leak.made, here) if leak.kept else 'this line'}.")
    if growth.keeper and growth.keeper.room is not None:
        sentences.append(f"Its limit allows {counted(growth.keeper.room, 'more item')}, which will not fit.")
    if growth.is_released:
        sentences.append("It is let go from time to time, and then piles up again.")
    elif leak.steps_left is not None:
        steps, time = float(f"{leak.steps_left:.2g}"), duration(leak.steps_left * loop.step_ms)
        ends = " unless the workers are started anew" * growth.in_workers
        sentences.append(
            f"At this rate memory runs out in about {counted(int(steps), 'more step')} ({time}){ends}."
        )
    return " ".join(sentences)
