"""What a call does, for each kind of function that a method may call."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch

from truestep.loader.images import ImageFiles
from truestep.loader.sources.originals import is_original
from truestep.loader.tracing import library
from truestep.loader.tracing.graph import Node, Stop
from truestep.loader.tracing.objects import READS_A_CONTAINER, Inline, Method, Objects, OpenFile
from truestep.loader.tracing.recorder import Member, Recorder
from truestep.loader.transforms.steps import name_of, steps_of, stock_name

_MISSING = object()
_CHANGES_A_CONTAINER = ("append", "extend", "insert", "update", "pop", "setdefault")


@dataclass(frozen=True)
class OpenImage:
    """Reads an image file, and leaves it closed."""

    mode: str | None

    def __call__(self, path: Any) -> Any:
        return ImageFiles([path], self.mode).image(0)


class Calls:
    def __init__(self, recorder: Recorder, objects: Objects, inline: Inline) -> None:
        self._recorder, self._guards, self._objects, self._inline = recorder, recorder.guards, objects, inline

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
            return self.call(self._objects.attribute(function, "forward"), args, kwargs)
        if not isinstance(getattr(type(function), "__call__", None), FunctionType):  # noqa: B004
            raise Stop(f"it calls {name_of(function)}")
        return self._objects.special(function, "__call__", args, kwargs)

    def _method(self, owner: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        recorder = self._recorder
        if recorder.is_built(owner) and name in _CHANGES_A_CONTAINER + READS_A_CONTAINER:
            if name in ("extend", "update"):
                args = [
                    self._objects.items(each) if name == "extend" else self._objects.entries(each)
                    for each in args
                ]
            elif name != "append" and args and recorder.varies(args[0]):
                return recorder.apply(Member(name), [owner, *args]) if name == "get" else self._stop(name)
            result = getattr(owner, name)(*args, **kwargs)
            if name in ("keys", "values", "items"):
                return tuple(result)
            return recorder.built(result) if name == "copy" else result
        example = recorder.example(owner)
        if isinstance(example, dict) and name in ("keys", "values", "items", "copy"):
            return self._method(recorder.built(self._objects.entries(owner)), name, args, kwargs)
        if name in library.FORM_MEMBERS and not kwargs and not any(map(recorder.varies, args)):
            return self._objects.form(Member(name), [owner, *args])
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
            return recorder.built({**(self._objects.entries(first) if args else {}), **kwargs})
        if kwargs:
            return _MISSING
        if function is open and args[1:] == ["rb"]:
            return OpenFile(first)
        if function is super and not isinstance(args[1], Node):
            return super(*args)
        if function in (tuple, list) and (is_local or not args):
            return tuple(*args) if function is tuple else recorder.built(list(*args))
        if function is zip:
            return tuple(zip(*map(self._objects.items, args), strict=False))
        if function is enumerate and not any(map(recorder.varies, args[1:])):
            return tuple(enumerate(self._objects.items(first), *args[1:]))
        if function in (getattr, hasattr) and isinstance(args[1], str) and not isinstance(first, Node):
            if function is getattr and len(args) == 2:
                return self._objects.attribute(*args)
            if hasattr(type(first), "__getattr__") or hasattr(getattr(type(first), args[1], None), "__set__"):
                raise Stop(f"it asks a {type(first).__name__} whether it has .{args[1]}")
            has = self._guards.read(hasattr, first, args[1])
            return has if function is hasattr else self._objects.attribute(*args[:2]) if has else args[2]
        if any(function is question for question in library.FORM_QUESTIONS) and not any(
            map(recorder.varies, args[1:])
        ):
            example = first if is_local else recorder.example(first)
            if function is len and not (library.is_data(example) or isinstance(example, dict)):
                return (
                    self._stop("len")
                    if isinstance(first, Node)
                    else self._objects.special(first, "__len__", [])
                )
            if function in (np.shape, np.ndim) and is_local:
                return self._stop(function.__name__)
            return function(*args) if is_local else self._objects.form(function, args)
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
                    value = self.call(self._objects.attribute(step, "lambd"), [value], {})
                    continue
                if not stock_name(step):
                    value = self.call(step, [value], {})
                    continue
            value = recorder.step(step, value, known=False)
        return value

    def _watch_members(self, transform: Any) -> None:
        if stock_name(transform) == "Compose":
            for member in self._objects.items(self._guards.read(getattr, transform, "transforms")):
                self._watch_members(member)
        elif type(transform) is torch.nn.Sequential:
            if steps_of(transform) == [transform]:
                raise Stop("a Sequential has hooks")
            self._guards.contents(transform)


def _is_known(step: Any) -> bool:
    """Whether the step runs nothing but torchvision's code."""
    if stock_name(step) in (None, "Lambda"):
        return False
    return all(map(_is_known, getattr(step, "transforms", ())))
