"""Decode ordinary JPEGs with simplejpeg, down to the last row that is wanted. The rest are left to PIL."""

import ctypes
import importlib
import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import numpy.typing as npt

Bytes = npt.NDArray[np.uint8]

_SEQUENTIAL, _PROGRESSIVE, _SCAN = (0xC0, 0xC1), 0xC2, 0xDA
_ALL_COEFFICIENTS = bytes([0, 63, 0])  # how the header of a sequential scan ends
_MODES = {"Gray": "L", "YCbCr": "RGB"}
_CONTEXT_ROWS = 4  # a row's colour is interpolated from the rows around it


@dataclass
class Jpeg:
    data: bytearray
    mode: str
    height: int
    width: int
    # Where the height is written, if the file is one unbroken scan from top to bottom.
    height_at: int | None

    @property
    def most_reduction(self) -> int:
        """The decoder is told a width, which in a narrow image does not say what scale is meant."""
        return 8 if self.width >= 64 else 1

    def decode(self, mode: str, rows: int, out: Bytes, reduction: int = 1) -> bool:
        """Write at least the first `rows` rows, and say whether that worked."""
        if self.height_at is not None:
            # The decoder cannot crop, but it stops at the height that the header gives.
            shorter = min(self.height, (rows + _CONTEXT_ROWS) * reduction)
            self.data[self.height_at : self.height_at + 2] = shorter.to_bytes(2, "big")
        colours, width = "RGB" if mode == "RGB" else "GRAY", -(-self.width // reduction)
        scale = {"min_width": width} if reduction > 1 else {}
        try:
            # It then warns of the bytes left over. Only a marker could raise an error among them.
            strict = self.height_at is None
            made = _library().decode_jpeg(self.data, colours, buffer=out, strict=strict, **scale)
        except ValueError:
            return False
        return bool(made.shape[1] == width)


def parse(data: bytearray) -> Jpeg | None:
    """None unless this is a grey or colour JPEG with a sound header."""
    if not data.startswith(b"\xff\xd8\xff"):
        return None
    at, frame, marker = 2, None, 0
    while marker != _SCAN:
        if at + 4 > len(data) or data[at] != 0xFF:
            return None
        marker = data[at + 1]
        if marker in _SEQUENTIAL or marker == _PROGRESSIVE:
            frame = at
        at += 2 + (data[at + 2] << 8 | data[at + 3])
    end = data.rfind(b"\xff\xd9", at)
    if frame is None or end < 0 or data[frame + 4] != 8:
        return None
    try:
        height, width, colours, _ = _library().decode_jpeg_header(data)
    except (ValueError, LookupError):
        return None
    if colours not in _MODES:
        return None
    whole = data[frame + 1] in _SEQUENTIAL and data[at - 3 : at] == _ALL_COEFFICIENTS
    unbroken = whole and not _count_markers(data, at, end)
    return Jpeg(data, _MODES[colours], height, width, frame + 5 if unbroken else None)


@cache
def available() -> bool:
    """Whether simplejpeg is there, and gives PIL's pixels: PIL may be built with another JPEG library."""
    from PIL import Image

    pattern, file = (np.arange(24 * 24 * 3).reshape(24, 24, 3) ** 2 % 251).astype(np.uint8), io.BytesIO()
    try:
        Image.fromarray(pattern).save(file, "JPEG")
        found, image = np.empty_like(pattern), parse(bytearray(file.getvalue()))
    except (ImportError, OSError, ValueError):  # the last, if it was built for another NumPy
        return False
    decoded = image is not None and image.decode("RGB", len(found), found.reshape(-1))
    return decoded and np.array_equal(found, np.asarray(Image.open(file)))


@cache
def _library() -> Any:
    return importlib.import_module("simplejpeg")


@cache
def _marker_kernel() -> Callable[[int, int, int], None]:
    from truestep.loader.kernels import intrinsics, markers

    kernel: Callable[[int, int, int], None] = intrinsics.compiled(markers.count_markers).ctypes
    return kernel


def _count_markers(data: bytearray, start: int, stop: int) -> int:
    count = ctypes.c_int64()
    first = ctypes.addressof(ctypes.c_char.from_buffer(data, start))
    _marker_kernel()(first, stop - start, ctypes.addressof(count))
    return count.value
