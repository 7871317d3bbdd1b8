"""Rules for the transforms that change pixels' values, and for the policies that mostly do."""

import math
import operator
from dataclasses import replace
from typing import Any

import torch

from truestep.loader.sources.columns import Form
from truestep.loader.transforms import edits, ops, policies, timm_policies
from truestep.loader.transforms.resampling import MODES
from truestep.loader.transforms.rules.common import (
    Lowered,
    Rule,
    as_pixel,
    as_range,
    fill_of,
    maybe,
    mode_of,
    need,
    need_image,
    per_channel,
)
from truestep.loader.transforms.steps import is_v2


def _need_colour(form: Form) -> None:
    need_image(form)
    need(form.shape[0] in (1, 3), form)


def _style(step: Any, form: Form) -> ops.Style:
    return "pil" if form.kind == "pil" else "v2" if is_v2(step) else "v1"


def _color_jitter(step: Any, form: Form) -> Lowered:
    _need_colour(form)
    brightness, contrast, saturation, hue = (
        None if bounds is None else as_range(bounds)
        for bounds in (step.brightness, step.contrast, step.saturation, step.hue)
    )
    if form.shape[0] == 1:
        saturation = hue = None
    ranges = brightness, contrast, saturation, hue
    return [ops.Jitter(form, form, ranges, _style(step, form))] if any(ranges) else [], form


def _augmented(form: Form, policy: edits.Policy, fill: Any) -> Lowered:
    need(form.dtype == torch.uint8, form)
    # On tensors, interpolation fades the image's edge into the fill. PIL cuts it sharply.
    need(form.kind == "pil" or policy.filters == (edits.NEAREST,), form)
    need(max(form.shape) <= edits.LARGEST_SIDE, form)
    op = edits.Augment(form, form, policy, as_pixel(0 if fill is None else fill, form))
    return [op] if policy.turns > 0 else [], form


def _single_edit(step: Any, form: Form) -> Lowered:
    _need_colour(form)
    return _augmented(form, policies.policy_of(step, form), None)


def _policy(step: Any, form: Form) -> Lowered:
    _need_colour(form)
    policy = replace(policies.policy_of(step, form), filters=(MODES.index(mode_of(step)),))
    return _augmented(form, policy, fill_of(step, form))


def _timm_policy(step: Any, form: Form) -> Lowered:
    need(form.kind == "pil" and form.shape[0] == 3, form)
    return _augmented(form, *timm_policies.policy_of(step, form))


def _gaussian_blur(step: Any, form: Form) -> Lowered:
    need_image(form)
    across, down = map(operator.index, step.kernel_size)
    need(
        across % 2 and down % 2 and 0 <= across // 2 < form.shape[2] and 0 <= down // 2 < form.shape[1], form
    )
    need(min(step.sigma) > 0 and form.dtype != torch.float64, form)
    return [ops.Blur(form, form, (across, down), as_range(step.sigma))], form


def _gray(step: Any, form: Form, channels: int) -> Lowered:
    _need_colour(form)
    need(channels in (1, 3), form)
    style = _style(step, form)
    # v1 leaves a one-channel tensor as it is, or fails, where the others repeat the channel.
    need(style != "v1" or form.shape[0] >= channels, form)
    after = replace(form, shape=(channels, *form.shape[1:]))
    return [] if form.shape[0] == channels == 1 else [ops.Gray(form, after, style)], after


def _grayscale(step: Any, form: Form) -> Lowered:
    return _gray(step, form, step.num_output_channels)


def _random_grayscale(step: Any, form: Form) -> Lowered:
    return maybe(step.p, _gray(step, form, form.shape[0])[0], form)


def _random_erasing(step: Any, form: Form) -> Lowered:
    need_image(form)
    need(is_v2(step) or form.kind != "pil", form)
    noise = step.value is None or isinstance(step.value, str)
    need((form.dtype.is_floating_point or not noise) and min(step.ratio) > 0, form)
    value = None if noise else as_pixel(step.value, form)
    return [ops.Erase(form, form, float(step.p), as_range(step.scale), as_range(step.ratio), value)], form


def _timm_erasing(step: Any, form: Form) -> Lowered:
    need_image(form)
    need(form.dtype.is_floating_point and not step.rand_color and step.min_count == step.max_count == 1, form)
    need(not step.per_pixel or torch.device(step.device).type == "cpu", form)
    low, high = map(math.exp, step.log_aspect_ratio)
    areas, value = as_range((step.min_area, step.max_area)), None if step.per_pixel else as_pixel(0, form)
    return [ops.Erase(form, form, float(step.probability), areas, as_range((low, high)), value)], form


def _normalize(step: Any, form: Form) -> Lowered:
    need(len(form.shape) == 3 and all(form.shape) and form.dtype.is_floating_point, form)
    std = per_channel(step.std, form)
    need(all(std), form)
    return [ops.Normalize(form, form, per_channel(step.mean, form), std)], form


RULES: dict[str, Rule] = {
    "ColorJitter": _color_jitter,
    "GaussianBlur": _gaussian_blur,
    "Grayscale": _grayscale,
    "Normalize": _normalize,
    "RandomErasing": _random_erasing,
    "RandomGrayscale": _random_grayscale,
    **dict.fromkeys(policies.POLICIES, _policy),
    **dict.fromkeys(policies.SINGLE_EDITS, _single_edit),
    "timm.AutoAugment": _timm_policy,
    "timm.RandAugment": _timm_policy,
    "timm.RandomErasing": _timm_erasing,
}
