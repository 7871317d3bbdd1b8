"""Take a user's transform apart into steps, and tell which are torchvision's own."""

from typing import Any

import torch

from truestep.loader.sources.originals import is_original

_CONTAINER = "Compose"
_LIBRARIES = {"torchvision.transforms.": "", "timm.data.": "timm."}
# truestep watches calls of modules as it checks an edit's results, and must then see the same fast path.
_AUTHORS = ("torch", "torchvision", "timm", "truestep")
_METHODS = "__call__", "forward", "get_params", "make_params", "_get_params", "transform", "_transform"


def steps_of(transform: Any) -> list[Any]:
    """The callables that the transform runs one after another."""
    if transform is None:
        return []
    if stock_name(transform) == _CONTAINER:
        return [step for inner in transform.transforms for step in steps_of(inner)]
    if type(transform) is torch.nn.Sequential and not _customised(transform):
        return [step for inner in transform for step in steps_of(inner)]
    return [transform]


def stock_name(step: Any) -> str | None:
    """The step's class name, if it is exactly one of torchvision's or timm's: a subclass could do anything.

    timm's names begin with "timm.".
    """
    cls = type(step)
    library = next((name for name in _LIBRARIES if cls.__module__.startswith(name)), None)
    if library is None or _customised(step) or _patched(cls):
        return None
    return _LIBRARIES[library] + cls.__name__


def is_v2(step: Any) -> bool:
    return type(step).__module__.startswith("torchvision.transforms.v2.")


def name_of(step: Any) -> str:
    return str(getattr(step, "__name__", type(step).__name__))


def fingerprint(transform: Any) -> Any:
    """Compares unequal once the transform has been replaced, or a torchvision step of it has been edited."""
    steps = steps_of(transform) if callable(transform) else []
    return [(step, repr(step) if stock_name(step) else None) for step in steps]


def apply_steps(steps: list[Any], value: Any) -> Any:
    for step in steps:
        value = step(value)
    return value


def _patched(cls: type) -> bool:
    methods = (getattr(cls, name) for name in _METHODS if any(name in vars(base) for base in cls.__mro__))
    return not all(any(is_original(method, author) for author in _AUTHORS) for method in methods)


def _customised(step: Any) -> bool:
    """Whether the instance has hooks, or methods of its own."""
    attributes = getattr(step, "__dict__", {})
    if attributes.get("_forward_hooks") or attributes.get("_forward_pre_hooks"):
        return True
    return any(callable(getattr(type(step), name, None)) for name in attributes)
