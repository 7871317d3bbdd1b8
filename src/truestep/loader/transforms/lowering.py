"""Turn one transform of torchvision or timm into batch operations, for samples of a given form.

Whatever torchvision would refuse, or would treat in a way not modelled here, raises Unsupported. That step
then runs on each sample, where torchvision gives its own result or its own error.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import torch

from truestep.loader.sources.columns import Form, Kind, Unsupported, is_tv_image
from truestep.loader.transforms import edits, ops, policies, timm_policies
from truestep.loader.transforms.ops import Op, Range
from truestep.loader.transforms.resampling import MODES, Filter
from truestep.loader.transforms.steps import is_v2, name_of, steps_of, stock_name

Lowered = tuple[list[Op], Form]

_COMPUTABLE = (torch.uint8, torch.float32, torch.float64)
_POLICIES = ("RandAugment", "TrivialAugmentWide", "AutoAugment")
_FROM_ARRAYS = ("ToTensor", "timm.MaybeToTensor", "ToImage", "ToPILImage")
_MOST_CHANNELS = 4
_PIL_CODES = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}


def lower(step: Any, form: Form) -> Lowered:
    """The step's operations and the form that they give. An array must come as `channels_first` made it."""
    check_options(step)
    name = stock_name(step)
    if form.kind == "number" or (form.kind == "array" and name not in _FROM_ARRAYS):
        raise Unsupported("takes tensors or PIL images; put ToImage or ToTensor before it")
    if form.kind == "mask":
        raise Unsupported("is given a mask with no image")
    if form.kind == "image" and not is_v2(step):
        form = replace(form, kind="tensor")  # only v2 keeps the wrapper
    try:
        return _RULES[name](step, form)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise Unsupported("has arguments with no batched form") from error


def check_options(step: Any) -> None:
    """Raise Unsupported for a step that runs on each sample whatever it is given."""
    name = stock_name(step)
    if name not in _RULES:
        raise Unsupported("has no batched form")
    if name in ("RandomApply", "RandomChoice"):
        for inner in _inner_steps(step):
            try:
                check_options(inner)
            except Unsupported as error:
                raise Unsupported(f"holds {name_of(inner)}, which {error}") from None
    if name == "RandomRotation" and step.expand:
        raise Unsupported("has expand=True, which gives each sample its own size")
    known = MODES[:3] if name in _POLICIES else (*MODES, "nearest-exact")
    for mode in _modes(step) if hasattr(step, "interpolation") else ():
        if mode not in (MODES[:2] if name in ("RandomRotation", "RandomAffine") else known):
            raise Unsupported(f"has no batched form for {mode} interpolation")


def takes_array_as_tensor(steps: Sequence[Any], shape: Sequence[int]) -> bool:
    """Whether `transform=` should be given a NumPy sample as the tensor that it would have been batched as.

    torchvision refuses or ignores arrays, which nobody wants. But the channels must plainly come first.
    """
    name = stock_name(steps[0]) if steps else None
    channels_may_be_last = len(shape) == 3 and (shape[0] > _MOST_CHANNELS or shape[2] <= _MOST_CHANNELS)
    return name in _RULES and name not in _FROM_ARRAYS and not channels_may_be_last


def channels_first(data: torch.Tensor) -> torch.Tensor:
    """A batch of NumPy images, viewed as torchvision reads them: channels last, or absent."""
    if data.ndim == 3:
        return data.unsqueeze(1)
    return data.movedim(3, 1) if data.ndim == 4 else data


def _need(condition: Any, form: Form) -> None:
    if not condition:
        raise Unsupported(f"has no batched form with these arguments for {form} samples")


def _need_image(form: Form, *, flat: bool = False) -> None:
    """For steps that only move pixels, `flat` allows an image with no channel dimension."""
    _need(len(form.shape) in ((2, 3) if flat else (3,)) and all(form.shape), form)
    _need(flat or form.dtype in _COMPUTABLE, form)


def _sized(form: Form, height: int, width: int) -> Form:
    _need(height > 0 and width > 0, form)
    return replace(form, shape=(*form.shape[:-2], operator.index(height), operator.index(width)))


def _modes(step: Any) -> list[str]:
    """timm takes several interpolations, to choose among."""
    given = step.interpolation if isinstance(step.interpolation, list | tuple) else [step.interpolation]
    modes: list[Any] = [getattr(each, "value", each) for each in given]
    return [str(_PIL_CODES.get(mode, mode)) for mode in modes]


def _mode(step: Any) -> str:
    (mode,) = _modes(step)
    return mode


def _range(bounds: Sequence[float]) -> Range:
    low, high = map(float, bounds)
    if not low <= high:
        raise ValueError(bounds)
    return low, high


def _per_channel(values: Any, form: Form) -> tuple[float, ...]:
    if hasattr(values, "tolist"):
        values = values.tolist()
    numbers = tuple(map(float, [values] if isinstance(values, Real) else values))
    channels = form.chw[0]
    _need(len(numbers) in (1, channels), form)
    return numbers * (channels // len(numbers))


def _pixel(values: Any, form: Form) -> tuple[float, ...]:
    numbers = _per_channel(values, form)
    if form.dtype.is_floating_point:
        return numbers
    _need(all(0 <= number <= 255 for number in numbers), form)
    return tuple(float(int(number)) for number in numbers)


def _by_type(options: Any, form: Form) -> Any:
    """v2 takes some options as a dict from the type of the input."""
    if not isinstance(options, dict):
        return options
    for key, value in options.items():
        _need(form.kind != "pil" or not getattr(key, "__module__", "").startswith("PIL"), form)
        if (form.kind == "tensor" and key is torch.Tensor) or (form.kind == "image" and is_tv_image(key)):
            return value
    return options["others"]


def _fill(step: Any, form: Form) -> Any:
    return _by_type(step._fill, form) if is_v2(step) else step.fill


def _inner_steps(step: Any) -> list[Any]:
    return [inner for transform in step.transforms for inner in steps_of(transform)]


def _maybe(p: float, inner: list[Op], form: Form) -> Lowered:
    return [ops.Maybe(form, form, float(p), tuple(inner))] if inner else [], form


def _lower_all(steps: list[Any], form: Form) -> Lowered:
    found: list[Op] = []
    for step in steps:
        more, form = lower(step, form)
        found += more
    return found, form


def _random_apply(step: Any, form: Form) -> Lowered:
    inner, after = _lower_all(_inner_steps(step), form)
    if (after.shape, after.dtype, after.kind == "pil") != (form.shape, form.dtype, form.kind == "pil"):
        raise Unsupported("changes the size or type of only some samples")
    return _maybe(step.p, inner, form)


def _one_of(form: Form, options: list[Lowered], weights: Sequence[float]) -> Lowered:
    (_, after), *others = options
    if any(other != after for _, other in others):
        raise Unsupported("gives samples different sizes or types")
    _need(len(weights) == len(options) and min(weights) >= 0 and sum(weights) > 0, form)
    if not others:
        return options[0]
    chances = [float(weight) / float(sum(weights)) for weight in weights]
    gated = [ops.Maybe(form, after, p, tuple(inner)) for p, (inner, _) in zip(chances, options, strict=True)]
    return [ops.OneOf(form, after, tuple(gated))] if any(inner for inner, _ in options) else [], after


def _random_choice(step: Any, form: Form) -> Lowered:
    options = [_lower_all(steps_of(transform), form) for transform in step.transforms]
    return _one_of(form, options, [1] * len(options) if step.p is None else list(map(float, step.p)))


def _flip(step: Any, form: Form) -> Lowered:
    _need_image(form, flat=True)
    return _maybe(step.p, [ops.Flip(form, form, "Horizontal" in type(step).__name__)], form)


def _sides(padding: Any) -> list[int]:
    """Left, top, right and bottom."""
    sides = [operator.index(side) for side in ([padding] if isinstance(padding, int) else padding)]
    return sides * {1: 4, 2: 2, 4: 1}[len(sides)]


def _padded(form: Form, sides: Sequence[int], mode: Any = "constant", fill: Any = 0) -> Lowered:
    if not any(sides):
        return [], form
    left, top, right, bottom = sides
    _, height, width = form.chw
    _need(min(sides) >= 0, form)
    if form.kind != "pil" and mode in ("reflect", "symmetric"):
        most = 0 if mode == "symmetric" else -1
        _need(max(left, right) - width <= most and max(top, bottom) - height <= most, form)
    after = _sized(form, top + height + bottom, left + width + right)
    return [ops.Pad(form, after, left, top, mode, _pixel(0 if fill is None else fill, form))], after


def _padded_as(step: Any, form: Form, sides: Sequence[int]) -> Lowered:
    fill = _fill(step, form)
    if isinstance(fill, Sequence) and form.kind != "pil" and any(sides):
        _need(is_v2(step) and (len(fill) == 1 or step.padding_mode == "constant"), form)
    return _padded(form, sides, step.padding_mode, fill)


def _pad(step: Any, form: Form) -> Lowered:
    _need_image(form, flat=True)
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
    return step.padding_mode == "constant" and not np.any(_fill(step, form) or 0)


def _random_crop(step: Any, form: Form) -> Lowered:
    _need_image(form, flat=True)
    height, width = step.size
    # v1 pads what it has already padded, which shows with reflection; v2 pads once.
    paddings = crop_paddings(step, *form.shape[-2:])
    found: list[Op] = []
    for sides in [[sum(side) for side in zip(*paddings, strict=True)]] if is_v2(step) else paddings:
        more, form = _padded_as(step, form, sides)
        found += more
    _need(height <= form.shape[-2] and width <= form.shape[-1], form)
    after = _sized(form, height, width)
    return found if after == form else [*found, ops.Crop(form, after, None)], after


def _center_crop(step: Any, form: Form) -> Lowered:
    _need_image(form, flat=True)
    height, width = step.size
    dy, dx = max(0, height - form.shape[-2]), max(0, width - form.shape[-1])
    found, form = _padded(form, (dx // 2, dy // 2, dx - dx // 2, dy - dy // 2))
    after = _sized(form, height, width)
    corner = round((form.shape[-2] - height) / 2), round((form.shape[-1] - width) / 2)
    return found if after == form else [*found, ops.Crop(form, after, corner)], after


def filter_of(step: Any, form: Form) -> Filter:
    if form.kind == "pil":
        return Filter(_mode(step), True, "pil")
    _need(_mode(step) != "lanczos", form)
    integers = is_v2(step) and form.dtype == torch.uint8
    return Filter(_mode(step), bool(step.antialias), "uint8" if integers else "float")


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
    _need_image(form)
    after = _sized(form, *resized_size(step, *form.shape[-2:]))
    return [] if after == form else [ops.Resize(form, after, filter_of(step, form))], after


def _random_resized_crop(step: Any, form: Form) -> Lowered:
    _need_image(form)
    after = _sized(form, *step.size)
    _need(min(step.scale) >= 0 and min(step.ratio) > 0, form)
    return [ops.Resize(form, after, filter_of(step, form), _range(step.scale), _range(step.ratio))], after


def _timm_resized_crop(step: Any, form: Form) -> Lowered:
    _need(form.kind == "pil" and min(step.scale) >= 0 and min(step.ratio) > 0, form)
    after, boxes = _sized(form, *step.size), (_range(step.scale), _range(step.ratio))
    options = [ops.Resize(form, after, Filter(mode, True, "pil"), *boxes) for mode in _modes(step)]
    return _one_of(form, [([option], after) for option in options], [1] * len(options))


def _warp(step: Any, form: Form, degrees: Range, **more: Any) -> Lowered:
    _need_image(form)
    _, height, width = form.chw
    center = (0.0, 0.0) if step.center is None else (step.center[0] - width / 2, step.center[1] - height / 2)
    fill = _fill(step, form)
    if fill is not None:
        # PIL drops a fill's fraction at once; on tensors it is rounded with the result.
        whole = _pixel(fill, form)
        fill = whole if form.kind == "pil" else _per_channel(fill, form)
    return [ops.Affine(form, form, _mode(step) == "bilinear", fill, center, degrees, **more)], form


def _random_rotation(step: Any, form: Form) -> Lowered:
    low, high = _range(step.degrees)
    return _warp(step, form, (-high, -low))


def _random_affine(step: Any, form: Form) -> Lowered:
    shear = [*(step.shear or ()), 0, 0, 0, 0]
    return _warp(
        step,
        form,
        _range(step.degrees),
        translate=tuple(map(float, step.translate or (0, 0))),
        scale=_range(step.scale or (1, 1)),
        shear_x=_range(shear[:2]),
        shear_y=_range(shear[2:4]),
    )


def _need_colour(form: Form) -> None:
    _need_image(form)
    _need(form.shape[0] in (1, 3), form)


def _color_jitter(step: Any, form: Form) -> Lowered:
    _need_colour(form)
    brightness, contrast, saturation, hue = (
        None if bounds is None else _range(bounds)
        for bounds in (step.brightness, step.contrast, step.saturation, step.hue)
    )
    if form.shape[0] == 1:
        saturation = hue = None
    ranges = brightness, contrast, saturation, hue
    return [ops.Jitter(form, form, ranges, is_v2(step))] if any(ranges) else [], form


def _augmented(form: Form, policy: edits.Policy, fill: Any) -> Lowered:
    _need(form.dtype == torch.uint8, form)
    # On tensors, interpolation fades the image's edge into the fill. PIL cuts it sharply.
    _need(form.kind == "pil" or policy.filters == (edits.NEAREST,), form)
    _need(max(form.shape) <= edits.LARGEST_SIDE, form)
    op = edits.Augment(form, form, policy, _pixel(0 if fill is None else fill, form))
    return [op] if policy.turns > 0 else [], form


def _single_edit(step: Any, form: Form) -> Lowered:
    _need_colour(form)
    return _augmented(form, policies.policy_of(step, form), None)


def _policy(step: Any, form: Form) -> Lowered:
    _need_colour(form)
    policy = replace(policies.policy_of(step, form), filters=(MODES.index(_mode(step)),))
    return _augmented(form, policy, _fill(step, form))


def _timm_policy(step: Any, form: Form) -> Lowered:
    _need(form.kind == "pil" and form.shape[0] == 3, form)
    return _augmented(form, *timm_policies.policy_of(step, form))


def _gaussian_blur(step: Any, form: Form) -> Lowered:
    _need_image(form)
    across, down = map(operator.index, step.kernel_size)
    _need(
        across % 2 and down % 2 and 0 <= across // 2 < form.shape[2] and 0 <= down // 2 < form.shape[1], form
    )
    _need(min(step.sigma) > 0 and form.dtype != torch.float64, form)
    return [ops.Blur(form, form, (across, down), _range(step.sigma))], form


def _gray(step: Any, form: Form, channels: int) -> Lowered:
    _need_colour(form)
    _need(channels in (1, 3), form)
    style: Any = "pil" if form.kind == "pil" else "v2" if is_v2(step) else "v1"
    # v1 leaves a one-channel tensor as it is, or fails, where the others repeat the channel.
    _need(style != "v1" or form.shape[0] >= channels, form)
    after = replace(form, shape=(channels, *form.shape[1:]))
    return [] if form.shape[0] == channels == 1 else [ops.Gray(form, after, style)], after


def _grayscale(step: Any, form: Form) -> Lowered:
    return _gray(step, form, step.num_output_channels)


def _random_grayscale(step: Any, form: Form) -> Lowered:
    return _maybe(step.p, _gray(step, form, form.shape[0])[0], form)


def _random_erasing(step: Any, form: Form) -> Lowered:
    _need_image(form)
    _need(is_v2(step) or form.kind != "pil", form)
    noise = step.value is None or isinstance(step.value, str)
    _need((form.dtype.is_floating_point or not noise) and min(step.ratio) > 0, form)
    value = None if noise else _pixel(step.value, form)
    return [ops.Erase(form, form, float(step.p), _range(step.scale), _range(step.ratio), value)], form


def _timm_erasing(step: Any, form: Form) -> Lowered:
    _need_image(form)
    _need(
        form.dtype.is_floating_point and not step.rand_color and step.min_count == step.max_count == 1, form
    )
    _need(not step.per_pixel or torch.device(step.device).type == "cpu", form)
    low, high = map(math.exp, step.log_aspect_ratio)
    areas, value = _range((step.min_area, step.max_area)), None if step.per_pixel else _pixel(0, form)
    return [ops.Erase(form, form, float(step.probability), areas, _range((low, high)), value)], form


def _normalize(step: Any, form: Form) -> Lowered:
    _need(len(form.shape) == 3 and all(form.shape) and form.dtype.is_floating_point, form)
    std = _per_channel(step.std, form)
    _need(all(std), form)
    return [ops.Normalize(form, form, _per_channel(step.mean, form), std)], form


def _relabelled(form: Form, kind: Kind) -> Lowered:
    return [], replace(form, kind=kind)


def _to_tensor(step: Any, form: Form) -> Lowered:
    if form.kind in ("tensor", "image"):
        _need(is_v2(step) or type(step).__name__ == "MaybeToTensor", form)
        return [], form
    _need(len(form.shape) == 3, form)
    if form.dtype != torch.uint8:
        return _relabelled(form, "tensor")
    _need(torch.get_default_dtype() == torch.float32, form)
    after = Form("tensor", form.shape, torch.float32)
    return [ops.ToFloat(form, after, "divide")], after


def _pil_to_tensor(step: Any, form: Form) -> Lowered:
    _need(form.kind == "pil" or is_v2(step), form)
    return _relabelled(form, "tensor" if form.kind == "pil" else form.kind)


def _to_image(step: Any, form: Form) -> Lowered:
    _need(len(form.shape) in (2, 3), form)
    return [], Form("image", form.chw, form.dtype)


def _to_pil_image(step: Any, form: Form) -> Lowered:
    _need(form.kind != "pil" and len(form.shape) in (2, 3) and form.dtype in _COMPUTABLE[:2], form)
    _need(form.chw[0] in (1, 3) and step.mode in (None, "L" if form.chw[0] == 1 else "RGB"), form)
    after = Form("pil", form.chw, torch.uint8)
    return [] if form.dtype == torch.uint8 else [ops.ToBytes(form, after, 255.0)], after


def _to_dtype(step: Any, form: Form) -> Lowered:
    if form.kind == "pil":
        _need(is_v2(step) and type(step).__name__ == "ToDtype", form)
        return [], form
    dtype, scale = _by_type(step.dtype, form), getattr(step, "scale", True)
    if dtype in (None, form.dtype):
        return [], form
    after = replace(form, dtype=dtype)
    if (form.dtype, dtype) == (torch.uint8, torch.float32):
        return [
            ops.ToFloat(form, after, "none" if not scale else "multiply" if is_v2(step) else "divide")
        ], after
    if (form.dtype, dtype) == (torch.float32, torch.uint8) and scale:
        return [ops.ToBytes(form, after, 255.999)], after
    _need(not isinstance(step.dtype, dict) or form.kind == "tensor", form)
    return [ops.Cast(form, after, step)], after


_RULES: dict[str | None, Callable[[Any, Form], Lowered]] = {
    "CenterCrop": _center_crop,
    "ColorJitter": _color_jitter,
    "ConvertImageDtype": _to_dtype,
    "GaussianBlur": _gaussian_blur,
    "Grayscale": _grayscale,
    "Identity": lambda step, form: ([], form),
    "Normalize": _normalize,
    "PILToTensor": _pil_to_tensor,
    "Pad": _pad,
    "RandomAffine": _random_affine,
    "RandomApply": _random_apply,
    "RandomChoice": _random_choice,
    "RandomCrop": _random_crop,
    "RandomErasing": _random_erasing,
    "RandomGrayscale": _random_grayscale,
    "RandomHorizontalFlip": _flip,
    "RandomResizedCrop": _random_resized_crop,
    "RandomRotation": _random_rotation,
    "RandomVerticalFlip": _flip,
    "Resize": _resize,
    "ToDtype": _to_dtype,
    "ToImage": _to_image,
    "ToPILImage": _to_pil_image,
    "ToPureTensor": lambda step, form: _relabelled(form, "tensor" if form.kind == "image" else form.kind),
    "ToTensor": _to_tensor,
    **dict.fromkeys(_POLICIES, _policy),
    **dict.fromkeys(policies.SINGLE_EDITS, _single_edit),
    "timm.AutoAugment": _timm_policy,
    "timm.MaybePILToTensor": _pil_to_tensor,
    "timm.MaybeToTensor": _to_tensor,
    "timm.RandAugment": _timm_policy,
    "timm.RandomErasing": _timm_erasing,
    "timm.RandomResizedCropAndInterpolation": _timm_resized_crop,
}
