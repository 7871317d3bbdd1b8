"""The answer for a terminal: the gain, its edits, what was dropped, and how to apply the patch."""

import math
import os
import re
import shlex
from pathlib import Path
from typing import TextIO

from truestep.findings.trying import is_lower_precision
from truestep.report import ansi
from truestep.report.ansi import BOLD, CAUTION, CODE, DIM, GOOD, PLAIN, Line, Piece, paragraph, row
from truestep.report.terminal import diff_lines, spaced, width_of
from truestep.text import counted, duration, listed, percent, printable, short_where
from truestep.tune.model import Trial, Tuning
from truestep.tune.trials import FREE_START_UP
from truestep.tune.wording import RESULTS, named, outcome, ratio

_ENDINGS = {"budget": "The budget ran out", "interrupted": "It was interrupted"}
_IMPORTS_US = re.compile(rb"(?m)^\+\s*(import|from) truestep\b")
_MOST_UNTRIED = 3  # faults: `truestep run` gives them all


def print_answer(tuning: Tuning, patch: Path, file: TextIO) -> None:
    ansi.write(_Answer(tuning, width_of(file)).lines(patch), file)


class _Answer:
    def __init__(self, tuning: Tuning, width: int) -> None:
        self._tuning, self._width = tuning, width

    def lines(self, patch: Path) -> list[Line]:
        tuning = self._tuning
        title = row(self._width, Piece(f"truestep tune: {short_where(tuning.title, 56)}", DIM))
        warnings = [line for each in tuning.warnings for line in self._say(each, CAUTION, "Warning: ")]
        return spaced(
            [
                [title, *(self._gain() if tuning.kept else self._no_gain())],
                *(self._kept(number, each) for number, each in enumerate(tuning.kept, 1)),
                self._dropped() + self._untried(),
                self._limits() + warnings,
                self._applying(patch),
            ]
        )

    def _say(self, text: str, style: str = PLAIN, lead: str = "") -> list[Line]:
        return paragraph(self._width, text, style, lead, hang=min(len(lead), 3)) if text else []

    def _gain(self) -> list[Line]:
        tuning, gain = self._tuning, self._tuning.gain
        headline = (
            f"{ratio(gain.ratio)} times as fast (95% interval: {ratio(gain.low)} to {ratio(gain.high)})"
        )
        told = []
        if tuning.before_ms and tuning.after_ms:
            told.append(f"{tuning.loop}: {duration(tuning.before_ms)} -> {duration(tuning.after_ms)} a step.")
        if tuning.runs:
            told.append(f"Measured anew against the original, in {counted(tuning.runs, 'run')} of each.")
        else:
            told.append(
                "This is the trials' own figure, which may be a lucky one: no second race confirmed it."
            )
        return self._say(headline, GOOD) + self._say(" ".join(told + self._whole_run()), PLAIN, "  ")

    def _whole_run(self) -> list[str]:
        tuning, told = self._tuning, []
        if tuning.length:
            saved = tuning.length * (1 - 1 / tuning.gain.ratio)
            before, after = (duration(1000 * each) for each in (tuning.length, tuning.length - saved))
            told.append(f"The run's loops would take about {after}, not {before}.")
        else:
            saved = math.inf
        if tuning.start_up > min(FREE_START_UP, saved / 4):
            told.append(
                f"It adds {duration(1000 * tuning.start_up)} of start-up, which is won back at step "
                f"{tuning.break_even:,}{'' if tuning.length else ': the length of the run is not known'}."
            )
        return told

    def _no_gain(self) -> list[Line]:
        tuning = self._tuning
        if tuning.before_ms is None:
            early = (
                f"{_ENDINGS[tuning.ending]} before the script had been profiled."
                if tuning.ending in _ENDINGS
                else ""
            )
            return self._say(early or "There is no loop to tune.", BOLD)
        tried = "No edit was proven faster" if tuning.trials else "There was no edit to try"
        step = f"{tuning.loop}: {duration(tuning.before_ms)} a step."
        return self._say(f"{tried}, so the patch is empty.", BOLD) + self._say(step, PLAIN, "  ")

    def _kept(self, number: int, trial: Trial) -> list[Line]:
        assert trial.gain
        total = sum(math.log(each.gain.ratio) for each in self._tuning.kept if each.gain)
        share = f"{percent(math.log(trial.gain.ratio) / total)} of the gain, " * (len(self._tuning.kept) > 1)
        lines = self._say(named(trial.finding.id, trial.where), BOLD, f"{number}. ")
        results = RESULTS[trial.verdict.results]
        told = f"{share}{ratio(trial.gain.ratio)} times as fast in its trial, with {results}."
        return lines + self._say(f"{told} {trial.finding.fix.advice}", PLAIN, "   ") + diff_lines(trial.edits)

    def _dropped(self) -> list[Line]:
        dropped = (each for each in self._tuning.trials if not each.kept)
        told = (f"{named(each.finding.id, each.where)}: {outcome(each)}." for each in dropped)
        return [line for text in told for line in self._say(text, PLAIN, "Dropped ")]

    def _untried(self) -> list[Line]:
        untried = self._tuning.untried
        lower = list(dict.fromkeys(each.id for each in untried if is_lower_precision(each)))
        faults = list(dict.fromkeys(each.id for each in untried if each.id not in lower))[:_MOST_UNTRIED]
        told = [
            f"With `--lower-precision` it would try {listed(lower)}." * bool(lower),
            f"`truestep run` has advice on {listed(faults)}, which only you can apply." * bool(faults),
        ]
        return self._say(" ".join(filter(None, told)))

    def _limits(self) -> list[Line]:
        tuning, told = self._tuning, []
        if tuning.ending in _ENDINGS and tuning.before_ms is not None and not tuning.tried_all:
            told.append(f"{_ENDINGS[tuning.ending]}, so more may be gained.")
        if tuning.kept:
            steps = min(each.verdict.steps for each in tuning.kept)
            told.append(
                f"The check of results covers the steps tried ({steps:,} or more), near the starting "
                "weights, and not convergence."
            )
            told += ["No trial ran the patched script to its end."] * tuning.unreached
        return self._say(" ".join(told), DIM)

    def _applying(self, patch: Path) -> list[Line]:
        tuning = self._tuning
        if not tuning.patch:
            return []
        needs = " It makes the script import truestep." * bool(_IMPORTS_US.search(tuning.patch))
        folder = f" -d {shlex.quote(tuning.root)}" * (tuning.root != os.curdir)
        command = Piece(printable(f"    patch -p1{folder} < {shlex.quote(str(patch))}"), CODE)
        return [
            *self._say(
                f"Your files are as they were. This applies the patch.{needs}"
                if tuning.protected
                else f"This applies the patch.{needs}"
            ),
            [command],
        ]
