"""Kernels that resize a box of the image: across, then down.

Summing whole rows vectorises and summing within a row does not, so the pass across runs on a transposed copy.
Settings: whether the box is in the parameters, the bytes of each work plane, and the address of the
description of each axis: its smallest size, its taps for each output, and the addresses of its tables.
"""

from numba import float32, int32

from truestep.loader.kernels.intrinsics import (
    Pointer,
    Scalar,
    f32,
    helper,
    i32,
    i64,
    inline,
    move_transposed,
    u8,
)


@inline
def _box(s: Pointer, p: Pointer) -> tuple[int, int, int, int]:
    return (int(p[0]), int(p[1]), int(p[2]), int(p[3])) if s[6] else (0, 0, s[1], s[2])


@inline
def _whole_tiles(size: int) -> int:
    return (size + 7) // 8 * 8


@helper
def _transpose(
    target: int, target_stride: int, source: int, source_stride: int, height: int, width: int
) -> None:
    """Strides are in elements. Reads and writes whole tiles, so up to 7 rows and columns more."""
    for y in range(0, height, 8):
        for x in range(0, width, 8):
            to, start = target + 4 * (x * target_stride + y), source + 4 * (y * source_stride + x)
            move_transposed(to, 4 * target_stride, start, 4 * source_stride)


@inline
def _tables(axis: int, size: int, outputs: int) -> tuple[int, int, int, int, int]:
    """For inputs of this size: the taps in use, the stride of the tables, their addresses, and the bits."""
    a = i64(axis)
    entry = size - a[0]
    start = 4 * entry * outputs * a[1]
    return i32(a[4])[entry], a[1], a[2] + start, a[3] + start, i32(a[5])[entry]


@inline
def _add_two(
    out: Pointer, first: Pointer, a: Scalar, second: Pointer, b: Scalar, length: int, fresh: bool
) -> None:
    if fresh:
        for x in range(length):
            out[x] = a * first[x] + b * second[x]
    else:
        for x in range(length):
            out[x] += a * first[x] + b * second[x]


@inline
def _sum_floats(
    target: int, source: int, stride: int, length: int, axis: int, size: int, outputs: int
) -> None:
    count, taps, indices, weights, _ = _tables(axis, size, outputs)
    index, weight = i32(indices), f32(weights)
    for row in range(outputs):
        out = f32(target + 4 * row * length)
        for tap in range(row * taps, row * taps + count, 2):
            a, b, other = weight[tap], weight[tap + 1], index[tap + 1]
            # A tap that only fills its pair would make NaN of an infinite pixel.
            if b == 0:
                a = b = a * float32(0.5)
                other = index[tap]
            if a != 0 or b != 0 or tap == row * taps:
                first, second = f32(source + 4 * stride * index[tap]), f32(source + 4 * stride * other)
                _add_two(out, first, a, second, b, length, tap == row * taps)


@helper
def _sum_integers(
    target: int, source: int, stride: int, length: int, axis: int, size: int, outputs: int
) -> None:
    count, taps, indices, weights, bits = _tables(axis, size, outputs)
    index, weight = i32(indices), i32(weights)
    for row in range(outputs):
        out = i32(target + 4 * row * length)
        for tap in range(row * taps, row * taps + count, 2):
            first, second = i32(source + 4 * stride * index[tap]), i32(source + 4 * stride * index[tap + 1])
            _add_two(out, first, weight[tap], second, weight[tap + 1], length, tap == row * taps)
    sums, shift = i32(target), bits & 31
    half = int32(1 << (shift - 1))
    for at in range(outputs * length):
        sums[at] = min(max(int32(int32(sums[at] + half) >> shift), int32(0)), int32(255))


def resize_floats(source: int, target: int, settings: int, params: int, work: int) -> None:
    s = i64(settings)
    height, width, new_height, new_width, other = s[1], s[2], s[3], s[4], work + s[7]
    top, left, tall, wide = _box(s, f32(params))
    column, row = _whole_tiles(tall), _whole_tiles(new_width)
    for channel in range(s[0]):
        _transpose(work, column, source + 4 * ((channel * height + top) * width + left), width, tall, wide)
        _sum_floats(other, work, column, column, s[9], wide, new_width)
        _transpose(work, row, other, column, new_width, tall)
        _sum_floats(
            target + 4 * channel * new_height * new_width, work, row, new_width, s[8], tall, new_height
        )


def resize_bytes(source: int, target: int, settings: int, params: int, work: int) -> None:
    """In fixed point, rounding to uint8 after each pass, as PIL and torch do.

    One more setting: whether the pass down may come first.
    """
    s = i64(settings)
    height, width, new_height, new_width, other = s[1], s[2], s[3], s[4], work + s[7]
    top, left, tall, wide = _box(s, f32(params))
    down_first = s[10] != 0 and tall - new_height > max(0, 2 * (wide - new_width))
    column, row, words = _whole_tiles(new_height if down_first else tall), _whole_tiles(new_width), i32(other)
    for channel in range(s[0]):
        rows = u8(source + (channel * height + top) * width)
        for at in range(tall * width):
            words[at] = rows[at]
        if down_first:
            _sum_integers(work, other + 4 * left, width, wide, s[8], tall, new_height)
            _transpose(other, column, work, wide, new_height, wide)
            _sum_integers(work, other, column, column, s[9], wide, new_width)
            _transpose(other, row, work, column, new_width, new_height)
        else:
            _transpose(work, column, other + 4 * left, width, tall, wide)
            _sum_integers(other, work, column, column, s[9], wide, new_width)
            _transpose(work, row, other, column, new_width, tall)
            _sum_integers(other, work, row, row, s[8], tall, new_height)
        for y in range(new_height):
            out, line = u8(target + (channel * new_height + y) * new_width), i32(other + 4 * y * row)
            for x in range(new_width):
                out[x] = line[x]
