"""See through Subset and ConcatDataset to the datasets that hold the samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from truestep.loader.sources.columns import Rows, Unsupported
from truestep.loader.sources.table import inherits_reading


@dataclass(frozen=True)
class Source:
    """Maps the indices of a dataset to rows of its leaves."""

    leaves: list[Any]
    size: int
    # For each index: its row, and the leaf which has that row. None for the index itself, and the only leaf.
    rows: Rows | None = None
    owners: Rows | None = None

    def has(self, indices: Rows) -> bool:
        """Whether none of them is negative, or past the end."""
        return _are_within(indices, self.size)

    def locate(self, indices: Rows) -> tuple[Rows, Rows | None]:
        """Rows and their owners. The kernels trust these, so every index is checked."""
        return self.places_of(_within(indices, self.size))

    def places_of(self, indices: Rows) -> tuple[Rows, Rows | None]:
        """As `locate`, for indices that it is known to have."""
        rows = indices if self.rows is None else self.rows[indices]
        return rows, None if self.owners is None else self.owners[indices]

    def rows_of(self, leaf: int) -> Sequence[int]:
        """The distinct rows of one leaf that the dataset uses, in order."""
        if self.rows is None:
            return range(self.size)
        used = self.rows if self.owners is None else self.rows[self.owners == leaf]
        rows: list[int] = np.unique(used).tolist()
        return rows

    def without_leaves(self) -> "Source":
        return Source([], self.size, self.rows, self.owners)

    def renumbered(self, leaf: int, kept: Sequence[int]) -> "Source":
        """The same source, where a leaf holds only the `kept` rows."""
        if self.rows is None:
            return self
        places = np.searchsorted(kept, self.rows)
        rows = places if self.owners is None else np.where(self.owners == leaf, places, self.rows)
        return Source(self.leaves, self.size, rows, self.owners)


def leaves_of(dataset: Any) -> list[Any]:
    if inherits_reading(dataset, Subset):
        return leaves_of(dataset.dataset)
    if inherits_reading(dataset, ConcatDataset):
        return [leaf for part in dataset.datasets for leaf in leaves_of(part)]
    return [dataset]


def source_of(dataset: Any) -> Source:
    if inherits_reading(dataset, Subset):
        inner = source_of(dataset.dataset)
        indices = as_indices(dataset.indices)
        if indices is None:
            raise Unsupported("a Subset's indices are not integers")
        try:
            return Source(inner.leaves, len(indices), *inner.locate(indices))
        except IndexError as error:
            raise ValueError(f"in a Subset, {error}") from None
    if inherits_reading(dataset, ConcatDataset):
        return _concatenated(dataset)
    if isinstance(dataset, torch.Tensor | np.ndarray) and dataset.ndim == 0:
        raise ValueError("a dataset needs a first dimension to index, but this tensor or array has none")
    try:
        return Source([dataset], len(dataset))
    except TypeError as error:
        raise Unsupported(f"{type(dataset).__name__} has no length") from error


def as_indices(values: Any) -> Rows | None:
    """A copy of these integers as an array, or None if they are anything else."""
    try:
        array = np.array(values.tolist() if isinstance(values, torch.Tensor) else values)
    except (TypeError, ValueError, RuntimeError):
        return None
    if array.ndim != 1 or (array.dtype.kind not in "iu" and len(array)):
        return None
    return array.astype(np.int64, copy=False)


def _concatenated(dataset: Any) -> Source:
    parts = [source_of(part) for part in dataset.datasets]
    if np.cumsum([part.size for part in parts]).tolist() != list(dataset.cumulative_sizes):
        raise ValueError("a part of the ConcatDataset has changed its length since it was concatenated")
    if len(parts) == 1:
        return parts[0]
    leaves: list[Any] = []
    rows, owners = [], []
    for part in parts:
        part_rows, part_owners = part.locate(np.arange(part.size, dtype=np.int64))
        rows.append(part_rows)
        owners.append(len(leaves) + (np.zeros_like(part_rows) if part_owners is None else part_owners))
        leaves += part.leaves
    return Source(leaves, sum(map(len, rows)), np.concatenate(rows), np.concatenate(owners))


def _are_within(indices: Rows, size: int) -> bool:
    # As unsigned numbers, negative indices are huge: one pass finds both kinds.
    return len(indices) == 0 or bool(indices.view(np.uint64).max() < size)


def _within(indices: Rows, size: int) -> Rows:
    if _are_within(indices, size):
        return indices
    outside = indices[(indices < -size) | (indices >= size)]
    if len(outside):
        raise IndexError(f"index {outside[0]} is out of range for a dataset of {size} samples")
    return indices % size
