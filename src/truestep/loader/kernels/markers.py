"""The kernel that looks through a JPEG's coded data."""

from numba import int32

from truestep.loader.kernels.intrinsics import i64, u8


def count_markers(data: int, size: int, result: int) -> None:
    """Count the markers among these bytes, other than restarts. A coded 0xFF is followed by 0."""
    here, following, count = u8(data), u8(data + 1), int32(0)
    for at in range(size - 1):
        marker = (here[at] == 0xFF) & (following[at] != 0) & (following[at] & 0xF8 != 0xD0)
        count = int32(count + int32(marker))
    i64(result)[0] = count
