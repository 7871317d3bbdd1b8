"""The page's listings: the loop, the user's functions that it calls, and sites with no source to show."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby

from truestep.analysis.profile import LoopProfile
from truestep.analysis.stacks import short_module
from truestep.analysis.sums import grouped
from truestep.analysis.views.costs import Cause, SiteCost
from truestep.report import wording
from truestep.report.listing import ListedLine, file_costs, loop_extent, weight, with_model_as_one
from truestep.report.model import Report
from truestep.report.page.highlight import Highlighted, Tokens
from truestep.text import clip, short_where, split_where
from truestep.trace.timeline import MODEL

_HOT = 0.01  # of a step; a cheaper line is not worth changing, and is folded away
_MOST_HOT = 40  # lines of a loop that are shown for their cost: about a screen
_LONGEST_BLOCK = 500  # how many lines up to look for a block's header, so that a huge file stays quick
_SHORT_LOOP = 25  # lines; a loop up to this long fits the screen, and is shown whole
# A shorter wait, as a share of the step, is a blocking call that found next to nothing to wait for.
_NOTABLE_WAIT = 0.005
# Each cause gets an arrow, so few are shown, and after the first only those with this share of the wait.
_MOST_CAUSES, _NOTABLE_CAUSE = 8, 0.04
# A trace can have thousands of operators, of which the first few take nearly all the time.
_MOST_OPERATORS = 10  # before the fold
_MOST_FOLDED_OPERATORS = 100  # and after it
_OPENS, _MOST_OPENED = 0.02, 12  # of a step: a cheaper site has nothing inside that is worth the room
_ROW_BYTES = 150  # about what a row's markup takes, and
_TOKEN_BYTES = 24  # a token's


@dataclass
class Entry:
    """A source line, or an operator."""

    key: str
    number: int | None
    tokens: Tokens
    cost: ListedLine | SiteCost | None = None
    site: SiteCost | None = None  # its own time, where it has any
    findings: list[int] = field(default_factory=list)
    backward_ms: float = 0.0  # of `cost`, which may hold the lines that it calls
    inside: int | None = None  # the number of its operators and functions in the page's data
    is_linked: bool = False  # from another section


@dataclass
class Passage:
    """Entries that are all shown or all folded. `entries` is empty where a fold was too large to keep."""

    folded: bool
    count: int
    entries: list[Entry]
    noun: str = "line"


@dataclass
class Listing:
    title: str
    note: str
    passages: list[Passage]


def key_of(site: SiteCost | Cause) -> str:
    """What ties a site to its row and to its blocks on the timeline."""
    return site.where or f"op:{site.module or site.activity or site.op or ''}"


def part_of(site: SiteCost | Cause) -> str:
    """What tells apart the sites that share a key, as those of a trace with stacks do."""
    return clip(site.op or "", 80)


def opened(listings: list[Listing], loop: LoopProfile) -> list[tuple[Entry, SiteCost]]:
    """The entries that are worth a look inside."""
    entries = (entry for each in listings for passage in each.passages for entry in passage.entries)
    costly = [(e, e.site) for e in entries if e.site and e.site.true_ms >= _OPENS * loop.step_ms > 0]
    return sorted(costly, key=lambda pair: -pair[1].true_ms)[:_MOST_OPENED]


def shown_causes(site: SiteCost | None, loop: LoopProfile) -> list[Cause]:
    """What a site waited for, if it waited long enough to matter."""
    if site is None or site.wait_ms < _NOTABLE_WAIT * loop.step_ms:
        return []
    others = site.waited_for[1:_MOST_CAUSES]
    return site.waited_for[:1] + [cause for cause in others if cause.ms >= _NOTABLE_CAUSE * site.wait_ms]


class Listings:
    def __init__(self, report: Report, fold_bytes: int) -> None:
        self._report = report
        self._fold_bytes = fold_bytes
        self._files: dict[str, Highlighted] = {}

    def of(self, index: int) -> list[Listing]:
        report, loop = self._report, self._report.loops[index]
        hot = {file: lines for file, lines in _hot_lines(report, index).items() if report.sources.get(file)}
        home, body = loop_extent(report, loop) or ("", range(0))
        listings = []
        if body:
            whole = len(body) <= _SHORT_LOOP
            shown = set(body) if whole else self._with_context(home, hot.get(home, set()) | {body[0]})
            listings.append(Listing(home, "the loop", self._passages(index, home, body, shown)))
        for file, lines in hot.items():
            others = lines - set(body) if file == home else lines
            if not others:
                continue
            count = len(report.sources.get(file, []))
            shown = self._with_context(file, others)
            everything = range(1, count + 1) if max(others) <= count else sorted(others)
            numbers = [number for number in everything if file != home or number not in body]
            note = "outside the loop" if file == home else ""
            listings.append(Listing(file, note, self._passages(index, file, numbers, shown)))
        return listings + _without_source(report, index, hot=bool(listings))

    def _with_context(self, file: str, lines: set[int]) -> set[int]:
        """The lines, their neighbours, and the headers of the blocks that they are in."""
        source = self._report.sources.get(file, [])
        shown = set(lines)
        for line in (line for line in lines if 0 < line <= len(source)):
            shown |= {n for n in (line - 1, line + 1) if 0 < n <= len(source) and source[n - 1].strip()}
            depth = _indent(source[line - 1])
            for number in range(line - 1, max(line - _LONGEST_BLOCK, 0), -1):
                text = source[number - 1]
                if not depth:
                    break
                if text.strip()[:1] not in ("", "#", ")") and _indent(text) < depth:
                    depth = _indent(text)
                    shown.add(number)
        return shown

    def _passages(self, index: int, file: str, numbers: Iterable[int], shown: set[int]) -> list[Passage]:
        report, loop = self._report, self._report.loops[index]
        if file not in self._files:
            self._files[file] = Highlighted(report.sources.get(file, []))
        source, costs = self._files[file], file_costs(report, loop, file)
        sites = {site.where: site for site in reversed(loop.sites)}

        def entry(number: int) -> Entry:
            where = f"{file}:{number}"
            site = sites.get(where)
            tokens = source.line(number) or ([("c", clip(site.op, 80))] if site and site.op else [])
            cost, found = costs.get(number), _found(report, index, where)
            sites_in = (loop.sites_under(where) if cost else []) or filter(None, [site])
            return Entry(where, number, tokens, cost, site, found, sum(s.backward_ms for s in sites_in))

        passages = []
        for is_shown, group in groupby(numbers, shown.__contains__):
            lines = list(group)
            # A fold takes a row itself, so it gains nothing on a line or two.
            if is_shown or len(lines) <= 2:
                passages.append(Passage(False, len(lines), [entry(line) for line in lines]))
            elif len(lines) * _ROW_BYTES > self._fold_bytes:
                passages.append(Passage(True, len(lines), []))
            else:
                entries = [entry(line) for line in lines]
                self._fold_bytes -= sum(map(_size, entries))
                passages.append(Passage(True, len(lines), entries if self._fold_bytes >= 0 else []))
        return passages


def _size(entry: Entry) -> int:
    return _ROW_BYTES * (4 if entry.cost else 1) + sum(_TOKEN_BYTES + len(text) for _, text in entry.tokens)


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())


def _hot_lines(report: Report, index: int) -> dict[str, set[int]]:
    """By file, the costliest first: the lines that take time, are waited for, or have a finding."""
    loop = report.loops[index]
    least = _HOT * loop.step_ms
    sites = [site for site in sorted(loop.sites, key=weight, reverse=True) if weight(site) >= least > 0]
    # The lines that lead to the loop hold all of its time, and say nothing.
    inside = (line for line in loop.lines if least <= weight(line) and line.true_ms < 0.999 * loop.step_ms)
    lines = sorted(inside, key=weight, reverse=True)
    wheres = [site.where for site in sites[:_MOST_HOT]]
    wheres += [cause.where for site in sites for cause in shown_causes(site, loop)][:_MOST_HOT]
    wheres += [f"{line.file}:{line.line}" for line in lines[:_MOST_HOT]]
    wheres += [finding.where for finding in report.findings if finding.loop == index]
    return {file: set(own) for file, own in grouped(filter(None, map(split_where, wheres))).items()}


def _found(report: Report, index: int, where: str | None) -> list[int]:
    own = (n for n, each in enumerate(report.findings) if where and (each.where, each.loop) == (where, index))
    return sorted(map(report.number_of, own))


def _without_source(report: Report, index: int, hot: bool) -> list[Listing]:
    """By true time, as the headline ranks them. `hot` keeps to those that matter, beside lines of source."""
    loop = report.loops[index]
    every = [site for site in loop.sites if not report.sources.get((split_where(site.where) or ("",))[0])]
    sites = sorted(with_model_as_one(every), key=lambda site: -site.true_ms)
    if hot:
        sites = [site for site in sites if weight(site) >= _HOT * loop.step_ms]
    # A site that only looks slow is shown too, for what it waits for.
    seeming = sorted(sites, key=weight, reverse=True)[: _MOST_OPERATORS // 2]
    shown = [site for at, site in enumerate(sites) if at < _MOST_OPERATORS or any(site is s for s in seeming)]
    others = [site for site in sites if not any(site is each for each in shown)]
    # A finding has a place but no operator, so it is no one row's where several share that.
    sharing = Counter(site.where for site in every)

    def passage(folded: bool, sites: list[SiteCost], noun: str) -> Passage:
        kept = sorted(sites, key=weight, reverse=True)[:_MOST_FOLDED_OPERATORS]
        entries = []
        for site in sorted(kept, key=lambda site: -site.true_ms):
            found = _found(report, index, site.where) if sharing[site.where] == 1 else []
            entries.append(
                Entry(key_of(site), None, _name(report, site), site, site, found, site.backward_ms)
            )
        return Passage(folded, len(entries), entries, noun)

    title, note, noun = "Operators", "no source line is known for these", "operator"
    if any(site.activity for site in sites):
        title, note, noun = "Inside the trainer", "no line of yours runs in these", "part"
    elif any(site.where for site in sites):
        title, note, noun = "Operators by place", "the source is not at hand", "place"
    modules = [site for site in every if site.activity == MODEL]
    passages = [
        passage(False, shown, noun),
        passage(True, others, noun),
        passage(True, modules, "model part"),
    ]
    return [Listing(title, note, [each for each in passages if each.count])] if shown else []


def _name(report: Report, site: SiteCost) -> Tokens:
    if site.activity:
        return [
            ("", clip("  ".join(dict.fromkeys(filter(None, [site.module or site.activity, site.op]))), 120))
        ]
    name = site.op or ("Python" if site.where else wording.site_label(report, site))
    inside = short_module(site.module) if site.module else site.function
    place = "".join(
        f"  {clip(each, 80)}" for each in (site.where and short_where(site.where, 24), inside) if each
    )
    return [("", clip(name, 120)), *[("c", place)] * bool(place)]
