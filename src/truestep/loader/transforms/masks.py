"""The operations that move a segmentation mask as its image is moved.

They draw just as the image's do, so two generators with one seed give both the same parameters.
"""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import torch

from truestep.loader.sources.columns import Form, Unsupported
from truestep.loader.transforms import edits, ops
from truestep.loader.transforms.lowering import lower
from truestep.loader.transforms.ops import Op
from truestep.loader.transforms.resampling import Filter
from truestep.loader.transforms.steps import is_v2, steps_of, stock_name

_MOVE = {"CenterCrop", "Pad", "RandomAffine", "RandomCrop", "RandomHorizontalFlip", "RandomResizedCrop"}
_MOVE |= {"RandomRotation", "RandomVerticalFlip", "Resize"}
_LEAVE = {"ColorJitter", "ConvertImageDtype", "GaussianBlur", "Grayscale", "Identity", "Normalize"}
_LEAVE |= {"PILToTensor", "RandomAdjustSharpness", "RandomAutocontrast", "RandomEqualize", "RandomErasing"}
_LEAVE |= {"RandomGrayscale", "RandomInvert", "RandomPosterize", "RandomSolarize", "ToImage", "ToTensor"}
_DTYPES = torch.uint8, torch.bool, torch.int16, torch.int32, torch.int64, torch.float32
_NEAREST = Filter("nearest", False, "float")


def lower_for_mask(steps: Sequence[Any], image: Form, mask: Form) -> tuple[list[Op], Form]:
    """Raises Unsupported unless each step is batched for both. The mask must have a channel dimension."""
    if len(mask.shape) != 3 or mask.shape[1:] != image.shape[-2:] or mask.dtype not in _DTYPES:
        raise Unsupported("the mask does not match its image")
    found: list[Op] = []
    for step in steps:
        lowered, after = lower(step, image)
        more, mask = _follow(step, lowered, image, mask)
        found, image = found + more, after
    return found, mask


def _follow(step: Any, lowered: list[Op], image: Form, mask: Form) -> tuple[list[Op], Form]:
    name = stock_name(step)
    idle: list[Op] = [ops.Idle(mask, mask, op) for op in lowered if op.width]
    if name in _LEAVE and mask.kind == "mask":
        return idle, mask
    if not is_v2(step) or mask.kind != "mask":
        raise Unsupported("a step does not move masks")
    if name == "ToPureTensor":
        return [], replace(mask, kind="tensor")
    if name == "ToDtype":
        dtype = _for_masks(step.dtype) if isinstance(step.dtype, dict) else None
        after = replace(mask, dtype=dtype or mask.dtype)
        return [] if after == mask else [ops.Cast(mask, after, lambda x: x.to(dtype))], after
    if name == "RandomApply":
        inner, after = lower_for_mask(
            [each for one in step.transforms for each in steps_of(one)], image, mask
        )
        if after == mask and (lowered or not inner):
            return [ops.Maybe(mask, mask, step.p, tuple(inner))] if lowered else [], mask
    if name in _MOVE:
        moved = []
        for op in lowered:
            moved.append(_moved(step, op, mask))
            mask = moved[-1].after
        return moved, mask
    raise Unsupported("a step has no batched form for masks")


def _moved(step: Any, op: Op, before: Form) -> Op:
    after = replace(before, shape=(before.shape[0], *op.after.shape[-2:]))
    match op:
        case ops.Maybe():
            return replace(op, before=before, after=after, ops=(_moved(step, op.ops[0], before),))
        case ops.Pad():
            return replace(op, before=before, after=after, fill=_fill(step, before))
        case edits.Warp():
            return _moved(step, op.affine, before)
        case ops.Affine():
            return replace(op, before=before, after=after, fill=_fill(step, before), bilinear=False)
        case ops.Resize() if op.filter.mode != "nearest-exact":  # which only some versions use on masks
            return replace(op, before=before, after=after, filter=_NEAREST)
        case ops.Flip() | ops.Crop():
            return replace(op, before=before, after=after)
    raise Unsupported("a step has no batched form for masks")


def _for_masks(options: dict[Any, Any]) -> Any:
    from torchvision.tv_tensors import Mask

    if Mask not in options and "others" not in options:
        raise Unsupported("a step has no option for masks")
    return options.get(Mask, options.get("others"))


def _fill(step: Any, mask: Form) -> tuple[float, ...]:
    given = _for_masks(step._fill) if hasattr(step, "_fill") else None
    fill = 0 if given is None else given
    if not isinstance(fill, Real) or not _holds(mask.dtype, float(fill)):
        raise Unsupported("a fill does not suit the mask")
    return (float(fill),) * mask.shape[0]


def _holds(dtype: torch.dtype, value: float) -> bool:
    return bool(torch.tensor(value, dtype=torch.float32, device="cpu").to(dtype).item() == value)
