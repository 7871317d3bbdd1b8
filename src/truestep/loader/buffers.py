"""Memory for batches. Fresh pages cost more than filling them, so memory that nobody holds is used again."""

import math
import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

Array = npt.NDArray[Any]

_WORTH_REUSING = 128 << 10  # below this, malloc reuses memory itself
_MOST_TRACKED = 32
_ALIGNMENT = 64


class _Loan(NamedTuple):
    block: Array
    start: int
    # A tensor's storage keeps its array alive, so this dies with the last view of the batch.
    lent: "weakref.ref[Array]"


class Buffers:
    def __init__(self, *, pinned: bool = False) -> None:
        self._pinned = pinned
        self._loans: list[_Loan] = []

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if self._pinned or size < _WORTH_REUSING:
            return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self._pinned)
        block, start = self._free_block(size + _ALIGNMENT)
        lent: Array = np.ndarray(shape, _numpy_dtype(dtype), block, start)
        self._loans.append(_Loan(block, start, weakref.ref(lent)))
        del self._loans[:-_MOST_TRACKED]
        return tensor_over(lent, dtype)

    def _free_block(self, size: int) -> tuple[Array, int]:
        # The latest is the likeliest to be in the CPU's cache still.
        for at in reversed(range(len(self._loans))):
            block, start, lent = self._loans[at]
            if lent() is None and size <= len(block) <= 2 * size:
                del self._loans[at]
                return block, start
        self._loans = [loan for loan in self._loans if loan.lent() is not None]
        block = np.empty(size, np.uint8)  # NumPy asks for huge pages, and torch does not
        return block, -block.ctypes.data % _ALIGNMENT


def array_over(tensor: torch.Tensor) -> Array:
    """The tensor's memory for NumPy to copy: as integers, where NumPy lacks the dtype."""
    try:
        return tensor.numpy()
    except TypeError:
        return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.itemsize]).numpy()


def row_taker(array: Array) -> Callable[[Array], Array]:
    """Gives a packed copy of some rows. Where rows are not packed, it copies their longest packed pieces."""
    if array.flags.c_contiguous and array.flags.aligned:  # otherwise take() copies the whole array first
        return partial(array.take, axis=0)
    dims, size = array.ndim, array.itemsize
    while dims > 1 and array.size and (array.strides[dims - 1] == size or array.shape[dims - 1] == 1):
        dims -= 1
        size *= array.shape[dims]
    if size == array.itemsize or size >= 1 << 31:
        return lambda rows: np.ascontiguousarray(array[rows])
    shape, strides = (*array.shape[:dims], size // array.itemsize), (*array.strides[:dims], array.itemsize)
    pieces = np.lib.stride_tricks.as_strided(array, shape, strides).view(f"V{size}")[..., 0]
    return lambda rows: np.ascontiguousarray(pieces[rows]).view(array.dtype).reshape(-1, *array.shape[1:])


def tensor_over(array: Array, dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


@cache
def _numpy_dtype(dtype: torch.dtype) -> Any:
    return array_over(torch.empty(0, dtype=dtype, device="cpu")).dtype
