"""What a dataset's own __getitem__ is given as an index: it can tell 3 from np.int64(3)."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, SubsetRandomSampler

from truestep.loader.sources.source import as_indices
from truestep.loader.sources.table import inherits_reading


def maker_of(key: Any) -> Callable[[int], Any]:
    """Makes indices of this one's type."""
    return key.new_tensor if isinstance(key, torch.Tensor) else type(key)  # type: ignore[no-any-return]


def sampler_key(loader: DataLoader[Any], last_seen: Any) -> Any:
    """An index like those that the loader's sampler gives. One of the user's is taken to go on as it has."""
    sampler = getattr(loader.batch_sampler, "sampler", None)
    listed = sampler.indices if type(sampler) is SubsetRandomSampler else sampler
    return (
        example_key(listed)
        if isinstance(listed, list | tuple | range | np.ndarray | torch.Tensor)
        else last_seen
    )


def key_types(keys: Any) -> set[Any]:
    if isinstance(keys, torch.Tensor | np.ndarray):
        return key_types(list(keys[:1]))
    types = {int} if isinstance(keys, range) else set(map(type, keys))
    return {(torch.Tensor, key.dtype) for key in keys} if types == {torch.Tensor} else types


def example_key(keys: Any) -> Any:
    """One of these indices, if it can stand for all of them. Otherwise None."""
    indices = as_indices(keys)
    if indices is None or not len(indices):
        return None if indices is None else 0
    return keys[0] if indices.min() >= 0 and len(key_types(keys)) == 1 else None


def leaf_keys(dataset: Any, key: Any) -> list[Any]:
    """For each leaf of a dataset that is given indices like `key`, an index like its own, or None."""
    if inherits_reading(dataset, Subset):
        return leaf_keys(dataset.dataset, example_key(dataset.indices))
    if inherits_reading(dataset, ConcatDataset):
        return [found for part in dataset.datasets for found in leaf_keys(part, key)]
    return [key]
