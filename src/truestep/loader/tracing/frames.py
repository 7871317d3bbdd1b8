"""Read the cells that a method picks from a row of a pandas frame, for many rows at once."""

import sys
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from truestep.loader.tracing import library
from truestep.loader.tracing.graph import GETITEM, Node, pack_tuple
from truestep.loader.tracing.recorder import Member
from truestep.loader.tracing.rules import Rule, is_index
from truestep.loader.tracing.stacking import form_of

_BY_POSITION, _BY_LABEL = ("_iLocIndexer", "_iAtIndexer"), ("_LocIndexer", "_AtIndexer", "Series")
_CONVERSIONS = ("astype", "to_numpy", "array", "asarray")
_SELECTIONS = ("iloc", "loc", "iat", "at", "values", "drop", "tolist", "to_list")


@dataclass(frozen=True, eq=False)
class Cells:
    frame: Any
    at: Node
    by_label: bool
    # The node's own value, with each cell's column number in place of what the cell holds.
    columns: Any
    # What the cells have been converted to so far, in turn.
    dtypes: tuple[Any, ...] = ()

    def rule(self, node: Node) -> Rule | None:
        form = form_of(node.example)
        if isinstance(node.example, str):
            column = self.frame.iloc[:, int(self.columns)]
            return Rule([self.at], lambda at: column.take(self._rows(at)).tolist())
        if form is None:
            return None
        picked = self.frame.iloc[:, np.ravel(self.columns)]
        if not all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in picked.dtypes):
            return None
        first, *later = *self.dtypes, np.asarray(node.example).dtype
        single = None if form.shape else picked.iloc[:, 0].to_numpy()

        def function(at: torch.Tensor) -> torch.Tensor:
            rows = self._rows(at)
            with np.errstate(invalid="raise"):
                values = picked.take(rows).to_numpy(first) if single is None else single[rows].astype(first)
                for dtype in later:
                    values = values.astype(dtype, copy=False)
            return torch.from_numpy(np.array(values, order="C"))

        return Rule([self.at], function)

    def _rows(self, at: torch.Tensor) -> Any:
        if not self.by_label:
            return at.numpy()
        rows = self.frame.index.get_indexer(at.numpy())
        if rows.min() < 0:
            raise KeyError
        return rows


def cells_of(node: Node, known: dict[Node, Cells]) -> Cells | None:
    """`known` has those of the earlier nodes."""
    first = node.args[0] if node.args else None
    if node.function is GETITEM and library.is_pandas(first):
        found = _row(first, node.args[1])
    elif isinstance(first, Node) and first in known and node.inputs == [first] and not node.in_place:
        found = _part(known[first], node)
    else:
        return None
    dtype = getattr(node.example, "dtype", None)
    if (
        found is None
        or dtype is None
        or (isinstance(node.example, np.ndarray | sys.modules["pandas"].Series) and dtype.kind == "O")
    ):
        return found
    return replace(found, dtypes=(*found.dtypes, dtype)) if isinstance(dtype, np.dtype) else None


def _row(indexer: Any, index: Node) -> Cells | None:
    kind, pandas = type(indexer).__name__, sys.modules["pandas"]
    at, *rest = index.args if index.function is pack_tuple else (index,)
    if kind not in _BY_POSITION + _BY_LABEL or not isinstance(at, Node) or not is_index(at.example):
        return None
    data, by_label = indexer if kind == "Series" else indexer.obj, kind in _BY_LABEL
    if any(isinstance(each, Node) for each in rest) or (by_label and not data.index.is_unique):
        return None
    if data.ndim == 1:
        return Cells(data.to_frame(), at, by_label, 0)
    columns = pandas.Series(np.arange(data.shape[1]), data.columns)
    if rest:
        columns = (columns.loc if by_label else columns.iloc)[rest[0]]
    return Cells(data, at, by_label, columns)


def _part(cells: Cells, node: Node) -> Cells | None:
    before = node.args[0].example
    if not (library.is_pandas(before) or (isinstance(before, np.ndarray) and before.dtype == object)):
        return None
    if node.name in _CONVERSIONS and (
        library.is_pandas(node.example) or isinstance(node.example, np.ndarray)
    ):
        is_array = isinstance(node.example, np.ndarray)
        same = (
            np.shape(node.example) == np.shape(before)
            and "na_value" not in node.kwargs
            and len(node.args) < 3
        )
        return (
            replace(cells, columns=np.asarray(cells.columns) if is_array else cells.columns) if same else None
        )
    is_attribute = (
        isinstance(node.function, Member)
        and not node.function.called
        and not hasattr(type(before), node.name)
    )
    if node.function is GETITEM or node.name in _SELECTIONS or is_attribute:
        return replace(cells, columns=node.call({node.args[0]: cells.columns}))
    return None
