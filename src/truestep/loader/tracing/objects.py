"""What attributes, subscripts, operators and loops do, for each kind of object that a method may meet."""

import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch

from truestep.loader.tracing import library
from truestep.loader.tracing.graph import GETITEM, Node, Stop
from truestep.loader.tracing.guards import is_value
from truestep.loader.tracing.recorder import Member, Recorder

_MOST_ITEMS = 128
_MISSING = object()
READS_A_CONTAINER = ("get", "keys", "values", "items", "copy")

# Follows a Python function, and gives what it returns.
Inline = Callable[[FunctionType, list[Any], dict[str, Any]], Any]


@dataclass(frozen=True)
class Method:
    """A method of a node, or of a library's object, that has yet to be called."""

    owner: Any
    name: str


@dataclass(frozen=True)
class OpenFile:
    """Stands for open(path, "rb"), which only Image.open may be given."""

    path: Any


class Objects:
    def __init__(self, recorder: Recorder, inline: Inline) -> None:
        self._recorder, self._guards, self._inline = recorder, recorder.guards, inline

    def attribute(self, owner: Any, name: str) -> Any:
        recorder = self._recorder
        if recorder.is_built(owner):
            return Method(owner, name)
        example = recorder.example(owner)
        if not isinstance(owner, Node) and (
            isinstance(owner, ModuleType | super) or not self._is_library(owner, name)
        ):
            return self._own_attribute(owner, name)
        if isinstance(owner, Node) and _is_record_field(example, name):
            return recorder.node(Member(name, called=False), [recorder.packed(owner)], {}, name)
        if name in library.FORM_MEMBERS and not library.is_pandas(example):
            if callable(getattr(example, name)):
                return Method(owner, name)
            return self.form(Member(name, called=False), [owner])
        if (inspect.isroutine(getattr(type(example), name, None)) and name not in ("columns", "index")) or (
            isinstance(example, str | list | tuple)
        ):
            return Method(owner, name)
        if not library.category_of_member(example, name) and name != "shape":
            raise Stop(f"it reads .{name} of a {type(example).__name__}")
        return recorder.apply(Member(name, called=False), [owner])

    def subscript(self, owner: Any, index: Any) -> Any:
        recorder = self._recorder
        if (
            (recorder.is_built(owner) or type(owner) is tuple)
            and not recorder.varies(index)
            and is_value(index)
        ):
            return (
                recorder.built(owner[index])
                if type(owner) is list and isinstance(index, slice)
                else owner[index]
            )
        example = recorder.example(owner)
        if isinstance(example, dict) and type(example).__getitem__ is dict.__getitem__:
            if hasattr(example, "__missing__"):
                return recorder.apply(_look_up, [owner, index], name="getitem")
        elif not library.is_data(example):
            if isinstance(owner, Node):
                raise Stop(f"it indexes a {type(example).__name__}")
            return self.special(owner, "__getitem__", [index])
        return recorder.apply(GETITEM, [owner, index])

    def binary(self, name: str, left: Any, right: Any) -> Any:
        recorder = self._recorder
        if (
            name == "add"
            and type(left) is type(right)
            and (type(left) is tuple or (recorder.is_built(left) and recorder.is_built(right)))
        ):
            return left + right if type(left) is tuple else recorder.built(left + right)
        return recorder.apply(getattr(operator, name), [left, right])

    def augmented(self, name: str, left: Any, right: Any) -> Any:
        """The value that `left += right` and its like assign."""
        in_place = f"i{name.rstrip('_')}"
        if type(left) is list and self._recorder.is_built(left) and name == "add":
            left.extend(self.items(right))
            return left
        example = self._recorder.example(left)
        if not hasattr(example, f"__{in_place}__"):
            return self.binary(name, left, right)
        if not (library.is_array(example) or library.is_tensor(example)):
            raise Stop(f"it changes a {type(example).__name__} in place")
        return self._recorder.overwrite(getattr(operator, in_place), left, [right], {}, in_place)

    def identical(self, left: Any, right: Any) -> Any:
        if not isinstance(left, Node) and not isinstance(right, Node):
            return left is right
        if isinstance(left, Node) and isinstance(right, Node):
            raise Stop("it asks whether two values are one object")
        return self._recorder.ask(operator.is_, [left, right], about_form=left is None or right is None)

    def among(self, item: Any, container: Any) -> Any:
        recorder = self._recorder
        if isinstance(container, dict) and is_value(item) and not recorder.varies(item):
            return (
                item in container
                if recorder.is_built(container)
                else self._guards.read(dict.__contains__, container, item)
            )
        return recorder.apply(operator.contains, [container, item])

    def items(self, iterable: Any) -> list[Any]:
        """What a loop over it would be given."""
        recorder = self._recorder
        if isinstance(iterable, Node):
            if not isinstance(recorder.example(iterable), tuple | list | np.ndarray | torch.Tensor):
                raise Stop(f"it loops over a {type(iterable.example).__name__}")
            count = self.form(len, [iterable])
            if isinstance(count, Node) or count > _MOST_ITEMS:
                raise Stop("it loops over a sample's own items")
            return [recorder.apply(GETITEM, [iterable, at]) for at in range(count)]
        plain = any(
            isinstance(iterable, cls) and type(iterable).__iter__ is cls.__iter__
            for cls in (tuple, list, range, str, dict)
        )
        if not plain or len(iterable) > _MOST_ITEMS:
            raise Stop(f"it loops over a {'long ' if plain else ''}{type(iterable).__name__}")
        if isinstance(iterable, list) and not recorder.is_built(iterable):
            return [
                self._guards.read(GETITEM, iterable, at) for at in range(self._guards.read(len, iterable))
            ]
        if isinstance(iterable, dict) and not recorder.is_built(iterable):
            self._guards.read(tuple, iterable)
        return list(iterable)

    def entries(self, mapping: Any) -> dict[Any, Any]:
        if (
            type(self._recorder.example(mapping)) is not dict
            if isinstance(mapping, Node)
            else not isinstance(mapping, dict)
        ):
            raise Stop("it unpacks a mapping that is not a dict")
        keys = (
            self._recorder.ask(tuple, [mapping], about_form=False)
            if isinstance(mapping, Node)
            else tuple(self.items(mapping))
        )
        if isinstance(keys, Node) or len(keys) > _MOST_ITEMS:
            raise Stop("a dict's keys differ between samples")
        return {key: self.subscript(mapping, key) for key in keys}

    def _is_library(self, owner: Any, name: str) -> bool:
        if isinstance(owner, dict):
            return name in READS_A_CONTAINER and getattr(type(owner), name) is getattr(dict, name)
        return library.is_data(owner) and name not in getattr(type(owner), "_fields", ())

    def _own_attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, ModuleType | Enum):
            return self._guards.read(getattr, owner, name)
        if isinstance(owner, super):
            order = owner.__self_class__.__mro__  # type: ignore[attr-defined]
            later = order[order.index(owner.__thisclass__) + 1 :]  # type: ignore[attr-defined]
            if not isinstance(
                next((vars(cls)[name] for cls in later if name in vars(cls)), None), FunctionType
            ):
                raise Stop(f"super().{name} is not a plain method")
            return self._guards.read(getattr, owner, name)
        if isinstance(type(owner).__getattribute__, FunctionType) or isinstance(owner, OpenFile | Method):
            raise Stop(f"it reads .{name} of a {type(owner).__name__}")
        found = _declared(owner, name)
        if isinstance(found, property) and not isinstance(owner, type):
            if not isinstance(getter := self._guards.read(getattr, type(owner), name).fget, FunctionType):
                raise Stop(f".{name} is computed by a {type(getter).__name__}")
            return self._inline(getter, [owner], {})
        if (
            found is _MISSING
            and not isinstance(owner, torch.nn.Module)
            and hasattr(type(owner), "__getattr__")
        ):
            self._guards.read(operator.contains, getattr(owner, "__dict__", {}), name)
            return self.special(owner, "__getattr__", [name])
        plain = (FunctionType, staticmethod, classmethod, MemberDescriptorType, GetSetDescriptorType)
        if (
            hasattr(type(found), "__get__")
            and not isinstance(found, plain)
            and not (isinstance(owner, tuple) or name in getattr(owner, "__dict__", ()))
        ):
            raise Stop(f".{name} is computed by a {type(found).__name__}")
        return self._guards.read(getattr, owner, name)

    def special(self, owner: Any, name: str, args: list[Any], kwargs: dict[str, Any] | None = None) -> Any:
        method = self._guards.read(getattr, type(owner), name, None)
        if not isinstance(method, FunctionType):
            raise Stop(f"it calls {type(owner).__name__}.{name}")
        return self._inline(method, [owner, *args], kwargs or {})

    def form(self, question: Any, args: list[Any]) -> Any:
        if isinstance(args[0], Node):
            return self._recorder.ask(question, args, about_form=True)
        return self._guards.read(question, *args)


def _declared(owner: Any, name: str) -> Any:
    """What the class has under that name, or else None if the object itself has something.

    Asking an object for its `__dict__` would slow the user's own methods from then on.
    """
    if isinstance(owner, type):
        return inspect.getattr_static(owner, name, _MISSING)
    for cls in type(owner).__mro__:
        if name in vars(cls):
            return vars(cls)[name]
    try:
        owner.__getattribute__(name)
    except AttributeError:
        return _MISSING
    return None


def _is_record_field(record: Any, name: str) -> bool:
    if isinstance(record, tuple):
        return name in getattr(record, "_fields", ())
    plain = not library.is_data(record) and not isinstance(type(record).__getattribute__, FunctionType)
    return (
        plain
        and name in getattr(record, "__dict__", ())
        and not hasattr(getattr(type(record), name, None), "__get__")
    )


def _look_up(mapping: dict[Any, Any], key: Any) -> Any:
    """A defaultdict would add a key that it lacks."""
    if key not in mapping:
        raise KeyError(key)
    return mapping[key]
