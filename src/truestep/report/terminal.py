"""The report for a terminal: the answer first, and all of it on one screen."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TextIO

from truestep.analysis.profile import LoopProfile
from truestep.findings.engine import is_aside
from truestep.findings.model import NO_LOOP, Edit, Finding, Fix
from truestep.report import ansi, headline, inside_wording, memory_wording, run_wording, wording
from truestep.report.ansi import (
    ADDED,
    BOLD,
    CAUTION,
    CODE,
    DIM,
    GOOD,
    PLAIN,
    REMOVED,
    Line,
    Piece,
    paragraph,
    row,
)
from truestep.report.diff import diff_of
from truestep.report.model import Report
from truestep.report.terminal_inside import Inside
from truestep.report.terminal_settings import settings_lines
from truestep.report.terminal_table import Table
from truestep.text import counted, duration, percent, printable, short_where

_HEIGHT = 45  # lines: the whole report should fit on one screen
_FOR_SETTINGS = 3  # further lines: settings must not crowd out what was measured
# Columns: the table needs the first, a pipe gets the second, and prose beyond the third is hard to read.
_NARROWEST, USUAL_WIDTH, WIDEST = 40, 100, 120
_LEAST_TABLE, _MOST_TABLE = 8, 20  # lines: fewer show no loop, and more would bury the answer
_SIGNS = {"-": REMOVED, "+": ADDED, " ": DIM}
_MOST_EXPLAINED = 6  # loops: as many as are ever named


class _Amounts(NamedTuple):
    """How many of each thing to show."""

    fixes: int  # findings in full; those after them get one line
    findings: int
    loops: int  # further loops with their answer; those after them get one line
    waits: int
    input_parts: int
    inside: int  # lines on modules, library functions and operators
    advice: bool = False  # for each setting, which are otherwise only named
    repeats: bool = (
        True  # a later explanation's sketch, a wait that one explains, and a slight peak of memory
    )


# Tried in turn until the report fits. Warnings, explanations of waits and the best fix are never cut.
_AMOUNTS = [
    _Amounts(5, 8, 3, 3, 6, 20, advice=True),
    _Amounts(3, 6, 2, 2, 5, 16, advice=True),
    _Amounts(2, 6, 1, 2, 4, 13, advice=True),
    _Amounts(2, 4, 1, 1, 3, 10, advice=True),
    _Amounts(2, 4, 1, 1, 3, 10),
    _Amounts(2, 4, 1, 1, 3, 6),
    _Amounts(1, 4, 1, 1, 3, 10),
    _Amounts(1, 4, 1, 1, 3, 6),
    _Amounts(1, 4, 1, 1, 3, 6, repeats=False),
]


def print_report(report: Report, file: TextIO) -> None:
    encoding = getattr(file, "encoding", None) or "utf-8"
    blocks = "▏".encode(encoding, "ignore") != b""
    ansi.write(_Screen(report, width_of(file), blocks).lines(), file)


def width_of(file: TextIO) -> int:
    return max(min(ansi.columns(file, USUAL_WIDTH), WIDEST), _NARROWEST)


def render_text(report: Report, width: int = USUAL_WIDTH) -> str:
    """The report as it is printed, without colour."""
    return "".join(ansi.drawn(line, False) + "\n" for line in _Screen(report, width, True).lines())


class _Screen:
    def __init__(self, report: Report, width: int, blocks: bool) -> None:
        self._report = report
        self._width = max(width, _NARROWEST)
        self._table = Table(report, report.loops[0], self._width, blocks) if report.loops else None
        self._inside = Inside(report.loops[0], self._width, blocks) if report.loops else None

    def lines(self) -> list[Line]:
        least = len(self._table.lines(_LEAST_TABLE)) if self._table else 0
        for amounts in _AMOUNTS:
            settings = settings_lines(self._report, self._width, amounts.advice)
            advised = [self._findings(amounts), self._silence(), settings]
            above = [self._answer(amounts), *advised, self._split(amounts)]
            inside = self._inside.lines(amounts.inside) if self._inside else []
            below = [inside, self._other_loops(amounts), self._notes()]
            room = _HEIGHT + _FOR_SETTINGS * bool(settings) - len(spaced([*above, *below])) - 1
            if room >= least:
                break
        table = self._table.lines(min(max(room, least), _MOST_TABLE)) if self._table else []
        return spaced([*above, table, *below])

    def _say(self, text: str | None, style: str = PLAIN, lead: str = "", hang: int = 0) -> list[Line]:
        return paragraph(self._width, text, style, lead, hang) if text else []

    def _answer(self, amounts: _Amounts) -> list[Line]:
        report = self._report
        device = f" on {report.device.name}" if report.device and report.device.name else ""
        lines = [row(self._width, Piece(f"truestep: {short_where(report.title, 56)}{device}", DIM))]
        lines += self._say(run_wording.failure(report), CAUTION)
        lines += self._say(run_wording.whole_run(report), PLAIN, "Run: ", hang=2)
        lines += [line for cycle in run_wording.cycles(report) for line in self._say(cycle, PLAIN, "  ")]
        if not report.loops:
            return lines + self._say(wording.NO_LOOPS, BOLD)
        explained = any(each.id == "misplaced-wait" and not each.loop for each in report.findings)
        return lines + self._loop_answer(0, amounts.waits if amounts.repeats or not explained else 0)

    def _loop_heading(self, index: int) -> str:
        loop = self._report.loops[index]
        number = f"[{index + 1}] " if len(self._report.loops) > 1 else ""
        return f"{number}{wording.loop_name(loop)}: {wording.pace(loop)}"

    def _loop_answer(self, index: int, waits: int) -> list[Line]:
        report, loop = self._report, self._report.loops[index]
        told = [self._say(sentence, CAUTION, "  ") for sentence, _ in wording.waits(report, loop, waits)]
        # A further loop has no table, so there the verdict stands for the shares.
        verdict = wording.verdict(loop) if index or loop.verdict != "compute" else None
        told.insert(
            0,
            self._say(" ".join(filter(None, [headline.largest_costs(report, index), verdict])), PLAIN, "  "),
        )
        return self._say(self._loop_heading(index), BOLD) + [line for lines in told for line in lines]

    def _findings(self, amounts: _Amounts) -> list[Line]:
        findings = self._report.findings
        lines: list[Line] = []
        told = [
            index
            for index, each in enumerate(findings)
            if each.kind == "explanation" and not is_aside(each) and each.loop < _MOST_EXPLAINED
        ]
        order = [index for index in self._report.order if findings[index].kind != "setting"]
        ranked = [index for index in order if index not in told]
        # An upper bound says less than a gain does, so it must not crowd the gains out.
        sure = [index for index in ranked if findings[index].saves and not findings[index].at_most]
        bounded = any(findings[index].at_most for index in ranked[: amounts.fixes])
        on_memory = [index for index in order if findings[index].memory][:2]
        full = {*told, *on_memory, *ranked[: amounts.fixes], *sure[: amounts.fixes + bounded]}
        shown = full.union(ranked[: amounts.findings])
        brief = [
            index
            for index in order[1:]
            if index in told and findings[index].fix.sketch and not amounts.repeats
        ]
        for number, index in enumerate(order, 1):
            if index in shown:
                finding = findings[index]
                if index in brief:
                    finding = replace(finding, fix=Fix(finding.fix.advice))
                lines += self._finding(number, finding, in_full=index in full)
        if len(order) > len(full) or brief:
            hidden = len(order) - len(shown)
            more = f"{counted(hidden, 'more finding')}, and every fix," if hidden > 0 else "Every fix is"
            lines += self._say(f"{more} in the HTML and JSON reports.", DIM, "   ")
        return lines

    def _silence(self) -> list[Line]:
        told = wording.silence(self._report, 0) if self._report.loops else []
        where = " in loop 1." if len(self._report.loops) > 1 else "."
        return [
            line
            for head, text in told
            for line in self._say(f"{head.replace('.', where)} {text}", PLAIN, hang=2)
        ]

    def _finding(self, number: int, finding: Finding, in_full: bool) -> list[Line]:
        gain = wording.gain(finding)
        if len(self._report.loops) > 1 and finding.loop != NO_LOOP:
            seconds = self._report.seconds_saved(finding)
            gain += f" in loop {finding.loop + 1}" + (f" ({duration(1000 * seconds)})" if seconds else "")
        caveats = "; ".join(wording.caveats(finding, self._report))
        heading = [
            Piece(f"{number}. ", BOLD),
            Piece(gain[0].upper() + gain[1:], GOOD if finding.saves else BOLD),
            Piece(f": {finding.id}" + (f" at {short_where(finding.where)}" if finding.where else ""), BOLD),
        ]
        note = Piece(f" ({caveats})" if caveats else "", CAUTION if finding.changes_results else DIM)
        lines = [row(self._width, *heading, note)]
        if not in_full:
            return lines
        if sum(len(piece.text) for piece in [*heading, note]) > self._width:
            lines = [row(self._width, *heading), *self._say(note.text, note.style, "   ")]
        lines += self._say(finding.why, PLAIN, "   ")
        lines += self._say(finding.fix.labelled, PLAIN, f"   {wording.advice_label(finding)} ", hang=3)
        # Code is neither wrapped nor clipped, so that it can be copied.
        lines += [
            [Piece(f"       {printable(code)}", CODE)] for code in (finding.fix.sketch or "").splitlines()
        ]
        return lines + diff_lines(finding.fix.edits)

    def _split(self, amounts: _Amounts) -> list[Line]:
        if not self._report.loops:
            return []
        loop = self._report.loops[0]
        startup = None if self._report.budget.expenses else wording.startup(loop)
        text = " ".join(filter(None, [_shares(loop), startup, wording.compiling(loop)]))
        lines = self._say(text, PLAIN, "Step:  ") + self._say(
            wording.ranks(self._report, loop), PLAIN, "Job:   "
        )
        lines += self._say(inside_wording.step_rate(loop), PLAIN, "Work:  ")
        lines += self._say(memory_wording.summary(loop, amounts.repeats), PLAIN, "Memory: ")
        if wording.input_matters(loop):
            parts = [part for part in loop.input if part.ms >= 0.01 * loop.step_ms][: amounts.input_parts]
            for index, part in enumerate(parts):
                hidden = f" ({work})" if (work := wording.in_a_worker(part)) else ""
                cost = f"{'' if index else 'Input:':<6} {duration(part.ms):>8}  "
                name = wording.input_part(self._report, loop, part)
                lines.append(row(self._width, Piece(cost), Piece(name), Piece(hidden, DIM)))
        return lines

    def _other_loops(self, amounts: _Amounts) -> list[Line]:
        loops = self._report.loops
        lines: list[Line] = []
        shown = min(len(loops), amounts.loops + 3)
        for index in range(1, shown):
            if index <= amounts.loops:
                lines += self._loop_answer(index, 1)
            else:
                verdict = Piece(f"; verdict: {loops[index].verdict}")
                lines.append(row(self._width, Piece(self._loop_heading(index), BOLD), verdict))
        if len(loops) > shown:
            lines += self._say(
                f"{counted(len(loops) - shown, 'more loop')} in the HTML and JSON reports.", DIM
            )
        return lines

    def _notes(self) -> list[Line]:
        report = self._report
        lines = [] if report.loops else self._say(wording.outside(report, 5))
        lines += self._say(wording.overhead(report.loops), DIM)
        for warning in report.warnings:
            lines += self._say(warning, CAUTION, "Warning: ", hang=2)
        return lines


def diff_lines(edits: Sequence[Edit]) -> list[Line]:
    lines: list[Line] = []
    for path, rows in diff_of(edits):
        lines.append([Piece(f"   --- {printable(path)}", DIM)])
        for sign, at, text in rows:
            lines.append([Piece(f"{at or '':>6} ", DIM), Piece(f"{sign} {printable(text)}", _SIGNS[sign])])
    return lines


def _shares(loop: LoopProfile) -> str:
    text = ", ".join(f"{share} {percent(part)}" for share, part in wording.shares(loop)) or "not split"
    busy = wording.device_busy(loop)
    return f"{text}. {busy}." if busy else f"{text}."


def spaced(sections: list[list[Line]]) -> list[Line]:
    return [line for section in sections if section for line in [[], *section]][1:]
