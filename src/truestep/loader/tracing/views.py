"""Find the nodes whose values are rows of the dataset's own memory, and so need only be gathered."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from truestep.loader.images import ImageFiles
from truestep.loader.sources.columns import Column, Dense, Rows, as_tensor
from truestep.loader.tracing import library, rules
from truestep.loader.tracing.calls import OpenImage
from truestep.loader.tracing.graph import GETITEM, Deviation, Node, pack_tuple
from truestep.loader.tracing.guards import MOST_MEMBERS
from truestep.loader.tracing.idioms import LookUpEach
from truestep.loader.tracing.stacking import form_of

_MOST_PACKED = 16 << 20
_LONGEST_TEXT = 32 << 20  # each character takes eight bytes


@dataclass(frozen=True, eq=False)
class Read:
    """Row `at` of a column, put through some transforms. A window must also end at `end`, `length` later."""

    column: Column
    place: str
    at: Node
    end: Node | None = None
    length: int = 0
    steps: tuple[Node, ...] = ()

    def rows(self, at: Rows, end: Rows | None) -> Rows:
        """The kernels trust these, so every one is checked."""
        count = len(self.column)
        if end is not None and not np.array_equal(at + self.length, end):
            raise Deviation("a slice has another length")
        if at.view(np.uint64).max() < count:
            return at
        if end is not None or at.min() < -count or at.max() >= count:
            raise Deviation("an index is out of range")
        return at % count


class Paths(Sequence[Any]):
    """Works out a sample's path when it is asked for."""

    def __init__(self, path: Node, row: Node, count: int) -> None:
        self.path, self._row, self._count = path, row, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, row: Any) -> Any:
        return self.path.evaluate({self._row: row})


def read_of(node: Node, reads: dict[Node, Read], row: Node, count: int) -> Read | None:
    """`reads` has those of the earlier nodes. The result has yet to be checked on real samples."""
    first = node.args[0] if node.args else None
    if isinstance(node.function, OpenImage):
        return Read(ImageFiles(Paths(node.args[0], row, count), node.function.mode), node.place, row)
    if isinstance(node.function, LookUpEach):
        return _text_window(node.function.table, node.args[0], node)
    if node.function is GETITEM and not isinstance(first, Node):
        return _indexed(first, node.args[1], node)
    if node.in_place or not isinstance(first, Node) or node.inputs != [first] or first not in reads:
        return None
    column = reads[first].column
    found: Column | None = None
    if isinstance(column, Dense):
        found = _viewed(column, node)
    elif (
        isinstance(column, ImageFiles) and node.name == "convert" and not node.kwargs and len(node.args) == 2
    ):
        found = ImageFiles(column.paths, node.args[1]) if column.mode in (None, node.args[1]) else None
    return None if found is None else replace(reads[first], column=found)


def _indexed(data: Any, index: Node, node: Node) -> Read | None:
    """data[..., i, ...] and data[..., i:j, ...], where the other entries are constant and make a view."""
    if not (library.is_array(data) or library.is_tensor(data)) or node.random:
        return None
    entries: list[Any] = list(index.args) if index.function is pack_tuple else [index]
    (place, entry), *more = ((at, each) for at, each in enumerate(entries) if isinstance(each, Node))
    basic = (int, slice, type(None), type(Ellipsis), Node)
    if more or not all(type(each) in basic for each in entries):
        return None
    tensor = as_tensor(data)
    if any(each is Ellipsis for each in entries[:place]):
        dim = tensor.ndim - sum(each is not None for each in entries[place:])
    else:
        dim = sum(each is not None for each in entries[:place])
    at, end, length = entry, None, 1
    if entry.function is slice:
        at, end, step = entry.args
        if not (isinstance(at, Node) and isinstance(end, Node)) or isinstance(step, Node):
            return None
        length = int(end.example) - int(at.example)
    if (
        not all(rules.is_index(each.example) for each in (at, end or at))
        or not 0 < length <= tensor.shape[dim]
    ):
        return None
    entries[place] = 0 if end is None else slice(0, length, entry.args[2])
    sample = tensor[tuple(entries)]
    shape, strides = (tensor.shape[dim] - length + 1, *sample.shape), (tensor.stride(dim), *sample.stride())
    kind: Any = "array" if library.is_array(data) else "tensor"
    return Read(Dense(sample.as_strided(shape, strides), kind), node.place, at, end, length)


def with_packed_windows(data: torch.Tensor) -> torch.Tensor:
    """Sliding windows over a small array that is stored by columns are quicker to gather from a copy."""
    if data.ndim < 3 or data.stride(0) != data.stride(1) or not data.numel() or data[0].is_contiguous():
        return data
    series = data.as_strided((len(data) + data.shape[1] - 1, *data.shape[2:]), data.stride()[1:])
    if series.nbytes > _MOST_PACKED:
        return data
    series = series.contiguous()
    return series.as_strided(data.shape, (series.stride(0), *series.stride()))


def _text_window(table: dict[Any, Any], window: Node, node: Node) -> Read | None:
    """The numbers of a slice of text are a slice of the whole text's numbers."""
    text = window.args[0] if window.function is GETITEM else None
    if type(text) is not str or len(text) > _LONGEST_TEXT or window.args[1].function is not slice:
        return None
    if len(table) > MOST_MEMBERS or set(map(type, table.values())) != {int}:  # it must be wholly guarded
        return None
    points = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    present = np.flatnonzero(np.bincount(points))
    numbers = np.zeros(present[-1] + 1, np.int64)
    numbers[present] = [table[chr(point)] for point in present]
    read = _indexed(numbers[points], window.args[1], node)
    if read is None or not isinstance(read.column, Dense):
        return None
    return replace(read, column=Dense(read.column.data, "number"))


def _viewed(column: Dense, node: Node) -> Dense | None:
    """The column, with the node's operation applied to every row, if that takes no copy."""
    form, data, category = form_of(node.example), column.data, rules.category_of(node)
    if form is None or form.dtype != data.dtype or rules.device_of(node.example) != data.device:
        return None
    if category == "cast":
        data = rules.relaid(data, column.kind, form)
        return Dense(data, form.kind)
    if category != "move" or not data[0].numel() or 0 in form.shape:
        return None
    # Where each value lies in memory goes through the same operation as the values do.
    offsets = _offsets(column.form.shape, data.stride()[1:])
    moved = rules.moved_positions(node, [offsets])
    first = int(moved.flat[0])
    strides = [
        int(np.take(moved, 1, dim).flat[0]) - first if size > 1 else 0 for dim, size in enumerate(moved.shape)
    ]
    if min([first, *strides]) < 0 or not np.array_equal(moved, first + _offsets(moved.shape, strides)):
        return None
    view = data.as_strided(
        (len(data), *moved.shape), (data.stride(0), *strides), int(data.storage_offset()) + first
    )
    return Dense(view, form.kind)


def _offsets(shape: Sequence[int], strides: Sequence[int]) -> Rows:
    offsets = np.zeros(shape, np.int64)
    for along, stride in zip(np.indices(shape, sparse=True), strides, strict=True):
        offsets += along * stride
    return offsets
