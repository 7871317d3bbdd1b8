"""Read the policy of timm's RandAugment or AutoAugment. What is not modelled raises LookupError."""

import math
import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from truestep.loader.sources.columns import Form
from truestep.loader.sources.originals import is_original
from truestep.loader.transforms import edits
from truestep.loader.transforms.edits import Edit, Policy, in_sequences
from truestep.loader.transforms.ops import Numbers
from truestep.loader.transforms.steps import stock_name

# From a strength of 0 to 1, a sign, and the settings, to the number that timm hands its edit.
Scale = Callable[[Numbers, Numbers, dict[str, Any]], Numbers]

_FULL_LEVEL = 10.0
_FILTERS = {0: edits.NEAREST, 2: edits.BILINEAR, 3: edits.BICUBIC}  # by PIL's codes
_KINDS = {
    "auto_contrast": edits.AUTOCONTRAST,
    "brightness": edits.BRIGHTNESS,
    "color": edits.COLOR,
    "contrast": edits.CONTRAST,
    "equalize": edits.EQUALIZE,
    "invert": edits.INVERT,
    "posterize": edits.POSTERIZE,
    "rotate": edits.ROTATE,
    "sharpness": edits.SHARPNESS,
    "shear_x": edits.SHEAR_X,
    "shear_y": edits.SHEAR_Y,
    "solarize": edits.SOLARIZE,
    "solarize_add": edits.SOLARIZE_ADD,
    "translate_x_rel": edits.TRANSLATE_X,
    "translate_y_rel": edits.TRANSLATE_Y,
}
_SCALES: dict[str, Scale] = {
    "enhance": lambda x, sign, given: 0.1 + 1.8 * x,
    "enhance_increasing": lambda x, sign, given: np.maximum(0.1, 1 + 0.9 * x * sign),
    "posterize": lambda x, sign, given: np.floor(4 * x),
    "posterize_increasing": lambda x, sign, given: 4 - np.floor(4 * x),
    "posterize_original": lambda x, sign, given: 4 + np.floor(4 * x),
    "rotate": lambda x, sign, given: 30 * x * sign,
    "shear": lambda x, sign, given: 0.3 * x * sign,
    "solarize": lambda x, sign, given: np.minimum(256, np.floor(256 * x)),
    "solarize_add": lambda x, sign, given: np.minimum(128, np.floor(110 * x)),
    "solarize_increasing": lambda x, sign, given: np.maximum(0, 256 - np.floor(256 * x)),
    "translate_rel": lambda x, sign, given: given.get("translate_pct", 0.45) * x * sign,
}


def policy_of(step: Any, form: Form) -> tuple[Policy, Any]:
    """The policy, and the colour that its warps fill with."""
    if type(step).__name__ == "AutoAugment":
        every = [op for sequence in step.policy for op in sequence]
        policy = in_sequences([[_edit(op, form) for op in sequence] for sequence in step.policy])
    else:
        every, turns = step.ops, step.num_layers
        if step.choice_weights is not None:
            raise LookupError("weights")
        found = tuple(_edit(op, form) for op in every)
        policy = Policy(found, turns, lambda rng, count: rng.integers(len(found), size=(count, turns)))
    options = every[0].kwargs
    if any(op.kwargs != options for op in every) or set(options) != {"fillcolor", "resample"}:
        raise LookupError(options)
    if not isinstance(options["fillcolor"], tuple):  # PIL reads a number as packed channels
        raise LookupError(options)
    codes = options["resample"] if isinstance(options["resample"], list | tuple) else [options["resample"]]
    return replace(policy, filters=tuple(_FILTERS[code] for code in codes)), options["fillcolor"]


def _edit(op: Any, form: Form) -> Edit:
    if stock_name(op) != "timm.AugmentOp" or not is_original(op.aug_fn, "timm"):
        raise LookupError(op)
    kind = _KINDS[op.aug_fn.__name__]
    if op.level_fn is None:
        return Edit(kind, lambda rng, count: np.zeros(count), op.prob)
    scale = _SCALES[op.level_fn.__name__.removeprefix("_").removesuffix("_level_to_arg")]
    _check_scale(op, scale)
    unit = {edits.TRANSLATE_X: -form.shape[2], edits.TRANSLATE_Y: -form.shape[1]}.get(kind, 1)
    return Edit(kind, partial(_values, op, scale, unit), op.prob)


def _values(op: Any, scale: Scale, unit: int, rng: np.random.Generator, count: int) -> Numbers:
    if op.magnitude_std == math.inf:
        levels = rng.uniform(0, op.magnitude, count)
    else:
        levels = rng.normal(op.magnitude, max(0, op.magnitude_std), count)
    levels = levels.clip(0, op.magnitude_max or _FULL_LEVEL)
    return unit * scale(levels / _FULL_LEVEL, rng.integers(2, size=count) * 2 - 1, op.hparams)


def _check_scale(op: Any, scale: Scale) -> None:
    """timm has changed these formulas before, so they are compared with the version in use."""
    state = random.getstate()
    try:
        for level in np.linspace(0, op.magnitude_max or _FULL_LEVEL, 4).tolist():
            ours = scale(np.array(level / _FULL_LEVEL), np.array([-1, 1]), op.hparams)
            if np.abs(ours - op.level_fn(level, op.hparams)[0]).min() > 1e-9:
                raise LookupError(op)
    finally:
        random.setstate(state)
