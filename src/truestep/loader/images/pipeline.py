"""Plan a transform for a column of images."""

import importlib
from collections.abc import Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import torch

from truestep.loader.images.columns import CHANNELS, ImageColumn, fixed_steps
from truestep.loader.images.sizing import Sizing, sizing_of, unchanged
from truestep.loader.sources.columns import Form
from truestep.loader.transforms.chain import Pipeline, obstacles

if TYPE_CHECKING:
    from truestep.loader.kernels.program import Program

_ANY_SIZE = 4096, 4096  # to plan for, where the size does not matter


class ImagePipeline:
    """The steps in four groups, any of which may be empty.

    `prepare` is run by PIL, on threads. `sizing` brings the images to one size, and `batched` follows it.
    `rest` begins with a step that runs on each sample. Without a `sizing`, all steps are in `rest`.
    """

    def __init__(self, column: ImageColumn, steps: Sequence[Any]) -> None:
        self.column, self.steps = column, list(steps)
        self.prepare: list[Any] = []
        self.sizing: Sizing | None = None
        self.batched: Pipeline | None = None
        self.rest = self.steps
        probes = column.probe()
        self.image_bytes = max([1, *(4 * height * width for _, height, width in probes)])  # as PIL holds it
        self.sample_bytes = self.image_bytes
        modes = {mode for mode, _, _ in probes}
        if len(modes) == 1 and modes <= set(CHANNELS):
            self._plan(modes.pop(), {probe[1:] for probe in probes})
        self.obstacles: list[str | None]
        if self.batched is None:
            found = obstacles(self.steps, None)
            why = "is given images of different sizes, or that are not grey or RGB"
            self.obstacles = [found[0] or why, *found[1:]] if found else []
        else:
            self.sample_bytes = max(self.batched.before.nbytes, self.batched.after.nbytes)
            self.obstacles = [None] * (len(self.steps) - len(self.rest))
            self.obstacles += obstacles(self.rest, self.batched.after)
        self.after = self.batched.after if self.batched and not self.rest else None

    def __str__(self) -> str:
        return f"{self.column} -> {self.after}" if self.after else str(self.column)

    def program(self, *, bytes_only: bool) -> "Program | None":
        """CPU kernels for the sizing and the batched steps, or those of them that give uint8."""
        if self.sizing is None or self.batched is None:
            return None
        operations = takewhile(lambda op: not bytes_only or op.after.dtype == torch.uint8, self.batched.ops)
        kernels = importlib.import_module("truestep.loader.kernels.program")
        program: Program | None = kernels.build([self.sizing.op, *operations])
        return program

    def _plan(self, mode: str, sizes: set[tuple[int, int]]) -> None:
        start, sizing, channels = 0, None, CHANNELS[mode]
        for start in range(fixed_steps(self.steps) + 1):
            channels = _channels_after(self.steps[start - 1], channels) if start else channels
            if sizing := sizing_of(self.steps[start:], Form("pil", (channels, *_ANY_SIZE), torch.uint8)):
                break
        if sizing is None and len(sizes) == 1:
            start, sizing = 0, unchanged(Form("pil", (CHANNELS[mode], *sizes.pop()), torch.uint8))
        if sizing is None:
            return
        batched = Pipeline(self.steps[start + sizing.covers :], sizing.after)
        if sizing.covers or batched.covers:
            self.prepare, self.sizing, self.batched = self.steps[:start], sizing, batched
            self.rest = self.steps[start + sizing.covers + batched.covers :]


def _channels_after(step: Any, channels: int) -> int:
    return 3 if type(step).__name__ == "RGB" else getattr(step, "num_output_channels", channels)
