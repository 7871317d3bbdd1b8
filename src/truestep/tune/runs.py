"""Running a version of the script in a fresh process, within the budget."""

import os
import signal
import sys
import time
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import msgspec

from truestep.analysis.whole_run.run import profile_run
from truestep.capture.process.script import Target
from truestep.capture.process.trial_limits import Stop
from truestep.capture.results.plan import Watch
from truestep.errors import InputError
from truestep.own_imports import PACKAGE
from truestep.report.model import Report, report_on
from truestep.text import duration
from truestep.trace.saved.folder import SavedRun, read_run
from truestep.tune.child import ORDER, RECEIPT, Order, Receipt
from truestep.tune.model import ONE_PROCESS, OutOfTime, RunFailed
from truestep.tune.progress import TuneProgress
from truestep.tune.shelter import Shelter
from truestep.tune.versions import Version
from truestep.tune.workload import Workload

_TAIL_LINES, _TAIL_BYTES = 20, 8000  # of a failed run's output: enough for most tracebacks
# With `-m`, a `truestep.py` in the user's folder would be taken for this package.
_START = (
    f"import sys; sys.path.insert(0, {os.path.dirname(PACKAGE)!a}); import truestep; del sys.path[0]; "
    "from truestep.tune.child import main; main(sys.argv[1])"
)
_OUT_OF_MEMORY = ("MemoryError", "out of memory", "can't allocate memory")


@dataclass(frozen=True)
class Survey:
    """A long run with detailed windows: what a version does, and what might be changed."""

    report: Report
    workload: Workload
    end: Stop | None  # None if the script ended by itself
    done: float | None  # the share of the whole run that it covers, where that is known

    @property
    def weighed(self) -> Workload:
        """With each loop's share of the whole run, which has no more of those that are over."""
        return (
            self.workload.shrunk_before(self.end.loop, self.done) if self.end and self.done else self.workload
        )

    @property
    def length(self) -> float | None:
        """The seconds that the whole run would spend in its loops."""
        return self.weighed.seconds / self.done if self.done else None


class Runs:
    """Each raises `RunFailed` after `patience` seconds, or `OutOfTime` if the deadline comes first."""

    def __init__(self, target: Target, shelter: Shelter, deadline: float, progress: TuneProgress) -> None:
        self.deadline = deadline  # by `time.monotonic`
        self.progress = progress
        self._target, self._shelter, self._numbers = target, shelter, count(1)

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def new_folder(self) -> Path:
        folder = self._shelter.scratch / f"run-{next(self._numbers)}"
        folder.mkdir()
        return folder

    def survey(self, version: Version, stop: Stop | None, look: float | None, patience: float) -> Survey:
        self.progress.on_run("profiling")
        run, receipt = self._run(version, patience, stop=stop, look=look, windowed=True)
        return Survey(report_on(profile_run(run)), Workload.of(run.recording), receipt.stop, receipt.done)

    def timed(self, version: Version, stop: Stop | None, patience: float) -> Workload:
        self.progress.on_run("timing")
        workload = Workload.of(self._run(version, patience, stop=stop)[0].recording)
        if not workload.seconds:
            raise RunFailed("ran no step that could be timed", version)
        return workload

    def watched(self, version: Version, stop: Stop | None, patience: float, watch: Watch) -> None:
        self.progress.on_run("checking results")
        self._run(version, patience, stop=stop, watch=watch)

    def hurried(self, version: Version, look: float, patience: float) -> bool:
        """Whether it came to its end."""
        self.progress.on_run("running to the end")
        return self._run(version, patience, look=look)[1].stop is None

    def _run(self, version: Version, patience: float, **order: Any) -> tuple[SavedRun, Receipt]:
        left, target = self.seconds_left, self._target
        if left <= 0:
            raise OutOfTime
        folder = self.new_folder()
        command = [os.fsencode(word) for word in (target.name, *target.args)]
        (folder / ORDER).write_bytes(
            msgspec.json.encode(Order(command=command, module=target.module, **order))
        )
        status = self._shelter.run(
            [sys.executable, "-c", _START, str(folder)],
            version.files,
            output := folder / "output",
            min(patience, left),
            {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0")},
        )
        if status is None and left <= patience:
            raise OutOfTime
        if status is None:
            raise RunFailed(
                f"hung or was far slower, and was stopped after {duration(1000 * patience)}", version
            )
        if not (folder / RECEIPT).exists():
            raise RunFailed(_death(status), version, _tail(output))
        receipt = msgspec.json.decode((folder / RECEIPT).read_bytes(), type=Receipt)
        if receipt.has_ranks:
            raise InputError(f"{target} starts ranks in other processes. {ONE_PROCESS}")
        run = read_run(folder)
        if (outcome := run.recording.outcome) and outcome.ending not in ("finished", "limit"):
            error, at = outcome.error or "it was interrupted", f" at {outcome.where}" * bool(outcome.where)
            how = "ran out of memory" if any(part in error for part in _OUT_OF_MEMORY) else "crashed"
            hint = ": tune gives it no input" * error.startswith("EOFError: EOF when reading")
            raise RunFailed(f"{how}{at} ({error}{hint})", version, _tail(output))
        output.unlink()
        return run, receipt


def _death(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed, as a process is when memory runs out"
    if status < 0:
        return f"crashed ({signal.strsignal(-status)})"
    return f"left with status {status} before anything was saved"


def _tail(output: Path) -> str:
    with output.open("rb") as file:
        file.seek(max(output.stat().st_size - _TAIL_BYTES, 0))
        return "\n".join(file.read().decode(errors="replace").splitlines()[-_TAIL_LINES:])
