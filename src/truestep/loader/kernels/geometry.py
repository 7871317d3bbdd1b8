"""Kernels that move pixels. `program` describes the arguments that all kernels share."""

import numpy as np
from numba import float32, int32

from truestep.loader.kernels.intrinsics import (
    VECTOR,
    Pointer,
    Scalar,
    copy,
    f32,
    fma,
    i32,
    i64,
    inline,
    move,
    move_bytes_reversed,
    move_words_reversed,
    u8,
)


@inline
def _copy_over(target: int, source: int, size: int) -> None:
    """Copy `size` bytes, and up to a vector more. Short rows need no loop, whose set-up would dominate."""
    move(target, source)
    at = VECTOR
    while at < size:
        move(target + at, source + at)
        at += VECTOR


@inline
def _fill_over(target: int, pattern: int, size: int) -> None:
    move(target, pattern)
    at = VECTOR
    while at < size:
        move(target + at, pattern)
        at += VECTOR


def load_planar(source: int, target: int, settings: int, params: int, work: int) -> None:
    s = i64(settings)
    copy(target, source, s[0] * s[1] * s[2] * s[5])


def load_rgb(source: int, target: int, settings: int, params: int, work: int) -> None:
    """Packed uint8 red, green and blue, to planes."""
    s = i64(settings)
    area = s[1] * s[2]
    packed, red, green, blue = u8(source), u8(target), u8(target + area), u8(target + 2 * area)
    for at in range(area):
        red[at] = packed[3 * at]
        green[at] = packed[3 * at + 1]
        blue[at] = packed[3 * at + 2]


def load_strided(source: int, target: int, settings: int, params: int, work: int) -> None:
    """Settings: the strides of channels, rows and columns, in elements."""
    s = i64(settings)
    height, width, size, step = s[1], s[2], s[5], s[8]
    for row in range(s[0] * height):
        start = source + (row // height * s[6] + row % height * s[7]) * size
        if size == 1:
            for x in range(width):
                u8(target)[row * width + x] = u8(start)[x * step]
        else:
            for x in range(width):
                i32(target)[row * width + x] = i32(start)[x * step]


def flip_horizontal(source: int, target: int, settings: int, params: int, work: int) -> None:
    s = i64(settings)
    line, size = s[2] * s[5], s[5]
    for row in range(s[0] * s[1]):
        start, last, at = target + row * line, source + (row + 1) * line - VECTOR, 0
        while at < line:
            if size == 1:
                move_bytes_reversed(start + at, last - at)
            else:
                move_words_reversed(start + at, last - at)
            at += VECTOR


def flip_vertical(source: int, target: int, settings: int, params: int, work: int) -> None:
    s = i64(settings)
    height, line = s[1], s[2] * s[5]
    for channel in range(s[0]):
        for y in range(height):
            _copy_over(target, source + ((channel + 1) * height - 1 - y) * line, line)
            target += line


def window(source: int, target: int, settings: int, params: int, work: int) -> None:
    """Crops, pads with a constant, or both at once: the output is a window that may overhang the image.

    Settings: its top and left, whether to add the parameters to those, and the address of a vector of the
    fill for each channel.
    """
    s = i64(settings)
    height, width, new_height, new_width, size, top, left = s[1], s[2], s[3], s[4], s[5], s[6], s[7]
    if s[8]:
        top, left = top + int(f32(params)[0]), left + int(f32(params)[1])
    line, new_line = width * size, new_width * size
    run = (min(left + new_width, width) - max(left, 0)) * size
    rows = min(top + new_height, height) - max(top, 0) if run > 0 else 0
    for channel in range(s[0]):
        start = source + (channel * height + max(top, 0)) * line + max(left, 0) * size
        pattern, at = s[9] + channel * VECTOR, target + channel * new_height * new_line
        end, gap = at + new_height * new_line, max(-top, 0) * new_line + max(-left, 0) * size
        for row in range(rows):
            _fill_over(at, pattern, gap)
            _copy_over(at + gap, start + row * line, run)
            at += gap + run
            gap = new_line - run
        _fill_over(at, pattern, end - at)


def pad_from_image(source: int, target: int, settings: int, params: int, work: int) -> None:
    """Settings: left, and the addresses of the input row and column of each output row and column."""
    s = i64(settings)
    width, new_width, size, left, rows, columns = s[2], s[4], s[5], s[6], i64(s[7]), i64(s[8])
    for channel in range(s[0]):
        for y in range(s[3]):
            start = source + (channel * s[1] + rows[y]) * width * size
            x = 0
            while x < new_width:
                if x == left:
                    _copy_over(target + x * size, start, width * size)
                    x += width
                    continue
                if size == 1:
                    u8(target)[x] = u8(start)[columns[x]]
                else:
                    i32(target)[x] = i32(start)[columns[x]]
                x += 1
            target += new_width * size


@inline
def _positions(height: int, width: int, matrix: Pointer, xs: Pointer, ys: Pointer) -> None:
    """Where in the input each output pixel lies, rounded at each step as torch's grid is."""
    half = float32(0.5)
    half_width, half_height = float32(width) * half, float32(height) * half
    a, b, c, d, e, f = matrix[0], matrix[1], matrix[2], matrix[3], matrix[4], matrix[5]
    for row in range(height):
        y = float32(row) + half - half_height
        for column in range(width):
            x = float32(int32(column)) + half - half_width
            xs[row * width + column] = fma(x * a + y * b + c + float32(1), half_width, -half)
            ys[row * width + column] = fma(x * d + y * e + f + float32(1), half_height, -half)


@inline
def pick(source: Pointer, target: Pointer, offsets: Pointer, area: int, fill: Scalar) -> None:
    # The slot before the plane stands for "outside"; it is scratch memory, and is put back.
    kept, source[-1] = source[-1], fill
    for at in range(area):
        target[at] = source[offsets[at]]
    source[-1] = kept


def warp_nearest(source: int, target: int, settings: int, params: int, work: int) -> None:
    """Settings: the address of a vector of the fill for each channel."""
    s = i64(settings)
    height, width, size = s[1], s[2], s[5]
    area = height * width
    xs, ys, offsets = f32(work), f32(work + 4 * area), i32(work + 8 * area)
    _positions(height, width, f32(params), xs, ys)
    for at in range(area):
        x, y = np.rint(xs[at]), np.rint(ys[at])
        inside = (x >= float32(0)) & (x < float32(width)) & (y >= float32(0)) & (y < float32(height))
        offsets[at] = int32(int32(y) * int32(width) + int32(x)) if inside else int32(-1)
    for channel in range(s[0]):
        start, fill = channel * area * size, s[6] + channel * VECTOR
        if size == 1:
            pick(u8(source + start), u8(target + start), offsets, area, u8(fill)[0])
        else:
            pick(i32(source + start), i32(target + start), offsets, area, i32(fill)[0])


def warp_bilinear(source: int, target: int, settings: int, params: int, work: int) -> None:
    """On float32. Settings: the address of each channel's fill, and whether to blend the edges with it."""
    s = i64(settings)
    channels, height, width, fills, blend = s[0], s[1], s[2], f32(s[6]), s[7] != 0
    area = height * width
    xs, ys, out = f32(work), f32(work + 4 * area), f32(target)
    _positions(height, width, f32(params), xs, ys)
    zero, one = float32(0), float32(1)
    for at in range(area):
        x, y = xs[at], ys[at]
        if not (-one < x < float32(width) and -one < y < float32(height)):
            for channel in range(channels):
                out[channel * area + at] = fills[channel]
            continue
        left, top = int(np.floor(x)), int(np.floor(y))
        dx, dy = x - float32(left), y - float32(top)
        west, east = one - dx if left >= 0 else zero, dx if left + 1 < width else zero
        north, south = one - dy if top >= 0 else zero, dy if top + 1 < height else zero
        cover = (west + east) * (north + south)
        x0, x1 = max(left, 0), min(left + 1, width - 1)
        y0, y1 = max(top, 0) * width, min(top + 1, height - 1) * width
        for channel in range(channels):
            plane = f32(source + 4 * channel * area)
            value = north * (west * plane[y0 + x0] + east * plane[y0 + x1])
            value += south * (west * plane[y1 + x0] + east * plane[y1 + x1])
            out[channel * area + at] = value * cover + (one - cover) * fills[channel] if blend else value


@inline
def _mix(state: Scalar) -> Scalar:
    """The finaliser of SplitMix64, which makes a counter look random."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


def erase(source: int, target: int, settings: int, params: int, work: int) -> None:
    """Settings: the address of a vector of the value for each channel, or 0 for normal noise."""
    s, p = i64(settings), f32(params)
    height, width, size = s[1], s[2], s[5]
    copy(target, source, s[0] * height * width * size)
    top, left, tall, wide = int(p[0]), int(p[1]), int(p[2]), int(p[3])
    state = _mix(np.uint64(int(p[4]) << 24 | int(p[5])))
    for channel in range(s[0]):
        for y in range(top, top + tall):
            start = target + ((channel * height + y) * width + left) * size
            if s[6]:
                for at in range(0, wide * size, VECTOR):
                    copy(start + at, s[6] + channel * VECTOR, min(VECTOR, wide * size - at))
                continue
            for x in range(wide):
                state += np.uint64(0x9E3779B97F4A7C15)
                bits = _mix(state)
                radius = np.sqrt(float32(-2) * np.log(float32(((bits >> np.uint64(32)) + 0.5) / 2**32)))
                f32(start)[x] = radius * np.cos(float32((bits & np.uint64(0xFFFFFF)) * (np.pi / 2**23)))
