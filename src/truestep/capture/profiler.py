"""Short torch.profiler sessions, each saved as a trace in the run's folder."""

import contextlib
import ctypes
import functools
import gzip
import os
import re
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from time import perf_counter_ns
from typing import Any

import torch
from torch._C._autograd import _disable_profiler, _profiler_enabled
from torch.autograd import profiler as autograd_profiler

from truestep.trace.recording import CLOCK_LABEL
from truestep.trace.timeline import Span

_MARKERS = 4
# Set by Nsight Systems and Nsight Compute. CUDA's profiling library serves one tool at a time.
_NSIGHT = ("NSYS_PROFILING_SESSION_ID", "CUDA_INJECTION64_PATH", "NV_COMPUTE_PROFILER_PERFWORKS_DIR")


class _Running:
    """Held by the thread on which a session runs. A process that exits with one running crashes."""

    def __init__(self) -> None:
        self._owner: int | None = threading.get_ident()

    def stop(self) -> Any:
        owner, self._owner = self._owner, None
        if owner != threading.get_ident():
            return None
        # Leaving the session as usual would wait for the device, and not even Ctrl-C could stop that.
        with _hushed():
            autograd_profiler._run_on_profiler_stop()
            return _disable_profiler()

    def __del__(self) -> None:
        with contextlib.suppress(Exception):
            self.stop()


_threads = threading.local()


def abandon() -> None:
    """Stop this thread's session, if it has one, and keep nothing."""
    _threads.running = None


class Profiler:
    def __init__(
        self,
        folder: Path,
        warn: Callable[[str], None],
        on_disk_error: Callable[[OSError], None],
        allowed: bool,
    ) -> None:
        self._allowed = allowed
        self._folder = folder
        self._warn = warn
        self._on_disk_error = on_disk_error
        self._markers: list[Span] = []
        self._count = 0
        self._thread: int | None = None  # on which a session of ours is running
        self._starting = False
        self._foreign = False
        self._spoiled = False

    def note_foreign(self, running: bool) -> bool:
        """A profiler is starting or stopping, on any thread. False if it is only ours."""
        if not self._starting:
            self._foreign = running
        return not self._starting

    def spoil(self) -> None:
        """If our session is still running, another has started over it. Exporting ours would crash."""
        self._spoiled = self._thread is not None

    def start(self, on_device: bool) -> bool:
        if not self._allowed:
            return False
        if self._foreign or _profiler_enabled():
            self._warn(
                "The program runs a profiler of its own, so truestep took no detailed window meanwhile."
            )
            return False
        if any(name in os.environ for name in _NSIGHT):
            self._warn("The program runs under Nsight, so truestep took no detailed window.")
            return False
        if threading.current_thread().daemon:
            self._warn("The loop runs on a daemon thread, where a detailed window cannot be closed safely.")
            return False
        # torch.profiler.profile would import much of torch's compiler, which takes seconds.
        session = autograd_profiler.profile(
            use_kineto=True, use_device="cuda" if on_device else None, record_shapes=True
        )
        self._starting = True
        try:
            with _hushed() as log:
                session.__enter__()
        finally:
            self._starting = False
        if on_device and (error := re.search(rb"CUPTI_ERROR_\w+", b"".join(log))):
            self._warn(f"CUDA's profiling library reported {error[0].decode()} as a detailed window began.")
        _threads.running = _Running()
        _let_children_exit()
        self._thread, self._spoiled = threading.get_ident(), False
        self._markers = _mark()
        return True

    def stop(self, keep: bool) -> tuple[str, list[Span]] | None:
        """Returns the name of the trace and its clock markers."""
        thread, self._thread = self._thread, None
        if thread != threading.get_ident():  # the session ends with its own thread
            return None
        markers = self._markers + _mark()
        result = _threads.running.stop()
        if self._spoiled or not keep:
            return None
        self._count += 1
        path = self._folder / f"{self._count}.json.gz"
        plain = path.with_suffix("")
        try:
            self._folder.mkdir(exist_ok=True)
            # The profiler only logs it when it cannot write.
            plain.write_bytes(b"{}")
            with _hushed():
                result.save(str(plain))
            with plain.open("rb") as source, gzip.open(path, "wb", compresslevel=1) as target:
                shutil.copyfileobj(source, target)
            plain.unlink()
        except OSError as error:
            for file in (plain, path):
                with contextlib.suppress(OSError):
                    file.unlink()
            self._on_disk_error(error)
            return None
        return path.name, markers


@functools.cache
def _let_children_exit() -> None:
    """Once the profiler has run, a forked child hangs in C's `exit`, on a thread that only its parent has.

    So in a child, `exit` flushes C's files and leaves. Python has shut down as usual by then.
    """

    def in_child() -> None:
        with contextlib.suppress(AttributeError):  # not glibc
            libc = ctypes.CDLL(None)
            libc.on_exit(libc._exit, None)
            libc["__cxa_atexit"](libc.fflush, None, None)

    if sys.platform == "linux":
        os.register_at_fork(after_in_child=in_child)


def _mark() -> list[Span]:
    """The trace has a clock of its own. Labels timed from outside tie it to ours."""
    markers = []
    for _ in range(_MARKERS):
        label = torch._C._profiler._RecordFunctionFast(CLOCK_LABEL)
        began = perf_counter_ns()
        with label:
            pass
        markers.append(Span(began, perf_counter_ns()))
    return markers


@contextlib.contextmanager
def _hushed() -> Iterator[list[bytes]]:
    """Keep the profiler's log lines off standard error, and pass on whatever else is written meanwhile.

    Once the block has ended, the list holds all that was written.
    """
    log: list[bytes] = []
    with contextlib.ExitStack() as files:
        try:
            caught = files.enter_context(tempfile.TemporaryFile())
            real = os.dup(2)
        except OSError:
            caught = None
        if caught is None:
            yield log
            return
        try:
            os.dup2(caught.fileno(), 2)
            yield log
        finally:
            os.dup2(real, 2)
            os.close(real)
            caught.seek(0)
            log += caught
            if others := b"".join(line for line in log if b".cpp:" not in line):
                os.write(2, others)
