"""The page's tables of what is alive at the peak of memory. The rows of each add up to that peak."""

from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import NamedTuple

from truestep.analysis.memory.blocks import MemoryPart
from truestep.analysis.memory.in_step import MemorySite
from truestep.analysis.memory.use import MemoryUse
from truestep.analysis.stacks import short_module
from truestep.analysis.sums import grouped, ranked, summed
from truestep.text import clip, short_where

_MOST_ROWS, _LEAST_ROW = 10, 0.005  # of a table, and of the peak: a smaller share would be printed as 0%


class AliveRow(NamedTuple):
    name: str
    parts: Mapping[MemoryPart, float]
    where: str | None = None

    @property
    def bytes(self) -> float:
        return sum(self.parts.values())


def alive_by_line(use: MemoryUse) -> list[AliveRow]:
    """What is older than the recorded step may have a variable in place of a line."""
    sites = use.step.sites if use.step else ()
    lines = grouped((each.frame.where, each) for each in sites if each.frame)
    variables = grouped((each.name, each) for each in sites if each.name and not each.frame)
    rows = [AliveRow(short_where(where), _parts(own), where) for where, own in lines.items()]
    rows += [AliveRow(f"`{clip(name, 60)}`", _parts(own)) for name, own in variables.items()]
    return _table(use, rows, "no known line")


def alive_by_module(use: MemoryUse) -> list[AliveRow]:
    """Numbered blocks are taken together, as in `blocks.*.attention`."""
    modules = grouped((each.module, each) for each in (use.step.sites if use.step else ()) if each.module)
    parents = {outer for path in modules for outer in _outwards(path)[:-1]}

    def folded(path: str) -> str:
        steps = zip(path.split("."), _outwards(path), strict=True)
        return ".".join("*" if name.isdecimal() and outer in parents else name for name, outer in steps)

    rows = []
    for name, paths in grouped((folded(path), path) for path in modules).items():
        told = (
            f"`{short_module(name)}` ({len(paths):,} of them)" if paths[1:] else f"`{short_module(paths[0])}`"
        )
        rows.append(AliveRow(told, _parts(site for path in paths for site in modules[path])))
    return _table(use, rows, "no one module")


def _outwards(path: str) -> list[str]:
    """The modules that hold it, the outermost first, and then itself."""
    return list(accumulate(path.split("."), lambda outer, name: f"{outer}.{name}"))


def _parts(sites: Iterable[MemorySite]) -> dict[MemoryPart, float]:
    return ranked(summed((site.part, site.bytes) for site in sites))


def _table(use: MemoryUse, rows: list[AliveRow], nameless: str) -> list[AliveRow]:
    if not (use.step and rows):
        return []
    rows, least = sorted(rows, key=lambda row: -row.bytes), _LEAST_ROW * use.step.bytes
    shown = [row for row in rows[:_MOST_ROWS] if row.bytes >= least]
    others = rows[len(shown) :]
    named = summed(pair for row in rows for pair in row.parts.items())
    left = {part: size - named[part] for part, size in use.step.peak.parts.items() if size > named[part]}
    rests = [
        AliveRow(f"{len(others):,} more", summed(pair for row in others for pair in row.parts.items())),
        AliveRow(nameless, left),
        AliveRow("on top, in a step that was not recorded in detail", {"other": use.unseen}),
    ]
    return shown + [row for row in rests if row.bytes >= least] if shown else []
