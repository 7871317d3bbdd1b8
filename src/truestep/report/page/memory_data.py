"""A loop's memory, as the page's charts read it. Sizes are bytes."""

from itertools import pairwise
from typing import Any

from truestep.analysis.memory.blocks import PARTS
from truestep.analysis.memory.in_step import Moment, StepMemory
from truestep.analysis.profile import LoopProfile
from truestep.analysis.stacks import short_module
from truestep.analysis.sums import grouped
from truestep.report.memory_wording import part_name
from truestep.text import clip, short_where
from truestep.trace.saved.memory import MemoryLog

# The fills of the shares, which differ in pattern as well as in hue.
FILLS = dict(zip(PARTS, ("compute", "communication", "transfer", "input", "unknown"), strict=True))

_FEWEST_READINGS = 3  # two always make a straight line
_MEASURES = {
    "allocated": "Allocated on the GPU",
    "resident": "Resident on the host",
    "heap": "The host's heap (arrays, tensors)",
}


def memory_data(loop: LoopProfile, most_moments: int) -> dict[str, Any]:
    """The charts for which there is something to draw."""
    if not (use := loop.memory):
        return {}
    worker = max((log for log in loop.worker_memory if log.readings), key=_rise, default=None)
    charts = {
        "step": use.step and _through_step(use.step, most_moments),
        "run": _through_run(use.log, "step"),
        "worker": worker and _through_run(worker, "batch"),
    }
    return {name: chart for name, chart in charts.items() if chart}


def _rise(log: MemoryLog) -> int:
    return log.readings[-1].resident - log.readings[0].resident


def _through_step(step: StepMemory, most: int) -> dict[str, Any] | None:
    curve, peak = step.curve, step.peak
    if len(curve) < 2:
        return None
    stretches = grouped((at * most // len(curve), each) for at, each in enumerate(curve)).values()
    moments = [peak if peak in own else max(own, key=_height) for own in stretches]
    layers = [
        {"name": part_name(part), "style": FILLS[part], "values": values}
        for part in PARTS
        if any(values := [round(each.parts[part]) for each in moments])
    ]
    return {
        "x": [round(each.progress, 6) for each in moments],
        "layers": layers,
        "phases": [each.phase for each in moments],
        "places": [place_of(each) for each in moments],
        "peak": moments.index(peak),
    }


def _height(moment: Moment) -> float:
    return sum(moment.parts.values())


def place_of(moment: Moment) -> str:
    named = [moment.frame and short_where(moment.frame.where), moment.module and short_module(moment.module)]
    return ", in ".join(clip(each, 60) for each in named if each)


def _through_run(log: MemoryLog, unit: str) -> dict[str, Any] | None:
    """A step may have a second reading, after truestep has looked for what keeps memory."""
    steps = list(grouped((each.step, each) for each in log.readings).values())
    lines = [
        {"name": name, "values": values, "host": measure != "allocated"}
        for measure, name in _MEASURES.items()
        if any(values := [getattr(own[0], measure) for own in steps])
    ]
    if len(steps) < _FEWEST_READINGS or not lines:
        return None
    quiet = (all(each.quiet for each in [*old[1:], new[0]]) for old, new in pairwise(steps))
    return {"x": [own[0].step for own in steps], "unit": unit, "lines": lines, "quiet": [1, *map(int, quiet)]}
