"""Turn one transform of torchvision or timm into batch operations, for samples of a given form.

Whatever torchvision would refuse, or would treat in a way not modelled here, raises Unsupported. That step
then runs on each sample, where torchvision gives its own result or its own error.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from truestep.loader.sources.columns import Form, Unsupported
from truestep.loader.transforms import policies
from truestep.loader.transforms.ops import Op
from truestep.loader.transforms.resampling import MODES
from truestep.loader.transforms.rules import conversions, geometry, values
from truestep.loader.transforms.rules.common import (
    Lowered,
    Rule,
    maybe,
    modes_of,
    one_of,
)
from truestep.loader.transforms.steps import is_v2, name_of, steps_of, stock_name

_FROM_ARRAYS = ("ToTensor", "timm.MaybeToTensor", "ToImage", "ToPILImage")
_MOST_CHANNELS = 4


def lower(step: Any, form: Form) -> Lowered:
    """The step's operations and the form that they give. An array must come as `channels_first` made it."""
    check_options(step)
    name = stock_name(step) or ""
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
    warps = name in ("RandomRotation", "RandomAffine", *policies.POLICIES)
    known = MODES[:3] if warps else (*MODES, "nearest-exact")
    for mode in modes_of(step) if hasattr(step, "interpolation") else ():
        if mode not in known:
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


def _inner_steps(step: Any) -> list[Any]:
    return [inner for transform in step.transforms for inner in steps_of(transform)]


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
    return maybe(step.p, inner, form)


def _random_choice(step: Any, form: Form) -> Lowered:
    options = [_lower_all(steps_of(transform), form) for transform in step.transforms]
    return one_of(form, options, [1] * len(options) if step.p is None else list(map(float, step.p)))


_RULES: dict[str, Rule] = {
    "RandomApply": _random_apply,
    "RandomChoice": _random_choice,
    **geometry.RULES,
    **values.RULES,
    **conversions.RULES,
}
