"""Record operations as nodes, trying each on a real sample. What does not depend on the index is done now."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from truestep.loader.sources.columns import is_pil
from truestep.loader.tracing import library
from truestep.loader.tracing.graph import (
    GETITEM,
    Assumption,
    Node,
    Stop,
    identity,
    in_order,
    pack_dict,
    pack_list,
    pack_tuple,
)
from truestep.loader.tracing.guards import Guards, is_value
from truestep.loader.tracing.stacking import form_of
from truestep.loader.transforms.chain import Pipeline, obstacle
from truestep.loader.transforms.steps import name_of

_MOST_NODES = 300


@dataclass(frozen=True)
class Member:
    """Calls a method of its first argument, or gets an attribute."""

    name: str
    called: bool = True

    def __call__(self, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        found = getattr(owner, self.name)
        return found(*args, **kwargs) if self.called else found


class Recorder:
    def __init__(self, row: int, varying: set[Any]) -> None:
        """`varying` has the keys of the assumptions that some sample is known to break."""
        self.row = Node(identity, (), name="index", example=row)
        self.guards = Guards()
        self.assumptions: list[Assumption] = []
        self.opaque_steps: list[Any] = []
        self.tried: list[Node] = []  # made in a `try`, so that an error in one changes the sample
        self.place, self.position = "", (0, 0)
        self._varying = varying
        self.nodes: list[Node] = []
        self._built: dict[int, Any] = {}
        self._computed: dict[int, Any] = {}
        # After an operation in place: the node's new value, or None for another view of the same memory.
        self._overwritten: dict[Node, Node | None] = {}

    def built(self, container: Any) -> Any:
        """Note a list or dict that the method has made, and is free to change."""
        self._built[id(container)] = container
        return container

    def is_built(self, value: Any) -> bool:
        return id(value) in self._built

    def is_computed(self, value: Any) -> bool:
        """Whether the method makes this constant afresh each time."""
        return id(value) in self._computed

    def computed(self, value: Any) -> Any:
        self._computed[id(value)] = value
        return value

    def varies(self, value: Any) -> bool:
        if isinstance(value, slice):
            return any(map(self.varies, (value.start, value.stop, value.step)))
        if self.is_built(value) or type(value) is tuple:
            return any(map(self.varies, value.values() if isinstance(value, dict) else value))
        return isinstance(value, Node)

    def packed(self, value: Any) -> Any:
        """A node, or a constant that the method can no longer change."""
        if isinstance(value, Node):
            while value in self._overwritten:
                if (value := self._overwritten[value]) is None:
                    raise Stop("it uses a value that was changed in place through another")
            return value
        if isinstance(value, slice):
            packer, items = slice, [value.start, value.stop, value.step]
        elif self.is_built(value) and isinstance(value, dict):
            packer, items = pack_dict, [part for item in value.items() for part in item]  # type: ignore[assignment]
        elif self.is_built(value) or (type(value) is tuple and len(value) <= _MOST_NODES):
            packer, items = pack_tuple if type(value) is tuple else pack_list, list(value)  # type: ignore[assignment]
        else:
            return value
        items = list(map(self.packed, items))
        if not any(isinstance(item, Node) for item in items):
            return packer(*items)
        for item in items:
            if not isinstance(item, Node):
                self.guards.contents(item)
        return self.node(packer, items, {}, "")

    def example(self, value: Any) -> Any:
        value = self.packed(value)
        if isinstance(value, Node) and value.opaque:
            raise Stop("it uses the result of a transform that is not known")
        return value.example if isinstance(value, Node) else value

    def apply(
        self, function: Any, args: list[Any], kwargs: dict[str, Any] | None = None, name: str = ""
    ) -> Any:
        """The result of a call that changes nothing."""
        name = name or (function.name if isinstance(function, Member) else name_of(function))
        args, kwargs = (
            list(map(self.packed, args)),
            {key: self.packed(item) for key, item in (kwargs or {}).items()},
        )
        examples = list(map(self.example, args))
        library.check_harmless(
            function, name, examples, {key: self.example(item) for key, item in kwargs.items()}
        )
        for value in examples:
            if not (library.is_data(value) or is_value(value) or isinstance(value, type | dict)):
                raise Stop(f"{name} is given a {type(value).__name__}")
        looks_up = function is GETITEM or (isinstance(function, Member) and name == "get")
        if not any(isinstance(value, Node) for value in (*args, *kwargs.values())):
            return self._fixed(function, args, kwargs, looks_up)
        if looks_up and not isinstance(args[0], Node):
            self.guards.edits(args[0])
        for value in (*args[looks_up:], *kwargs.values()):
            if not isinstance(value, Node):
                self.guards.contents(value)
        return self.node(function, args, kwargs, name)

    def node(self, function: Any, args: list[Any], kwargs: dict[str, Any], name: str, **flags: Any) -> Node:
        if len(self.nodes) > _MOST_NODES:
            raise Stop("it takes too many steps to follow")
        node = Node(function, tuple(args), kwargs, name, self.place, **flags)
        self.nodes.append(node)
        node.random |= any(each.random for each in node.inputs)
        if node.opaque:
            return node
        node.example = node.call({each: self.example(each) for each in node.inputs})
        if getattr(node.example, "requires_grad", False) is True:
            raise Stop("a tensor requires gradients")
        node.owner = _owner(node)
        return node

    def overwrite(
        self, function: Any, target: Any, args: list[Any], kwargs: dict[str, Any], name: str
    ) -> Node:
        """An operation in place. Only memory that the method has made itself may be written."""
        target = self.packed(target)
        if not isinstance(target, Node) or target.owner is None:
            raise Stop(f"{name} changes the dataset's own data")
        args, kwargs = list(map(self.packed, args)), {key: self.packed(item) for key, item in kwargs.items()}
        for value in (*args, *kwargs.values()):
            if not isinstance(value, Node):
                self.guards.contents(value)
        node = self.node(function, [target, *args], kwargs, name, in_place=True)
        self._retire(target, node)
        return node

    def step(self, step: Any, value: Any, *, known: bool) -> Node:
        """A transform of one value. One that is not `known` is never run here, since it could do anything."""
        value = self.packed(value)
        if not isinstance(value, Node) or value.function in (pack_tuple, pack_list, pack_dict):
            raise Stop(f"{name_of(step)} is not given one value from the sample")
        if (
            not value.opaque
            and known
            and not (is_pil(value.example) or isinstance(value.example, torch.Tensor | np.ndarray))
        ):
            raise Stop(f"{name_of(step)} is given a {type(value.example).__name__}")
        writes = not known or bool(getattr(step, "inplace", False))
        if writes and not value.opaque and value.owner is None:
            raise Stop(f"{name_of(step)} may change the dataset's own data")
        if known:
            self.guards.contents(step)
        else:
            self.opaque_steps.append(step)
        flags = {
            "is_step": True,
            "in_place": writes,
            "opaque": value.opaque or not known,
            "unknown": not known,
        }
        node = self.node(step, [value], {}, name_of(step), random=not known or _draws(step, value), **flags)
        if writes and not value.opaque:
            self._retire(value, None)
        elif writes:
            self._overwritten[value] = None
        return node

    def ask(self, function: Callable[..., Any], args: list[Any], *, about_form: bool) -> Any:
        """The traced sample's answer, which is then assumed of all. A node, if that is known to fail."""
        args = list(map(self.packed, args))
        question = self.node(function, args, {}, name_of(function))
        key = self.place, self.position, about_form
        if question.random and about_form and all(map(_has_steady_form, in_order(question.inputs))):
            question.random = False
        if question.random or key in self._varying:
            return question
        self.assumptions.append(Assumption(question, about_form, key))
        return question.example

    def truth(self, value: Any) -> bool:
        if isinstance(value, Node):
            answer = self.ask(operator.truth, [value], about_form=False)
            if isinstance(answer, Node):
                raise Stop("it branches on a value that differs between samples")
            return bool(answer)
        if self.is_built(value) or is_value(value) or type(value) is tuple:
            return bool(value)
        if type(value) in (list, dict, set) or type(value) is torch.nn.Sequential:
            return bool(self.guards.read(len, value))
        if hasattr(type(value), "__bool__") or hasattr(type(value), "__len__"):
            return bool(self.apply(bool, [value]))
        return True

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Forget what the block has recorded if it stops."""
        guards, assumptions, overwritten = len(self.guards), len(self.assumptions), dict(self._overwritten)
        opaque, tried, nodes, place = len(self.opaque_steps), len(self.tried), len(self.nodes), self.place
        try:
            yield
        except Stop:
            self.guards.forget_after(guards)
            del (
                self.assumptions[assumptions:],
                self.opaque_steps[opaque:],
                self.tried[tried:],
                self.nodes[nodes:],
            )
            self._overwritten, self.place = overwritten, place
            raise

    def _retire(self, target: Node, successor: Node | None) -> None:
        self._overwritten.update({node: None for node in self.nodes if node.owner is target.owner})
        self._overwritten[target] = successor

    def _fixed(self, function: Any, args: list[Any], kwargs: dict[str, Any], looks_up: bool) -> Any:
        owner = args[0] if args else None
        if (
            looks_up
            and isinstance(owner, list | dict)
            and not kwargs
            and all(map(is_value, args[1:]))
            and not isinstance(args[1], slice)
        ):
            return self.guards.read(function, *args)
        result = self.computed(function(*args, **kwargs))
        # A view shows any edit of its array, and a part of one is watched without the rest.
        is_array = isinstance(owner, np.ndarray | torch.Tensor)
        watched = is_array and _shares_memory(result, owner)
        if watched:
            self.guards.edits(owner)
        elif looks_up and isinstance(owner, np.ndarray) and owner.dtype != object:
            watched = self.guards.read(_bytes_at, *args) is not None
        for value in (*args[watched:], *kwargs.values()):
            self.guards.contents(value)
        is_new = type(result) in (list, dict) and not looks_up and not isinstance(function, Member)
        return (
            self.built(result)
            if is_new and function not in (min, max) and len(result) <= _MOST_NODES
            else result
        )


def _bytes_at(array: Any, index: Any) -> bytes:
    return bytes(array[index].tobytes())


def _draws(step: Any, value: Node) -> bool:
    form = None if value.opaque else form_of(value.example)
    pipeline = Pipeline([step], form) if form and obstacle(step) is None else None
    return not pipeline or not pipeline.covers or pipeline.random


def _has_steady_form(node: Node) -> bool:
    """Whether no draw can change its type or shape."""
    if node.is_step:
        form = form_of(node.args[0].example)
        return bool(form and Pipeline([node.function], form).covers)
    return (
        not node.random
        or (node.function is not GETITEM and form_of(node.example) is not None)
        or (
            node.function is GETITEM
            and not any(each.random for each in node.inputs[1:])
            and isinstance(node.args[0], Node)
        )
    )


def _owner(node: Node) -> Node | None:
    value, first = node.example, node.args[0] if node.args else None
    if node.in_place:
        return node
    if node.is_step and isinstance(first, Node):
        # A random step may hand back what it was given.
        same = is_pil(value) == is_pil(first.example) and (
            is_pil(value) or _dtype_name(value) == _dtype_name(first.example)
        )
        if same and node.name != "Normalize" and not (is_pil(value) and node.name.endswith("Crop")):
            return first.owner
    for each in (*node.operands, *node.args):
        if _shares_memory(value, each.example if isinstance(each, Node) else each):
            return each.owner if isinstance(each, Node) else None
    # What is taken out of a container is the container's, and so may be the dataset's.
    holder: Any = first.example if isinstance(first, Node) else first
    taken = node.function is GETITEM or isinstance(node.function, Member) or node.function in (min, max)
    numeric = (
        isinstance(holder, torch.Tensor)
        or (library.is_array(holder) and holder.dtype != object)
        or is_pil(holder)
    )
    return None if taken and not numeric else node


def _dtype_name(value: Any) -> str:
    return str(getattr(value, "dtype", "")).removeprefix("torch.")


def _shares_memory(one: Any, other: Any) -> bool:
    spans = [_span(value) for value in (one, other)]
    return one is other or bool(
        spans[0] and spans[1] and spans[0][0] < spans[1][1] and spans[1][0] < spans[0][1]
    )


def _span(value: Any) -> tuple[int, int] | None:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        storage = value.untyped_storage()
        return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    if isinstance(value, np.ndarray):
        reaches = [stride * (size - 1) for stride, size in zip(value.strides, value.shape, strict=True)]
        start = value.ctypes.data
        return start + sum(min(0, each) for each in reaches), start + sum(
            max(0, each) for each in reaches
        ) + value.itemsize
    return None
