"""The kernel for ColorJitter on PIL images, with PIL's formulas and rounding."""

import numpy as np
from numba import float32, float64, int32

from truestep.loader.kernels.augment import blend
from truestep.loader.kernels.colour import level_in_sector
from truestep.loader.kernels.intrinsics import Scalar, copy, f32, helper, i64, inline, u8
from truestep.loader.transforms import edits, ops


@inline
def _less(value: Scalar, share: Scalar) -> Scalar:
    return float32(np.floor(float64(value) * (1.0 - share) + 0.5))


@helper
def _shift_hue(source: int, target: int, area: int, shift: int, work: int) -> None:
    """PIL truncates hue and saturation to bytes, so its mix of single and double precision shows."""
    reds, greens, blues = u8(source), u8(source + area), u8(source + 2 * area)
    hues, saturations, values = u8(work), u8(work + area), u8(work + 2 * area)
    one = float32(1)
    for at in range(area):
        red, green, blue = float32(int32(reds[at])), float32(int32(greens[at])), float32(int32(blues[at]))
        value = max(red, max(green, blue))
        spread = value - min(red, min(green, blue))
        divisor = max(spread, one)
        r, g, b = (value - red) / divisor, (value - green) / divisor, (value - blue) / divisor
        sixths = float32(2.0 + r - b if value == green else 4.0 + g - r)
        hue = float64(b - g if value == red else sixths) / 6.0 + 1.0
        hues[at] = int32(float64(float32(hue - np.floor(hue))) * 255.0) + shift
        saturations[at] = int32(float64(spread / max(value, one)) * 255.0)
        values[at] = int32(value)
    reds, greens, blues = u8(target), u8(target + area), u8(target + 2 * area)
    for at in range(area):
        # The small term makes a whole number of sixths come out whole.
        turned = float64(int32(hues[at])) * (6 / 255) + 1e-12
        part, sector = float32(turned - np.floor(turned)), float32(np.floor(turned))
        sector = float32(0) if sector == float32(6) else sector
        saturation, top = float32(int32(saturations[at])) / float32(255), float32(int32(values[at]))
        falling, low = _less(top, float64(saturation * part)), _less(top, float64(saturation))
        rising = _less(top, saturation * (1.0 - part))
        reds[at] = int32(level_in_sector(sector, top, falling, low, rising))
        greens[at] = int32(level_in_sector(sector - float32(2), top, falling, low, rising))
        blues[at] = int32(level_in_sector(sector - float32(4), top, falling, low, rising))


def jitter(source: int, target: int, settings: int, params: int, work: int) -> None:
    """On uint8. Settings: the number of turns."""
    s, p = i64(settings), f32(params)
    area = s[1] * s[2]
    image, spare = source, work + 3 * area
    for turn in range(s[6]):
        which, factor, to = int(p[2 * turn]), p[2 * turn + 1], spare if image == target else target
        if which == ops.SKIP:
            continue
        if which == ops.HUE:
            _shift_hue(image, to, area, int(factor * 255.0), work)
        else:
            kind = edits.CONTRAST if which == ops.CONTRAST else edits.COLOR
            blend(image, to, settings, edits.BRIGHTNESS if which == ops.BRIGHTNESS else kind, factor, work)
        image = to
    if image != target:
        copy(target, image, s[0] * area)
