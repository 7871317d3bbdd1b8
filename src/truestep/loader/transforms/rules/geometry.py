"""Rules for the transforms that move pixels."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from truestep.loader.sources.columns import Form
from truestep.loader.transforms import edits, ops
from truestep.loader.transforms.ops import Op, Range
from truestep.loader.transforms.resampling import MODES, Filter
from truestep.loader.transforms.rules.common import (
    Lowered,
    Rule,
    as_pixel,
    as_range,
    fill_of,
    maybe,
    mode_of,
    modes_of,
    need,
    need_image,
    one_of,
    per_channel,
    sized,
)
from truestep.loader.transforms.steps import is_v2


def _flip(step: Any, form: Form) -> Lowered:
    need_image(form, flat=True)
    return maybe(step.p, [ops.Flip(form, form, "Horizontal" in type(step).__name__)], form)


def _sides(padding: Any) -> list[int]:
    """Left, top, right and bottom."""
    sides = [operator.index(side) for side in ([padding] if isinstance(padding, int) else padding)]
    return sides * {1: 4, 2: 2, 4: 1}[len(sides)]


def _padded(form: Form, sides: Sequence[int], mode: Any = "constant", fill: Any = 0) -> Lowered:
    if not any(sides):
        return [], form
    left, top, right, bottom = sides
    _, height, width = form.chw
    need(min(sides) >= 0, form)
    if form.kind != "pil" and mode in ("reflect", "symmetric"):
        most = 0 if mode == "symmetric" else -1
        need(max(left, right) - width <= most and max(top, bottom) - height <= most, form)
    after = sized(form, top + height + bottom, left + width + right)
    return [ops.Pad(form, after, left, top, mode, as_pixel(0 if fill is None else fill, form))], after


def _padded_as(step: Any, form: Form, sides: Sequence[int]) -> Lowered:
    fill = fill_of(step, form)
    if isinstance(fill, Sequence) and form.kind != "pil" and any(sides):
        need(is_v2(step) and (len(fill) == 1 or step.padding_mode == "constant"), form)
    return _padded(form, sides, step.padding_mode, fill)


def _pad(step: Any, form: Form) -> Lowered:
    need_image(form, flat=True)
    return _padded_as(step, form, _sides(step.padding))


def crop_paddings(step: Any, old_height: int, old_width: int) -> list[tuple[int, int, int, int]]:
    """What a RandomCrop adds to the left, top, right and bottom of an image, in turn."""
    if is_v2(step) and step.padding:
        left, right, top, bottom = step.padding
    else:
        left, top, right, bottom = _sides(step.padding or 0)
    height, width = step.size
    dy = max(0, height - old_height - top - bottom) if step.pad_if_needed else 0
    dx = max(0, width - old_width - left - right) if step.pad_if_needed else 0
    return [(left, top, right, bottom), (dx, 0, dx, 0), (0, dy, 0, dy)]


def pads_only_with_zeros(step: Any, form: Form) -> bool:
    if not step.padding and not step.pad_if_needed:
        return True
    return step.padding_mode == "constant" and not np.any(fill_of(step, form) or 0)


def _random_crop(step: Any, form: Form) -> Lowered:
    need_image(form, flat=True)
    height, width = step.size
    # v1 pads what it has already padded, which shows with reflection; v2 pads once.
    paddings = crop_paddings(step, *form.shape[-2:])
    found: list[Op] = []
    for sides in [[sum(side) for side in zip(*paddings, strict=True)]] if is_v2(step) else paddings:
        more, form = _padded_as(step, form, sides)
        found += more
    need(height <= form.shape[-2] and width <= form.shape[-1], form)
    after = sized(form, height, width)
    return found if after == form else [*found, ops.Crop(form, after, None)], after


def _center_crop(step: Any, form: Form) -> Lowered:
    need_image(form, flat=True)
    height, width = step.size
    dy, dx = max(0, height - form.shape[-2]), max(0, width - form.shape[-1])
    found, form = _padded(form, (dx // 2, dy // 2, dx - dx // 2, dy - dy // 2))
    after = sized(form, height, width)
    corner = round((form.shape[-2] - height) / 2), round((form.shape[-1] - width) / 2)
    return found if after == form else [*found, ops.Crop(form, after, corner)], after


def filter_of(step: Any, form: Form) -> Filter:
    if form.kind == "pil":
        return Filter(mode_of(step), True, "pil")
    need(mode_of(step) != "lanczos", form)
    integers = is_v2(step) and form.dtype == torch.uint8
    return Filter(mode_of(step), bool(step.antialias), "uint8" if integers else "float")


def resized_size(step: Any, height: int, width: int) -> tuple[int, int]:
    """What a Resize makes of this size. Raises ValueError where torchvision would."""
    size = [step.size] if isinstance(step.size, int) else step.size
    if size is not None and step.max_size is not None and (len(size) == 2 or step.max_size <= size[0]):
        raise ValueError(step.max_size)
    if size is not None and len(size) == 2:
        return size[0], size[1]
    short, long = sorted((height, width))
    if size is not None:
        short, long = size[0], int(size[0] * long / short)
    if size is None or (step.max_size is not None and long > step.max_size):
        short, long = int(step.max_size * short / long), step.max_size
    return (long, short) if width <= height else (short, long)


def _resize(step: Any, form: Form) -> Lowered:
    need_image(form)
    after = sized(form, *resized_size(step, *form.shape[-2:]))
    return [] if after == form else [ops.Resize(form, after, filter_of(step, form))], after


def _random_resized_crop(step: Any, form: Form) -> Lowered:
    need_image(form)
    after = sized(form, *step.size)
    need(min(step.scale) >= 0 and min(step.ratio) > 0, form)
    return [ops.Resize(form, after, filter_of(step, form), as_range(step.scale), as_range(step.ratio))], after


def _timm_resized_crop(step: Any, form: Form) -> Lowered:
    need(form.kind == "pil" and min(step.scale) >= 0 and min(step.ratio) > 0, form)
    after, boxes = sized(form, *step.size), (as_range(step.scale), as_range(step.ratio))
    options = [ops.Resize(form, after, Filter(mode, True, "pil"), *boxes) for mode in modes_of(step)]
    return one_of(form, [([option], after) for option in options], [1] * len(options))


def _warp(step: Any, form: Form, degrees: Range, **more: Any) -> Lowered:
    need_image(form)
    _, height, width = form.chw
    center = (0.0, 0.0) if step.center is None else (step.center[0] - width / 2, step.center[1] - height / 2)
    fill = fill_of(step, form)
    if fill is not None:
        # PIL drops a fill's fraction at once; on tensors it is rounded with the result.
        whole = as_pixel(fill, form)
        fill = whole if form.kind == "pil" else per_channel(fill, form)
    radius = MODES.index(mode_of(step))
    affine = ops.Affine(form, form, radius > 0, fill, center, degrees, **more)
    if form.kind == "pil" and radius:
        return [edits.Warp.of(affine, radius)], form
    need(radius < edits.BICUBIC, form)
    return [affine], form


def _random_rotation(step: Any, form: Form) -> Lowered:
    low, high = as_range(step.degrees)
    return _warp(step, form, (-high, -low))


def _random_affine(step: Any, form: Form) -> Lowered:
    shear = [*(step.shear or ()), 0, 0, 0, 0]
    return _warp(
        step,
        form,
        as_range(step.degrees),
        translate=tuple(map(float, step.translate or (0, 0))),
        scale=as_range(step.scale or (1, 1)),
        shear_x=as_range(shear[:2]),
        shear_y=as_range(shear[2:4]),
    )


RULES: dict[str, Rule] = {
    "CenterCrop": _center_crop,
    "Pad": _pad,
    "RandomAffine": _random_affine,
    "RandomCrop": _random_crop,
    "RandomHorizontalFlip": _flip,
    "RandomResizedCrop": _random_resized_crop,
    "RandomRotation": _random_rotation,
    "RandomVerticalFlip": _flip,
    "Resize": _resize,
    "timm.RandomResizedCropAndInterpolation": _timm_resized_crop,
}
