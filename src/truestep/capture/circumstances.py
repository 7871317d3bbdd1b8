"""What the stack says about the moment at which truestep has been called."""

import sys
import traceback
from itertools import islice
from types import FrameType

from truestep.capture.limits import comes_of_limit

_FETCHES = ("watched_iter", "watched_next", "watched_relay")


def in_finalizer() -> bool:
    """An exception raised here would be printed and dropped."""
    frames = islice(traceback.walk_stack(sys._getframe(1)), 6)
    return any(
        frame.f_globals.get("__name__") == "weakref" or frame.f_code.co_name == "finalize_workers"
        for frame, _ in frames
    )


def in_fetch(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code.co_name not in _FETCHES:
        frame = frame.f_back
    return frame is not None


def is_unwinding() -> bool:
    """Whether the script is in an `except` or `finally` block because a limit was reached."""
    return comes_of_limit(sys.exc_info()[1])


def takes_signal(frame: FrameType) -> bool:
    """Whether a function could be a signal handler: it was given a frame."""
    code = frame.f_code
    arguments = [frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount + 1]]
    values = [value for each in arguments for value in (each if type(each) is tuple else [each])]
    return any(isinstance(value, FrameType) for value in values)


def is_waiting_for_threads(thread: int) -> bool:
    frame = sys._current_frames().get(thread)
    names = [each.f_code.co_name for each, _ in islice(traceback.walk_stack(frame), 4)] if frame else []
    return not {"join", "_shutdown", "result"}.isdisjoint(names)
