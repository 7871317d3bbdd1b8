"""Kernels that change pixel values. They round where torchvision does, since uint8 results are truncated."""

import numpy as np
from numba import float32, int32

from truestep.loader.kernels.intrinsics import Scalar, copy, f32, fma, i64, inline, u8
from truestep.loader.transforms.ops import BRIGHTNESS, CONTRAST, HUE, SATURATION

ZERO, ONE = np.float32(0), np.float32(1)


@inline
def _divide(value: Scalar, divisor: Scalar, inverse: Scalar) -> Scalar:
    """The quotient that a division gives, from three fast operations (Markstein's correction)."""
    quotient = value * inverse
    return fma(fma(-quotient, divisor, value), inverse, quotient)


def to_float(source: int, target: int, settings: int, params: int, work: int) -> None:
    """uint8 to float32, scaled and normalised.

    Settings: the address of five numbers for each channel: the scale as a sum of two, mean, std, 1 / std.
    """
    s = i64(settings)
    area = s[1] * s[2]
    for channel in range(s[0]):
        c = f32(s[6] + 20 * channel)
        high, low, mean, std, inverse = c[0], c[1], c[2], c[3], c[4]
        plane, out = u8(source + channel * area), f32(target + 4 * channel * area)
        for at in range(area):
            value = float32(int32(plane[at]))
            out[at] = _divide(fma(value, high, value * low) - mean, std, inverse)


def to_bytes(source: int, target: int, settings: int, params: int, work: int) -> None:
    """Settings: the address of a factor, and whether to round and clamp rather than truncate and wrap."""
    s = i64(settings)
    values, out, factor, count = f32(source), u8(target), f32(s[6])[0], s[0] * s[1] * s[2]
    if s[7]:
        for at in range(count):
            out[at] = int32(_clamp(np.rint(values[at]), float32(255)))
    else:
        for at in range(count):
            out[at] = int32(values[at] * factor)


def normalize(source: int, target: int, settings: int, params: int, work: int) -> None:
    """Settings: the address of each channel's mean and std."""
    s = i64(settings)
    area = s[1] * s[2]
    for channel in range(s[0]):
        mean, std = f32(s[6])[2 * channel], f32(s[6])[2 * channel + 1]
        plane, out = f32(source + 4 * channel * area), f32(target + 4 * channel * area)
        for at in range(area):
            out[at] = (plane[at] - mean) / std


@inline
def _clamp(value: Scalar, top: Scalar) -> Scalar:
    # Written so that NaN stays NaN.
    value = ZERO if value < ZERO else value
    return top if value > top else value


@inline
def _luminance(image: int, out: int, channels: int, area: int, fused: bool, whole: bool) -> None:
    if channels == 1:
        copy(out, image, 4 * area)
        return
    red, green, blue, gray = f32(image), f32(image + 4 * area), f32(image + 8 * area), f32(out)
    r, g, b = float32(0.2989), float32(0.587), float32(0.114)
    for at in range(area):
        part = red[at] * r
        value = fma(blue[at], b, fma(green[at], g, part)) if fused else part + green[at] * g + blue[at] * b
        gray[at] = np.floor(value) if whole else value


def gray(source: int, target: int, settings: int, params: int, work: int) -> None:
    """On float32. Settings: the output's channels, the style (v1, v2, PIL), and whether values are whole."""
    s = i64(settings)
    area = s[1] * s[2]
    if s[7] == 2 and s[0] == 3:
        image, out = f32(source), f32(target)
        for at in range(area):
            total = image[at] * float32(19595) + image[area + at] * float32(38470)
            out[at] = np.floor(
                (total + image[2 * area + at] * float32(7471) + float32(32768)) / float32(65536)
            )
    else:
        _luminance(source, target, s[0], area, s[7] == 1, s[8] != 0)
    for channel in range(1, s[6]):
        copy(target + 4 * channel * area, target, 4 * area)


@inline
def level_in_sector(sector: Scalar, value: Scalar, falling: Scalar, low: Scalar, rising: Scalar) -> Scalar:
    """One channel's level, by how many sixths of the colour wheel the hue is past that channel."""
    sector = sector + float32(6) if sector < ZERO else sector
    level = low if sector < float32(4) else rising
    level = falling if sector == ONE else level
    return value if (sector == ZERO) | (sector == float32(5)) else level


@inline
def _shift_hue(image: int, area: int, shift: Scalar, v2: bool, whole: bool) -> None:
    reds, greens, blues = f32(image), f32(image + 4 * area), f32(image + 8 * area)
    six, inverse = float32(6), float32(1 / 255)
    if whole:
        for at in range(3 * area):
            reds[at] = reds[at] * inverse if v2 else _divide(reds[at], float32(255), inverse)
    for at in range(area):
        red, green, blue = reds[at], greens[at], blues[at]
        value, low = max(red, max(green, blue)), min(red, min(green, blue))
        flat = value == low
        saturation = (value - low) / (ONE if flat else value)
        spread = ONE if flat else value - low
        r, g, b = (value - red) / spread, (value - green) / spread, (value - blue) / spread
        hue = r + float32(2) - b if value == green else g + float32(4) - r
        hue = b - g if value == red else hue
        hue = (hue * float32(1 / 6) if v2 else hue / six) + ONE
        hue = hue - np.floor(hue) + shift
        hue = (hue - np.floor(hue)) * six
        sector = np.floor(hue)
        part = hue - sector
        sector = ZERO if sector == six else sector
        rest = ONE - saturation
        rising = _clamp(value * (saturation * part + rest if v2 else ONE - saturation * (ONE - part)), ONE)
        falling, low = _clamp(value * (ONE - saturation * part), ONE), _clamp(value * rest, ONE)
        reds[at] = level_in_sector(sector, value, falling, low, rising)
        greens[at] = level_in_sector(sector - float32(2), value, falling, low, rising)
        blues[at] = level_in_sector(sector - float32(4), value, falling, low, rising)
    if whole:
        for at in range(3 * area):
            reds[at] = np.floor(reds[at] * float32(255.999))


def jitter(source: int, target: int, settings: int, params: int, work: int) -> None:
    """On float32. Settings: the number of turns, whether to round as v2 does, whether values are whole."""
    s, p = i64(settings), f32(params)
    channels, area, v2, whole = s[0], s[1] * s[2], s[7] != 0, s[8] != 0
    top, other = float32(255) if whole else ONE, f32(work)
    copy(target, source, 4 * channels * area)
    for turn in range(s[6]):
        which, factor = int(p[2 * turn]), p[2 * turn + 1]
        if which == HUE:
            _shift_hue(target, area, factor, v2, whole)
        if not BRIGHTNESS <= which <= SATURATION:
            continue
        # The other three each mix the image with another: black, its mean, or its grey.
        total = 0.0
        if which != BRIGHTNESS:
            _luminance(target, work, channels, area, v2, whole)
        if which == CONTRAST:
            for at in range(area):
                total += other[at]
        if which != SATURATION:
            mean = float32(total) / float32(area)
            for at in range(area):
                other[at] = mean
        rest = ONE - factor
        for channel in range(channels):
            plane = f32(target + 4 * channel * area)
            for at in range(area):
                kept = plane[at] * factor
                value = _clamp(fma(other[at], rest, kept) if v2 else kept + other[at] * rest, top)
                plane[at] = np.floor(value) if whole else value
