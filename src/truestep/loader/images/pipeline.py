"""Plan a transform for a column of images."""

import importlib
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import torch

from truestep.loader.images.columns import CHANNELS, ImageColumn
from truestep.loader.images.pil_steps import PilSteps, pil_steps
from truestep.loader.images.sizing import Sizing, sizing_of, unchanged
from truestep.loader.sources.columns import Form
from truestep.loader.transforms.chain import Pipeline, obstacles
from truestep.loader.transforms.steps import name_of

if TYPE_CHECKING:
    from truestep.loader.kernels.program import Program

_ANY_SIZE = 4096, 4096  # to plan for, where the size does not matter
_LARGE_BYTES = 1 << 20  # only a sizing resizes images above this without large tables and buffers


class ImagePipeline:
    """The steps in four groups, any of which may be empty.

    `prepare` is run by PIL, on threads. `sizing` brings the images to one size, and `batched` follows it.
    `rest` begins with a step that runs on each sample. Without a `sizing`, all steps are in `rest`.
    """

    def __init__(self, column: ImageColumn, steps: Sequence[Any]) -> None:
        self.column, self.steps = column, list(steps)
        self.prepare = PilSteps([])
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
        text = f"{self.column} -> {self.after}" if self.after else str(self.column)
        return f"{text}, with PIL for {', '.join(map(name_of, self.prepare.steps))}" if self.prepare else text

    def program(self, *, bytes_only: bool) -> "Program | None":
        """CPU kernels for the sizing and the batched steps, or those of them that give uint8."""
        if self.sizing is None or self.batched is None:
            return None
        operations = takewhile(lambda op: not bytes_only or op.after.dtype == torch.uint8, self.batched.ops)
        kernels = importlib.import_module("truestep.loader.kernels.program")
        program: Program | None = kernels.build([self.sizing.op, *operations])
        return program

    def _plan(self, mode: str, sizes: set[tuple[int, ...]]) -> None:
        """Takes the way that leaves the fewest steps to the loop's thread, and then the fewest to PIL."""
        ways = list(self._sizings(CHANNELS[mode], sizes.pop() if len(sizes) == 1 else None))
        if self.image_bytes > _LARGE_BYTES:
            ways.sort(key=lambda way: not way[1].covers)
        for start, sizing in ways:
            batched = Pipeline(self.steps[start + sizing.covers :], sizing.after)
            rest = self.steps[start + sizing.covers + batched.covers :]
            if len(rest) < len(self.rest):
                self.prepare, self.sizing = PilSteps(self.steps[:start]), sizing
                self.batched, self.rest = batched, rest

    def _sizings(self, channels: int, size: tuple[int, ...] | None) -> Iterator[tuple[int, Sizing]]:
        """Each number of steps that PIL could run, and a sizing that could follow them."""
        for start in range(pil_steps(self.steps) + 1):
            if start:
                step = self.steps[start - 1]
                channels, size = _channels_after(step, channels), _size_after(step, size)
            if sizing := sizing_of(self.steps[start:], Form("pil", (channels, *_ANY_SIZE), torch.uint8)):
                yield start, sizing
            if size:
                yield start, unchanged(Form("pil", (channels, *size), torch.uint8))


def _size_after(step: Any, size: tuple[int, ...] | None) -> tuple[int, ...] | None:
    """The height and width that all images are likely to have. Each is checked when it is read."""
    if hasattr(step, "size"):
        return tuple(step.size) if isinstance(step.size, Sequence) and len(step.size) == 2 else None
    return None if hasattr(step, "padding") or getattr(step, "expand", False) else size


def _channels_after(step: Any, channels: int) -> int:
    return 3 if type(step).__name__ == "RGB" else getattr(step, "num_output_channels", channels)
