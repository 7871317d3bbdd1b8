"""Cached samples for a collate_fn, which may edit what it is given, at the least cost in copying."""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from truestep.loader.sources.columns import ATOMS, Column, Loose, Rows, snapshot
from truestep.loader.sources.layout import FIELD, Layout


@dataclass(frozen=True, eq=False)
class Listed:
    """Without `copy`, the items themselves are handed out."""

    items: Sequence[Any]
    copy: Callable[[Any], Any] | None = None

    def __len__(self) -> int:
        return len(self.items)

    def values(self, rows: Rows) -> list[Any]:
        found = map(self.items.__getitem__, rows.tolist())
        return list(map(self.copy, found) if self.copy else found)


@dataclass(frozen=True, eq=False)
class Zipped:
    layout: Layout
    columns: Sequence[Column]

    def __len__(self) -> int:
        return len(self.columns[0])

    def values(self, rows: Rows) -> list[Any]:
        return self.layout.samples([column.values(rows) for column in self.columns])


class Copies:
    """A tensor or array that the dataset itself keeps is handed out as DataLoader would, and not copied."""

    def __init__(self) -> None:
        self._items: list[Any] = []
        self._originals: dict[int, weakref.ref[Any]] = {}  # by the id of the copy

    def add(self, value: Any) -> None:
        self._items.append(snapshot(value))
        self._note(self._items[-1], value)

    def column(self) -> Column:
        alive = {key: found for key, ref in self._originals.items() if (found := ref()) is not None}
        uses = Counter(map(id, alive.values()))  # one that serves several samples may be a buffer
        return _column(self._items, {key: found for key, found in alive.items() if uses[id(found)] == 1})

    def _note(self, copy: Any, value: Any) -> None:
        if type(value) in (torch.Tensor, np.ndarray):
            self._originals[id(copy)] = weakref.ref(value)
        elif type(value) is dict:
            self._note(tuple(copy.values()), tuple(value.values()))
        elif type(value) is tuple:
            for pair in zip(copy, value, strict=True):
                self._note(*pair)


def _column(items: list[Any], kept: dict[int, Any]) -> Column:
    types = set(map(type, items))
    if all(cls in ATOMS or issubclass(cls, np.number | np.bool_) for cls in types):
        return Listed(items)
    if all(id(item) in kept for item in items):
        return Listed([kept[id(item)] for item in items])
    if types in ({torch.Tensor}, {np.ndarray}) and all(item.dtype != object for item in items):
        return Listed(items, torch.Tensor.clone if types == {torch.Tensor} else np.ndarray.copy)
    if types == {list} and all(ATOMS.issuperset(map(type, item)) for item in items):
        return Listed(items, list.copy)
    if types == {tuple} and len(set(map(len, items))) == 1 and items[0]:
        layout = Layout.flat(len(items[0]))
    elif types == {dict} and len(set(map(tuple, items))) == 1 and items[0]:
        layout = Layout(dict, tuple(items[0]), (FIELD,) * len(items[0]), {})
    else:
        return Loose(items)
    columns = [_column([item[key] for item in items], kept) for key in layout.keys]
    if layout.container is tuple and all(isinstance(each, Listed) and not each.copy for each in columns):
        return Listed(Zipped(layout, columns).values(np.arange(len(items))))
    return Zipped(layout, columns)
