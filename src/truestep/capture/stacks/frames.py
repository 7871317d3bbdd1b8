"""Walking the stack, and what it shows of a thread."""

import sys
from collections.abc import Iterator
from itertools import islice
from types import CodeType, FrameType

# torch's functions that run every module, and every backward pass.
MODULE_CALL, RUNS_BACKWARD = "_call_impl", "_engine_run_backward"


def frames_from(frame: FrameType | None, until: FrameType | None = None) -> Iterator[FrameType]:
    """Innermost first, without `until`. Unlike `traceback.walk_stack`, it works out no line numbers."""
    while frame is not None and frame is not until:
        yield frame
        frame = frame.f_back


def frames_of(thread: int | None) -> Iterator[FrameType]:
    return frames_from(sys._current_frames().get(thread or 0))


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def code_within(code: CodeType) -> Iterator[CodeType]:
    """It, and every function and class defined in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_within(constant)


def takes_signal(frame: FrameType) -> bool:
    """Whether a function could be a signal handler: it was given a frame."""
    code = frame.f_code
    arguments = [frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount + 1]]
    values = [value for each in arguments for value in (each if type(each) is tuple else [each])]
    return any(isinstance(value, FrameType) for value in values)


def is_waiting_for_threads(thread: int) -> bool:
    # The lock that `Thread.join` or `Future.result` waits on is a few calls beneath it.
    return any(
        each.f_code.co_name in ("join", "_shutdown", "result") for each in islice(frames_of(thread), 4)
    )
