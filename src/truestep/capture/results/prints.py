"""Fingerprints of tensors. They do not depend on strides, and draw from no generator of the script's."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch

from truestep.capture.results.seen import Array, Fingerprint

_COLUMNS = 127  # of a sketch: a distance is then good to a tenth. A prime, so that it fits no tensor's rows.
_ROW_COLUMNS, _MOST_ROWS = 4, 65_536  # no two of so many rows agree by chance in four numbers
_MASKED = -1e8  # masks are written as -inf, as -1e9 or as the type's least number, which would drown the rest
LARGEST_RESULT = 20_000_000  # elements: a larger array is the data, and may not fit in memory
_MOST_LEAVES, _DEEPEST = 16, 4  # a model's cache has hundreds of tensors, and the first tell as much


def leaves(value: Any, path: str = "") -> list[tuple[str, torch.Tensor]]:
    """The tensors and arrays in any nesting, with their paths."""
    return list(islice(_leaves(value, path, _DEEPEST), _MOST_LEAVES))


def _leaves(value: Any, path: str, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, np.ndarray):
        if value.dtype.kind in "biuf" and value.size <= LARGEST_RESULT:
            yield path, torch.from_numpy(value.astype(np.float64 if value.dtype.kind == "f" else np.int64))
    elif depth:
        for name, part in islice(_parts(value), 4 * _MOST_LEAVES):
            yield from _leaves(part, f"{path}.{name}", depth - 1)


def _parts(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, tuple | list):
        yield from enumerate(value)
    elif isinstance(value, torch.distributions.Distribution) or is_dataclass(value):
        yield from getattr(value, "__dict__", {}).items()
    elif not isinstance(value, type) and hasattr(type(value), "to_dict") and hasattr(type(value), "to"):
        yield from value.to_dict().items()  # a graph, or a TensorDict


@contextlib.contextmanager
def plainly(device: torch.device) -> Iterator[None]:
    """Out of autograd, autocast and the script's tensor subclasses."""
    is_cast = device.type in ("cpu", "cuda") and torch.is_autocast_enabled(device.type)
    with (
        torch._C.DisableTorchFunction(),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False) if is_cast else contextlib.nullcontext(),
    ):
        yield


def as_floats(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return (tensor if tensor.dtype == torch.float64 else tensor.float()).contiguous()


def fingerprint(tensor: torch.Tensor, with_rows: bool = False) -> Fingerprint | None:
    """None for a tensor that has no plain values, such as one inside `vmap`."""
    with contextlib.suppress(RuntimeError, TypeError, ValueError), plainly(tensor.device):
        values = as_floats(tensor)
        flat = values.view(-1)
        digest = int(flat.view(torch.int32).sum(dtype=torch.int32))
        norm = float(torch.linalg.vector_norm(flat))
        if not norm < -_MASKED:
            values = values.masked_fill(values <= _MASKED, -1.0)
            flat, norm = values.view(-1), float(torch.linalg.vector_norm(values))
        is_float = tensor.is_floating_point() or tensor.is_complex()
        made = Fingerprint(tuple(tensor.shape), is_float, digest, to_numpy(folded(flat, _COLUMNS)), norm)
        if with_rows and flat.numel():
            made.rows = _rows(values)
        return made
    return None


def folded(values: torch.Tensor, columns: int) -> torch.Tensor:
    """The last dimension, cut into pieces of this length, which are weighted and added up."""
    whole, rest = divmod(values.shape[-1], columns)
    if not whole:
        return values
    weights = _weights(whole + 1, values)
    pieces = values[..., : whole * columns].unflatten(-1, (whole, columns))
    total: torch.Tensor = weights[:whole] @ pieces
    total[..., :rest] += weights[whole] * values[..., whole * columns :]
    return total


def _rows(values: torch.Tensor) -> dict[int, Array]:
    """A vector may be one sample's row, or a number for each sample."""
    lengths = {values.shape[-1]} if values.ndim > 1 else {values.numel(), 1}
    return {
        length: to_numpy(folded(values.view(-1, length), _ROW_COLUMNS))
        for length in lengths
        if values.numel() <= length * _MOST_ROWS
    }


def _weights(count: int, like: torch.Tensor) -> torch.Tensor:
    return _table(1 << math.ceil(math.log2(count)), like.device, like.dtype)[:count]


@functools.cache
def _table(count: int, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Of either sign, and from 0.5 to 1.5 in size. A longer table begins as a shorter one does."""
    drawn = np.random.Generator(np.random.PCG64(0)).uniform(-1, 1, count)
    return torch.from_numpy(drawn + np.copysign(0.5, drawn)).to(dtype).to(device)


def to_numpy(tensor: torch.Tensor) -> Array:
    return torch._C.TensorBase.numpy(tensor.cpu()).copy()


@functools.cache
def computes(device: torch.device) -> bool:
    with plainly(device):
        numbers = torch.arange(1.0, 9.0, dtype=torch.float32, device="cpu")
        return torch.equal((numbers.to(device) * 3 + 1).cpu(), numbers * 3 + 1)
