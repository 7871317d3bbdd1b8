"""Numbers and names as people read them."""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby
from unicodedata import category, east_asian_width

_MOST_NAMED = 6  # spans of ranks: more would not fit in a sentence


def duration(ms: float) -> str:
    """The units change where rounding would give 1e+03 ms or 0.0000 ms, and at two minutes and hours."""
    if not math.isfinite(ms):
        return "an unknown time"
    if ms >= 7_200_000:
        return f"{ms / 3_600_000:,.1f} h"
    if ms >= 120_000:
        return f"{ms / 60_000:,.1f} min"
    if ms >= 999.5:
        return f"{ms / 1000:.3g} s"
    if ms >= 1:
        return f"{ms:.3g} ms"
    if ms >= 0.00005:
        return f"{round(ms, 4):.2g} ms"
    return "0 ms"


def percent(share: float) -> str:
    if not math.isfinite(share):
        return "?%"
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def figure(value: float) -> str:
    """Three digits, or all those before the point."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"


def amount(value: float, unit: str) -> str:
    """Such as "1.8 GFLOP" or "120 MB/s"."""
    for prefix in ("", "k", "M", "G", "T"):
        if value < 999.5:
            return f"{value:.3g} {prefix}{unit}"
        value /= 1000
    return f"{figure(value)} P{unit}"


def size(count: float) -> str:
    """Of bytes."""
    return amount(count, "B")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Iterable[str]) -> str:
    """Such as "a, b and c"."""
    *others, last = list(items) or [""]
    return f"{', '.join(others)} and {last}" if others else last


def printable(text: str) -> str:
    """One line in which escapes, other control characters and lone surrogates are spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text.expandtabs(4))


def cells(text: str) -> int:
    """How many columns of a terminal the text takes."""
    if text.isascii():
        return len(text)
    return sum(0 if category(c) in ("Mn", "Me") else 1 + (east_asian_width(c) in "WF") for c in text)


def fitting(text: str, width: int) -> str:
    """The longest beginning of the text that fits."""
    end = max(width, 0)
    while cells(text[:end]) > max(width, 0):
        end -= 1
    return text[:end]


def clip(text: str, width: int) -> str:
    if cells(text) <= width:
        return text
    return fitting(text, width - 3).rstrip() + "..."[: max(width, 0)]


def split_where(where: str | None) -> tuple[str, int] | None:
    file, _, line = (where or "").rpartition(":")
    return (file, int(line)) if line.isdecimal() else None


def short_where(where: str, limit: int = 40) -> str:
    """A long path loses its first folders."""
    while len(where) > limit:
        rest = where.removeprefix(".../").replace("\\", "/").partition("/")[2]
        if not rest:
            break
        where = f".../{rest}"
    return where


def ranks_named(ranks: Sequence[int]) -> str:
    """Such as "rank 3" or "ranks 1, 2 and 8 to 15"."""
    spans = []
    for _, run in groupby(enumerate(sorted(ranks)), lambda pair: pair[1] - pair[0]):
        numbers = [rank for _, rank in run]
        spans += [f"{numbers[0]} to {numbers[-1]}"] if len(numbers) > 2 else [str(rank) for rank in numbers]
    if len(spans) > _MOST_NAMED:
        spans[_MOST_NAMED - 1 :] = [f"more ({len(ranks)} in all)"]
    return f"rank{'s' * (len(ranks) > 1)} {listed(spans)}"
