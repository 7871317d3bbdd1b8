"""The report at the end of `truestep run`. Of several ranks, one gives it for all."""

import contextlib
import os
import shlex
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import msgspec

from truestep.capture.process.launchers import LaunchedRank, is_running
from truestep.capture.process.recorder import Recorder
from truestep.capture.process.run_folder import PAGE, PERFETTO
from truestep.errors import InputError
from truestep.own_imports import Apart
from truestep.report.files import write_report, write_text
from truestep.trace.saved.job import find_job, rank_folders, read_note

if TYPE_CHECKING:
    from truestep.analysis.profile import RunProfile
    from truestep.report.model import Report

# How long a script that launched ranks waits for them to end, in seconds: as a rule, and after a failure.
_PATIENCE, _HURRIED_PATIENCE = 30.0, 2.0


@dataclass(frozen=True)
class Outputs:
    folder: Path | None
    json_file: Path | None
    html_file: Path | None


@dataclass
class FinalReport:
    recorder: Recorder
    outputs: Outputs
    launch: LaunchedRank | None  # where a launcher started truestep itself as a rank

    def __call__(self, hurried: bool) -> None:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
        with Apart(), contextlib.suppress(OSError), _stderr() as stderr:
            try:
                self._close(hurried, stderr)
            except InputError as error:
                print(f"truestep: {error}", file=stderr)
            except Exception as error:
                print(f"truestep: the report failed ({type(error).__name__}: {error})", file=stderr)

    def _close(self, hurried: bool, stderr: TextIO) -> None:
        recorder, launch = self.recorder, self.launch
        if launch and (recorder.is_rank or not recorder.launches):
            self._close_rank(launch, hurried, stderr)
            return
        if recorder.launches:
            failed = hurried and not recorder.limits.has_stopped()
            deadline = time.monotonic() + (_HURRIED_PATIENCE if failed else _PATIENCE)
            while not all(map(_all_ended, recorder.launches)) and time.monotonic() < deadline:
                time.sleep(0.05)
            if self._report_on_job(recorder.folder, stderr):
                return
        from truestep.analysis.whole_run.run import profile_run
        from truestep.runner.measured_peaks import add_peaks
        from truestep.trace.saved.folder import with_workers

        recording = recorder.session.recording
        as_saved = msgspec.structs.replace(recording, warnings=list(recording.warnings))
        run = profile_run(with_workers(recorder.folder, recording))
        add_peaks(recorder.session, as_saved, run.loops)
        self._give(run, recorder.folder, stderr)

    def _close_rank(self, launch: LaunchedRank, hurried: bool, stderr: TextIO) -> None:
        """The last rank to end reports, so none waits for another."""
        folder = self.recorder.folder.parent
        all_began = len(rank_folders(folder)) >= launch.local_size
        if all_began and _all_ended(folder):
            try:
                (folder / PAGE).touch(exist_ok=False)
            except FileExistsError:
                return  # another rank ended at the same moment
            except OSError:
                pass
            self._report_on_job(folder, stderr)
        elif not all_began or (launch.rank == 0 and hurried and not self.recorder.limits.has_stopped()):
            # The others may be killed before they can report.
            shown = self._shown(folder)
            print(
                f"truestep: rank {launch.rank} is saved. For all ranks: truestep report {shown}", file=stderr
            )

    def _report_on_job(self, folder: Path, stderr: TextIO) -> bool:
        from truestep.analysis.load import profile_job

        job = find_job(folder)
        if job is None:
            return False
        job.launches = [attempts[:1] for attempts in job.launches]
        # Machines that do not share the folder each report on their own ranks.
        has_first = any(attempts[0][0].rank == 0 for attempts in job.launches)
        self._give(profile_job(job), folder, stderr, write_outputs=has_first)
        return True

    def _give(self, run: "RunProfile", folder: Path, stderr: TextIO, write_outputs: bool = True) -> None:
        from truestep.report.chrome_trace import write_chrome_trace
        from truestep.report.html import render_html
        from truestep.report.model import report_on
        from truestep.report.terminal import print_report

        session, report = self.recorder.session, report_on(run)
        # The files come first: they must not be lost to a standard error that is closed.
        notes = []
        try:
            if write_outputs:
                write_report(report, self.outputs.json_file, self.outputs.html_file)
        except InputError as error:
            notes.append(f"truestep: {error}")
        if session.storage.is_whole:
            notes.append(f"Saved in {self._shown(folder)}")
            with contextlib.suppress(InputError, OSError):
                write_text(folder / PAGE, render_html(report))
                notes[-1] += f"; to see it, open {self._shown(folder) / PAGE}"
                if windows := [window for loop in report.loops for window in loop.windows]:
                    write_chrome_trace(windows[0], folder / PERFETTO, report.sources)
        if not (self.launch or self.recorder.launches):
            notes += _pointer_to_tune(run, report)
        print(file=stderr)
        untold = [warning for warning in report.warnings if warning not in session.told]
        print_report(replace(report, warnings=untold), stderr)
        print(*notes, sep="\n", file=stderr)

    def _shown(self, folder: Path) -> Path:
        start = self.recorder.plan.start
        return folder.relative_to(start) if folder.is_relative_to(start) else folder


def _pointer_to_tune(run: "RunProfile", report: "Report") -> list[str]:
    from truestep.findings.trying import has_candidates

    is_one_process = max(run.ranks, run.world_size) == 1
    if is_one_process and run.budget.ending != "raised" and has_candidates(report.loops, report.findings):
        command = shlex.join(run.budget.command)
        return [f"To try the edits, and get a patch that is proven faster: truestep tune {command}"]
    return []


def _all_ended(folder: Path) -> bool:
    notes = map(read_note, rank_folders(folder))
    return all(note and (note.ended or not is_running(note.host, note.pid)) for note in notes)


def _stderr() -> TextIO:
    """The script may have replaced or closed `sys.stderr`."""
    encoding = getattr(sys.__stderr__, "encoding", None)
    try:
        return open(2, "w", encoding=encoding, errors="replace", closefd=False)
    except OSError:
        return open(os.devnull, "w")
