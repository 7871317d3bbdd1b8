"""A change in step time or in memory, in words."""

from truestep.compare.interval import Interval
from truestep.compare.memory import Footprint
from truestep.report.memory_wording import part_name
from truestep.text import size

_MOVED = 0.01  # of the larger peak: watching alone can move it by less
_MOST_PARTS = 2  # more would need another line


def change(ratio: float) -> str:
    """Such as "12% slower" or "3.1x faster". A percentage is always of the time before."""
    if _is_large(ratio):
        return _factor(ratio)
    move = abs(ratio - 1)
    # Each bound is where rounding would show 0.0% or 10.0%.
    if move < 0.0005:
        return "the same"
    return f"{move:.{1 if move < 0.0995 else 0}%} {'slower' if ratio > 1 else 'faster'}"


def span(interval: Interval) -> str:
    say = _factor if _is_large(interval.low) or _is_large(interval.high) else change
    low, high = say(interval.low), say(interval.high)
    if low == high:
        return low
    if interval.high < 1:
        low, high = high, low
    direction = high.rpartition(" ")[2]
    return f"{low.removesuffix(f' {direction}')} to {high}"


def _is_large(ratio: float) -> bool:
    """Past these a percentage misleads: "90% faster" is ten times the speed."""
    return not 1 / 1.5 < ratio < 2


def _factor(ratio: float) -> str:
    times = max(ratio, 1 / ratio)
    digits = 2 if times < 1.2 else 1 if times < 9.95 else 0  # so that 1.04x does not read as 1.0x
    return f"{times:,.{digits}f}x {'slower' if ratio > 1 else 'faster'}"


def memory_change(before: Footprint, after: Footprint) -> str:
    """Empty if nothing is known."""
    growths = [("Growth", before.growth, after.growth)]
    growths += [("Growth on the host", before.host_growth, after.host_growth)] * before.on_gpu
    told = [f"{name}, a step: {_rate(old)} -> {_rate(new)}." for name, old, new in growths if old or new]
    return " ".join(filter(None, [_peak_change(before, after), *told]))


def _rate(growth: float | None) -> str:
    return "too few steps to tell" if growth is None else size(growth) if growth else "none"


def _peak_change(before: Footprint, after: Footprint) -> str | None:
    if not (before.peak and after.peak):
        return None
    move, least = after.peak - before.peak, _MOVED * max(before.peak, after.peak)
    told = f"peak {size(before.peak)} -> {size(after.peak)}"
    if abs(move) < least:
        return f"{told}, about the same."
    told += f", {size(abs(move))} {'more' if move > 0 else 'less'} ({move / before.peak:+,.0%})"
    old, new = before.parts or {}, after.parts or {}
    parts = sorted((each for each in old if each in new), key=lambda each: -abs(new[each] - old[each]))
    moved = [each for each in parts[:_MOST_PARTS] if abs(new[each] - old[each]) >= least]
    named = ", ".join(f"{part_name(each)} {size(old[each])} -> {size(new[each])}" for each in moved)
    return f"{told}: {named}." if named else f"{told}."
