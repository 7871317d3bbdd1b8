"""Kernels for one turn of `edits.Augment`, on uint8, with PIL's formulas and rounding."""

import numpy as np
from numba import float32, int32

from truestep.loader.kernels.geometry import pick
from truestep.loader.kernels.intrinsics import VECTOR, Scalar, copy, f32, helper, i32, i64, inline, u8
from truestep.loader.transforms.edits import (
    AUTOCONTRAST,
    BILINEAR,
    BRIGHTNESS,
    COLOR,
    CONTRAST,
    EQUALIZE,
    FIXED_ONE,
    INVERT,
    KIND,
    MATRIX,
    POSTERIZE,
    RADIUS,
    SHARPNESS,
    SOLARIZE_ADD,
    VALUE,
)

TABLE_BYTES = 5 * 256


def warp_nearest(source: int, target: int, settings: int, params: int, work: int) -> None:
    """Settings: the address of a vector of the fill for each channel."""
    s, m, offsets = i64(settings), f32(params + 4 * MATRIX), i32(work)
    height, width = s[1], s[2]
    x_step, y_step = int(m[0] * FIXED_ONE), int(m[4] * FIXED_ONE)
    for row in range(height):
        x_start = int((m[1] * np.float64(row) + m[2] + m[3]) * FIXED_ONE)
        y_start = int((m[5] * np.float64(row) + m[6] + m[7]) * FIXED_ONE)
        for column in range(width):
            x, y = int32(x_start + column * x_step) >> 16, int32(y_start + column * y_step) >> 16
            inside = (x >= 0) & (x < int32(width)) & (y >= 0) & (y < int32(height))
            offsets[row * width + column] = y * width + x if inside else -1
    for channel in range(s[0]):
        start = channel * height * width
        pick(u8(source + start), u8(target + start), offsets, height * width, u8(s[6])[channel * VECTOR])


@inline
def _cubic(a: Scalar, b: Scalar, c: Scalar, d: Scalar, part: Scalar) -> Scalar:
    return b + part * (c - a + part * (float32(2) * (a - b) + c - d + part * (b - a + d - c)))


@inline
def _level(word: Scalar, place: int) -> Scalar:
    return float32(int32(word >> 8 * place & 255))


@inline
def _along(word: Scalar, part: Scalar) -> Scalar:
    return _cubic(_level(word, 0), _level(word, 1), _level(word, 2), _level(word, 3), part)


def warp_smooth(source: int, target: int, settings: int, params: int, work: int) -> None:
    """Bilinear or bicubic. Settings: as for `warp_nearest`.

    The planes are first given a border that repeats their edges. Then the four neighbours along a row are
    one word, wherever they lie, and all but the fetching of those words vectorises.
    """
    s, m, bilinear = i64(settings), f32(params + 4 * MATRIX), f32(params)[RADIUS] == BILINEAR
    channels, height, width = s[0], s[1], s[2]
    pitch, bordered = width + 4, work + 28 * width
    offsets, xs, ys, words = i32(work), f32(work + 4 * width), f32(work + 8 * width), i32(work + 12 * width)
    for line in range(channels * (height + 4)):
        start = (
            source
            + (line // (height + 4) * height + min(max(line % (height + 4) - 2, 0), height - 1)) * width
        )
        row = u8(bordered + line * pitch)
        copy(bordered + line * pitch + 2, start, width)
        row[0] = row[1] = row[2]
        row[width + 2] = row[width + 3] = row[width + 1]
    x_step, y_step = np.float64(m[0]), np.float64(m[4])
    for y in range(height):
        x_start, y_start = m[1] * np.float64(y) + m[2] + m[3], m[5] * np.float64(y) + m[6] + m[7]
        for x in range(width):
            across, down = x_start + x_step * int32(x), y_start + y_step * int32(x)
            inside = (across >= 0) & (across < width) & (down >= 0) & (down < height)
            left, top = np.floor(across - 0.5), np.floor(down - 0.5)
            offsets[x] = int32((top + 1) * pitch + left + 1 if inside else 0.0)
            xs[x], ys[x] = across - 0.5 - left if inside else -1.0, down - 0.5 - top
        for channel in range(channels):
            plane, fill = bordered + channel * (height + 4) * pitch, float32(u8(s[6])[channel * VECTOR])
            out = u8(target + (channel * height + y) * width)
            for x in range(width):
                for tap in range(4):
                    words[tap * width + x] = i32(plane + offsets[x] + tap * pitch)[0]
            for x in range(width):
                part, upper, lower = xs[x], words[width + x], words[2 * width + x]
                if bilinear:
                    high = _level(upper, 1) + (_level(upper, 2) - _level(upper, 1)) * part
                    low = _level(lower, 1) + (_level(lower, 2) - _level(lower, 1)) * part
                    value = high + (low - high) * ys[x]
                else:
                    first, last = _along(words[x], part), _along(words[3 * width + x], part)
                    value = _cubic(first, _along(upper, part), _along(lower, part), last, ys[x])
                out[x] = int32(min(max(value, float32(0)), float32(255)) if part >= 0 else fill)


@helper
def _gray(source: int, target: int, channels: int, area: int) -> int:
    """Returns the sum of the levels."""
    step = area if channels == 3 else 0  # the weights add up to one
    red, green, blue, out, total = u8(source), u8(source + step), u8(source + 2 * step), u8(target), 0
    for at in range(area):
        level = int32(red[at] * 19595 + green[at] * 38470 + blue[at] * 7471 + 32768) >> 16
        out[at] = level
        total += level
    return total


@helper
def _soften(source: int, target: int, height: int, width: int) -> None:
    copy(target, source, height * width)
    for y in range(1, height - 1):
        above, row, below = u8(source + (y - 1) * width), u8(source + y * width), u8(source + (y + 1) * width)
        out = u8(target + y * width + 1)
        for x in range(width - 2):
            total = above[x] + above[x + 1] + above[x + 2] + below[x] + below[x + 1] + below[x + 2]
            total += row[x] + row[x + 2] + np.uint8(5) * row[x + 1]
            out[x] = int32(float32(int32(total)) * float32(1 / 13) + float32(0.5))


@helper
def _spread_levels(source: int, target: int, area: int, equalize: bool, work: int) -> None:
    plane, out, counts, table = u8(source), u8(target), i32(work), u8(work + 1024)
    for level in range(256):
        counts[level] = 0
    for at in range(area):
        counts[plane[at]] += 1
    low, high = 0, 255
    while counts[low] == 0:
        low += 1
    while counts[high] == 0:
        high -= 1
    step, scale = (area - counts[high]) // 255, 255.0 / (high - low)
    if low == high or (equalize and step == 0):
        copy(target, source, area)
        return
    below = step // 2
    for level in range(low, high + 1):
        table[level] = min(255, int(below / step if equalize else level * scale - low * scale))
        below += counts[level]
    for at in range(area):
        out[at] = table[plane[at]]


@helper
def blend(source: int, target: int, settings: int, kind: int, factor: Scalar, work: int) -> None:
    """Mix the image with another: black, its grey, its mean, or a softened copy."""
    s, other = i64(settings), u8(work)
    channels, area = s[0], s[1] * s[2]
    total = _gray(source, work, channels, area) if kind in (COLOR, CONTRAST) else 0
    if kind in (BRIGHTNESS, CONTRAST):
        for at in range(area):
            other[at] = (2 * total + area) // (2 * area)
    for start in range(0, channels * area, area):
        plane, out = u8(source + start), u8(target + start)
        if kind == SHARPNESS:
            _soften(source + start, work, s[1], s[2])
        for at in range(area):
            base = float32(int32(other[at]))
            mixed = base + factor * (float32(int32(plane[at])) - base)
            out[at] = int32(min(max(mixed, float32(0)), float32(255)))


def change_values(source: int, target: int, settings: int, params: int, work: int) -> None:
    s, kind, value = i64(settings), int(f32(params)[KIND]), f32(params)[VALUE]
    channels, area = s[0], s[1] * s[2]
    if kind <= SHARPNESS:
        blend(source, target, settings, kind, value, work)
        return
    for start in range(0, channels * area, area):
        plane, out = u8(source + start), u8(target + start)
        if kind in (AUTOCONTRAST, EQUALIZE):
            _spread_levels(source + start, target + start, area, kind == EQUALIZE, work)
        else:
            # The rest mask the levels below a threshold and add to them, and invert or keep the others.
            whole = int(value)
            mask = np.uint8(255 << min(max(8 - whole, 0), 8) if kind == POSTERIZE else 255)
            added, flipped = (whole, 0) if kind == SOLARIZE_ADD else (0, 255)
            threshold = 256 if kind == POSTERIZE else 128 if kind == SOLARIZE_ADD else whole
            threshold = 0 if kind == INVERT else threshold
            for at in range(area):
                level = plane[at]
                out[at] = (level & mask) + added if int32(level) < int32(threshold) else level ^ flipped
