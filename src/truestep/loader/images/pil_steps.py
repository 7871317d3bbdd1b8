"""The torchvision steps that make a PIL image of a PIL image, and so can run on the threads that decode."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from truestep.loader.transforms import policies
from truestep.loader.transforms.steps import apply_steps, steps_of, stock_name

_FIXED = {"CenterCrop", "Grayscale", "Pad", "RGB", "Resize"}
# These draw only from torch. v1's RandomChoice and timm use Python's generator, which all threads share.
_RANDOM = {"ColorJitter", "RandomAffine", "RandomCrop", "RandomGrayscale", "RandomHorizontalFlip"}
_RANDOM |= {"RandomPerspective", "RandomResizedCrop", "RandomRotation", "RandomVerticalFlip"}
_RANDOM |= {*policies.POLICIES, *policies.SINGLE_EDITS}
_FACTORIES = {torch.empty, torch.rand, torch.randint, torch.randperm}
_DRAWS = {torch.rand, torch.randint, torch.randperm, torch.Tensor.uniform_}


def fixed_steps(steps: Sequence[Any]) -> int:
    """How many leading steps are such, and draw nothing."""
    return len(list(takewhile(lambda step: stock_name(step) in _FIXED, steps)))


def pil_steps(steps: Sequence[Any]) -> int:
    """How many leading steps are such."""
    return len(list(takewhile(_is_pil_step, steps)))


def _is_pil_step(step: Any) -> bool:
    name = stock_name(step)
    if name == "RandomApply":
        return all(_is_pil_step(each) for inner in step.transforms for each in steps_of(inner))
    return name in _FIXED or name in _RANDOM


class PilSteps:
    def __init__(self, steps: Sequence[Any]) -> None:
        self.steps = list(steps)
        self.random = fixed_steps(steps) < len(steps)

    def __len__(self) -> int:
        return len(self.steps)

    def __call__(self, image: Any, seed: int) -> Any:
        """The result depends on the seed, and not on what other threads draw meanwhile."""
        if not self.random:
            return apply_steps(self.steps, image)
        with _OwnGenerator(seed):
            return apply_steps(self.steps, image)


class _OwnGenerator(TorchFunctionMode):
    """Gives this thread's draws a generator of their own."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator("cpu").manual_seed(seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in _FACTORIES:
            kwargs["device"] = "cpu"
        if func in _DRAWS:
            kwargs["generator"] = self._generator
        return func(*args, **kwargs)
