"""Apply `transform=` to a sample whose masks, boxes or key points must move with its image."""

import sys
from typing import Any

from truestep.loader.sources.layout import Layout
from truestep.loader.transforms.steps import is_v2, name_of, stock_name

_ANNOTATIONS = ("Mask", "BoundingBoxes", "KeyPoints")
_MOVES_PIXELS = ("Flip", "Crop", "Pad", "Resize", "Rotation", "Affine", "Perspective", "Elastic", "Augment")


def is_annotation(value: Any) -> bool:
    module = sys.modules.get("torchvision.tv_tensors")
    return module is not None and isinstance(value, tuple(getattr(module, name, ()) for name in _ANNOTATIONS))


def is_annotated(sample: Any) -> bool:
    """Whether a field after the first is one of torchvision's masks, boxes or key points."""
    return any(map(is_annotation, list(Layout.of(sample).fields(sample))[1:]))


def transform_together(steps: list[Any], sample: Any) -> Any:
    """v2 steps are given the image with its annotations, and other steps the image alone."""
    layout = Layout.of(sample)
    fields = list(layout.fields(sample))
    places = [0, *(at for at, value in enumerate(fields) if at and is_annotation(value))]
    for step in steps:
        if is_v2(step) or any(
            cls.__module__.startswith("torchvision.transforms.v2.") for cls in type(step).__mro__
        ):
            if stock_name(step) == "SanitizeBoundingBoxes":  # it drops labels along with boxes
                fields = list(layout.fields(step(layout.sample(fields))))
                continue
            for at, value in zip(places, step([fields[at] for at in places]), strict=True):
                fields[at] = value
        elif any(word in (stock_name(step) or "") for word in _MOVES_PIXELS):
            raise TypeError(
                f"{name_of(step)} would move the image and leave its mask or boxes behind: "
                "take it from torchvision.transforms.v2"
            )
        else:
            fields[0] = step(fields[0])
    return layout.sample(fields)
