"""One recording, from start to finish. A fault in it ends the recording, never the program."""

import contextlib
import importlib
import os
import platform
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from time import perf_counter_ns, sleep
from types import FrameType
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from truestep import __version__, own_imports
from truestep.capture.facts.endings import outcome_of
from truestep.capture.facts.secrets import masked_command
from truestep.capture.hooks.patches import Patches
from truestep.capture.process.limits import SECOND, LimitReached, Limits, comes_of_limit, stopped_early
from truestep.capture.process.signals import hidden_handlers
from truestep.capture.process.storage import Storage
from truestep.capture.stacks.frames import is_waiting_for_threads, takes_signal
from truestep.capture.stacks.own_frames import in_fetch, in_finalizer
from truestep.capture.stacks.places import Places
from truestep.capture.stacks.sampler import WAKEUP_FD, Sampler
from truestep.capture.stacks.user_code import UserCode, encodable
from truestep.capture.steps.device_clock import DeviceError
from truestep.capture.steps.rows import add_samples
from truestep.errors import InputError
from truestep.trace.saved.recording import Outcome, Recording, Samples

if TYPE_CHECKING:
    from truestep.capture.hooks.instruments import Instruments

_SAVE_EVERY = 4 * SECOND  # a program that is killed loses no more
# A save would show in a detailed window, so that puts it off, for at most this long.
_SAVE_DELAY = 3 * SECOND
# Seconds for the device's backlog at the end. After an error or an interrupt, nobody wants to wait.
_WAIT, _HURRIED_WAIT = 2.0, 0.2
# A script that swallows `LimitReached` this often is not going to stop.
_MOST_SWALLOWED = 3
# Some ranks meet only in their group's first collective, which can be anywhere up to the next steps.
_CONNECTING, _STEPS_TO_CONNECT = "ranks may be meeting", 2


class Session:
    _running: "Session | None" = None

    def __init__(
        self, title: str, folder: Path, code: UserCode, limits: Limits | None = None, windowed: bool = True
    ) -> None:
        self.storage = Storage(folder, self.tell)
        self.recording = Recording(title=encodable(title), cores=_cores(), windowed=windowed)
        self.pid = os.getpid()
        self.times_stopped = 0
        self.follows_memory = True  # a run that is only timed has no use for that
        self.device_error: BaseException | None = None  # the program's own, not yet raised in it
        self.told: list[str] = []  # the warnings that have been printed already
        # Called when a limit is reached and raising an exception cannot end the program.
        self.force_stop: Callable[[], None] = lambda: None
        # Called on the loop's thread, when a limit first stops it.
        self.on_limit: Callable[[], None] = lambda: None
        self.limits = Limits() if limits is None else limits
        self.places = Places(code)
        self.sampler = Sampler(self._on_sample)
        self.patches = Patches()
        self._instruments: Instruments | None = None
        self._early: Samples = {}  # before torch is imported
        self._thread: int | None = None  # whose events count; None when the recording is off
        self._busy = self._failed = False
        self._deferred: list[Callable[[], None]] = []
        self._began = self._next_save = 0
        self._command: Sequence[str] = ()
        self._connecting = 0  # while ranks may be meeting: the count of ended steps by which they have

    @property
    def folder(self) -> Path:
        return self.storage.folder

    @property
    def has_failed(self) -> bool:
        """Whether a fault, of ours or of the device, ended the recording early."""
        return self._failed

    def note_command(self, command: Sequence[str], folder: str) -> None:
        self._command = command
        self.recording.command = [encodable(word) for word in masked_command(command)]
        self.recording.folder = encodable(folder)

    def note_ending(self, ending: Outcome | BaseException | None) -> None:
        """Or the exception that has left the program. The first counts: what follows may come of it."""
        if not isinstance(ending, Outcome):
            error, ending = ending, outcome_of(ending, self.places, self._command)
            if ending.ending == "raised" and self._instruments and not self.recording.outcome:
                ending = replace(ending, shortage=self._call(self._instruments.post_mortems.of, error))
        if ending.ending != "finished":
            self.recording.outcome = self.recording.outcome or ending

    def start(self) -> None:
        if Session._running:
            raise InputError("truestep is already recording this program")
        Session._running = self
        self._began = self.recording.began = perf_counter_ns()
        self._next_save = self._began + _SAVE_EVERY
        self.recording.versions.update(truestep=__version__, python=platform.python_version())
        self._thread = threading.get_ident()
        hidden_handlers.defer_with(self.defer)
        self.places.code.watch(self.patches, self.warn)
        self.patches.after_import(
            {"torch": partial(self._call, self._instrument), "truestep.loader": self._watch_loader}
        )
        self._save()
        if reason := self.sampler.start(self._give_up_signal):
            self._stop_sampling(reason)

    def leave_loops(self) -> None:
        """The calling thread's part of the program is over. Other threads may go on."""
        if self._instruments and self._thread == threading.get_ident() and not self._failed:
            self._call(self._instruments.steps.leave_all)

    def finish(self, hurried: bool = False) -> Recording:
        """Stop and save, waiting a little for the device. Later calls change nothing."""
        if Session._running is self:
            self._thread = None
            self.sampler.stop()
            try:
                if self._instruments and not self._failed:
                    self._call(self._instruments.steps.finish, _HURRIED_WAIT if hurried else _WAIT)
            finally:
                if self._instruments:
                    self._instruments.profiler.abandon()
                self._unhook()
                Session._running = None
                self.recording.finished = True
                usual = Outcome("limit" if self.times_stopped else "finished")
                self.recording.outcome = self.recording.outcome or usual
                self._save()
        return self.recording

    def defer(self, action: Callable[[], None]) -> bool:
        """From a signal handler: if the recording is in the middle of something, do `action` after that."""
        if not (self._busy or in_finalizer()) or self._thread not in (None, threading.get_ident()):
            return False
        if self._instruments:
            self._instruments.device.hurried = True
        self._deferred.append(action)
        return True

    def warn(self, message: str) -> None:
        if message not in self.recording.warnings:
            self.recording.warnings.append(message)

    def guard(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call into the recording, if it is on, this is its thread, and it is not in a call already."""
        if self._busy or self._thread != threading.get_ident():
            return None
        if self.times_stopped:
            # The script may clean up as it unwinds. Otherwise it has swallowed the exception.
            if not (comes_of_limit(sys.exc_info()[1]) or in_finalizer()):
                self._stop()
            return None
        result = None if self.device_error else self._call(function, *args)
        if self.device_error:
            if in_finalizer():
                return None
            self._give_up()
            error, self.device_error = self.device_error, None
            raise error
        if not self.sampler.is_running:
            self._call(self._unsampled)
        if self.limits:
            epochs = self._instruments.steps.epochs if self._instruments else None
            if self.limits.reached(epochs[-1] if epochs else None) and not in_finalizer():
                self._stop()
        return result

    @own_imports.apart
    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        was_busy, self._busy = self._busy, True
        try:
            return function(*args)
        except BaseException as error:
            if not isinstance(error, Exception) or self._is_the_scripts(error):
                self._recover()
                raise
            if isinstance(error, DeviceError) and error.__cause__:
                self._hold(error.__cause__)
            else:
                self._fail(error)
        finally:
            self._busy = was_busy
            if own_imports.scopes:
                own_imports.leave()
            if self._deferred and not was_busy and not in_finalizer():
                self._run_deferred()

    def _hold(self, error: BaseException) -> None:
        """CUDA tells of an error in queued work at whichever call comes next, and may do so only once."""
        self.device_error, self._failed = error, True
        self.warn(f"The recording ended at an error on the GPU: {str(error).partition(chr(10))[0]}")
        self._recover()

    def _run_deferred(self) -> None:
        if self._instruments:
            self._instruments.device.hurried = False
        try:
            while self._deferred:
                self._deferred.pop(0)()
        except BaseException:
            self._recover()
            raise

    def _recover(self) -> None:
        """An exception from a signal handler, such as Ctrl-C's, has cut some of our bookkeeping short."""
        if self._instruments:
            steps = self._instruments.steps
            self._instruments.batches.fetching = None
            steps.fast_path.end()
            steps.epochs[:] = [each for each in steps.epochs if hasattr(each, "step")]
            for each in steps.epochs:
                each.step.timed = False

    def _stop(self) -> None:
        self.times_stopped += 1
        self.sampler.pause("a limit")
        self.leave_loops()
        if self.times_stopped == 1:
            if doubt := stopped_early(self._instruments.steps.loops if self._instruments else []):
                self.warn(doubt)
            self.on_limit()
        if self.times_stopped > _MOST_SWALLOWED:
            self.force_stop()
        raise LimitReached

    def _on_sample(self, frame: FrameType, ticks: int, time: int, late: bool) -> None:
        if self._busy and self._instruments and self.limits.is_overdue():
            self._instruments.device.hurried = True
        self.guard(self._sample, frame, ticks, time, late)

    def _sample(self, frame: FrameType, ticks: int, time: int, late: bool) -> None:
        instruments, places = self._instruments, self.places
        if instruments and instruments.batches.fetching and not in_fetch(frame):
            self._recover()
        place = places.place_at(frame, bool(instruments and instruments.batches.fetching), late)
        if instruments is None:
            add_samples(self._early, {place: time})
            self.limits.sampled(frame, time)
        else:
            stack = places.places[place].stack
            if instruments.windows.owner:
                instruments.windows.sample(stack, time * late)
                instruments.steps.close_full_window()
            if not instruments.device.capturing:
                instruments.steps.leave_unless_inside(stack)
            instruments.steps.sample(place, ticks, time)
            if epochs := instruments.steps.epochs:
                self.sampler.pace(epochs[-1].loop.host_time, epochs[-1].loop.steps)
            else:
                self.sampler.pace(2 * SECOND)  # outside loops, a middling rate
                self.limits.sampled(frame, time)
        self._save_if_due()

    def _unsampled(self) -> None:
        """After each event, while no samples come."""
        steps = self._instruments.steps if self._instruments else None
        if steps and steps.ended >= self._connecting:
            self.sampler.resume(_CONNECTING)
        stepping = steps and steps.epochs and steps.epochs[-1].loop.is_real
        if stepping and self.recording.sampled and WAKEUP_FD in self.sampler.pauses:
            self._stop_sampling(WAKEUP_FD)
        self._save_if_due()

    def on_lazy_group(self) -> None:
        if self._instruments:
            self._connecting = self._instruments.steps.ended + _STEPS_TO_CONNECT
            self.sampler.pause(_CONNECTING)

    def _give_up_signal(self) -> None:
        self.sampler.stop()
        self._stop_sampling("the program handles SIGURG itself")

    def _stop_sampling(self, reason: str) -> None:
        self.sampler.pause("for good")
        self.recording.sampled = False
        self.warn(
            f"The line sampler was off ({reason}), so lines come from the detailed windows alone: "
            "rare costs are not named, and Python-heavy lines are approximate."
        )

    def adopt(self, trains: bool) -> None:
        """Follow a loop on another thread, if the first has none. A model call may only prepare data."""
        if self._thread is None or self._thread == threading.get_ident() or self._instruments is None:
            return
        if sys.modules["torch"]._C._current_graph_task_id() != -1:
            return  # on a GPU, hooks of the loop's own backward pass run on autograd's thread
        steps = self._instruments.steps
        if steps.epochs or any(loop.is_real for loop in steps.loops):
            if trains:
                self.warn("Another thread also trains. truestep follows one thread only.")
        elif trains or is_waiting_for_threads(self._thread):
            self._thread, deadline = threading.get_ident(), perf_counter_ns() + SECOND
            # Until the first thread has ended a sample that it is in, this one's steps would be dropped.
            while self._busy and perf_counter_ns() < deadline:
                sleep(0.001)
            self._stop_sampling("it works on the main thread only")

    def _instrument(self, torch: Any) -> None:
        began = perf_counter_ns()
        from truestep.capture.hooks.instruments import Instruments

        self._instruments = Instruments(self)
        self._instruments.steps.idle_since, self._instruments.steps.idle_samples = self._began, self._early
        self._early = {}
        self.recording.versions["torch"] = str(torch.__version__)
        # Loaders are described with its help. Better now than in the middle of the first loop.
        if "truestep.loader" not in sys.modules:
            importlib.import_module("truestep.loader.advice")
        self._instruments.windows.own_time += perf_counter_ns() - began

    def _watch_loader(self, module: Any) -> None:
        if self._instruments:
            self._call(self._instruments.loaders.watch_loader, module.Loader)

    def _is_the_scripts(self, error: Exception) -> bool:
        """A handler that was set before the recording may raise in the middle of our code."""
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        return any(self.places.code.name_of(f.f_code.co_filename) and takes_signal(f) for f in frames)

    def _fail(self, error: Exception) -> None:
        self._give_up()
        place = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{type(error).__name__}: {error} ({Path(place.filename).name}:{place.lineno})"
        self.tell(f"The recording stopped early, and the program ran on. {cause}")

    def _give_up(self) -> None:
        self._thread, self._failed = None, True
        self.sampler.stop()
        if self._instruments:
            self._instruments.steps.fast_path.end()
            with contextlib.suppress(Exception):
                self._instruments.steps.close_window(wait=False)
            self._instruments.profiler.abandon()
        self._unhook()

    def tell(self, message: str) -> None:
        """For what cannot wait for the report."""
        self.told.append(encodable(message))
        self.warn(self.told[-1])
        with contextlib.suppress(Exception):
            print(f"truestep: {message}", file=sys.__stderr__)

    def _unhook(self) -> None:
        if self._instruments:
            self._instruments.post_mortems.stop()
        hidden_handlers.defer_with(None)
        self.patches.remove()
        self.places.code.warn_of_edits()

    def _save_if_due(self) -> None:
        now = perf_counter_ns()
        in_window = self._instruments and self._instruments.windows.owner
        if now > self._next_save + (_SAVE_DELAY if in_window else 0):
            self._save()
            self._next_save = now + _SAVE_EVERY
            self.sampler.skip()
            if self._instruments:
                self._instruments.steps.leave_out(time := perf_counter_ns() - now)
                self._instruments.windows.own_time += time

    def _save(self) -> None:
        recording, places = self.recording, self.places
        recording.seconds = (perf_counter_ns() - self._began) / SECOND
        recording.stacks, recording.places = places.stacks, places.places
        recording.functions = places.functions
        recording.sources = places.code.sources
        recording.outside = dict(self._early)
        if self._instruments:
            recording.own_time = self._instruments.windows.own_time
            steps = self._instruments.steps
            recording.loops = [loop.record for loop in steps.loops if loop.is_real]
            places.thin(recording.loops)
            recording.device_name = self._instruments.device.name
            add_samples(recording.outside, steps.outside)
            add_samples(recording.outside, steps.idle_samples)
        try:
            self.storage.save(recording, in_loop=bool(self._instruments and self._instruments.steps.epochs))
        except OSError as error:
            if self._is_the_scripts(error):
                raise
            self.storage.failed(error)

    @classmethod
    def _after_fork(cls) -> None:
        """A child inherits the hooks, and must leave the recording to its parent."""
        session, cls._running = cls._running, None
        hidden_handlers.clear()
        if session:
            session._thread = None
            session.sampler.forget()
            session._unhook()
            if session._instruments:
                session._instruments.windows.forget()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Session._after_fork)
