"""The report as one HTML file that works offline."""

import base64
import hashlib
import re
import shlex
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from truestep import __version__, text
from truestep.analysis.profile import LoopProfile
from truestep.analysis.views.costs import Cause, SiteCost
from truestep.findings.memory import OUT_OF_MEMORY
from truestep.report import headline, inside_wording, memory_wording, run_wording, wording
from truestep.report.diff import diff_of
from truestep.report.listing import snippet, weight
from truestep.report.model import Report
from truestep.report.page.highlight import highlight
from truestep.report.page.listings import Entry, Listing, Listings, key_of, opened, part_of, shown_causes
from truestep.report.page.memory_data import FILLS, memory_data, place_of
from truestep.report.page.memory_rows import alive_by_line, alive_by_module
from truestep.report.page.rank_data import rank_data
from truestep.report.page.run_data import run_data
from truestep.report.page.step_data import step_data
from truestep.report.page.tree_data import tree_data

_SCRIPTS = ("chart", "step", "run", "memory", "listings", "trees", "icicle", "ranks", "page")
_STYLES = ("page", "listings", "inside", "memory")

# What keeps the page under 3 MB. All loops share each of these.
_MOST_LOOPS = 12
_MOST_RUN_ROWS = 12_000
_MOST_BLOCKS = 30_000
_MOST_RANKS = 4096
_MOST_MOMENTS = 720
_TREE_BYTES = 500_000
_FOLDED_SOURCE_BYTES = 400_000

_CODE = re.compile(r"`([^`]+)`")


class _Panel(NamedTuple):
    """A loop's tab."""

    number: int  # the loop's index
    profile: LoopProfile
    listings: list[Listing]
    data: dict[str, Any]  # for the scripts


def render_html(report: Report) -> str:
    loops = report.loops[:_MOST_LOOPS]
    listings, panels = Listings(report, _FOLDED_SOURCE_BYTES), []
    for index, loop in enumerate(loops):
        own = listings.of(index)
        _link(own, {row.where for row in alive_by_line(loop.memory)} if loop.memory else set())
        entries = opened(own, loop)
        trees = tree_data(report, loop, [site for _, site in entries], _TREE_BYTES // len(loops))
        for number, (entry, _) in enumerate(entries):
            entry.inside = number if trees["lines"][number] else None
        data = {
            "step": step_data(report, loop, _MOST_BLOCKS // len(loops)),
            "run": run_data(loop, _MOST_RUN_ROWS // len(loops)),
            "ranks": rank_data(loop, _MOST_RANKS // len(loops)),
            "trees": trees,
            "memory": memory_data(loop, _MOST_MOMENTS // len(loops)),
        }
        panels.append(_Panel(index, loop, own, data))
    # A trace holds a few steps of a run, and says nothing of the rest.
    is_trace = bool(loops) and not (report.budget.command or any(loop.whole_run for loop in loops))
    script = '"use strict";\n' + "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    findings = [(number, report.findings[index]) for number, index in enumerate(report.order, 1)]
    return _template().render(
        report=report,
        panels=panels,
        has_budget=bool(report.budget.seconds) and not is_trace,
        post_mortems=[pair for pair in findings if pair[1].id == OUT_OF_MEMORY],
        findings=[pair for pair in findings if pair[1].id != OUT_OF_MEMORY],
        style=Markup("".join(_asset(f"{name}.css") for name in _STYLES)),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        version=__version__,
    )


def _link(listings: list[Listing], wheres: set[str | None]) -> None:
    for entry in _entries(listings):
        entry.is_linked = entry.key in wheres


def _entries(listings: list[Listing]) -> Iterator[Entry]:
    return (entry for each in listings for passage in each.passages for entry in passage.entries)


def _asset(name: str) -> str:
    return files("truestep.report.page").joinpath(name).read_text(encoding="utf-8")


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader("truestep.report", "page"),
        autoescape=True,
        finalize=_printable,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters.update(
        duration=text.duration,
        percent=text.percent,
        counted=text.counted,
        figure=text.figure,
        size=text.size,
        clip=text.clip,
        command=shlex.join,
        part=lambda place: text.printable(part_of(place)),
        prose=_prose,
        key=_key,
        width=_width,
    )
    environment.globals.update(
        wording=wording,
        headline=headline,
        inside_wording=inside_wording,
        run_wording=run_wording,
        memory_wording=memory_wording,
        fills=FILLS,
        alive_by_line=alive_by_line,
        alive_by_module=alive_by_module,
        place_of=place_of,
        diff_of=diff_of,
        highlight=highlight,
        snippet=snippet,
        short_where=text.short_where,
        scale_of=_scale_of,
        shown_causes=shown_causes,
    )
    return environment.get_template("page.html")


def _printable(value: object) -> object:
    return text.printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _prose(sentence: str) -> Markup:
    parts = _CODE.split(text.printable(sentence.replace("\n", " ")))
    return Markup().join(Markup("<code>{}</code>").format(p) if n % 2 else p for n, p in enumerate(parts))


def _key(place: SiteCost | Cause) -> str:
    return text.printable(key_of(place))


def _width(part: float, whole: float = 1.0) -> str:
    return f"{min(part / whole, 1):.1%}" if whole > 0 and part > 0 else "0"


def _scale_of(listings: list[Listing]) -> float:
    """The time that fills a bar."""
    return max((weight(entry.cost) for entry in _entries(listings) if entry.cost), default=0.0)
