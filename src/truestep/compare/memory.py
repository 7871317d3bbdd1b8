"""What changed in a loop's memory. Sizes are bytes."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from truestep.analysis.memory.blocks import PARTS, MemoryPart
from truestep.analysis.profile import LoopProfile


class Footprint(NamedTuple):
    """Of a loop in one run, or the mean of several. What is not known is None."""

    on_gpu: bool
    peak: float | None
    parts: Mapping[MemoryPart, float] | None
    growth: float | None  # a step, on the loop's device
    host_growth: float | None


def footprint_of(loop: LoopProfile) -> Footprint | None:
    if not (use := loop.memory):
        return None
    return Footprint(use.on_gpu, use.peak, use.parts, use.rate_on(use.on_gpu), use.rate_on(gpu=False))


def mean_footprint(repeats: Sequence[Footprint | None]) -> Footprint | None:
    known = [each for each in repeats if each]
    if len({each.on_gpu for each in known}) != 1:
        return None
    peaks, growths = [each.peak for each in known], [each.growth for each in known]
    splits = [each.parts for each in known if each.parts]
    parts = {part: fmean(each[part] for each in splits) for part in PARTS} if splits else None
    on_host = _mean([each.host_growth for each in known])
    return Footprint(known[0].on_gpu, _mean(peaks), parts, _mean(growths), on_host)


def _mean(values: Sequence[float | None]) -> float | None:
    known = [each for each in values if each is not None]
    return fmean(known) if known else None


def lacks(other: Footprint | None, own: Footprint | None, rate: float, on_gpu: bool) -> bool:
    """Whether the other side is seen to be without a leak. An old or short run only fails to show it."""
    if not (own and other) or (on_gpu and not other.on_gpu):
        return False
    ours, theirs = (each.growth if on_gpu else each.host_growth for each in (own, other))
    return ours is not None and theirs is not None and theirs <= max(ours - rate / 2, 0)
