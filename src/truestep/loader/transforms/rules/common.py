"""What the rules share: checks of a form, and readers of torchvision's arguments."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import torch

from truestep.loader.sources.columns import Form, Unsupported, is_tv_image
from truestep.loader.transforms import ops
from truestep.loader.transforms.ops import Op, Range
from truestep.loader.transforms.steps import is_v2

Lowered = tuple[list[Op], Form]
Rule = Callable[[Any, Form], Lowered]

COMPUTABLE = (torch.uint8, torch.float32, torch.float64)
_PIL_CODES = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}


def need(condition: Any, form: Form) -> None:
    if not condition:
        raise Unsupported(f"has no batched form with these arguments for {form} samples")


def need_image(form: Form, *, flat: bool = False) -> None:
    """For steps that only move pixels, `flat` allows an image with no channel dimension."""
    need(len(form.shape) in ((2, 3) if flat else (3,)) and all(form.shape), form)
    need(flat or form.dtype in COMPUTABLE, form)


def sized(form: Form, height: int, width: int) -> Form:
    need(height > 0 and width > 0, form)
    return replace(form, shape=(*form.shape[:-2], operator.index(height), operator.index(width)))


def modes_of(step: Any) -> list[str]:
    """timm takes several interpolations, to choose among."""
    given = step.interpolation if isinstance(step.interpolation, list | tuple) else [step.interpolation]
    modes: list[Any] = [getattr(each, "value", each) for each in given]
    return [str(_PIL_CODES.get(mode, mode)) for mode in modes]


def mode_of(step: Any) -> str:
    (mode,) = modes_of(step)
    return mode


def as_range(bounds: Sequence[float]) -> Range:
    low, high = map(float, bounds)
    if not low <= high:
        raise ValueError(bounds)
    return low, high


def per_channel(values: Any, form: Form) -> tuple[float, ...]:
    if hasattr(values, "tolist"):
        values = values.tolist()
    numbers = tuple(map(float, [values] if isinstance(values, Real) else values))
    channels = form.chw[0]
    need(len(numbers) in (1, channels), form)
    return numbers * (channels // len(numbers))


def as_pixel(values: Any, form: Form) -> tuple[float, ...]:
    numbers = per_channel(values, form)
    if form.dtype.is_floating_point:
        return numbers
    need(all(0 <= number <= 255 for number in numbers), form)
    return tuple(float(int(number)) for number in numbers)


def by_type(options: Any, form: Form) -> Any:
    """v2 takes some options as a dict from the type of the input."""
    if not isinstance(options, dict):
        return options
    for key, value in options.items():
        need(form.kind != "pil" or not getattr(key, "__module__", "").startswith("PIL"), form)
        if (form.kind == "tensor" and key is torch.Tensor) or (form.kind == "image" and is_tv_image(key)):
            return value
    return options["others"]


def fill_of(step: Any, form: Form) -> Any:
    return by_type(step._fill, form) if is_v2(step) else step.fill


def maybe(p: float, inner: list[Op], form: Form) -> Lowered:
    return [ops.Maybe(form, form, float(p), tuple(inner))] if inner else [], form


def one_of(form: Form, options: list[Lowered], weights: Sequence[float]) -> Lowered:
    (_, after), *others = options
    if any(other != after for _, other in others):
        raise Unsupported("gives samples different sizes or types")
    need(len(weights) == len(options) and min(weights) >= 0 and sum(weights) > 0, form)
    if not others:
        return options[0]
    chances = [float(weight) / float(sum(weights)) for weight in weights]
    gated = [ops.Maybe(form, after, p, tuple(inner)) for p, (inner, _) in zip(chances, options, strict=True)]
    return [ops.OneOf(form, after, tuple(gated))] if any(inner for inner, _ in options) else [], after
