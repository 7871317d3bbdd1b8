"""Recording one process of a run: the only one, a rank, or a script that launches ranks."""

import contextlib
import functools
import gc
import io
import os
import platform
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import msgspec
from msgspec import Struct

from truestep.capture.hooks.patches import Patches
from truestep.capture.process.children import watch_groups, watch_launches
from truestep.capture.process.limits import LimitReached
from truestep.capture.process.rank_limits import RankLimits
from truestep.capture.process.signals import hidden_handlers, others_muted
from truestep.capture.process.stopping import stop_program
from truestep.capture.session import Session
from truestep.capture.stacks.own_frames import hide_our_frames
from truestep.capture.stacks.user_code import UserCode
from truestep.trace.saved.folder import MANIFEST, WINDOWS, WORKERS
from truestep.trace.saved.job import NOTE, RankNote, write_note
from truestep.trace.saved.recording import Outcome


class RunPlan(Struct, kw_only=True):
    """What is the same for every process of a run."""

    title: str
    start: str  # the folder that lines are named from
    command: list[bytes] = []  # an argument need not be valid text
    own: list[str]
    foreign: list[str]
    steps: int | None
    seconds: float | None
    windowed: bool


class Recorder:
    def __init__(
        self,
        plan: RunPlan,
        folder: Path,
        note: RankNote | None = None,
        follows: bool = False,
        limits: RankLimits | None = None,
    ) -> None:
        """With a `note` this is a rank, and `folder` its own. With `follows`, it may launch ranks."""
        self.plan = plan
        self.limits = RankLimits(plan.steps, plan.seconds) if limits is None else limits
        code = UserCode(plan.start, plan.own, plan.foreign)
        self.session = Session(plan.title, folder, code, self.limits, plan.windowed)
        self.session.note_command([os.fsdecode(word) for word in plan.command], plan.start)
        self.launches: list[Path] = []  # the folders of the ranks that it has started
        # Called once, when the recording has been saved. It is told whether the program was cut short.
        self.on_end: Callable[[bool], None] = lambda _hurried: None
        self._note = note
        self._relaunch: Path | None = None
        self._follows, self._patches = follows, Patches()
        self._ending = threading.RLock()
        self._ended = self._reporting = False
        self._signal: int | None = None
        self.session.force_stop = self._force_stop
        self.session.on_limit = lambda: stop_program(self.session)
        self.session.storage.may_move = note is None

    @property
    def folder(self) -> Path:
        return self.session.folder

    @property
    def is_rank(self) -> bool:
        """Whether it is a peer of the processes that were started with it, whatever it launches."""
        return bool(self._note and self._note.joined and not self._relaunch)

    def start(self) -> None:
        if self._note:
            self._save_note()
            self._share(self.folder.parent)
        hidden_handlers.add(signal.SIGTERM, self._on_sigterm)
        watch_groups(self._patches, self._on_group)
        if self._follows:
            watch_launches(self._patches, self)
        self.session.start()

    def note_ending(self, error: BaseException | None) -> bool:
        """Returns whether a limit is what ended the program."""
        stopped = self.limits.explains(error)
        self.session.note_ending(Outcome("limit") if stopped else error)
        return stopped

    def end(self, hurried: bool) -> None:
        """Later calls change nothing."""
        with others_muted(), self._ending:
            self.limits.stop_watching()
            self.session.finish(hurried)
            if self._ended:
                return
            self._ended = self._reporting = True
            try:
                self._patches.remove()
                if self._note:
                    self._note.ended = True
                    self._save_note()
                if self._relaunch:
                    self._move_to(self._relaunch / "rank-0")
                self.on_end(hurried)
            finally:
                self._reporting = False
                if self._signal:
                    signal.raise_signal(self._signal)

    def spawning(self, function: Callable[..., Any]) -> Callable[..., Any]:
        folder = self._new_launch()
        if folder is None:
            return function
        self._share(folder, trains=False)
        return functools.partial(run_rank, function, self.plan, folder)

    def spawned(self) -> None:
        if self.limits.has_stopped():
            raise LimitReached
        self.limits.unshare()
        if self._relaunch:
            self._share(self._relaunch)

    def relaunching(self, command: Sequence[str]) -> Sequence[str]:
        if self._relaunch is None:
            self._relaunch = self._new_launch()
            if self._relaunch is None:
                return command
            self._note = RankNote(rank=0)
            self._save_note()
            self._share(self._relaunch)
        plan = msgspec.json.encode((self.plan, str(self._relaunch))).decode()
        return [command[0], "-m", "truestep", "run", "--part-of", plan, *command[1:]]

    def _new_launch(self) -> Path | None:
        number = len(self.launches) + 1
        folder = self.folder / f"launch-{number}" if number > 1 else self.folder
        try:
            folder.mkdir(parents=True, exist_ok=True)
            msgspec.json.encode((self.plan, str(folder)))
        except (OSError, UnicodeEncodeError) as error:
            self.session.warn(f"The processes that the script launched were not recorded: {error}.")
            return None
        self.launches.append(folder)
        self.session.storage.may_move = False
        return folder

    def _share(self, folder: Path, trains: bool = True) -> None:
        self.limits.share(folder, trains)
        self.limits.watch(lambda: self.session.times_stopped > 0, self._force_stop)

    def _on_group(self, rank: int, size: int) -> None:
        if self._note or size > 1:
            self._note = self._note or RankNote(rank=rank)
            if size > 1 or self._note.world_size <= 1:  # a rank may keep a group to itself
                self._note.rank = rank if size > 1 else self._note.rank
                self._note.world_size, self._note.joined = size, size > 1
                self._save_note()

    def _save_note(self) -> None:
        assert self._note
        self._note.host, self._note.pid = platform.node(), os.getpid()
        with contextlib.suppress(OSError, UnicodeEncodeError):  # the session warns of a full disk
            write_note(self.folder, self._note)

    def _move_to(self, folder: Path) -> None:
        """Only when Lightning launched the other ranks did this process turn out to be the first."""
        with contextlib.suppress(OSError):
            folder.mkdir()
            for name in (WINDOWS, WORKERS, NOTE, MANIFEST):
                if (self.folder / name).exists():
                    os.rename(self.folder / name, folder / name)

    def _on_sigterm(self, number: int, _frame: FrameType | None) -> None:
        def end() -> None:
            hidden_handlers.remove(number)
            # A launcher ends all ranks when one fails, and this one may be writing the report on them.
            if self._reporting:
                self._signal = number
                return
            with others_muted():
                self.session.note_ending(Outcome("limit" if self.limits.has_stopped() else "interrupted"))
                self.end(hurried=True)
                signal.raise_signal(number)

        if not self.session.defer(end):
            end()

    def _force_stop(self) -> None:
        self.session.note_ending(Outcome("limit"))
        self.end(hurried=True)
        _flush_files()
        os._exit(0)


def _flush_files() -> None:
    """As Python would in closing them. Not other pipes, which may be full with nobody to read them."""
    with contextlib.suppress(Exception):
        sys.stdout.flush()
    for each in gc.get_objects():
        if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(Exception):
                if each.writable() and each.seekable():
                    each.flush()


def child_recorder(plan: RunPlan, launch: Path, index: int) -> Recorder:
    """For a process that the script has launched. Its number stands for its rank until it joins a group."""
    folder = launch / f"rank-{index}"
    with contextlib.suppress(OSError):  # the session warns that it cannot save
        folder.mkdir(exist_ok=True)
    return Recorder(plan, folder, RankNote(rank=index))


def run_rank(function: Callable[..., Any], plan: RunPlan, launch: Path, index: int, *args: Any) -> None:
    """What `torch.multiprocessing` calls in place of the script's function."""
    recorder, hurried = child_recorder(plan, launch, index), True
    try:
        recorder.start()
        function(index, *args)
        hurried = False
    except BaseException as error:
        if not recorder.note_ending(error):
            hide_our_frames(error)
            raise
    finally:
        if os.getpid() == recorder.session.pid:
            recorder.session.leave_loops()
            recorder.end(hurried)
        hidden_handlers.clear()
