"""Memory that each step keeps, so that a run which is long enough has none left."""

from collections.abc import Iterator
from functools import cache

from truestep.analysis.code.frames import frame_of
from truestep.analysis.code.keeping import Keeping, bound_of, keeping_of
from truestep.analysis.memory.growth import Growth
from truestep.analysis.memory.use import MemoryUse
from truestep.analysis.profile import LoopProfile
from truestep.findings.fixes.releasing import release
from truestep.findings.memory import MEMORY_GROWTH, Leak
from truestep.findings.model import Finding
from truestep.findings.phrases import line_name
from truestep.text import counted, duration, size
from truestep.trace.saved.memory import ITEM, Keeper

# Bytes: in all so far, and in a step. A few numbers for each step, kept for a plot, are no fault.
_LEAST_SIZE, _LEAST_RATE = 1e6, 20e3
_MUCH = 0.25  # of the free memory: what is gathered for one epoch is worth naming from there on
_MOST_LEAKS = 3  # in a loop


def memory_growth(loop: LoopProfile) -> Iterator[Finding]:
    if not (use := loop.memory):
        return
    lines = cache(lambda: _lines_of(loop))
    for growth in [each for each in use.growths if _is_a_fault(loop, use, each)][:_MOST_LEAKS]:
        keeping = keeping_of(loop.source, growth.keeper, lines()) if growth.keeper else None
        if growth.keeper and not (keeping or growth.keeper.items or growth.holds_graphs):
            continue  # a variable that is given ever larger batches
        leak = _leak(loop, use, growth, keeping)
        frame, fix = leak.kept or leak.made or loop.frame, release(loop, growth, keeping)
        yield Finding(MEMORY_GROWTH, frame, _why(loop, leak), fix, memory=leak)


def _lines_of(loop: LoopProfile) -> set[tuple[str, int]]:
    """Those that are known to run in its steps, or in its workers."""
    stacks = {span.stack for window in loop.windows for span in window.timeline.lines}
    stacks |= {place.stack for place in loop.samples} | {each.site.stack for each in loop.ledger.charges}
    found = {(frame.file, frame.line) for stack in stacks for frame in loop.stacks.frames(stack)}
    if head := loop.frame:
        found |= {(head.file, line) for line in range(head.line, (loop.record.last_line or 0) + 1)}
    return found


def _is_a_fault(loop: LoopProfile, use: MemoryUse, growth: Growth) -> bool:
    keeper, free = growth.keeper, use.free(growth.on_gpu) or float("inf")
    if growth.size < _LEAST_SIZE or not (
        growth.rate >= _LEAST_RATE or growth.holds_graphs or growth.size > free
    ):
        return False
    if growth.yet_to_come is not None:
        return growth.yet_to_come > free
    bound = bound_of(loop.source, keeper) if keeper else None
    if bound == "trimmed":
        return False
    if not _ends_with_epoch(loop, growth, bound == "renewed"):
        return True
    # Graphs that a rollout keeps are for its update.
    is_counted = loop.record.counted_by == "loader" or loop.role in ("train", "eval")
    return (growth.holds_graphs and is_counted) or _by_epochs_end(loop, growth) > _MUCH * (free + growth.size)


def _ends_with_epoch(loop: LoopProfile, growth: Growth, is_renewed: bool) -> bool:
    """Several epochs show whether it does. Otherwise the source tells, or the loop's purpose."""
    if growth.in_workers or growth.is_released or loop.record.epochs > 2:
        return growth.is_released and not growth.in_workers
    return is_renewed or (loop.kind != "train" and (bool(loop.record.loaders) or loop.role == "generation"))


def _by_epochs_end(loop: LoopProfile, growth: Growth) -> float:
    batches = next((each.batches for each in loop.record.loaders), None)
    return growth.size if growth.is_released else max(growth.size, growth.rate * (batches or 0))


def _leak(loop: LoopProfile, use: MemoryUse, growth: Growth, keeping: Keeping | None) -> Leak:
    free = use.free(growth.on_gpu)
    name = keeping.name if keeping else _name_of(growth.keeper) if growth.keeper else None
    steps_left = None if free is None or growth.is_released else free / growth.rate
    kept = frame_of(keeping.line) if keeping else None
    return Leak(growth, use.device if growth.on_gpu else "cpu", name, kept, use.made_by(growth), steps_left)


def _name_of(keeper: Keeper) -> str:
    return "".join("[...]" if each == ITEM else f".{each}" for each in keeper.path)[1:]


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
