"""Run a list of transform steps on many samples: together where they can be, one by one where not."""

import importlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from truestep.loader.sources.columns import Dense, Form, Unsupported, is_pil, snapshot, stack, unstack
from truestep.loader.transforms import ops
from truestep.loader.transforms.lowering import channels_first, check_options, lower
from truestep.loader.transforms.masks import lower_for_mask
from truestep.loader.transforms.ops import Numbers, Op
from truestep.loader.transforms.steps import stock_name
from truestep.loader.transforms.torch_path import TorchPath

if TYPE_CHECKING:
    from truestep.loader.kernels.program import Program

_MOST_CROPPED_AWAY = 1 << 15  # pixels: copying them takes about as long as one call of torchvision's


class Pipeline:
    """The longest run of leading steps that can be batched, for samples of one form."""

    def __init__(self, steps: Sequence[Any], form: Form) -> None:
        self._arrays = form.kind == "array"
        shape = self.view(torch.empty((1, *form.shape), device="meta")).shape[1:]
        self.before = self.after = replace(form, shape=tuple(shape))
        self.ops: list[Op] = []
        self.covers = 0
        self.stopped_by: str | None = None
        for step in steps:
            try:
                more, self.after = lower(step, self.after)
            except Unsupported as error:
                self.stopped_by = str(error)
                break
            self.ops += more
            self.covers += 1
        if not self.covers:
            self._arrays, self.before, self.after = False, form, form
        self._torch_paths: dict[tuple[int, torch.device], TorchPath] = {}

    def for_mask(self, steps: Sequence[Any], mask: Form) -> "Pipeline | None":
        """What the same steps do to the image's mask, given a generator in the same state."""
        flat = len(mask.shape) == 2
        found = Pipeline([], replace(mask, shape=mask.chw) if flat else mask)
        try:
            found.ops, after = lower_for_mask(steps, self.before, found.before)
        except Unsupported:
            return None
        found._arrays, found.covers = flat, len(steps)
        found.after = replace(after, shape=after.shape[1:]) if flat else after
        return found

    @property
    def random(self) -> bool:
        return any(op.random for op in self.ops)

    def view(self, data: torch.Tensor) -> torch.Tensor:
        """A column's data with its dimensions as `before` has them."""
        return channels_first(data) if self._arrays else data

    @cached_property
    def program(self) -> "Program | None":
        """CPU kernels for the leading operations, if they have any."""
        if not self.ops:
            return None
        program: Program | None = importlib.import_module("truestep.loader.kernels.program").build(self.ops)
        return program

    def finish(self, images: torch.Tensor, params: Numbers, done: int = 0) -> torch.Tensor:
        """Apply, with torch, the operations after the first `done`."""
        if done < len(self.ops):
            key = done, images.device
            if key not in self._torch_paths:
                self._torch_paths[key] = TorchPath(self.ops[done:], images.device)
            used = sum(op.width for op in self.ops[:done])
            images = self._torch_paths[key](images, np.ascontiguousarray(params[:, used:]))
        shape = (len(images), *self.after.shape)
        return (images if images.shape == shape else images.reshape(shape)).contiguous()

    def __call__(self, data: torch.Tensor, params: Numbers) -> torch.Tensor:
        """Transform every row of `data`, on the calling thread."""
        images = self.view(data)
        program = self.program if data.device.type == "cpu" else None
        if program is None:
            return self.finish(images, params)
        out = torch.empty((len(data), *program.after.shape), dtype=program.after.dtype, device="cpu")
        program.bind(images)(np.arange(len(data), dtype=np.int64), params, out, 0, len(data))
        return self.finish(out, params, program.covers)


class Chain:
    """Steps that are not all batched. What follows such a step is planned once its output has been seen."""

    def __init__(self, steps: Sequence[Any]) -> None:
        self._steps = steps
        self._batchable = [obstacle(step) is None for step in steps]
        self._pipelines: dict[tuple[int, Form], Pipeline] = {}

    def __call__(
        self, values: Dense | list[Any], rng: Callable[[], np.random.Generator]
    ) -> Dense | list[Any]:
        """`values` may be changed in place. `rng` is called only if something is to be drawn."""
        at = 0
        while at < len(self._steps):
            if (
                isinstance(values, list)
                and self._batchable[at]
                and not _keeps_little(self._steps[at], values)
            ):
                values = stack(values) or values
            if isinstance(values, Dense):
                pipeline = self._pipeline(at, values.form)
                if pipeline.covers:
                    count = len(values)
                    params = ops.draw(pipeline.ops, rng(), count) if pipeline.random else no_params(count)
                    values = Dense(pipeline(values.data, params), pipeline.after.kind)
                    at += pipeline.covers
                    continue
                values = unstack(values.data, values.kind)
            made = map(self._steps[at], values)
            at += 1
            # A step may write every sample to one buffer, which the next step would have read in between.
            values = list(map(snapshot, made) if at < len(self._steps) else made)
        return values

    def _pipeline(self, at: int, form: Form) -> Pipeline:
        if (at, form) not in self._pipelines:
            if len(self._pipelines) > 32:  # a step that gives ever new sizes
                self._pipelines.clear()
            self._pipelines[at, form] = Pipeline(self._steps[at:], form)
        return self._pipelines[at, form]


def _keeps_little(step: Any, images: list[Any]) -> bool:
    """Whether stacking the images would take longer than cropping each."""
    if stock_name(step) not in ("RandomCrop", "CenterCrop") or not images:
        return False
    shape = images[0].size if is_pil(images[0]) else getattr(images[0], "shape", ())[-2:]
    return math.prod(shape) - math.prod(step.size) > _MOST_CROPPED_AWAY


def no_params(count: int) -> Numbers:
    return np.empty((count, 0), np.float32)


def obstacle(step: Any) -> str | None:
    """Why the step runs on each sample whatever it is given, or None."""
    try:
        check_options(step)
    except Unsupported as error:
        return str(error)
    return None


def obstacles(steps: Sequence[Any], form: Form | None) -> list[str | None]:
    """For each step, why it runs on each sample, as far as that is known before any has run."""
    known: list[str | None] = []
    if form is not None and steps:
        pipeline = Pipeline(steps, form)
        known = [None] * pipeline.covers + ([pipeline.stopped_by] if pipeline.stopped_by else [])
    return known + [obstacle(step) for step in steps[len(known) :]]
