"""Adding up the memory that the script's variables lead to, by the shortest way to each thing."""

import contextlib
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from truestep.capture.memory import objects, tensors
from truestep.capture.stacks.user_code import UserCode, encodable
from truestep.trace.saved.memory import ITEM, Holding, Lasting

_MOST_OBJECTS = 40_000  # about a tenth of a second. What lies nearest to the variables is seen first.
# Items that stand for all of a container: as a rule, and where they are plain numbers or lie deep in others.
_MOST_ITEMS, _FEW_ITEMS, _DEEP = 512, 24, 2
_LONGEST_PATH = 12  # beyond it, as in a linked list, everything counts for the same place
_SMALL = 1000  # bytes: a variable that holds a shorter text or a number is not worth a tally
_MOST_HOLDINGS, _DOMINANT = (
    6,
    0.9,
)  # that are named; and the share at which an attribute is named for its owner
_PLAIN = {int, float, bool, complex, str, bytes, bytearray, type(None)}
_OURS = "truestep.capture"


@dataclass(slots=True, eq=False)
class Tally:
    """All that one path leads to, but for what longer paths do. Where items were sampled, an estimate."""

    depth: int = 0
    nesting: int = 0  # of containers
    type: str = ""
    device: float = 0.0
    host: float = 0.0
    in_graphs: float = 0.0
    items: float = 0.0
    nodes: float = 0.0
    room: int | None = None
    aliases: tuple[str, ...] = ()
    inner: "dict[str, Tally]" = field(default_factory=dict)

    def at(self, name: str) -> "Tally":
        if self.depth >= _LONGEST_PATH:
            return self
        if name not in self.inner:
            self.inner[name] = Tally(self.depth + 1, self.nesting + (name == ITEM))
        return self.inner[name]

    def total(self, amount: str) -> float:
        return float(getattr(self, amount) + sum(each.total(amount) for each in self.inner.values()))


Scopes = dict[tuple[str, str], Tally]  # by file and function


class Census:
    """It holds what it has seen, so it must not outlive the call that takes it."""

    def __init__(self, code: UserCode, device: torch.device, known: Iterable[int] = ()) -> None:
        """Memory at the `known` addresses is left out."""
        self.scopes: Scopes = {}
        self.is_whole = True
        self.lasting: dict[int, tuple[Lasting, int]] = {}  # by address
        self._code, self._device, self._addresses = code, device, set(known)
        self._seen: dict[int, tuple[Any, Tally]] = {}
        self._ahead: deque[tuple[Any, Tally, float, bool]] = (
            deque()
        )  # with a weight, and whether a graph has it

    def set_aside(self, found: Iterable[tuple[Lasting, torch.Tensor]]) -> None:
        for role, tensor in found:
            for address, size in tensors.on_device([tensor], self._device).items():
                self.lasting.setdefault(address, (role, size))
                self._addresses.add(address)

    def take(self, frames: Sequence[FrameType], others: Mapping[str, Any] | None = None) -> "Census":
        for frame in frames:
            if frame.f_code.co_name != "<module>":
                scope = self._scope(frame.f_code.co_filename, frame.f_code.co_name)
                self._add_named(objects.variables_of(frame).items(), scope, 1.0)
        for frame in frames:
            self._add_globals(frame.f_globals, frame.f_code.co_filename)
        if main := sys.modules.get("__main__"):
            self._code_object(main, Tally())
        self._add_named((others or {}).items(), self._scope("", ""), 1.0)
        with torch._C.DisableTorchFunction():
            for _ in range(_MOST_OBJECTS):
                if not self._ahead:
                    break
                with contextlib.suppress(Exception):  # it may be anything, and another thread may change it
                    self._visit(*self._ahead.popleft())
        self.is_whole = not self._ahead
        self._ahead.clear()
        self._seen.clear()
        return self

    def holdings(self) -> list[Holding]:
        variables = (each for scope in self.scopes.values() for each in scope.inner.items())
        found = sorted((_holding(*each) for each in variables), key=lambda each: -each.bytes)
        return [each for each in found[:_MOST_HOLDINGS] if each.bytes]

    def total(self, amount: str) -> int:
        return round(sum(scope.total(amount) for scope in self.scopes.values()))

    def _scope(self, filename: str, function: str) -> Tally:
        return self.scopes.setdefault((filename and self._code.name_of(filename), function), Tally())

    def _add_globals(self, names: dict[str, Any], filename: str) -> None:
        if id(names) not in self._seen:
            self._seen[id(names)] = names, (scope := self._scope(filename, ""))
            self._add_named(list(names.items()), scope, 1.0)

    def _add_named(self, named: Iterable[tuple[Any, Any]], owner: Tally, weight: float) -> None:
        for name, value in named:
            kind = type(value)
            if (
                (kind in _PLAIN and sys.getsizeof(value) < _SMALL)
                or type(name) is not str
                or name[:2] == "__"
            ):
                continue
            if seen := self._seen.get(id(value)):
                if name not in seen[1].aliases and len(seen[1].aliases) < _MOST_HOLDINGS:
                    seen[1].aliases += (name,)
            elif not (issubclass(kind, dict) and name.endswith("_hooks") and not dict.__len__(value)):
                self._add(value, owner.at(name), weight)

    def _add(self, value: Any, tally: Tally, weight: float, in_graph: bool = False) -> None:
        if type(value) in _PLAIN and (size := sys.getsizeof(value)) < _SMALL:
            tally.host += weight * size * (type(value) is not bool and value is not None)
        elif id(value) not in self._seen:
            self._seen[id(value)] = value, tally
            self._ahead.append((value, tally, weight, in_graph))

    def _visit(self, value: Any, tally: Tally, weight: float, in_graph: bool) -> None:
        kind = type(value)
        tally.type = tally.type or kind.__name__
        if issubclass(kind, torch.Tensor):
            self._tensor(value, tally, weight, in_graph)
        elif in_graph:
            self._node(value, tally, weight)
        elif kind in _PLAIN:
            tally.host += weight * sys.getsizeof(value)
        elif issubclass(kind, np.ndarray):
            self._array(value, tally, weight)
        elif issubclass(kind, type | ModuleType | FunctionType):
            self._code_object(value, tally)
        elif not str(kind.__module__).startswith(_OURS):
            self._object(value, tally, weight)

    def _tensor(self, tensor: torch.Tensor, tally: Tally, weight: float, in_graph: bool) -> None:
        if self.lasting and issubclass(type(tensor), torch.nn.Parameter):
            self.set_aside(tensors.with_gradient(tensor))
        for address, size, device in tensors.buffers_of(tensor):
            if self._is_new(address):
                tally.device += weight * size * (device == self._device)
                tally.in_graphs += weight * size * (in_graph and device == self._device)
                tally.host += weight * size * (device != self._device and device.type == "cpu")
        if not in_graph:
            if node := tensors.node_of(tensor):
                self._add(node, tally, weight, in_graph=True)
            elif tensor.requires_grad:
                self._add(tensor.grad, tally, weight)
            self._add_named(vars(tensor).items(), tally, weight)

    def _node(self, node: Any, tally: Tally, weight: float) -> None:
        tally.nodes += weight
        tally.host += weight * tensors.NODE_BYTES
        # An input that takes gradients, and what a custom function has put on its context.
        held = [getattr(node, "variable", None), *getattr(node, "__dict__", {}).values()]
        for each in (*tensors.earlier_nodes(node), *tensors.saved_by(node), *filter(tensors.is_tensor, held)):
            self._add(each, tally, weight, in_graph=True)

    def _array(self, array: Any, tally: Tally, weight: float) -> None:
        if array.base is not None:
            self._add(array.base, tally, weight)
        elif self._is_new(array.__array_interface__["data"][0]):
            tally.host += weight * array.nbytes

    def _code_object(self, value: Any, tally: Tally) -> None:
        """Only the user's: a library's would lead to all that Python has loaded."""
        if type(value) is FunctionType:
            if self._code.name_of(filename := value.__code__.co_filename):
                self._add_globals(value.__globals__, filename)
                self._add_named([*objects.kept_by(value), *vars(value).items()], tally, 1.0)
        elif issubclass(type(value), ModuleType):
            if self._is_users(names := object.__getattribute__(value, "__dict__")):
                self._add_globals(names, names.get("__file__") or "")
        elif self._is_users_class(value):
            self._add_named(list(vars(value).items()), tally, 1.0)

    def _object(self, value: Any, tally: Tally, weight: float) -> None:
        kind, attributes = type(value), objects.attributes_of(value)
        self._add_named(attributes.items(), tally, weight)
        tally.host += weight * objects.picture_bytes(value, attributes)
        tally.room = objects.room_in(value)
        if base := next((each for each in objects.CONTAINERS if issubclass(kind, each)), None):
            self._items(value, base, tally, weight)
        elif hidden := objects.hidden_in(value):
            self._items(hidden, list, tally, weight)
        if id(kind) not in self._seen:
            self._add(kind, self._scope("", "").at(kind.__name__), 1.0)

    def _items(self, container: Any, base: Any, tally: Tally, weight: float) -> None:
        if not (length := base.__len__(container)):
            return
        inner = tally.at(ITEM)
        tally.items += weight * length
        tally.host += weight * base.__sizeof__(container)
        is_plain = base is not dict and type(next(base.__iter__(container))) in _PLAIN
        most = _FEW_ITEMS if is_plain or tally.nesting >= _DEEP else _MOST_ITEMS
        # The first few take up whatever all the items share, and only the others stand for more.
        first, rest = objects.ends_of(container, base, most)
        for items, each_weight in (
            (first, weight),
            (rest, weight * (length - len(first)) / (len(rest) or 1)),
        ):
            for item in _flattened(items) if base is dict else items:
                self._add(item, inner, each_weight)

    def _is_new(self, address: int) -> bool:
        is_new = address not in self._addresses
        self._addresses.add(address)
        return is_new

    def _is_users_class(self, kind: type) -> bool:
        module = sys.modules.get(kind.__module__)
        return module is not None and self._is_users(object.__getattribute__(module, "__dict__"))

    def _is_users(self, names: dict[str, Any]) -> bool:
        """Of a module, by its globals. A notebook's has no file."""
        file = names.get("__file__")
        return bool(self._code.name_of(file)) if type(file) is str else names.get("__name__") == "__main__"


def _flattened(pairs: Iterable[tuple[Any, Any]]) -> Iterator[Any]:
    return (each for key, value in pairs for each in (value, key))


def _holding(name: str, tally: Tally) -> Holding:
    total = tally.total("device")
    for attribute, inner in tally.inner.items():
        if attribute.isidentifier() and inner.total("device") > _DOMINANT * total:
            return _holding(f"{name}.{attribute}", inner)
    return Holding(encodable(name), round(total), round(tally.total("in_graphs")))
