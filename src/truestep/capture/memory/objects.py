"""What a Python object holds, found without running any code of its own."""

import contextlib
import ctypes
import functools
import gc
import inspect
import sys
from collections import deque
from collections.abc import Iterator
from itertools import islice
from types import FrameType, FunctionType, MemberDescriptorType
from typing import Any

import torch

CONTAINERS: tuple[Any, ...] = (dict, list, tuple, deque, set, frozenset)
_CACHE = type(functools.lru_cache(lambda: None))
_OF_A_MODULE = ("_modules", "_parameters", "_buffers")  # their entries read as its attributes


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, reading them leaves a copy on the frame, which would keep their values alive."""
    code, copy = frame.f_code, frame.f_locals
    found = dict(copy)
    # A tracer writes the copy back to the frame. And the program may hold it, as its `locals()`.
    if (
        type(copy) is dict
        and code.co_flags & inspect.CO_OPTIMIZED
        and frame.f_trace is None
        and _references(copy) <= _UNHELD
    ):
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            copy.pop(name, None)
        # This writes nothing back. It keeps a tracer that starts later from filling the copy again.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    return found


def _references(value: object) -> int:
    return sys.getrefcount(value)


def _unheld() -> int:
    copy = sys._getframe().f_locals
    return _references(copy)


_UNHELD = _unheld()


def attributes_of(value: Any) -> dict[str, Any]:
    kind, found = type(value), {}
    with contextlib.suppress(Exception):
        found = dict(object.__getattribute__(value, "__dict__")) if kind.__dictoffset__ else {}
    for name, slot in _slots(kind):
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(value)
    if issubclass(kind, torch.nn.Module):
        for table in _OF_A_MODULE:
            if issubclass(type(found.get(table)), dict):
                found |= dict.items(found.pop(table))
    return found


def _slots(kind: type) -> list[tuple[str, Any]]:
    tables = (vars(each) for each in kind.__mro__ if "__slots__" in vars(each))
    return [
        (name, slot) for own in tables for name, slot in own.items() if type(slot) is MemberDescriptorType
    ]


def kept_by(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Its defaults, and the variables that it closes over."""
    code = function.__code__
    yield from zip(
        code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False
    )
    yield from (function.__kwdefaults__ or {}).items()
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=False):
        with contextlib.suppress(ValueError):  # it has no value yet
            yield name, cell.cell_contents


def ends_of(container: Any, base: Any, most: int) -> tuple[list[Any], list[Any]]:
    """Its first few items, and a sample of the rest, which are its last. Of a dictionary, keys and values."""
    view = dict.items(container) if base is dict else container
    kind, length, first = type(view) if base is dict else base, base.__len__(container), most // 4
    head = list(islice(kind.__iter__(view), first))
    if length <= most or not hasattr(kind, "__reversed__"):
        return head, list(islice(kind.__iter__(view), first, most))
    return head, list(islice(kind.__reversed__(view), most - first))


def hidden_in(value: Any) -> list[Any]:
    """For an object that is written in C, such as a cache, a generator or a bound method."""
    kind = type(value)
    return [] if (kind.__dictoffset__ or _slots(kind)) and kind is not _CACHE else gc.get_referents(value)


def room_in(value: Any) -> int | None:
    """For how many more items, where it has a limit."""
    if issubclass(type(value), deque) and value.maxlen is not None:
        return int(value.maxlen - deque.__len__(value))
    if type(value) is _CACHE and (info := value.cache_info()).maxsize is not None:
        return int(info.maxsize - info.currsize)
    return None


def picture_bytes(value: Any, attributes: dict[str, Any]) -> int:
    """Pillow keeps its pixels out of sight, in four bytes each unless they have one channel."""
    is_picture = issubclass(type(value), getattr(sys.modules.get("PIL.Image"), "Image", ()))
    pixels = attributes.get("_im", attributes.get("im")) if is_picture else None
    width, height = getattr(pixels, "size", (0, 0))
    return int(width * height * (1 if getattr(pixels, "mode", "") in ("1", "L", "P") else 4))
