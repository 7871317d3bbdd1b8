"""The kernel that crops, flips and resizes an image of any size, with PIL's pixels or torch's for uint8.

Its parameters are the image's width, the filter's radius (0 for nearest), and six numbers for the rows, then
six for the columns. Along each axis, `length` pixels are taken from `origin` on in the direction `step`, and
resized to `resized`. The output is read from that, from `start` on in `direction`, and is 0 beyond its ends.

Summing whole rows vectorises and summing within a row does not, so the pass across works on strips of 32
rows, transposed. It also turns packed channels into planes.
"""

import math
from collections.abc import Sequence

from truestep.loader.kernels.intrinsics import (
    VECTOR,
    copy,
    f32,
    f64,
    helper,
    i32,
    i64,
    inline,
    move_bytes_transposed,
    move_weighted_sum,
    prefetch,
)

_PIL_BITS = 22
_TILE = 16
# An axis's table is int64: these four, then each output's first input. Its int32 weights follow.
_COUNT, _BITS, _LOW, _HIGH, _FIRSTS = range(5)


def work_bytes(params: Sequence[float], channels: int, height: int, width: int) -> int:
    """No less than `fit` uses for these parameters."""
    tall, new_tall, wide, new_wide = params[4], params[5], params[10], params[11]
    taps = 6 * max(tall / new_tall, wide / new_wide, 1) + 3
    tables = (height + width) * (4 * taps + 8) + 96 * max(tall, new_tall, wide, new_wide)
    images = (height + VECTOR) * (wide + VECTOR) + (max(tall, height) + 2 * VECTOR) * (width + VECTOR)
    return int(tables + channels * images) + 1024


@inline
def _weight(radius: int, distance: float) -> float:
    x = abs(distance)
    if x >= radius:
        return 0.0
    if radius == 1:
        return 1.0 - x
    if radius == 2:
        return (1.5 * x - 2.5) * x * x + 1 if x < 1 else (((x - 5) * x + 8) * x - 4) * -0.5
    one, third = x * math.pi, x / 3 * math.pi
    return math.sin(one) / one * (math.sin(third) / third) if x else 1.0


@helper
def _tabulate(table: int, axis: int, radius: int, outputs: int, pil: int) -> int:
    """Fill the table of an axis, and return the address after it. What follows that is used as scratch."""
    p, t = f32(axis), i64(table)
    origin, step, length, resized = int(p[0]), int(p[1]), int(p[2]), int(p[3])
    scale = length / resized
    stretch = max(scale, 1.0)
    support = 0.0 if length == resized else radius * stretch
    most = 2 * math.ceil(support) + 1
    weights = table + 8 * (_FIRSTS + outputs)
    end: int = _whole(weights + 4 * outputs * most)
    spans, exact = i64(end), f64(end + 16 * resized)
    count, largest, position, inverse = 1, 0.0, scale * 0.5, 1.0 / stretch
    for at in range(resized):
        center, row = (at + 0.5) * scale, at * most
        if support:
            first, stop = max(int(center - support + 0.5), 0), min(int(center + support + 0.5), length)
            total = 0.0
            for tap in range(stop - first):
                exact[row + tap] = _weight(radius, (tap + first - center + 0.5) * inverse)
                total += exact[row + tap]
            for tap in range(stop - first):
                exact[row + tap] /= total
                largest = max(largest, exact[row + tap])
        else:
            first = min(int(position), length - 1)
            stop, exact[row] = first + 1, 1.0
            position += scale
        spans[2 * at], spans[2 * at + 1], count = first, stop, max(count, stop - first)
    bits = _PIL_BITS if pil else 0
    while bits < _PIL_BITS and int(0.5 + largest * (2 << bits)) < 1 << 15:  # torch's weights are int16
        bits += 1
    # Every output has the same count of taps, in rising order, and all within the image.
    low, high = 1 << 62, 0
    for output in range(outputs):
        wanted = int(p[4]) + int(p[5]) * output
        at = min(max(wanted, 0), resized - 1)
        first, stop = spans[2 * at], spans[2 * at + 1]
        lead = min(first, length - count)
        for tap in range(count):
            source = lead + (tap if step > 0 else count - 1 - tap)
            used = at == wanted and first <= source < stop
            weight = exact[at * most + source - first] * (1 << bits) if used else 0.0
            i32(weights)[output * count + tap] = int(weight + math.copysign(0.5, weight))
        lead = origin + lead if step > 0 else origin - lead - count + 1
        t[_FIRSTS + output], low, high = lead, min(low, lead), max(high, lead + count)
    t[_COUNT], t[_BITS], t[_LOW], t[_HIGH] = count, bits, low, high
    return end


@inline
def _whole(size: int) -> int:
    return (size + VECTOR - 1) // VECTOR * VECTOR


@helper
def _sum_rows(
    target: int, target_stride: int, source: int, stride: int, length: int, table: int, outputs: int
) -> None:
    """`source` is the table's lowest row."""
    t = i64(table)
    count, bits, low, weights = t[_COUNT], t[_BITS], t[_LOW], table + 8 * (_FIRSTS + outputs)
    for output in range(outputs):
        start = source + (t[_FIRSTS + output] - low) * stride
        for at in range(0, length, VECTOR):
            move_weighted_sum(target + at, start + at, stride, weights, count, bits)
        target += target_stride
        weights += 4 * count


def fit(source: int, target: int, settings: int, params: int, work: int) -> None:
    """Settings: whether the sums are PIL's, and whether the pass down may come first."""
    s, p = i64(settings), f32(params)
    channels, height, width, stride = s[0], s[3], s[4], int(p[0]) * s[0]
    down = work
    across = _tabulate(down, params + 8, int(p[1]), height, s[6])
    strip = _tabulate(across, params + 32, int(p[1]), width, s[6])
    rows, line = i64(down)[_HIGH] - i64(down)[_LOW], (i64(across)[_HIGH] - i64(across)[_LOW]) * channels
    source += i64(down)[_LOW] * stride + i64(across)[_LOW] * channels
    down_first = s[7] != 0 and p[4] - p[5] > max(0, 2 * (p[10] - p[11]))
    if down_first:
        _sum_rows(strip, _whole(line), source, stride, line, down, height)
        source, stride, rows = strip, _whole(line), height
        strip += rows * stride
    pixel, pitch = VECTOR * channels, _whole(width)
    summed = strip + VECTOR * _whole(line)
    planes, plane = summed + pixel * pitch, _whole(rows) * pitch
    for y in range(0, rows, VECTOR):
        for x in range(0, line, _TILE):
            # Four tiles span a cache line, so each fetches a quarter of the next strip's rows.
            for row in range(y + VECTOR + x // _TILE % 4, min(y + 2 * VECTOR, rows), 4):
                prefetch(source + row * stride + x)
            move_bytes_transposed(strip + x * VECTOR, VECTOR, source + y * stride + x, stride, rows - y)
        _sum_rows(summed, pixel, strip, pixel, pixel, across, width)
        for channel in range(channels):
            for x in range(0, width, VECTOR):
                to, start = planes + channel * plane + y * pitch + x, summed + x * pixel + channel * VECTOR
                for half in range(0, VECTOR, _TILE):
                    move_bytes_transposed(to + half * pitch, pitch, start + half, pixel, VECTOR)
    for channel in range(channels):
        to, start = target + channel * height * width, planes + channel * plane
        if down_first:
            for y in range(height):
                copy(to + y * width, start + y * pitch, width)
        else:
            _sum_rows(to, width, start, pitch, width, down, height)
