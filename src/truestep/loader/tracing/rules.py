"""Do a node's operation to a whole batch at once.

A rule is only a candidate until it has matched the operation itself on real samples. It may raise, and the
batch then goes through the operation one sample at a time. It never writes to its input.
"""

import math
import operator
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.loader.buffers import array_over
from truestep.loader.device import upload
from truestep.loader.sources.columns import Form, Kind, Rows, is_pil
from truestep.loader.tracing import library
from truestep.loader.tracing.graph import Node, pack_list, pack_tuple
from truestep.loader.tracing.recorder import Member
from truestep.loader.tracing.stacking import NUMPY_TYPES, form_of

_CPU = torch.device("cpu")
_TENSORS = ("tensor", "image")
_PLANES = 16
_COPYING_PADS = ("constant", "edge", "reflect", "symmetric", "wrap")


@dataclass(frozen=True)
class Rule:
    """`function` takes each input's values, stacked, and gives the node's."""

    inputs: list[Node]
    function: Callable[..., Tensor | list[Any]]
    ragged: bool = False  # it takes and gives lists of the samples' values instead


def rule_of(node: Node) -> Rule | None:
    form, operands = form_of(node.example), node.operands
    forms = [found for each in operands if (found := form_of(each.example))]
    if form is None or len(forms) < len(operands) or not operands:
        return None
    category, kinds = category_of(node), {each.kind for each in forms}
    function: Callable[..., Tensor] | None = None
    if category == "cast":
        function = _cast(node, forms, form)
    elif category == "map" and form.kind in ("array", *_TENSORS):
        function = _elementwise(node, forms, form)
    elif form.kind in _TENSORS and kinds <= set(_TENSORS):
        function = _vectorised(node)
    elif kinds == {"array"} == {form.kind}:
        function = (
            _gather(node, forms, form)
            if category == "move"
            else _reduce(node, form)
            if category == "reduce"
            else None
        )
    return function and Rule(operands, function)


def ragged_rule_of(node: Node) -> Rule | None:
    """Lists of many lengths are converted end to end, and cut apart again."""
    source, form = node.args[0] if node.args else None, form_of(node.example)
    if category_of(node) != "cast" or node.inputs != [source] or not form or len(form.shape) != 1:
        return None
    assert isinstance(source, Node)
    if (
        type(source.example) is not list
        or not form_of(source.example)
        or form.kind not in ("array", "tensor")
    ):
        return None
    cls, device = type(source.example[0]), device_of(node.example)

    def function(lists: list[Any]) -> list[Any]:
        lengths, flat = list(map(len, lists)), list(chain.from_iterable(lists))
        if set(map(type, lists)) != {list} or 0 in lengths or set(map(type, flat)) != {cls}:
            raise TypeError("these would not all get one dtype")
        data = _converted(torch.from_numpy(np.fromiter(flat, NUMPY_TYPES[cls], len(flat))), form, device)
        if form.kind == "tensor":
            return list(data.unsafe_split_with_sizes(lengths))
        array = data.numpy()
        return [array[start:stop] for start, stop in pairwise([0, *accumulate(lengths)])]

    return Rule([source], function, ragged=True)


def category_of(node: Node) -> library.Category | None:
    if not isinstance(node.function, Member):
        return "cast" if node.name == "index" else library.category_of_function(node.function)
    return library.category_of_member(_example(node.args[0]), node.function.name.rstrip("_"))


def device_of(value: Any) -> torch.device:
    return value.device if isinstance(value, Tensor) else _CPU


def is_index(value: Any) -> bool:
    """Bools and bytes index as masks."""
    form = form_of(value)
    return form is not None and not form.shape and form.dtype in (torch.int64, torch.int32)


def relaid(data: Tensor, kind: Kind, form: Form) -> Tensor:
    """A view of the batch with the dimensions of `form`. Stacked, PIL images have their channels first."""
    if kind == "pil" == form.kind:
        return data.expand(-1, *form.shape)  # grey repeats in each channel
    if kind == "pil":
        data = data.movedim(1, 3)
    if form.kind == "pil":
        return data.unsqueeze(1) if data.ndim == 3 else data.movedim(3, 1)
    return data.view(len(data), *form.shape)


def moved_positions(node: Node, positions: list[Rows]) -> Rows:
    """Where the node puts these numbers, given in place of its operands. -1 marks a constant."""

    def moved(shift: int) -> Any:
        arrays = (np.array(each + shift) for each in positions)
        given = {
            operand: torch.from_numpy(array) if isinstance(operand.example, Tensor) else array
            for operand, array in zip(node.operands, arrays, strict=True)
        }
        return np.asarray(node.call(given))

    if node.name == "pad" and (*node.args[2:3], node.kwargs.get("mode", "constant"))[0] not in _COPYING_PADS:
        raise ValueError("this padding computes new values")
    if (
        "reflect_type" in node.kwargs
        or "dtype" in node.kwargs
        or any(isinstance(each, torch.dtype) for each in node.args)
    ):
        raise ValueError("the values change")
    with np.errstate(invalid="ignore"):
        first = moved(0)
        return np.where(moved(1) - first == 1, first, -1).astype(np.int64)


def _example(value: Any) -> Any:
    return value.example if isinstance(value, Node) else value


def _converted(data: Tensor, form: Form, device: torch.device) -> Tensor:
    """Refuses the values on which libraries disagree: those that the new dtype cannot hold."""
    if data.dtype != form.dtype:
        narrows = not (form.dtype.is_floating_point or form.dtype.is_complex or form.dtype == torch.bool)
        if narrows and data.device == _CPU and data.dtype != torch.bool and data.numel():
            values, limits = data.numpy(), torch.iinfo(form.dtype)
            if not limits.min <= values.min().item() <= values.max().item() <= limits.max:
                raise OverflowError
        if (
            data.device == _CPU
            and torch.bfloat16 not in (data.dtype, form.dtype)
            and (form.kind == "array" or form.dtype != torch.float16)
        ):
            data = torch.from_numpy(
                data.numpy().astype(array_over(torch.empty(0, dtype=form.dtype, device=_CPU)).dtype)
            )
        else:
            data = data.to(form.dtype)
    return data if data.device == device else upload(data, device)


def _cast(node: Node, forms: list[Form], form: Form) -> Callable[..., Tensor] | None:
    source, device = node.args[0] if node.args else None, device_of(node.example)
    if not isinstance(source, Node) or (node.inputs != [source] and node.name not in ("type_as", "to")):
        return None
    if source.function not in (pack_list, pack_tuple):
        return lambda data, *_: _converted(relaid(data, forms[0].kind, form), form, device)
    if list(source.args) != node.operands or any(is_pil(each.example) for each in node.operands):
        return None
    return lambda *parts: torch.stack([_converted(part, form, device) for part in parts], 1).view(
        -1, *form.shape
    )


def _elementwise(node: Node, forms: list[Form], form: Form) -> Callable[..., Tensor] | None:
    """A number or a tensor without dimensions defers to the other operand's dtype. Stacked, it would not."""
    numpy, operands = form.kind == "array", node.operands
    allowed = ("array",) if numpy else _TENSORS
    if operands != list(dict.fromkeys(node.inputs)) or any(
        each.kind not in (*allowed, "number") for each in forms
    ):
        return None
    if any(each.kind == "number" and each.shape for each in forms) or (
        node.name == "where" and len(node.args) < 3
    ):
        return None
    examples = [_example(each) for each in (*node.args, *node.kwargs.values())]
    typed = [each for each in examples if hasattr(each, "dtype") and not isinstance(each, type)]
    weak = [each.kind == "number" or (not numpy and not each.shape) for each in forms]
    common = None
    if any(weak) and (len(typed) > 1 or any(each.kind == "number" for each in forms)):
        if len(examples) != 2:
            return None
        common = _dtype_of(np.result_type(*examples)) if numpy else torch.result_type(*examples)
        exact = common in (torch.float32, torch.float64, torch.int64)
        if not exact or node.name.endswith("pow"):
            return None
    devices = {device_of(each) for each in typed if each.ndim} or {device_of(node.example)}
    if len(devices) > 1 or (node.in_place and forms[0].shape != form.shape):
        return None
    device = devices.pop()

    def function(*batches: Tensor) -> Tensor:
        given: dict[Node, Any] = {}
        for operand, data, before, is_weak in zip(operands, batches, forms, weak, strict=True):
            if common is not None and (is_weak and not (node.in_place and operand is node.args[0])):
                data = data.to(common)
            if len(before.shape) < len(form.shape):
                data = data.view(len(data), *[1] * (len(form.shape) - len(before.shape)), *before.shape)
            given[operand] = (
                data.numpy() if numpy else data if data.device == device else upload(data, device)
            )
        result = node.call(given)
        return _tensor(result) if numpy else result

    return function


def _dtype_of(dtype: Any) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


def _tensor(array: Any) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array))


def _vectorised(node: Node) -> Callable[..., Tensor] | None:
    # The shape of these can depend on the values, or their dtype on whether an operand has dimensions.
    if node.function is operator.getitem and node.operands != [node.args[0]]:
        return None
    tensors = [
        each for each in map(_example, node.args) if isinstance(each, Tensor) and each.dtype != torch.bool
    ]
    if node.name in ("where", "masked_fill") and (
        len({each.dtype for each in tensors}) > 1 or len(node.args) < 3
    ):
        return None
    operands = node.operands
    if node.name == "interpolate" and node.kwargs.get("mode") == "bilinear" and node.example.device == _CPU:
        return partial(_interpolate, node)
    if node.name == "one_hot" and (*node.args[1:], node.kwargs.get("num_classes", -1))[0] == -1:
        return None
    mapped = torch.vmap(lambda *values: node.call(dict(zip(operands, values, strict=True))))
    if node.name == "one_hot":  # vmap's form of it lets a class that is out of range pass
        return lambda labels: node.call({operands[0]: labels})  # type: ignore[no-any-return]
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # vmap warns where it would only loop
        mapped(*(each.example.as_subclass(Tensor)[None] for each in operands))
    return mapped


def _interpolate(node: Node, data: Tensor) -> Tensor:
    """Planes are resized independently, and torch is three times as fast with many of them side by side."""
    planes = data.reshape(-1, math.gcd(math.prod(data.shape[:-2]), _PLANES), *data.shape[-2:])
    resized: Tensor = node.call({node.args[0]: planes.contiguous(memory_format=torch.channels_last)})
    return resized.contiguous().view(len(data), *node.example.shape)


def _gather(node: Node, forms: list[Form], form: Form) -> Callable[..., Tensor] | None:
    """Any rearrangement is one gather, found by rearranging the values' positions."""
    moved = node.args[:2] if node.name == "append" else node.args[:1]
    if set(node.inputs) - {each for each in moved if isinstance(each, Node)}:
        return None
    sizes = [math.prod(each.shape) for each in forms]
    starts = np.cumsum([0, *sizes])
    positions = [
        start + np.arange(size).reshape(each.shape)
        for start, size, each in zip(starts, sizes, forms, strict=False)
    ]
    index = moved_positions(node, positions).ravel()
    constant = np.flatnonzero(index < 0)
    example = np.asarray(node.example).ravel()
    constants = example[constant]

    def function(*batches: Tensor) -> Tensor:
        parts = [data.numpy().reshape(len(data), size) for data, size in zip(batches, sizes, strict=True)]
        flat = parts[0] if len(parts) == 1 else np.concatenate(parts, 1, dtype=example.dtype)
        result = flat.take(index, 1).astype(example.dtype, copy=False)
        result[:, constant] = constants
        return _tensor(result).view(len(flat), *form.shape)

    return function


def _reduce(node: Node, form: Form) -> Callable[..., Tensor] | None:
    source, *given = node.args
    if node.inputs != [source] or node.operands != [source] or len(given) > 1 or "where" in node.kwargs:
        return None
    options = dict(node.kwargs)
    axis, dims = given[0] if given else options.pop("axis", None), source.example.ndim

    def function(data: Tensor) -> Tensor:
        values = np.ascontiguousarray(data.numpy())
        if axis is None:
            values, along = values.reshape(len(values), -1), 1
        else:
            along = tuple(1 + each % dims for each in axis) if isinstance(axis, tuple) else 1 + axis % dims  # type: ignore[assignment]
        return _tensor(getattr(np, node.name)(values, axis=along, **options)).view(len(values), *form.shape)

    return function
