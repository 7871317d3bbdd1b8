"""Rules for the transforms that change a sample's type."""

from dataclasses import replace
from typing import Any

import torch

from truestep.loader.sources.columns import Form, Kind
from truestep.loader.transforms import ops
from truestep.loader.transforms.rules.common import (
    COMPUTABLE,
    Lowered,
    Rule,
    by_type,
    need,
)
from truestep.loader.transforms.steps import is_v2


def _relabelled(form: Form, kind: Kind) -> Lowered:
    return [], replace(form, kind=kind)


def _to_tensor(step: Any, form: Form) -> Lowered:
    if form.kind in ("tensor", "image"):
        need(is_v2(step) or type(step).__name__ == "MaybeToTensor", form)
        return [], form
    need(len(form.shape) == 3, form)
    if form.dtype != torch.uint8:
        return _relabelled(form, "tensor")
    need(torch.get_default_dtype() == torch.float32, form)
    after = Form("tensor", form.shape, torch.float32)
    return [ops.ToFloat(form, after, "divide")], after


def _pil_to_tensor(step: Any, form: Form) -> Lowered:
    need(form.kind == "pil" or is_v2(step), form)
    return _relabelled(form, "tensor" if form.kind == "pil" else form.kind)


def _to_image(step: Any, form: Form) -> Lowered:
    need(len(form.shape) in (2, 3), form)
    return [], Form("image", form.chw, form.dtype)


def _to_pil_image(step: Any, form: Form) -> Lowered:
    need(form.kind != "pil" and len(form.shape) in (2, 3) and form.dtype in COMPUTABLE[:2], form)
    need(form.chw[0] in (1, 3) and step.mode in (None, "L" if form.chw[0] == 1 else "RGB"), form)
    after = Form("pil", form.chw, torch.uint8)
    return [] if form.dtype == torch.uint8 else [ops.ToBytes(form, after, 255.0)], after


def _to_dtype(step: Any, form: Form) -> Lowered:
    if form.kind == "pil":
        need(is_v2(step) and type(step).__name__ == "ToDtype", form)
        return [], form
    dtype, scale = by_type(step.dtype, form), getattr(step, "scale", True)
    if dtype in (None, form.dtype):
        return [], form
    after = replace(form, dtype=dtype)
    if (form.dtype, dtype) == (torch.uint8, torch.float32):
        return [
            ops.ToFloat(form, after, "none" if not scale else "multiply" if is_v2(step) else "divide")
        ], after
    if (form.dtype, dtype) == (torch.float32, torch.uint8) and scale:
        return [ops.ToBytes(form, after, 255.999)], after
    need(not isinstance(step.dtype, dict) or form.kind == "tensor", form)
    return [ops.Cast(form, after, step)], after


RULES: dict[str, Rule] = {
    "ConvertImageDtype": _to_dtype,
    "Identity": lambda step, form: ([], form),
    "PILToTensor": _pil_to_tensor,
    "ToDtype": _to_dtype,
    "ToImage": _to_image,
    "ToPILImage": _to_pil_image,
    "ToPureTensor": lambda step, form: _relabelled(form, "tensor" if form.kind == "image" else form.kind),
    "ToTensor": _to_tensor,
    "timm.MaybePILToTensor": _pil_to_tensor,
    "timm.MaybeToTensor": _to_tensor,
}
