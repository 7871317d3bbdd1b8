"""What `tune` is doing: a line for each trial, and on a terminal one more that shows the present run."""

import io
import os
import time
from contextlib import suppress
from typing import TextIO

from truestep.report import ansi
from truestep.report.ansi import DIM, GOOD, PLAIN
from truestep.report.terminal import width_of
from truestep.text import clip, printable
from truestep.tune.model import Trial
from truestep.tune.wording import outcome, ratio


class TuneProgress:
    def __init__(self, file: TextIO | None, budget: float) -> None:
        self._file, self._budget, self._began = file or io.StringIO(), budget, time.monotonic()
        self._subject, self._runs = "the script", 0

    def say(self, text: str, style: str = DIM) -> None:
        self.wipe()
        try:
            ansi.write(ansi.paragraph(width_of(self._file), text, style, f"{self._spent:>5}  "), self._file)
        except OSError:  # a closed stream must not cost the patch
            give_up(self._file)

    def on_trial(self, subject: str) -> None:
        self._subject, self._runs = subject, 0

    def on_outcome(self, trial: Trial) -> None:
        verb, told = "Kept" if trial.kept else "Dropped", outcome(trial)
        if trial.is_hopeful and trial.gain:
            verb, told = (
                "Set aside",
                f"about {ratio(trial.gain.ratio)} times as fast, which is yet to be proven",
            )
        self.say(f"{verb} {self._subject}: {told}.", GOOD if trial.kept else PLAIN)

    def on_final(self) -> None:
        self._subject, self._runs = "the patch", 0
        self.say("Measuring the whole patch against the original.")

    def on_run(self, doing: str) -> None:
        self._runs += 1
        self._show(
            f"{self._spent:>5}  of {_clock(self._budget)}: {doing} for {self._subject}, run {self._runs}"
        )

    def wipe(self) -> None:
        self._show("")

    @property
    def _spent(self) -> str:
        return _clock(time.monotonic() - self._began)

    def _show(self, text: str) -> None:
        if ansi.is_terminal(self._file):
            with suppress(OSError, UnicodeError):
                self._file.write(f"\r\x1b[K{clip(printable(text), ansi.columns(self._file, 80) - 1)}")
                self._file.flush()


def give_up(stream: TextIO) -> None:
    """Python would fail at it again, in flushing it on the way out, and change the exit status."""
    with suppress(OSError), open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def _clock(seconds: float) -> str:
    return "{}:{:02}".format(*divmod(int(seconds), 60))
