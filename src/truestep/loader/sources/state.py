"""Find the objects that a dataset or a transform can reach, and tell when they have changed."""

import dis
import functools
import operator
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from enum import Enum
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

_VALUES = (type(None), bool, int, float, complex, str, bytes, range, slice, np.generic, torch.dtype)
_CONTAINERS = (list, tuple, set, frozenset, deque, dict)
_SEEDING = (
    *("seed", "manual_seed", "manual_seed_all", "initial_seed", "get_state", "random", "cuda", "int"),
    *("utils", "data", "get_worker_info", "id", "isinstance", "Callable"),
)
MOST_OBJECTS = 20_000
_MOST_MEMBERS, _SAMPLED = 256, 16  # a larger container holds samples, of which only a few are searched
_MOST_BYTES_SUMMED = 16 << 20
_LIBRARIES = (
    "builtins",
    "torch",
    "torchvision",
    "numpy",
    "PIL",
    "pandas",
    "typing",
    "collections",
    "abc",
    "logging",
    "enum",
)
_NOT_SETTINGS = {*_LIBRARIES, *sys.stdlib_module_names}


def reachable(
    root: Any, skip: Sequence[Any] = (), leaf: Callable[[Any], bool] | None = None
) -> Iterator[tuple[str, Any]]:
    """Each object, nearest first, with a name for it. Follows attributes, containers and the user's code."""
    queue, seen = deque([("self", root)]), {id(each): each for each in skip}
    while queue and len(seen) < MOST_OBJECTS:
        name, value = queue.popleft()
        if id(value) not in seen and not isinstance(value, (*_VALUES, ModuleType)):
            seen[id(value)] = value
            yield name, value
            queue.extend(() if leaf and leaf(value) else _neighbours(name, value))


def state_of(step: Any) -> set[int]:
    """The ids of the objects and variables in which a callable could keep something."""
    found: set[int] = set()
    for _, value in reachable(step):
        if isinstance(value, FunctionType):
            found.update(() if is_library(value) else map(id, _rebound(value)))
        elif _is_changeable(value):
            found.add(id(value))
    return found


def share_state(steps: Sequence[Any]) -> bool:
    """Whether one of these callables could leave something behind that another reads."""
    seen: set[Any] = set()
    for step in steps:
        own = state_of(step)
        if own & seen:
            return True
        seen |= own
    return False


def mentions(root: Any, names: set[str]) -> bool:
    """Whether any code of the user's that the object can reach uses one of these names."""
    functions = (each for _, each in reachable(root) if isinstance(each, FunctionType))
    return any(not is_library(each) and not names.isdisjoint(_names(each.__code__)) for each in functions)


def seeds_torch(steps: Sequence[Any]) -> bool:
    """Batched transforms have generators of their own, which such steps would not reach."""
    return mentions(steps, {"manual_seed", "set_rng_state", "seed_everything"})


def only_seeds(function: Any) -> bool:
    """Whether a worker_init_fn, if there is one, does nothing but seed the global generators."""
    if isinstance(function, functools.partial):
        if not all(isinstance(each, _VALUES) for each in (*function.args, *function.keywords.values())):
            return False
        function = function.func
    if not isinstance(function, FunctionType):
        return function is None
    stores = any(
        each.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "STORE_SUBSCR")
        for each in dis.get_instructions(function)
    )
    named = dict(_named_by(function))
    harmless = all(
        isinstance(value, int | str | ModuleType) or (is_library(value) and name in _SEEDING)
        for name, value in named.items()
    )
    is_lightnings = function.__name__ == "pl_worker_init_function" and function.__module__.startswith(
        "lightning"
    )
    return is_lightnings or (
        harmless and not stores and set(_names(function.__code__)) <= {*named, *_SEEDING}
    )


class Snapshot:
    """Compares equal for as long as nothing that an object can reach is replaced or visibly edited."""

    def __init__(self, root: Any, skip: Sequence[Any] = ()) -> None:
        """What is in `skip` may be edited or replaced."""
        skipped = set(map(id, skip))
        self._members: list[Any] = []
        self._sums: list[int] = []
        for _, value in reachable(root, skip):
            if isinstance(value, torch.Tensor):
                self._sums.append(0 if value.is_inference() else value._version)
                with suppress(TypeError, RuntimeError):  # NumPy has no view of it, so cannot edit it
                    self._sums.append(_checksum(value.detach().numpy()))
            elif isinstance(value, np.ndarray):
                self._sums.append(_checksum(value))
            elif isinstance(value, _CONTAINERS):
                self._members += value.values() if isinstance(value, dict) else value
            else:
                members = (member for _, member in _neighbours("", value))
                self._members += (None if id(member) in skipped else member for member in members)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Snapshot):
            return NotImplemented
        if (self._sums, len(self._members)) != (other._sums, len(other._members)):
            return False
        pairs = self._members, other._members
        return all(map(operator.is_, *pairs)) or all(map(_same, *pairs))


def _checksum(array: Any) -> int:
    return zlib.crc32(array.tobytes()) if array.nbytes <= _MOST_BYTES_SUMMED else 0


def _same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and isinstance(one, _VALUES) and bool(one == other))


def _neighbours(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, _CONTAINERS):
        yield from ((f"{name}[{key!r}]", item) for key, item in _searched(value))
    elif isinstance(value, MethodType):
        yield from ((name, value.__self__), (name, value.__func__))
    elif isinstance(value, functools.partial):
        yield from ((name, part) for part in (value.func, value.args, value.keywords))
    elif isinstance(value, staticmethod | classmethod | property):
        yield name, value.fget if isinstance(value, property) else value.__func__
    elif isinstance(value, FunctionType):
        if not is_library(value):
            yield from _named_by(value)
            yield from _settings_in_modules(value)
    elif isinstance(value, type):
        for cls in value.__mro__:
            if not is_library(cls):
                yield from (
                    (f"{cls.__name__}.{key}", item) for key, item in list(vars(cls).items()) if _is_own(key)
                )
    elif _home(value) == "pandas" and hasattr(value, "_mgr"):
        # pandas holds its text in Arrow's arrays, and replaces one to edit it.
        blocks = (block.values for block in value._mgr.blocks)
        yield from ((name, getattr(each, "_pa_array", getattr(each, "_ndarray", each))) for each in blocks)
    elif not _is_opaque(value):
        yield from ((f"{name}.{key}", item) for key, item in _attributes(value))
        yield name, type(value)


def _is_own(key: str) -> bool:
    return not key.startswith(("__", "_abc_")) or key in ("__call__", "__getitem__", "__getitems__")


def _is_opaque(value: Any) -> bool:
    """Data, and objects whose insides change by themselves."""
    return isinstance(value, torch.Tensor | np.ndarray) or _home(value) in (
        "logging",
        "pandas",
        "PIL",
        "enum",
    )


def _home(value: Any) -> str:
    return str(type(value).__module__).partition(".")[0]


def _searched(container: Any) -> list[tuple[Any, Any]]:
    count = len(container)
    if count > _MOST_MEMBERS and isinstance(container, list | tuple):
        return [(at, container[at]) for at in range(0, count, count // _SAMPLED)]
    items = container.items() if isinstance(container, dict) else enumerate(container)
    return list(islice(items, _SAMPLED if count > _MOST_MEMBERS else None))


def _settings_in_modules(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """The likes of `config.size`."""
    names = dict.fromkeys(_names(function.__code__))
    for owner, module in _named_by(function):
        if isinstance(module, ModuleType) and module.__name__.partition(".")[0] not in _NOT_SETTINGS:
            found = ((name, vars(module)[name]) for name in names if name in vars(module))
            yield from ((f"{owner}.{name}", value) for name, value in found if not callable(value))


def _attributes(value: Any) -> list[tuple[str, Any]]:
    try:
        return list(object.__getattribute__(value, "__dict__").items())
    except AttributeError:
        owner = (
            getattr(value, "__self__", None) if type(value).__name__.endswith("function_or_method") else None
        )
        return [] if owner is None else [("__self__", owner)]


def _named_by(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # it has no value yet
            continue
    for name in _global_names(function.__code__):
        if name in function.__globals__:
            yield name, function.__globals__[name]
    yield from ((function.__name__, default) for default in function.__defaults__ or ())


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


@functools.lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> tuple[str, ...]:
    """Without those of attributes, which a script's own loop often uses for its variables too."""
    instructions = dis.get_instructions(code)
    own = (each.argval for each in instructions if "GLOBAL" in each.opname or each.opname == "LOAD_NAME")
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _global_names(each))
    return tuple(dict.fromkeys([*own, *inner]))


def _rebound(function: FunctionType) -> Iterator[Any]:
    """The variables through which a function could pass a value on: cells, and globals that are data."""
    yield from function.__closure__ or ()
    for name in _global_names(function.__code__):
        value = function.__globals__.get(name, function)
        if not callable(value) and not isinstance(value, ModuleType):
            yield name  # names in code are interned


def _is_changeable(value: Any) -> bool:
    if isinstance(value, type):
        return not is_library(value) and any(
            not callable(item) for key, item in vars(value).items() if _is_own(key)
        )
    if isinstance(value, tuple | frozenset | MethodType) or (
        callable(value) and not hasattr(value, "__dict__")
    ):
        return False
    return not isinstance(value, Enum)


def is_library(code: Any) -> bool:
    home = (
        code.__globals__.get("__name__")
        if isinstance(code, FunctionType)
        else getattr(code, "__module__", None)
    )
    return str(home).partition(".")[0] in _LIBRARIES
