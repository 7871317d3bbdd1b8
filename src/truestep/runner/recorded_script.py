"""A script under `truestep run`: record it, and report however it ends."""

import contextlib
import os
import sys
from pathlib import Path
from typing import NoReturn

import msgspec

from truestep.capture.process.commands import entry_point_of
from truestep.capture.process.exiting import exit_as_python_would, join_threads, show_ending
from truestep.capture.process.launchers import launch_of
from truestep.capture.process.recorder import Recorder, RunPlan, child_recorder
from truestep.capture.process.run_folder import make_rank_folder, make_run_folder, note_of
from truestep.capture.process.script import Target, find_package, run_script
from truestep.capture.process.signals import hidden_handlers
from truestep.capture.stacks.frames import frames_from
from truestep.errors import InputError
from truestep.runner.final_report import FinalReport, Outputs


def plan_for(target: Target, steps: int | None, seconds: float | None, windowed: bool) -> RunPlan:
    return RunPlan(
        title=str(target),
        start=os.getcwd(),
        command=[os.fsencode(word) for word in (*["-m"] * target.module, target.name, *target.args)],
        own=_own_code(target),
        foreign=_files_beneath() + _stub(target),
        steps=steps,
        seconds=seconds,
        windowed=windowed,
    )


def recorder_for(
    target: Target, steps: int | None, seconds: float | None, windowed: bool, outputs: Outputs
) -> Recorder:
    plan = plan_for(target, steps, seconds, windowed)

    if launch := launch_of(os.environ):
        note = note_of(launch)
        # Some launchers start one process on each machine, which then starts that machine's ranks.
        follows = "LOCAL_RANK" not in os.environ
        recorder = Recorder(plan, make_rank_folder(outputs.folder, target.name, launch), note, follows)
    else:
        recorder = Recorder(plan, make_run_folder(outputs.folder, target.name), follows=True)
    recorder.on_end = FinalReport(recorder, outputs, launch)
    return recorder


def relaunched_recorder(part_of: str) -> Recorder:
    """For a further rank that Lightning has started. The first one reports."""
    try:
        plan, launch = msgspec.json.decode(part_of, type=tuple[RunPlan, str])
        index = int(os.environ["LOCAL_RANK"])
    except (msgspec.DecodeError, KeyError, ValueError):
        raise InputError("--part-of is for truestep's own use") from None
    plan.foreign += _files_beneath()
    return child_recorder(plan, Path(launch), index)


def run_recorded(target: Target, recorder: Recorder) -> NoReturn:
    session = recorder.session
    recorder.start()
    error = run_script(target)
    session.leave_loops()
    stopped = recorder.note_ending(error)
    error = None if stopped else show_ending(error)
    stopped |= session.times_stopped > 0
    if not stopped:
        session.note_ending(join_threads())  # the script's work may go on in them
    if os.getpid() == session.pid:  # a forked child leaves the report to its parent
        with contextlib.suppress(KeyboardInterrupt):
            recorder.end(hurried=stopped or error is not None)
    hidden_handlers.clear()
    exit_as_python_would(error)


def _own_code(target: Target) -> list[str]:
    """What the user asked to run is theirs, even if it is installed."""
    module = target.name if target.module else entry_point_of(target.name)
    if module is None:
        return [os.path.realpath(target.name)]
    package = module.partition(".")[0]
    return [] if package in ("torch", "truestep", *sys.stdlib_module_names) else find_package(package)


def _stub(target: Target) -> list[str]:
    """The few lines of an installed command were written by its installer."""
    is_command = not target.module and entry_point_of(target.name)
    return [os.path.join(os.getcwd(), target.name)] if is_command else []


def _files_beneath() -> list[str]:
    """The files that started truestep are on the stack beneath the script."""
    return [frame.f_code.co_filename for frame in frames_from(sys._getframe())]
