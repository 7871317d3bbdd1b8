"""Everything that a trace took as fixed, so that a change to any of it is noticed."""

import operator
from collections.abc import Callable
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import BuiltinFunctionType, EllipsisType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from truestep.loader.buffers import array_over
from truestep.loader.tracing.library import is_pandas

_VALUES = (
    *(type(None), EllipsisType, bool, int, float, complex, str, bytes, range, slice, PurePath, Enum),
    *(np.generic, np.dtype, torch.dtype, torch.device, torch.Size, torch.memory_format),
)
_CODE = (type, FunctionType, BuiltinFunctionType, ModuleType)
MOST_MEMBERS, _MOST_BYTES = 256, 64 << 10


def is_value(value: Any) -> bool:
    """Whether it can never change."""
    if type(value) is tuple:
        return all(map(is_value, value))
    return isinstance(value, _VALUES) and not isinstance(value, np.void)  # a record is a view


class Guards:
    def __init__(self) -> None:
        self._checks: dict[Any, tuple[Callable[[], Any], Any]] = {}
        # False once the trace has used data that is not wholly watched. It then serves for one epoch.
        self.complete = True
        self.blind = False  # some of that data is not watched at all

    def __len__(self) -> int:
        return len(self._checks)

    def forget_after(self, count: int) -> None:
        self._checks = dict(list(self._checks.items())[:count])

    def include(self, other: "Guards") -> None:
        self._checks |= other._checks
        self.complete &= other.complete
        self.blind |= other.blind

    @property
    def owners(self) -> set[int]:
        """The ids of the objects that were read, and of the names of global variables."""
        return {key[0] for key in self._checks}

    def read(self, function: Callable[..., Any], owner: Any, *args: Any) -> Any:
        """The result of a look-up, which must stay the same."""
        get = partial(function, owner, *args)
        value = get()
        self._checks.setdefault((id(owner), function, *map(_key, args)), (get, value))
        return value

    def variable(self, scope: dict[str, Any], name: str, default: Any) -> Any:
        get = partial(scope.get, name, default)
        self._checks.setdefault((id(name), id(scope)), (get, get()))
        return get()

    def edits(self, data: Any) -> None:
        """Watch data that is read afresh for each batch, as far as that costs nothing."""
        if isinstance(data, torch.Tensor):
            self.read(torch.Tensor.data_ptr, data)
            if not data.is_inference():
                self.read(getattr, data, "_version")
        elif isinstance(data, np.ndarray):
            self.read(getattr, data, "shape")
        elif is_pandas(data):
            self._frame(data if hasattr(type(data), "iloc") else getattr(data, "obj", None))

    def contents(self, value: Any) -> None:
        """Watch all that is in a value which the method uses whole, and so reads for every sample."""
        if isinstance(value, _VALUES + _CODE) or (id(value), "contents") in self._checks:
            return
        if isinstance(value, torch.Tensor) or is_pandas(value):
            self.edits(value)
            if _is_small_tensor(value):  # an edit through .data or NumPy leaves the version as it was
                self.read(np.ndarray.tobytes, array_over(value.detach().as_subclass(torch.Tensor)))
            elif isinstance(value, torch.Tensor):
                self.complete &= not value.is_cpu
        elif isinstance(value, np.ndarray):
            self.read(np.ndarray.tobytes, value)
        elif isinstance(value, tuple | list | set | frozenset | dict) and (
            len(value) <= MOST_MEMBERS or (isinstance(value, tuple | list) and all(map(is_value, value)))
        ):
            members = [*value.values(), *value] if isinstance(value, dict) else list(value)
            if not isinstance(value, tuple | frozenset):
                self._checks[id(value), "contents"] = partial(_has_members, value, members), True
            for member in members:
                self.contents(member)
        elif type(value).__module__.startswith("torchvision.") or isinstance(value, torch.nn.Module):
            self._settings(value)
        else:
            self.complete, self.blind = False, True

    def hold(self) -> bool:
        try:
            for get, value in self._checks.values():
                if (now := get()) is not value and not _equal(now, value):
                    return False
        except Exception:  # it has been deleted, or replaced with something else altogether
            return False
        return True

    def _frame(self, data: Any) -> None:
        """While a shallow copy lives, pandas 3 moves whatever is edited to new memory."""
        self.complete = False
        if hasattr(data, "_mgr") and (id(data), "contents") not in self._checks:
            self._checks[id(data), "contents"] = (
                partial(_has_blocks, data, _blocks(data), data.copy(False)),
                True,
            )

    def _settings(self, step: Any) -> None:
        attributes = vars(step)
        # Equality is far quicker than identity here, and a setting means the same as one that equals it.
        copies = {
            key: item.copy() if type(item) is list or isinstance(item, dict) else item
            for key, item in attributes.items()
        }
        self._checks[id(step), "contents"] = partial(operator.eq, attributes, copies), True
        for item in (*attributes.values(), *attributes.get("_modules", {}).values()):
            if isinstance(item, torch.Tensor | np.ndarray | torch.nn.Module):
                self.contents(item)
            elif isinstance(item, list | tuple):
                for member in filter(callable, item):
                    self.contents(member)


def _key(value: Any) -> Any:
    return (type(value), value) if isinstance(value, str | int) else id(value)


def _has_members(container: Any, members: list[Any]) -> bool:
    now = [*container.values(), *container] if isinstance(container, dict) else container
    return len(now) == len(members) and all(map(operator.is_, now, members))


def _blocks(frame: Any) -> list[Any]:
    return [*frame._mgr.axes, *(block.values for block in frame._mgr.blocks)]


def _has_blocks(frame: Any, blocks: list[Any], _copy: Any) -> bool:
    return _has_members(_blocks(frame), blocks)


def _is_small_tensor(value: Any) -> bool:
    plain = isinstance(value, torch.Tensor) and value.is_cpu and value.layout == torch.strided
    return plain and value.nbytes <= _MOST_BYTES


def _equal(one: Any, other: Any) -> bool:
    comparable = isinstance(one, MethodType | BuiltinFunctionType) or is_value(one)
    return comparable and type(one) is type(other) and bool(one == other)
