"""What a Python object holds, found without running any code of its own."""

import contextlib
import ctypes
import functools
import gc
import inspect
import operator
import queue
import sys
from collections import deque
from collections.abc import Iterator
from itertools import compress, islice, repeat
from types import FrameType, FunctionType, MemberDescriptorType
from typing import Any, NamedTuple

import numpy as np
import torch

_MOST_SLOTS = 1_000_000  # that are looked through for the filled ones: it takes about 30 ms
_CONTAINERS: tuple[Any, ...] = (dict, list, tuple, deque, set, frozenset)
_CACHE = type(functools.lru_cache(lambda: None))
_OF_A_MODULE = ("_modules", "_parameters", "_buffers")  # their entries read as its attributes


class Contents(NamedTuple):
    container: Any
    base: Any  # the built-in type whose methods read it
    room: int | None = None  # for how many more items, where it has a limit
    slots: int = 0  # that were looked through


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
    if issubclass(kind, queue.Queue):
        found.pop("queue", None)  # its contents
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


def contents_of(value: Any, attributes: dict[str, Any]) -> Contents:
    """Its items; or what else it holds beside its `attributes`."""
    kind = type(value)
    if kind is np.ndarray:
        return _filled(value.flat[:_MOST_SLOTS].tolist(), value.size)
    if kind is list and value and value[-1] is None:
        return _filled(value[:_MOST_SLOTS], len(value))
    if issubclass(kind, queue.Queue):
        own = object.__getattribute__(value, "__dict__")
        container, base, *_ = contents_of(own["queue"], {})
        room = own["maxsize"] - base.__len__(container)
        return Contents(container, base, room if own["maxsize"] > 0 else None)
    if issubclass(kind, deque) and value.maxlen is not None:
        return Contents(value, deque, value.maxlen - deque.__len__(value))
    if base := next((each for each in _CONTAINERS if issubclass(kind, each)), None):
        return Contents(value, base)
    info = value.cache_info() if kind is _CACHE else None
    return Contents(
        _hidden_in(value, attributes), list, info and info.maxsize and info.maxsize - info.currsize
    )


def _filled(slots: list[Any], length: int) -> Contents:
    """Room that was made in advance holds None, or in an array of objects 0."""
    if slots and (slots[-1] is None or (type(slots[-1]) is int and not slots[-1])):
        filled = list(compress(slots, map(operator.is_not, slots, repeat(slots[-1]))))
        return Contents(filled, list, length - len(filled), len(slots))
    return Contents(slots, list, None, len(slots))


def _hidden_in(value: Any, attributes: dict[str, Any]) -> list[Any]:
    """By a class that is written in C, as that of a cache, a generator or a bound method is."""
    if issubclass(kind := type(value), torch.nn.Module):
        return []
    own = object.__getattribute__(value, "__dict__") if attributes and kind.__dictoffset__ else None
    known = {*map(id, (kind, own, *attributes.values()))}
    return [each for each in gc.get_referents(value) if id(each) not in known]


def picture_bytes(value: Any, attributes: dict[str, Any]) -> int:
    """Pillow keeps its pixels out of sight, in four bytes each unless they have one channel."""
    is_picture = issubclass(type(value), getattr(sys.modules.get("PIL.Image"), "Image", ()))
    pixels = attributes.get("_im", attributes.get("im")) if is_picture else None
    width, height = getattr(pixels, "size", (0, 0))
    return int(width * height * (1 if getattr(pixels, "mode", "") in ("1", "L", "P") else 4))
