"""The leading steps of a transform that bring images of any size to one, as parameters for `ops.Fit`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from random import Random
from typing import Any, Literal

from truestep.loader.sources.columns import Form, Unsupported
from truestep.loader.transforms import lowering, ops
from truestep.loader.transforms.resampling import MODES, Filter
from truestep.loader.transforms.rules import geometry
from truestep.loader.transforms.steps import stock_name


class Misfit(Exception):
    """An image has a size or mode that the batched steps were not made for."""


class Axis:
    """Where the rows or columns of the result come from. `kernels.fit` explains the six numbers."""

    def __init__(self, length: int) -> None:
        self.origin, self.step, self.length = 0, 1, length
        self.resized, self.start, self.direction = length, 0, 1

    def numbers(self) -> tuple[int, ...]:
        return self.origin, self.step, self.length, self.resized, self.start, self.direction

    def flip(self) -> None:
        self.start, self.direction = self.resized - 1 - self.start, -self.direction

    def resize(self, offset: int, length: int, resized: int) -> None:
        """Resize a part of the image, which so far may only have been flipped."""
        self.origin, self.step, self.length = self.start + self.direction * offset, self.direction, length
        self.resized, self.start, self.direction = resized, 0, 1

    def crop(self, offset: int) -> None:
        self.start += self.direction * offset

    def reduce(self, factor: int) -> None:
        """Take the same part of the image once that has been made `factor` times smaller."""
        low = self.origin if self.step > 0 else self.origin - self.length + 1
        low, high = low // factor, -(-(low + self.length) // factor)
        self.origin, self.length = low if self.step > 0 else high - 1, high - low

    def reach(self, outputs: int, radius: int) -> int:
        """A bound on the source's rows that the first `outputs` rows are made from."""
        if self.step < 0:
            return self.origin + 1
        scale, last = self.length / self.resized, max(self.start, self.start + self.direction * outputs, 0)
        return self.origin + min(self.length, math.ceil((last + 1) * scale + radius * max(scale, 1)) + 1)


@dataclass
class Placement:
    """Where in one image its result, which is `height` rows high, comes from."""

    rows: Axis
    columns: Axis
    radius: int  # of the filter
    height: int
    image_width: int

    @property
    def reduction(self) -> int:
        """The greatest power of two that the image can be reduced by, with nothing then to be enlarged."""
        spare = min(axis.length // axis.resized for axis in (self.rows, self.columns))
        return 1 << max(spare.bit_length() - 1, 0)

    @property
    def reach(self) -> int:
        return self.rows.reach(self.height, self.radius)

    def reduce(self, factor: int) -> None:
        if factor > 1:
            self.rows.reduce(factor)
            self.columns.reduce(factor)
            self.image_width = -(-self.image_width // factor)

    def numbers(self) -> tuple[int, ...]:
        return self.image_width, self.radius, *self.rows.numbers(), *self.columns.numbers()


Move = Callable[[Axis, Axis, Random], None]


@dataclass(frozen=True)
class Sizing:
    """What the first `covers` steps do: flips, at most one resize, and whatever then fixes the size."""

    covers: int
    after: Form
    moves: tuple[Move, ...]
    filters: tuple[Filter, ...] = (Filter("nearest", True, "pil"),)  # each image has one of these

    @property
    def random(self) -> bool:
        return any(getattr(move, "func", None) in (_flip, _random_box, _random_crop) for move in self.moves)

    @cached_property
    def op(self) -> ops.Fit:
        arithmetic: Literal["pil", "uint8"] = "pil" if self.filters[0].arithmetic == "pil" else "uint8"
        return ops.Fit(self.after, self.after, arithmetic)

    def place(self, height: int, width: int, random: Random) -> Placement:
        rows, columns = Axis(height), Axis(width)
        for move in self.moves:
            move(rows, columns, random)
        radius = MODES.index(random.choice(self.filters).mode)
        return Placement(rows, columns, radius, self.after.shape[1], width)


def unchanged(form: Form) -> Sizing:
    """For images that all seem to have this form already."""
    return Sizing(0, form, (partial(_expect, form.shape[1:]),))


def sizing_of(steps: Sequence[Any], form: Form) -> Sizing | None:
    """None unless the leading steps give every image one size. `form` is that of any one image."""
    sizing, resized = Sizing(0, form, ()), False
    for step in steps:
        try:
            lowered, after = lowering.lower(step, sizing.after)
            name, moves, final = stock_name(step), [], False
            if name in ("Resize", "RandomResizedCrop", "timm.RandomResizedCropAndInterpolation"):
                if resized:
                    return None
                move, filters, final = _resizing(step, lowered, sizing.after)
                sizing, moves, resized = replace(sizing, filters=filters), [move], True
            elif name in ("RandomHorizontalFlip", "RandomVerticalFlip"):
                moves = [partial(_flip, "Horizontal" in name, step.p)]
            elif name == "CenterCrop":
                moves, final = [partial(_center_crop, after.shape[1:])], True
            elif name == "RandomCrop" and geometry.pads_only_with_zeros(step, after):
                moves, final = [partial(_random_crop, step)], True
            elif name not in ("ToImage", "PILToTensor", "ToPureTensor", "Identity", "ToDtype") or lowered:
                return None
        except Unsupported:
            return None
        sizing = Sizing(sizing.covers + 1, after, (*sizing.moves, *moves), sizing.filters)
        if final:
            return sizing
    return None


def _resizing(step: Any, lowered: list[ops.Op], form: Form) -> tuple[Move, tuple[Filter, ...], bool]:
    """A resize's move, its filters, and whether it gives every image the same size."""
    if lowered and isinstance(lowered[0], ops.OneOf):  # they differ only in their filters
        lowered = [option.ops[0] for option in lowered[0].options]
    if boxes := [op for op in lowered if isinstance(op, ops.Resize) and op.scale]:
        move, filters, final = partial(_random_box, boxes[0]), tuple(op.filter for op in boxes), True
    else:
        move, filters = partial(_resize, step), (geometry.filter_of(step, form),)
        final = isinstance(step.size, Sequence) and len(step.size) == 2
    for kernel in filters:
        smooth = kernel.arithmetic == "uint8" and kernel.antialias and kernel.mode in MODES[1:]
        if not smooth and not (kernel.arithmetic == "pil" and kernel.mode in MODES):
            raise Unsupported
    return move, filters, final


def _expect(size: tuple[int, ...], rows: Axis, columns: Axis, random: Random) -> None:
    if (rows.length, columns.length) != size:
        raise Misfit


def _flip(horizontal: bool, p: float, rows: Axis, columns: Axis, random: Random) -> None:
    if random.random() < p:
        (columns if horizontal else rows).flip()


def _resize(step: Any, rows: Axis, columns: Axis, random: Random) -> None:
    for axis, size in zip(
        (rows, columns), geometry.resized_size(step, rows.length, columns.length), strict=True
    ):
        if size < 1:
            raise Misfit
        axis.resize(0, axis.length, size)


def _random_box(op: ops.Resize, rows: Axis, columns: Axis, random: Random) -> None:
    assert op.scale
    height, width = rows.length, columns.length
    for _ in range(ops.ATTEMPTS):
        area = height * width * random.uniform(*op.scale)
        ratio = math.exp(random.uniform(math.log(op.ratio[0]), math.log(op.ratio[1])))
        tall, wide = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < tall <= height and 0 < wide <= width:
            top, left = random.randint(0, height - tall), random.randint(0, width - wide)
            break
    else:
        top, left, tall, wide = op.central_box(height, width)
    rows.resize(top, tall, op.after.shape[1])
    columns.resize(left, wide, op.after.shape[2])


def _center_crop(size: tuple[int, ...], rows: Axis, columns: Axis, random: Random) -> None:
    for axis, wanted in zip((rows, columns), size, strict=True):
        spare = axis.resized - wanted
        axis.crop(round(spare / 2) if spare >= 0 else -(-spare // 2))


def _random_crop(step: Any, rows: Axis, columns: Axis, random: Random) -> None:
    paddings = geometry.crop_paddings(step, rows.resized, columns.resized)
    left, top, right, bottom = map(sum, zip(*paddings, strict=True))
    for axis, wanted, before, after in (
        (rows, step.size[0], top, bottom),
        (columns, step.size[1], left, right),
    ):
        spare = before + axis.resized + after - wanted
        if spare < 0:
            raise Misfit
        axis.crop(random.randint(0, spare) - before)
