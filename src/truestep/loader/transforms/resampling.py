"""Which input pixels, with which weights, make each output pixel of a resize along one axis."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

MODES = ("nearest", "bilinear", "bicubic", "lanczos")  # each one's place is its radius
_PIL_BITS = 22


@dataclass(frozen=True)
class Filter:
    """`arithmetic` is whose sums to follow: torch's float32, or the integers of PIL or of torch for uint8."""

    mode: str
    antialias: bool
    arithmetic: Literal["float", "pil", "uint8"]

    @property
    def may_go_down_first(self) -> bool:
        """Whether the pass down comes first where the height shrinks by more than twice what the width does.

        Integer passes round and clamp, so their order shows in the result.
        """
        return self.arithmetic == "pil" and _pil_reorders_passes()


@lru_cache(maxsize=1)
def _pil_reorders_passes() -> bool:
    """Newer versions of Pillow do, and older ones do not."""
    from PIL import Image

    image = Image.fromarray((np.arange(12 * 6).reshape(12, 6) ** 3 % 251).astype(np.uint8))
    return bool(image.resize((9, 7)).tobytes() != image.resize((9, 12)).resize((9, 7)).tobytes())


@dataclass(frozen=True)
class Taps:
    """Tables with one entry for each input size from `smallest` up.

    `index` and `weight` are (sizes, outputs, taps), of which `count[size]` are used, always an even number.
    Integer weights are scaled by 2 ** bits[size].
    """

    smallest: int
    index: Array
    weight: Array
    count: Array
    bits: Array


@lru_cache(maxsize=16)
def taps(kernel: Filter, smallest: int, largest: int, outputs: int) -> Taps:
    found = [_axis(kernel, size, outputs) for size in range(smallest, largest + 1)]
    count = np.array([-(-index.shape[1] // 2) * 2 for index, _ in found], np.int32)
    shape = (len(found), outputs, count.max())
    indices = np.empty(shape, np.int32)
    weights = np.zeros(shape, np.float32 if kernel.arithmetic == "float" else np.int32)
    bits = np.zeros(len(found), np.int32)
    for at, (index, weight) in enumerate(found):
        if kernel.arithmetic != "float":
            bits[at] = _PIL_BITS if kernel.arithmetic == "pil" else _bits_within_int16(weight.max())
            weight = np.trunc(weight * (1 << int(bits[at])) + np.copysign(0.5, weight))
        indices[at] = index[:, -1:]
        indices[at, :, : index.shape[1]] = index
        weights[at, :, : index.shape[1]] = weight
    return Taps(smallest, indices, weights, count, bits)


def _bits_within_int16(largest: float) -> int:
    return next((bits for bits in range(_PIL_BITS) if int(0.5 + largest * (2 << bits)) >= 1 << 15), _PIL_BITS)


def _axis(kernel: Filter, size: int, outputs: int) -> tuple[Array, Array]:
    # Positions are rounded as the reference rounds them: on large images that shows in the fifth decimal.
    nearest = kernel.mode.startswith("nearest")
    real = np.float32 if kernel.arithmetic == "float" or (nearest and kernel.arithmetic != "pil") else float
    scale = float(real(size) / real(outputs))
    steps = np.arange(outputs, dtype=np.float64)[:, None]
    if size == outputs:
        return steps.astype(np.int64), np.ones_like(steps)
    if nearest:
        if kernel.arithmetic == "pil":
            positions = np.cumsum([scale / 2] + [scale] * (outputs - 1))[:, None]
        else:
            positions = ((steps + 0.5 * (kernel.mode == "nearest-exact")) * scale).astype(real)
        return np.minimum(positions.astype(np.int64), size - 1), np.ones_like(steps)
    radius = MODES.index(kernel.mode)
    if not kernel.antialias:
        centers = ((steps + 0.5) * scale - 0.5).astype(real).astype(np.float64)
        index = np.floor(centers) + np.arange(1 - radius, 1 + radius)
        return index.clip(0, size - 1).astype(np.int64), _weight(kernel.mode, index - centers, -0.75)
    stretch = max(scale, 1.0)
    centers = ((steps + 0.5) * scale).astype(real).astype(np.float64)
    first = np.trunc(centers - radius * stretch + 0.5).clip(0, None)
    stop = np.trunc(centers + radius * stretch + 0.5).clip(None, size)
    index = first + np.arange((stop - first).max())
    weight = _weight(kernel.mode, (index - centers + 0.5) / stretch, -0.5) * (index < stop)
    return np.minimum(index, stop - 1).astype(np.int64), weight / weight.sum(1, keepdims=True)


def _weight(mode: str, distance: Array, sharpness: float) -> Array:
    x = np.abs(distance)
    if mode == "bilinear":
        return np.where(x < 1, 1 - x, 0)
    if mode == "lanczos":
        return np.where(x < 3, np.sinc(x) * np.sinc(x / 3), 0)
    near = ((sharpness + 2) * x - (sharpness + 3)) * x * x + 1
    far = (((x - 5) * x + 8) * x - 4) * sharpness
    return np.where(x < 1, near, np.where(x < 2, far, 0))
