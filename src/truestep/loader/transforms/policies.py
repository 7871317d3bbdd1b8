"""Read the policy of RandAugment, TrivialAugmentWide, AutoAugment, or a single random edit, from torchvision.

The magnitudes and the sub-policies are the transform's own. What is not modelled raises LookupError.
"""

from typing import Any

import numpy as np

from truestep.loader.sources.columns import Form
from truestep.loader.transforms import edits
from truestep.loader.transforms.edits import Edit, Policy, any_of, in_sequences
from truestep.loader.transforms.steps import is_v2

POLICIES = ("RandAugment", "TrivialAugmentWide", "AutoAugment")
_KINDS = {
    "Identity": edits.IDENTITY,
    "ShearX": edits.SHEAR_X,
    "ShearY": edits.SHEAR_Y,
    "TranslateX": edits.TRANSLATE_X,
    "TranslateY": edits.TRANSLATE_Y,
    "Rotate": edits.ROTATE,
    "Brightness": edits.BRIGHTNESS,
    "Color": edits.COLOR,
    "Contrast": edits.CONTRAST,
    "Sharpness": edits.SHARPNESS,
    "Posterize": edits.POSTERIZE,
    "Solarize": edits.SOLARIZE,
    "AutoContrast": edits.AUTOCONTRAST,
    "Equalize": edits.EQUALIZE,
    "Invert": edits.INVERT,
}
# Each one's edit, the attribute that holds its value, and the values that torchvision takes for all images.
SINGLE_EDITS = {
    "RandomAdjustSharpness": (edits.SHARPNESS, "sharpness_factor", (0, np.inf)),
    "RandomAutocontrast": (edits.AUTOCONTRAST, None, (0, 0)),
    "RandomEqualize": (edits.EQUALIZE, None, (0, 0)),
    "RandomInvert": (edits.INVERT, None, (0, 0)),
    "RandomPosterize": (edits.POSTERIZE, "bits", (0, 8)),
    "RandomSolarize": (edits.SOLARIZE, "threshold", (0, 255)),
}
_AUTOAUGMENT_BINS = 10


def policy_of(step: Any, form: Form) -> Policy:
    name = type(step).__name__
    if name in SINGLE_EDITS:
        kind, attribute, (least, most) = SINGLE_EDITS[name]
        value = getattr(step, attribute) if attribute else 0
        if not least <= value <= most:
            raise LookupError(value)
        return in_sequences([[Edit(kind, any_of([value]), step.p)]])
    if name == "AutoAugment":
        space = _space(step, form, _AUTOAUGMENT_BINS)
        return in_sequences(
            [
                [_edit(step, form, space, edit, level, p) for edit, p, level in sequence]
                for sequence in (step._policies if is_v2(step) else step.policies)
            ]
        )
    space = _space(step, form, step.num_magnitude_bins)
    level, turns = (step.magnitude, step.num_ops) if name == "RandAugment" else (None, 1)
    found = tuple(_edit(step, form, space, edit, level) for edit in space)
    return Policy(found, turns, lambda rng, count: rng.integers(len(found), size=(count, turns)))


def _space(step: Any, form: Form, bins: int) -> dict[str, tuple[Any, bool]]:
    """Each edit's magnitudes, and whether they take either sign."""
    size = form.shape[1:]
    if is_v2(step):
        return {
            name: (make(bins, *size), signed) for name, (make, signed) in step._AUGMENTATION_SPACE.items()
        }
    sized = type(step).__name__ != "TrivialAugmentWide"
    return dict(step._augmentation_space(bins, size) if sized else step._augmentation_space(bins))


def _edit(step: Any, form: Form, space: Any, name: str, level: int | None, p: float = 1.0) -> Edit:
    """At one level, or at any."""
    kind, (magnitudes, signed) = _KINDS[name], space[name]
    if magnitudes is None or magnitudes.ndim == 0:
        return Edit(kind, any_of([0.0]), p)
    values = np.array(magnitudes.tolist(), float)
    values = values if level is None else values[[level]]
    values = np.concatenate([values, -values]) if signed else values
    if kind in (edits.TRANSLATE_X, edits.TRANSLATE_Y):
        values = np.trunc(values)
    elif edits.BRIGHTNESS <= kind <= edits.SHARPNESS:
        values = 1 + values
    elif kind == edits.SOLARIZE and is_v2(step):
        values = (255 * values).astype(float if form.kind == "pil" else np.float32)
    return Edit(kind, any_of(values), p)
