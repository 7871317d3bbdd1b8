"""Go between a list of samples' values and one tensor that holds them all."""

from itertools import chain
from typing import Any

import numpy as np
import torch

from truestep.loader.sources.columns import Dense, Form, Unsupported, as_tensor, pixels, stack, unstack

Batch = Dense | list[Any]

_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}
NUMPY_TYPES = {bool: np.bool_, int: np.int64, float: np.float64}


def form_of(value: Any) -> Form | None:
    """None for a value that does not stack. A flat list of Python numbers of one type does."""
    if type(value) in _NUMBERS:
        return Form("number", (), _NUMBERS[type(value)])
    if type(value) is list:
        types = set(map(type, value))
        return (
            Form("number", (len(value),), _NUMBERS[types.pop()])
            if len(types) == 1 and types <= set(_NUMBERS)
            else None
        )
    if isinstance(value, np.generic) or type(value) in (np.ndarray, np.memmap):
        try:
            return Form("array", value.shape, as_tensor(np.empty(0, value.dtype)).dtype)
        except Unsupported:
            return None
    found = pixels(value)
    return found and Form(found[1], tuple(found[0].shape), found[0].dtype)


def stacked(values: Batch, example: Any, form: Form | None) -> Dense | None:
    """The values as one tensor, if each has the example's form."""
    if isinstance(values, list):
        if form is None or set(map(type, values)) != {type(example)}:
            return None
        try:
            found = _stack(values, example, form)
        except (OverflowError, ValueError, RuntimeError):
            return None
    else:
        found = values
    return found if found is not None and found.form == form else None


def _stack(values: list[Any], example: Any, form: Form) -> Dense | None:
    if type(example) in NUMPY_TYPES:
        return Dense(torch.from_numpy(np.fromiter(values, NUMPY_TYPES[type(example)], len(values))), "number")
    if type(example) is list:
        cls = type(example[0])
        if set(map(len, values)) != {len(example)} or set(map(type, chain.from_iterable(values))) != {cls}:
            return None
        flat: Any = np.fromiter(chain.from_iterable(values), NUMPY_TYPES[cls], len(values) * len(example))
        return Dense(torch.from_numpy(flat).view(len(values), -1), "number")
    if form.kind in ("array", "tensor"):
        if not isinstance(example, np.generic) and {value.dtype for value in values} != {example.dtype}:
            return None
        data = torch.from_numpy(np.array(values)) if form.kind == "array" else torch.stack(values)
        return None if data.requires_grad else Dense(data, form.kind)
    return stack(values)


def samples(values: Batch, example: Any = None) -> list[Any]:
    """Each sample's value, of the type that the method would have had."""
    if isinstance(values, list):
        return values
    if isinstance(example, np.ndarray) and example.ndim == 0:
        return [np.array(value) for value in values.data.numpy()]
    return unstack(values.data, values.kind)
