"""Telling the recording's own frames from the program's. Nothing else tests our paths or function names.

They are kept out of tracebacks, of samples and of torch.compile. Those of `Loader` and `Timer` are not ours
in this sense: the program calls them as it does any library.
"""

import os
import sys
from collections.abc import Iterator
from itertools import islice
from types import CodeType, FrameType, FunctionType, TracebackType

from truestep.capture.stacks.frames import code_within, frames_from, module_of
from truestep.own_imports import PACKAGE

_OURS = tuple(os.path.join(PACKAGE, *part.split("/")) for part in ("capture/", "runner/", "cli/", "api.py"))

# Our functions by name. One that stands in for a library's, and calls it, is as a rule named `watched_*`.
_WRAPPER = "watched_"
FETCH_WRAPPERS = ("watched_iter", "watched_next", "watched_relay")
WORKER_FINALIZER = "finalize_workers"
OTHER_CALLERS = ("run_script", "run_rank", "start_workers", "<lambda>")  # of the program's code


def is_ours(filename: str) -> bool:
    return filename.startswith(_OURS)


def is_wrapper(code: CodeType) -> bool:
    return code.co_name.startswith(_WRAPPER)


def calls_the_program(code: CodeType) -> bool:
    return is_wrapper(code) or code.co_name in OTHER_CALLERS


def in_fetch(frame: FrameType) -> bool:
    return any(each.f_code.co_name in FETCH_WRAPPERS for each in frames_from(frame))


def in_finalizer() -> bool:
    """An exception raised here would be printed and dropped."""
    # A finalizer reaches the recording within this many calls, though a sample interrupts it.
    frames = islice(frames_from(sys._getframe(1)), 16)
    return any(module_of(each) == "weakref" or each.f_code.co_name == WORKER_FINALIZER for each in frames)


def our_code() -> Iterator[CodeType]:
    """Every function in those of our modules that are loaded."""
    for name, module in list(sys.modules.items()):
        if name.startswith("truestep.") and is_ours(getattr(module, "__file__", None) or ""):
            yield from _code_in(module, name)


def _code_in(holder: object, module: str) -> Iterator[CodeType]:
    for value in list(vars(holder).values()):
        value = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
        if isinstance(value, type | FunctionType) and value.__module__ == module:
            yield from _code_in(value, module) if isinstance(value, type) else code_within(value.__code__)


def hide_our_frames(error: BaseException) -> None:
    """From `error` and every exception linked to it, so that the script sees the traceback it would have."""
    pending: list[BaseException | None] = [error]
    seen = set()
    while pending:
        current = pending.pop()
        if current is None or id(current) in seen:
            continue
        seen.add(id(current))
        BaseException.with_traceback(current, _without_our_frames(current.__traceback__))
        pending += current.__cause__, current.__context__
        if sys.version_info >= (3, 11) and isinstance(current, BaseExceptionGroup):  # noqa: F821
            pending += current.exceptions


def _without_our_frames(entry: TracebackType | None) -> TracebackType | None:
    """Frames of click that lead to ours go too. Those of a script that itself uses click stay."""
    kept: list[TracebackType] = []
    while entry:
        if not is_ours(entry.tb_frame.f_code.co_filename):
            kept.append(entry)
        elif all(module_of(earlier.tb_frame).partition(".")[0] == "click" for earlier in kept):
            kept.clear()
        else:
            # Python hides the import machinery's frames, but not those that lead to an import hook.
            while kept and kept[-1].tb_frame.f_code.co_filename.startswith("<frozen importlib._bootstrap"):
                kept.pop()
        entry = entry.tb_next
    first = None
    for entry in reversed(kept):
        entry.tb_next, first = first, entry
    return first
