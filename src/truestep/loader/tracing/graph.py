"""The values that depend on the index, and how each is made from others."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from truestep.loader.sources.columns import snapshot


class Stop(Exception):
    """The method does something that cannot be followed. The message says what."""

    def __init__(self, *why: str, at: "Node | None" = None, raised: bool = False) -> None:
        """With `raised`, the method itself may fail just now, as it does before its data is prepared."""
        super().__init__(*why)
        self.place = at.place if at else None
        self.raised = raised


class Deviation(Exception):
    """Some samples do not go the way that was traced, so the method itself must make them."""


@dataclass(eq=False)
class Node:
    """`function(*args, **kwargs)` for one sample. Each argument is a Node or the same for all samples."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    place: str = ""
    # Its value for the sample that was traced. There is none after a step of unknown code.
    example: Any = None
    opaque: bool = False
    unknown: bool = False  # it is such a step
    random: bool = False
    is_step: bool = False  # the function is a transform
    in_place: bool = False  # the function would write to its first argument, so it is given a copy
    # The node that made the memory which this value lies in. None for the dataset's own.
    owner: "Node | None" = None

    @property
    def inputs(self) -> list["Node"]:
        return [value for value in (*self.args, *self.kwargs.values()) if isinstance(value, Node)]

    @property
    def operands(self) -> list["Node"]:
        """The inputs, with the tuples, lists and slices among them taken apart."""
        found = (each.operands if each.function in PACKERS else [each] for each in self.inputs)
        return list(dict.fromkeys(operand for operands in found for operand in operands))

    def call(self, given: Mapping["Node", Any]) -> Any:
        """The function's result, given a value for each input or for each operand."""

        def value_of(argument: Any) -> Any:
            if not isinstance(argument, Node):
                return argument
            return given[argument] if argument in given else argument.call(given)

        args = list(map(value_of, self.args))
        if self.in_place:
            args[0] = snapshot(args[0])
        return self.function(*args, **{key: value_of(value) for key, value in self.kwargs.items()})

    def evaluate(self, known: dict["Node", Any]) -> Any:
        """Its value for one sample. `known` holds at least the row, and gains whatever is worked out."""
        if self not in known:
            for each in self.inputs:
                each.evaluate(known)
            known[self] = self.call(known)
        return known[self]


@dataclass(frozen=True)
class Assumption:
    """What the traced sample answered, and every sample must."""

    question: Node
    about_form: bool  # it asks for a type, a shape or a dtype
    key: Any  # names the place in the method

    def holds(self, answers: Iterable[Any]) -> bool:
        expected = self.question.example
        return all(type(answer) is type(expected) and answer == expected for answer in answers)


def pack_tuple(*items: Any) -> tuple[Any, ...]:
    return items


def pack_list(*items: Any) -> list[Any]:
    return list(items)


def pack_dict(*keys_and_values: Any) -> dict[Any, Any]:
    return dict(zip(keys_and_values[::2], keys_and_values[1::2], strict=True))


def identity(value: Any) -> Any:
    return value


PACKERS = (pack_tuple, pack_list, pack_dict, slice)
GETITEM = operator.getitem


def in_order(nodes: Iterable[Node]) -> Iterator[Node]:
    """These nodes and all that they need, each after its inputs."""
    seen: set[Node] = set()

    def visit(node: Node) -> Iterator[Node]:
        if node not in seen:
            seen.add(node)
            for each in node.inputs:
                yield from visit(each)
            yield node

    for node in nodes:
        yield from visit(node)
