"""The arguments that Loader adds to DataLoader's."""

import dis
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cache
from numbers import Real
from types import FunctionType
from typing import Any

from truestep.loader import device as devices


@dataclass(frozen=True)
class Options:
    device: Any = None
    transform: Callable[[Any], Any] | None = None
    batch_transform: Callable[[Any], Any] | None = None
    cache: bool = False
    device_memory: float | None = None
    reduced_decode: bool = False

    def __post_init__(self) -> None:
        for name, function in (("transform", self.transform), ("batch_transform", self.batch_transform)):
            if function is not None and (not callable(function) or isinstance(function, type)):
                hint = "; put a list of transforms in Compose" if isinstance(function, list | tuple) else ""
                raise TypeError(f"{name} must be a function or a callable object, not {function!r}{hint}")
        for name, flag in (("cache", self.cache), ("reduced_decode", self.reduced_decode)):
            if flag not in (True, False):
                raise TypeError(f"{name} must be True or False, not {flag!r}")
        if (room := self.device_memory) is not None:
            if isinstance(room, bool) or not isinstance(room, Real):
                raise TypeError(f"device_memory must be a number of bytes, such as 4e9, not {room!r}")
            if not (room == 0 or room > 1):
                raise ValueError(f"device_memory must be 0 or a number of bytes, such as 4e9, not {room!r}")
        if self.device is not None:
            object.__setattr__(self, "device", devices.checked(self.device))


NAMES = tuple(field.name for field in fields(Options))


@cache
def names_taken(subclass: type, base: type) -> frozenset[str]:
    """The options' names that a subclass uses for attributes of its own, as it could under DataLoader."""
    taken: set[str] = set()
    for cls in subclass.__mro__:
        if cls not in base.__mro__:
            taken.update(vars(cls))
            for method in vars(cls).values():
                while isinstance(method, FunctionType):
                    taken.update(
                        each.argval for each in dis.get_instructions(method) if each.opname == "STORE_ATTR"
                    )
                    method = getattr(method, "__wrapped__", None)
    return frozenset(taken.intersection(NAMES))
