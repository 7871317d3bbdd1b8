"""What attributes, subscripts and calls do, for each kind of object that a method may meet."""

import inspect
import operator
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import partial
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from truestep.loader.sources.originals import is_original
from truestep.loader.tracing import library
from truestep.loader.tracing.graph import GETITEM, Node, Stop
from truestep.loader.tracing.guards import is_value
from truestep.loader.tracing.recorder import Member, Recorder
from truestep.loader.transforms.steps import name_of, steps_of, stock_name

_MOST_ITEMS = 128
_MISSING = object()
_CHANGES_A_CONTAINER = ("append", "extend", "insert", "update", "pop", "setdefault")
_READS_A_CONTAINER = ("get", "keys", "values", "items", "copy")


@dataclass(frozen=True)
class Method:
    """A method of a node, or of a library's object, that has yet to be called."""

    owner: Any
    name: str


@dataclass(frozen=True)
class OpenFile:
    """Stands for open(path, "rb"), which only Image.open may be given."""

    path: Any


@dataclass(frozen=True)
class OpenImage:
    """Reads an image file, and leaves it closed."""

    mode: str | None

    def __call__(self, path: Any) -> Any:
        with sys.modules["PIL.Image"].open(path) as image:
            image.load()
            return image.convert(self.mode) if self.mode else image


class Objects:
    def __init__(
        self, recorder: Recorder, inline: Callable[[FunctionType, list[Any], dict[str, Any]], Any]
    ) -> None:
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
            return self._form(Member(name, called=False), [owner])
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
            return self._special(owner, "__getitem__", [index])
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
            count = self._form(len, [iterable])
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

    def call(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        recorder = self._recorder
        if isinstance(function, Node):
            raise Stop("what it calls depends on the sample")
        if isinstance(function, Method):
            return self._method(function.owner, function.name, args, kwargs)
        if isinstance(function, MethodType):
            return self.call(function.__func__, [function.__self__, *args], kwargs)
        if type(function) is partial:
            return self.call(function.func, [*function.args, *args], {**function.keywords, **kwargs})
        if (found := self._builtin(function, args, kwargs)) is not _MISSING:
            return found
        if mode := library.image_opener(function):
            (path,) = args
            path = recorder.packed(path.path if isinstance(path, OpenFile) else path)
            if (
                kwargs
                or not isinstance(path, Node)
                or (not hasattr(path.example, "__fspath__") and not isinstance(path.example, str))
            ):
                raise Stop("Image.open is not given the path of the sample's file")
            return recorder.node(OpenImage(None if mode == "any" else mode), [path], {}, "Image.open")
        if library.category_of_function(function):
            fixed = args and not any(map(recorder.varies, (*args[1:], *kwargs.values())))
            if (
                fixed
                and isinstance(args[0], Node)
                and (step := library.as_transform(function, args[1:], kwargs))
            ):
                return recorder.step(step, args[0], known=True)
            return recorder.apply(function, args, kwargs)
        if isinstance(function, type):
            return self._instance(function, args, kwargs)
        if function is torch.utils.data.get_worker_info:
            raise Stop("it asks which worker it is in")
        if isinstance(function, FunctionType):
            return self._inline(function, args, kwargs)
        if stock_name(function) or type(function) is torch.nn.Sequential:
            if len(args) != 1 or kwargs:
                raise Stop(f"{name_of(function)} is given several values")
            return self.transform(function, args[0])
        if isinstance(function, torch.nn.Module) and type(function).__call__ is torch.nn.Module.__call__:
            if any(
                self._guards.read(len, hooks)
                for hooks in (function._forward_hooks, function._forward_pre_hooks)
            ):
                raise Stop(f"{name_of(function)} has hooks")
            return self.call(self.attribute(function, "forward"), args, kwargs)
        if not isinstance(getattr(type(function), "__call__", None), FunctionType):  # noqa: B004
            raise Stop(f"it calls {name_of(function)}")
        return self._special(function, "__call__", args, kwargs)

    def _is_library(self, owner: Any, name: str) -> bool:
        if isinstance(owner, dict):
            return name in _READS_A_CONTAINER and getattr(type(owner), name) is getattr(dict, name)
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
        found = inspect.getattr_static(owner, name, _MISSING)
        if isinstance(found, property) and not isinstance(owner, type):
            return self.call(self._guards.read(getattr, type(owner), name).fget, [owner], {})
        if (
            found is _MISSING
            and not isinstance(owner, torch.nn.Module)
            and hasattr(type(owner), "__getattr__")
        ):
            self._guards.read(operator.contains, getattr(owner, "__dict__", {}), name)
            return self._special(owner, "__getattr__", [name])
        plain = (FunctionType, staticmethod, classmethod, MemberDescriptorType, GetSetDescriptorType)
        is_stored = name in getattr(owner, "__dict__", ()) or isinstance(owner, tuple)
        if hasattr(type(found), "__get__") and not isinstance(found, plain) and not is_stored:
            raise Stop(f".{name} is computed by a {type(found).__name__}")
        return self._guards.read(getattr, owner, name)

    def _special(self, owner: Any, name: str, args: list[Any], kwargs: dict[str, Any] | None = None) -> Any:
        method = self._guards.read(getattr, type(owner), name, None)
        if not isinstance(method, FunctionType):
            raise Stop(f"it calls {type(owner).__name__}.{name}")
        return self._inline(method, [owner, *args], kwargs or {})

    def _form(self, question: Any, args: list[Any]) -> Any:
        if isinstance(args[0], Node):
            return self._recorder.ask(question, args, about_form=True)
        return self._guards.read(question, *args)

    def _method(self, owner: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        recorder = self._recorder
        if recorder.is_built(owner) and name in _CHANGES_A_CONTAINER + _READS_A_CONTAINER:
            if name in ("extend", "update"):
                args = [self.items(each) if name == "extend" else self.entries(each) for each in args]
            elif name != "append" and args and recorder.varies(args[0]):
                return recorder.apply(Member(name), [owner, *args]) if name == "get" else self._stop(name)
            result = getattr(owner, name)(*args, **kwargs)
            if name in ("keys", "values", "items"):
                return tuple(result)
            return recorder.built(result) if name == "copy" else result
        example = recorder.example(owner)
        if isinstance(example, dict) and name in ("keys", "values", "items", "copy"):
            return self._method(recorder.built(self.entries(owner)), name, args, kwargs)
        if name in library.FORM_MEMBERS and not kwargs and not any(map(recorder.varies, args)):
            return self._form(Member(name), [owner, *args])
        if library.category_of_member(example, name):
            return recorder.apply(Member(name), [owner, *args], kwargs)
        if library.is_tensor(example) and name.endswith("_"):
            category = library.category_of_member(example, name[:-1])
            if category == "map" or name in ("unsqueeze_", "squeeze_"):
                return recorder.overwrite(Member(name), owner, args, kwargs, name)
        return self._stop(f"{type(example).__name__}.{name}")

    def _stop(self, name: str) -> Any:
        raise Stop(f"it calls {name}")

    def _builtin(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        recorder, first = self._recorder, args[0] if args else None
        is_local = recorder.is_built(first) or type(first) is tuple
        if function is dict:
            return recorder.built({**(self.entries(first) if args else {}), **kwargs})
        if kwargs:
            return _MISSING
        if function is open and args[1:] == ["rb"]:
            return OpenFile(first)
        if function is super and not isinstance(args[1], Node):
            return super(*args)
        if function in (tuple, list) and (is_local or not args):
            return tuple(*args) if function is tuple else recorder.built(list(*args))
        if function is zip:
            return tuple(zip(*map(self.items, args), strict=False))
        if function is enumerate and not any(map(recorder.varies, args[1:])):
            return tuple(enumerate(self.items(first), *args[1:]))
        if function in (getattr, hasattr) and isinstance(args[1], str) and not isinstance(first, Node):
            if function is getattr and len(args) == 2:
                return self.attribute(*args)
            if hasattr(type(first), "__getattr__") or hasattr(getattr(type(first), args[1], None), "__set__"):
                raise Stop(f"it asks a {type(first).__name__} whether it has .{args[1]}")
            has = self._guards.read(hasattr, first, args[1])
            return has if function is hasattr else self.attribute(*args[:2]) if has else args[2]
        if any(function is question for question in library.FORM_QUESTIONS) and not any(
            map(recorder.varies, args[1:])
        ):
            example = first if is_local else recorder.example(first)
            if function is len and not (library.is_data(example) or isinstance(example, dict)):
                return self._stop("len") if isinstance(first, Node) else self._special(first, "__len__", [])
            if function in (np.shape, np.ndim) and is_local:
                return self._stop(function.__name__)
            return function(*args) if is_local else self._form(function, args)
        return _MISSING

    def _instance(self, cls: type, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """A torchvision transform that is built inside the method."""
        recorder = self._recorder
        if not cls.__module__.startswith("torchvision.transforms.") or any(
            map(recorder.varies, (*args, *kwargs.values()))
        ):
            raise Stop(f"it makes a {cls.__name__}")
        args, kwargs = (
            list(map(recorder.packed, args)),
            {key: recorder.packed(item) for key, item in kwargs.items()},
        )
        for value in (*args, *kwargs.values()):
            self._guards.contents(value)
        return recorder.computed(cls(*args, **kwargs))

    def transform(self, transform: Any, value: Any) -> Any:
        recorder = self._recorder
        self._watch_members(transform)
        for step in steps_of(transform):
            if _is_known(step):
                value = recorder.step(step, value, known=True)
                continue
            with suppress(Stop), recorder.attempt():
                if is_original(type(step).__call__, "torchvision") and stock_name(step) == "Lambda":
                    value = self.call(self.attribute(step, "lambd"), [value], {})
                    continue
                if not stock_name(step):
                    value = self.call(step, [value], {})
                    continue
            value = recorder.step(step, value, known=False)
        return value

    def _watch_members(self, transform: Any) -> None:
        if stock_name(transform) == "Compose":
            for member in self.items(self._guards.read(getattr, transform, "transforms")):
                self._watch_members(member)
        elif type(transform) is torch.nn.Sequential:
            if steps_of(transform) == [transform]:
                raise Stop("a Sequential has hooks")
            self._guards.contents(transform)


def _is_record_field(record: Any, name: str) -> bool:
    if isinstance(record, tuple):
        return name in getattr(record, "_fields", ())
    plain = not library.is_data(record) and not isinstance(type(record).__getattribute__, FunctionType)
    return (
        plain
        and name in getattr(record, "__dict__", ())
        and not hasattr(getattr(type(record), name, None), "__get__")
    )


def _is_known(step: Any) -> bool:
    """Whether the step runs nothing but torchvision's code."""
    if stock_name(step) in (None, "Lambda"):
        return False
    return all(map(_is_known, getattr(step, "transforms", ())))


def _look_up(mapping: dict[Any, Any], key: Any) -> Any:
    """A defaultdict would add a key that it lacks."""
    if key not in mapping:
        raise KeyError(key)
    return mapping[key]
