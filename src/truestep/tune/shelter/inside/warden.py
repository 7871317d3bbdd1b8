"""The process that confines one program, and outlives it and its caller to end all that it started.

It reads a `Confinement`, and answers with the exit status, None, or why it could not confine the program.
The end of its input means that the caller has given up, or is dead.
"""

import marshal
import os
import re
import select
import signal
import sys
import time
from contextlib import suppress
from typing import NoReturn

from .janitor import ENDINGS, remove
from .plan import LANDLOCK, MIRRORED, Confinement
from .system import call

_SET_PDEATHSIG, _SET_CHILD_SUBREAPER = 1, 36  # from linux/prctl.h
_NOT_STARTED = 127  # as a shell has it
# These end by themselves once the rest have, and first remove what was left in /dev/shm, if that is shared.
_TIDIERS, _TIDYING_S = (
    (b"multiprocessing.resource_tracker", b"loky.backend.resource_", b"torch_shm_manager"),
    3,
)
# What torch's workers and OpenMP leave in /dev/shm if they are killed, each named after its process.
_LEFT = re.compile(r"(?:torch|__KMP_REGISTERED_LIB)_(\d+)(?:_\d+)*")
_LOOK_S = 0.25  # between looks at the caller, whose forked children would keep the input open after its death


def main() -> None:
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    for each in (*ENDINGS, signal.SIGCHLD):
        signal.signal(each, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    try:
        plan = Confinement(*marshal.load(sys.stdin.buffer))
    except EOFError:
        return
    if sys.platform == "linux":
        call("prctl", _SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # so that a process that detaches is still our child
    complaints, complain = os.pipe()
    earlier, ended = _shared_memory(), set[int]()
    if not (program := os.fork()):
        _become(plan, complain)
    os.close(complain)
    try:
        status = _wait(plan, program, woken, ended)
    finally:
        _end_all(program, _TIDYING_S * (plan.way in MIRRORED), ended)
        if plan.way in MIRRORED:
            _remove_left(_shared_memory() - earlier, ended)
        remove(plan.private)
    with suppress(BrokenPipeError):
        os.write(1, marshal.dumps(os.read(complaints, select.PIPE_BUF).decode() or status))


def _become(plan: Confinement, complain: int) -> NoReturn:
    try:
        os.setsid()
        for each in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
            signal.signal(each, signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(plan.output, 1)
        os.dup2(plan.output, 2)
        command = _enter_mirror(plan) if plan.way in MIRRORED else _enter_overlay(plan)
        if sys.platform == "linux":
            call("prctl", _SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        os.close(plan.output)
        os.close(plan.lifeline)
        try:
            os.execvpe(command[0], command, plan.environment)
        except OSError as error:
            os.write(2, os.fsencode(f"{plan.command[0]}: {error.strerror}\n"))
    except BaseException as error:
        os.write(complain, (str(error) or repr(error)).encode(errors="replace"))
    finally:
        os._exit(_NOT_STARTED)


def _enter_overlay(plan: Confinement) -> list[str]:
    from . import overlay

    overlay.enter(plan)
    os.chdir(plan.folder)
    return plan.command


def _enter_mirror(plan: Confinement) -> list[str]:
    from . import commands, landlock
    from .mirror import CONTENT, NAME, Mirror

    mirror = Mirror(plan.private)
    mirror.create(plan.temporary)
    for path, stand_in in plan.sources.items():
        place = mirror.locate(path, NAME)
        os.makedirs(os.path.dirname(place), exist_ok=True)
        os.replace(stand_in, place)
    os.chdir(mirror.locate(plan.folder, CONTENT))
    if plan.way == LANDLOCK:
        landlock.enter(plan)
    return commands.Arguments(mirror).of_command(plan.command)


def _wait(plan: Confinement, program: int, woken: int, ended: set[int]) -> int | None:
    deadline = time.monotonic() + plan.seconds
    while (left := deadline - time.monotonic()) > 0 and os.getppid() == plan.caller:
        ready = select.select([0, woken], [], [], min(left, _LOOK_S))[0]
        if 0 in ready or (woken in ready and set(os.read(woken, select.PIPE_BUF)) & set(ENDINGS)):
            break
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended.add(child[0])
            if child[0] == program:
                return os.waitstatus_to_exitcode(child[1])
    return None


def _end_all(program: int, grace: float, ended: set[int]) -> None:
    """The children of each that dies become ours, and are next."""
    deadline = time.monotonic() + grace
    with suppress(ChildProcessError):
        while True:
            if dead := os.waitpid(-1, os.WNOHANG)[0]:
                ended.add(dead)
                continue
            for child in _children() if sys.platform == "linux" else [program]:
                with suppress(OSError):
                    if time.monotonic() >= deadline or not _tidies(child):
                        os.kill(child, signal.SIGKILL)
            time.sleep(0.002)
    if sys.platform != "linux":
        with suppress(OSError):
            os.killpg(program, signal.SIGKILL)


def _shared_memory() -> set[str]:
    with suppress(OSError):
        return set(os.listdir("/dev/shm"))
    return set()


def _remove_left(new: set[str], ended: set[int]) -> None:
    for name in new:
        if (found := _LEFT.fullmatch(name)) and int(found[1]) in ended:
            with suppress(OSError):
                os.unlink(f"/dev/shm/{name}")


def _tidies(child: int) -> bool:
    with suppress(OSError), open(f"/proc/{child}/cmdline", "rb") as file:
        command = file.read()
        return any(name in command for name in _TIDIERS)
    return False


def _children() -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found
