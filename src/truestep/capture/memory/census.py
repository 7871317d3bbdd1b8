"""Adding up the memory that the script's variables lead to, by the shortest way to each thing."""

import contextlib
import sys
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from truestep.capture.memory import objects, tensors
from truestep.capture.memory.tally import Scopes, Tally
from truestep.capture.stacks.user_code import UserCode
from truestep.trace.saved.memory import GRADIENT, ITEM, Holding, Lasting

_MOST_OBJECTS = 40_000  # about a tenth of a second. What lies nearest to the variables is seen first.
# Items that stand for all of a container: as a rule, and where they are plain numbers or lie deep in others.
_MOST_ITEMS, _FEW_ITEMS, _DEEP = 512, 24, 2
_SLOTS_PER_OBJECT = 100  # looking through so many takes as long as a visit
_MOST_KEYS = 16  # a dictionary with so few texts for keys is a record, whose entries are told apart
_SMALL = 1000  # bytes: a variable that holds a shorter text or a number is not worth a tally
_MOST_NAMES = 6  # of holdings, and of one thing: a report shows no more
_ROWS = 4  # a view that covers no more than one part in so many may be one of its storage's rows
_PLAIN = {int, float, bool, complex, str, bytes, bytearray, type(None)}
_OURS = "truestep.capture"


class Census:
    """It holds what it has seen, so it must not outlive the call that takes it."""

    def __init__(self, code: UserCode, device: torch.device, known: Iterable[int] = ()) -> None:
        """Memory at the `known` addresses is left out."""
        self.scopes: Scopes = {}
        self.is_whole = True
        self.lasting: dict[int, tuple[Lasting, int]] = {}  # by address
        self._code, self._device, self._addresses = code, device, set(known)
        self._seen: dict[int, tuple[Any, Tally]] = {}
        self._work = 0  # in objects visited
        self._beside: dict[int, float] = {}  # by address: what was counted beside a sampled row
        # Each with how many it stands for, and whether a graph has it.
        self._ahead: deque[tuple[Any, Tally, float, bool]] = deque()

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
            while self._ahead and self._work < _MOST_OBJECTS:
                self._work += 1
                with contextlib.suppress(Exception):  # it may be anything, and another thread may change it
                    self._visit(*self._ahead.popleft())
        self.is_whole = not self._ahead
        self._ahead.clear()
        self._seen.clear()
        return self

    def holdings(self) -> list[Holding]:
        named = (each.holding(name) for scope in self.scopes.values() for name, each in scope.inner.items())
        return [each for each in sorted(named, key=lambda each: -each.bytes)[:_MOST_NAMES] if each.bytes]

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
                if name not in seen[1].aliases and len(seen[1].aliases) < _MOST_NAMES:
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
        self._buffers(tensors.buffers_of(tensor), tensors.shown_by(tensor), tally, weight, in_graph)
        if not in_graph:
            if node := tensors.node_of(tensor):
                self._add(node, tally, weight, in_graph=True)
            elif tensor.requires_grad and (gradient := tensor.grad) is not None:
                self._add(gradient, tally.at(GRADIENT) if gradient.requires_grad else tally, weight)
            self._add_named(vars(tensor).items(), tally, weight)

    def _buffers(
        self, buffers: Iterable[tensors.Buffer], shown: int, tally: Tally, weight: float, in_graph: bool
    ) -> None:
        """A view keeps its whole storage. But where sampled items share one, each stands for its own row."""
        for address, size, device in buffers:
            is_row, amount = weight > 1 and _ROWS * shown <= size, 0.0
            if address not in self._addresses:
                self._addresses.add(address)
                amount = weight * size
                if is_row:
                    self._beside[address] = weight * (size - shown)
            elif is_row and address in self._beside:
                amount, self._beside[address] = weight * shown - self._beside[address], 0
            if device == self._device:
                tally.device += amount
                tally.in_graphs += amount * in_graph
            elif device is None or device.type == "cpu":
                tally.host += amount

    def _node(self, node: Any, tally: Tally, weight: float) -> None:
        tally.nodes += weight
        tally.host += weight * tensors.NODE_BYTES
        # An input that takes gradients, and what a custom function has put on its context.
        held = [getattr(node, "variable", None), *getattr(node, "__dict__", {}).values()]
        for each in (*tensors.earlier_nodes(node), *tensors.saved_by(node), *filter(tensors.is_tensor, held)):
            self._add(each, tally, weight, in_graph=True)

    def _array(self, array: Any, tally: Tally, weight: float) -> None:
        array = np.ndarray.view(array, np.ndarray)
        owner: Any = array
        while issubclass(type(owner), np.ndarray) and owner.base is not None:
            owner = owner.base
        if tensors.is_tensor(owner):
            self._buffers(tensors.buffers_of(owner), array.nbytes, tally, weight, in_graph=False)
        elif issubclass(type(owner), np.ndarray):
            buffer = tensors.Buffer(owner.__array_interface__["data"][0], owner.nbytes, None)
            self._buffers([buffer], array.nbytes, tally, weight, in_graph=False)
        else:
            self._add(owner, tally, weight)
        if array.dtype.kind == "O":
            self._items(objects.contents_of(array, {}), tally, weight)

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
        self._items(objects.contents_of(value, attributes), tally, weight)
        if id(kind) not in self._seen:
            self._add(kind, self._scope("", "").at(kind.__name__), 1.0)

    def _items(self, contents: objects.Contents, tally: Tally, weight: float) -> None:
        container, base, tally.room, slots = contents
        self._work += slots // _SLOTS_PER_OBJECT
        if not (length := base.__len__(container)):
            return
        tally.items += weight * length
        tally.host += weight * base.__sizeof__(container)
        is_plain = base is not dict and type(next(base.__iter__(container))) in _PLAIN
        most = _FEW_ITEMS if is_plain or tally.nesting >= _DEEP else _MOST_ITEMS
        has_names = base is dict and length <= _MOST_KEYS and not tally.nesting
        # The first few take up whatever all the items share, and only the others stand for more.
        first, rest = objects.ends_of(container, base, most)
        for items, share in ((first, 1), (rest, (length - len(first)) / (len(rest) or 1))):
            for item in items:
                key, value = item if base is dict else (None, item)
                inner = tally.at(ITEM + key if has_names and type(key) is str else ITEM)
                self._add(value, inner, weight * share)
                self._add(key, inner, weight * share)

    def _is_users_class(self, kind: type) -> bool:
        module = sys.modules.get(kind.__module__)
        return module is not None and self._is_users(object.__getattribute__(module, "__dict__"))

    def _is_users(self, names: dict[str, Any]) -> bool:
        """Of a module, by its globals. A notebook's has no file."""
        file = names.get("__file__")
        return bool(self._code.name_of(file)) if type(file) is str else names.get("__name__") == "__main__"
