"""The comparison for a terminal: the change first, and the gate's verdict last, where a CI log ends."""

import math
from typing import TextIO

from truestep.compare.changes import MOVED
from truestep.compare.gate import BETWEEN_RUNS
from truestep.compare.model import Comparison, FindingChange, LineChange, LoopChange
from truestep.compare.wording import change, memory_change, span
from truestep.report import ansi
from truestep.report.ansi import BOLD, CAUTION, DIM, GOOD, PLAIN, Line, Piece, paragraph, row
from truestep.report.terminal import spaced, width_of
from truestep.text import counted, duration, listed, percent, short_where, size

_BAD = "1;31"
# So that it fits a screen. The JSON has them all.
_MOST_LINES, _MOST_LATER_LINES = 8, 3
_MOST_REASONS = 10
_COLUMN = 9
_GATE = {
    "passed": ("Passed", GOOD),
    "inconclusive": ("Passed, but inconclusive", CAUTION),
    "failed": ("Failed", _BAD),
}


def print_comparison(comparison: Comparison, file: TextIO) -> None:
    width = width_of(file)
    sections = [_loop(loop, width, first=not index) for index, loop in enumerate(comparison.loops)]
    sections[0].insert(0, _title(comparison, width))
    notes = [paragraph(width, text, CAUTION, "Warning: ", hang=2) for text in comparison.warnings]
    sections += [[line for note in notes for line in note], _gate(comparison, width)]
    ansi.write(spaced(sections), file)


def _title(comparison: Comparison, width: int) -> Line:
    before, after = (
        short_where(title, 32) + f" ({runs} runs)" * (runs > 1)
        for title, runs in zip(comparison.titles, comparison.runs, strict=True)
    )
    return row(width, Piece(f"truestep: {before} -> {after}", DIM))


def _loop(loop: LoopChange, width: int, first: bool) -> list[Line]:
    interval, verdict, style = loop.interval, change(loop.ratio), BOLD
    if _unclear(loop):
        verdict = "no clear change"
    elif interval and loop.sample_ratio is None:
        style = GOOD if loop.ratio < 1 else _BAD
    times = f"{duration(loop.before_ms)} -> {duration(loop.after_ms)} a step"
    lines = paragraph(width, f"{loop.name}: {times}, {verdict}", style)
    for sentence in (_evidence(loop), _per_sample(loop)):
        if sentence:
            lines += paragraph(width, sentence, PLAIN, "  ")
    parts = [_findings(loop, width), _shares(loop, width) + _memory(loop, width)]
    parts.append(_table(loop, width, _MOST_LINES if first else _MOST_LATER_LINES))
    for part in filter(None, parts):
        lines += [[], *part] if first else part
    return lines


def _unclear(loop: LoopChange) -> bool:
    return loop.interval is not None and loop.interval.low <= 1 <= loop.interval.high


def _evidence(loop: LoopChange) -> str:
    if loop.interval is None:
        return "No interval: there are too few steps to tell how much of this is noise."
    said = f"95% interval: {span(loop.interval)}"
    if loop.interval.basis == "within-runs":
        return f"{said}, within the runs. Separate runs vary more: give a folder of repeats to count that."
    before, after = loop.runs
    lone = " The lone run is taken to vary as the others do." * (1 in loop.runs)
    return f"{said}, between runs ({before} before, {after} after).{lone}"


def _per_sample(loop: LoopChange) -> str | None:
    if loop.sample_ratio is None:
        return None
    before, after = loop.batch_sizes
    return f"The batch size went from {before} to {after}; a sample is {change(loop.sample_ratio)}."


def _name(finding: FindingChange) -> str:
    return finding.id + (f" at {short_where(finding.where)}" if finding.where else "")


def _predicted(finding: FindingChange) -> str:
    return "unknown" if finding.predicted is None else percent(finding.predicted)


def _worth(finding: FindingChange) -> str:
    return f"{size(finding.leak.growth.rate)} a step" if finding.leak else f"gain {_predicted(finding)}"


def _achieved(loop: LoopChange) -> str:
    if loop.achieved < 0:
        return "none"
    scale = (1 - loop.achieved) / loop.ratio
    said = f"{round(loop.achieved * 100)}%"
    if loop.interval:
        least, most = (round((1 - ratio * scale) * 100) for ratio in (loop.interval.high, loop.interval.low))
        said += f" ({least}% to {most}%)" * (least != most)
    return said + " a sample" * (loop.sample_ratio is not None)


def _findings(loop: LoopChange, width: int) -> list[Line]:
    acted = [finding for finding in loop.findings if finding.acted_on and not finding.leak]
    lines = []
    for finding in acted:
        gain = f"predicted gain {_predicted(finding)}"
        gain += f", achieved {_achieved(loop)}" if len(acted) == 1 else " alone"
        if finding.status == "gone":
            lines += paragraph(width, f"{_name(finding)}: {gain}.", PLAIN, "Gone:   ")
        else:
            lines += paragraph(width, f"{_name(finding)}: {gain}. It is still found.", PLAIN, "Edited: ")
    if len(acted) > 1:
        together = f"Achieved by all changes together: {_achieved(loop)}. Predicted gains do not add."
        lines += paragraph(width, together, PLAIN, " " * 8)
    for finding in (each for each in loop.findings if each.acted_on and each.leak):
        lead, still = ("Gone:   ", "") if finding.status == "gone" else ("Edited: ", " It is still found.")
        lines += paragraph(width, f"{_name(finding)} ({_worth(finding)}).{still}", PLAIN, lead)
    if remaining := [_name(finding) for finding in loop.findings if finding.status == "remains"]:
        lines += paragraph(width, f"{listed(remaining)}.", DIM, "Still:  ")
    if new := [f"{_name(each)} ({_worth(each)})" for each in loop.findings if each.status == "new"]:
        lines += paragraph(width, f"{listed(new)}.", CAUTION, "New:    ")
    return lines


def _shares(loop: LoopChange, width: int) -> list[Line]:
    least = MOVED * max(loop.before_ms, loop.after_ms)
    moves = sorted(loop.shares.items(), key=lambda item: -abs(item[1][1] - item[1][0]))
    told = [f"{share} {duration(a)} -> {duration(b)}" for share, (a, b) in moves if abs(b - a) >= least]
    lines = paragraph(width, f"{', '.join(told)}.", PLAIN, "Step:   ") if told else []
    # Work that was moved out of the loop is not work saved. Start-up varies by a second or so anyway.
    shorter, longer = sorted(loop.startup_ms)
    if longer > 1.5 * shorter + 1000:
        before, after = map(duration, loop.startup_ms)
        lines += paragraph(width, f"{before} -> {after}, left out of the step.", PLAIN, "Start:  ")
    return lines


def _memory(loop: LoopChange, width: int) -> list[Line]:
    told = memory_change(*loop.memory) if loop.memory else None
    return paragraph(width, told, PLAIN, "Memory: ") if told else []


def _table(loop: LoopChange, width: int, most: int) -> list[Line]:
    if not loop.lines:
        return []
    step_ms = max(loop.before_ms, loop.after_ms)
    unit, scale = ("s", 1000) if step_ms >= 10_000 else ("ms", 1)
    # The step has three significant digits, and every line as many decimals as the step.
    digits = min(4, max(1, 2 - math.floor(math.log10(step_ms / scale))))
    noun = "line" if any(line.before_where or line.after_where for line in loop.lines) else "operator"
    names = "".join(f"{name:>{_COLUMN}}" for name in ("before", "after", "change"))
    title = f"{noun}s whose true time moved" + ", perhaps by noise" * _unclear(loop)
    lines = [row(width, Piece(f"{names} {unit:<3}", BOLD), Piece(title, DIM))]
    for line in loop.lines[:most]:
        times = "".join(f"{ms / scale:>{_COLUMN}.{digits}f}" for ms in (line.before_ms, line.after_ms))
        move = (line.after_ms - line.before_ms) / scale
        moved = Piece(f"{move:>+{_COLUMN}.{digits}f}    ", GOOD if move < 0 else _BAD)
        lines.append(row(width, Piece(times), moved, Piece(_where(line), DIM), Piece(line.text)))
    if len(loop.lines) > most:
        more = counted(len(loop.lines) - most, f"more {noun}")
        lines.append(row(width, Piece(f"{' ' * (3 * _COLUMN + 4)}{more} in the JSON.", DIM)))
    return lines


def _where(line: LineChange) -> str:
    where = line.after_where or line.before_where
    if where is None:
        return ""
    return short_where(where, 24) + ("  " if line.change == "same" else f" ({line.change})  ")


def _gate(comparison: Comparison, width: int) -> list[Line]:
    if (gate := comparison.gate) is None:
        return []
    word, style = _GATE[gate.outcome]
    lines = paragraph(width, f"{word}: --fail-if-slower {gate.percent:g}%", style)
    reasons = gate.reasons[:_MOST_REASONS]
    if more := len(gate.reasons) - len(reasons):
        reasons.append(f"{counted(more, 'more reason')} in the JSON.")
    if comparison.runs == (1, 1) and gate.percent < 100 * BETWEEN_RUNS and gate.outcome != "failed":
        reasons.append(
            f"One run a side can show a slowdown of over {BETWEEN_RUNS:.0%}, but cannot tell a smaller one "
            f"from noise. To hold the code to {gate.percent:g}%, give each side a folder of repeats."
        )
    return lines + [line for reason in reasons for line in paragraph(width, reason, PLAIN, "  ")]
