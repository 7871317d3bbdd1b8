"""The kernel for a separable blur, on float32, with the edges reflected."""

from truestep.loader.kernels.intrinsics import copy, f32, helper, i64


@helper
def _sum_shifted(target: int, source: int, stride: int, length: int, weights: int, count: int) -> None:
    out = f32(target)
    for at in range(length):
        out[at] = 0
    for tap in range(count):
        weight, shifted = f32(weights)[tap], f32(source + 4 * tap * stride)
        if weight != 0:
            for at in range(length):
                out[at] += weight * shifted[at]


def blur(source: int, target: int, settings: int, params: int, work: int) -> None:
    """Settings: how many of the parameters are weights across, and how many after those are weights down.

    Each pass runs over a whole padded plane as if it were one row, since the rows may be short.
    """
    s = i64(settings)
    height, width, across, down = s[1], s[2], s[6], s[7]
    pitch, edge = width + across - 1, across // 2
    summed = work + 4 * pitch * (height + down - 1)
    for plane in range(0, 4 * s[0] * height * width, 4 * height * width):
        for y in range(height + down - 1):
            start = source + plane + 4 * width * (height - 1 - abs(height - 1 - abs(y - down // 2)))
            row = f32(work + 4 * (y * pitch + edge))
            copy(work + 4 * (y * pitch + edge), start, 4 * width)
            for x in range(1, edge + 1):
                row[-x], row[width - 1 + x] = row[x], row[width - 1 - x]
        _sum_shifted(summed, work, pitch, height * pitch, params + 4 * across, down)
        _sum_shifted(work, summed, 1, height * pitch - 2 * edge, params, across)
        for y in range(height):
            copy(target + plane + 4 * y * width, work + 4 * y * pitch, 4 * width)
