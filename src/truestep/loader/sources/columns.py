"""One field of every sample, held either as one tensor or as a list."""

import copy
import math
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
import numpy.typing as npt
import torch

Rows = npt.NDArray[np.int64]

# What a transform would be handed: "image" and "mask" are torchvision's tv_tensors, "number" is Python's.
Kind = Literal["tensor", "image", "mask", "array", "pil", "number"]

_NUMBERS = {bool: np.bool_, int: np.int64, float: np.float64}
ATOMS = frozenset([*_NUMBERS, str, bytes, type(None)])


class Unsupported(Exception):
    """Something has no fast path. The message says what, in words fit for a warning."""


@dataclass(frozen=True)
class Form:
    """The type, shape and dtype of one sample's field. A PIL image's shape is (channels, height, width)."""

    kind: Kind
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def chw(self) -> tuple[int, int, int]:
        return math.prod(self.shape[:-2]), self.shape[-2], self.shape[-1]

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{'PIL' if self.kind == 'pil' else dtype}{list(self.shape)}"


@dataclass(frozen=True, eq=False)
class Dense:
    """A field whose values all have one form. `data` may be the dataset's own memory: never write to it."""

    data: torch.Tensor
    kind: Kind

    def __len__(self) -> int:
        return len(self.data)

    @property
    def form(self) -> Form:
        return Form(self.kind, tuple(self.data.shape[1:]), self.data.dtype)

    def holds(self, value: torch.Tensor, kind: Kind) -> bool:
        """Whether the value could be one of these rows."""
        data = self.data
        return (kind, value.shape, value.dtype, value.device) == (
            self.kind,
            data.shape[1:],
            data.dtype,
            data.device,
        )

    def values(self, rows: Rows) -> list[Any]:
        """Copies of these rows, as the dataset would have returned them."""
        return unstack(self.data[torch.from_numpy(rows)], self.kind)


@dataclass(frozen=True, eq=False)
class Loose:
    """A field of values that do not stack: strings, images of many sizes, objects."""

    items: Sequence[Any]

    def __len__(self) -> int:
        return len(self.items)

    def values(self, rows: Rows) -> list[Any]:
        return [snapshot(self.items[row]) for row in rows.tolist()]


class Column(Protocol):
    """Dense, Loose, or one of the columns in `images`."""

    def __len__(self) -> int: ...

    def values(self, rows: Rows) -> list[Any]: ...


def is_pil(value: Any) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)


def is_tv_image(cls: Any) -> bool:
    module = sys.modules.get("torchvision.tv_tensors")
    return module is not None and cls is module.Image


def is_plain(value: Any) -> bool:
    """Whether it is only data, so that copying it runs no code of the user's."""
    if type(value) in (tuple, list, dict):
        return all(map(is_plain, value.values() if type(value) is dict else value))
    return type(value) in ATOMS or isinstance(value, torch.Tensor | np.ndarray | np.generic) or is_pil(value)


def snapshot(value: Any) -> Any:
    """A copy that shares no memory with the value, nor with a larger tensor that it is a view of."""
    if type(value) in ATOMS or isinstance(value, np.number):
        return value
    if isinstance(value, torch.Tensor):
        return value.clone()
    if type(value) is np.ndarray and value.dtype != object:
        return value.copy()
    if is_pil(value):
        return value.copy()
    if type(value) in (tuple, list):
        return value[:] if ATOMS.issuperset(map(type, value)) else type(value)(map(snapshot, value))
    if type(value) is dict:
        return {key: snapshot(item) for key, item in value.items()}
    return copy.deepcopy(value)


def as_tensor(values: Any) -> torch.Tensor:
    """A plain tensor over the same memory as a tensor or NumPy array."""
    if type(values) in (np.ndarray, np.memmap):
        try:
            if values.flags.writeable:
                return torch.from_numpy(values)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The given NumPy array is not writable")
                return torch.from_numpy(values)
        except TypeError:
            raise Unsupported(f"an array has dtype {values.dtype}, which tensors do not have") from None
        except ValueError:
            raise Unsupported("an array has strides or a byte order that tensors cannot have") from None
    if type(values) not in (torch.Tensor, torch.nn.Parameter):
        raise Unsupported(f"the data is a {type(values).__name__}, not a plain tensor or array")
    tensor: torch.Tensor = values
    if tensor.requires_grad:
        raise Unsupported("a tensor requires gradients")
    special = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    if special or tensor.layout != torch.strided:
        raise Unsupported("a tensor is sparse, nested, quantized or conjugated")
    return tensor


def dense(values: Any) -> Dense:
    """The rows of a tensor or NumPy array."""
    data = as_tensor(values)
    if data.ndim == 0:
        raise ValueError("each field of a dataset needs a first dimension, with a row for each sample")
    return Dense(data, "array" if isinstance(values, np.ndarray) else "tensor")


def column_of(values: Sequence[Any]) -> Column:
    """A list of labels or other small values, made dense where they are numbers of one type."""
    types = set(map(type, values))
    cls = types.pop() if len(types) == 1 else object
    try:
        if cls in _NUMBERS:
            return Dense(torch.from_numpy(np.fromiter(values, _NUMBERS[cls], len(values))), "number")
        if issubclass(cls, np.number | np.bool_):
            return dense(np.array(values))
    except (OverflowError, Unsupported):
        pass
    return Loose(values)


def pixels(value: Any) -> tuple[torch.Tensor, Kind] | None:
    """A sample's field as a tensor, if it is of a kind that `unstack` can give back."""
    if is_pil(value):
        if value.mode not in ("L", "RGB"):
            return None
        return torch.from_numpy(np.atleast_3d(np.array(value))).permute(2, 0, 1), "pil"
    if is_tv_image(type(value)):
        return value.as_subclass(torch.Tensor), "image"
    if type(value) is getattr(sys.modules.get("torchvision.tv_tensors"), "Mask", None):
        return value.as_subclass(torch.Tensor), "mask"
    try:
        return as_tensor(value), "array" if isinstance(value, np.ndarray) else "tensor"
    except Unsupported:
        return None


def stack(values: Sequence[Any]) -> Dense | None:
    """These values as one column, or None if they differ in form."""
    tensors, seen = [], set()
    for value in values:
        found = pixels(value)
        if found is None:
            return None
        tensor, kind = found
        seen.add((kind, tensor.shape, tensor.dtype, tensor.device))
        if len(seen) > 1:
            return None
        tensors.append(tensor)
    return Dense(torch.stack(tensors), kind) if tensors else None


def unstack(data: torch.Tensor, kind: Kind) -> list[Any]:
    if kind == "number":
        return data.tolist()
    if kind == "array":
        return list(data.numpy())
    if kind == "pil":
        from PIL import Image

        images = data.permute(0, 2, 3, 1).squeeze(3).contiguous().numpy()
        return [Image.fromarray(image) for image in images]
    if kind in ("image", "mask"):
        from torchvision import tv_tensors

        return list(map(tv_tensors.Image if kind == "image" else tv_tensors.Mask, data.unbind()))
    return list(data.unbind())
