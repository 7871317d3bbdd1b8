"""Operations on a batch of images: what each does, and how its random parameters are drawn.

Drawing is apart from applying. An operation draws `width` numbers for each sample, on the host;
`torch_path` and `kernels` apply the same numbers.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np
import numpy.typing as npt

from truestep.loader.sources.columns import Form
from truestep.loader.transforms.resampling import Filter

Numbers = npt.NDArray[Any]
Range = tuple[float, float]
Style = Literal["v1", "v2", "pil"]  # whose formulas to follow: they round differently

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
SKIP = -1
_NEGLIGIBLE = 1e-12  # weights below this are slow to multiply by, and add nothing
ATTEMPTS = 10  # at a random box that fits, as in torchvision


@dataclass(frozen=True)
class Op:
    before: Form
    after: Form

    @property
    def width(self) -> int:
        return 0

    @property
    def random(self) -> bool:
        return self.width > 0

    def sample(self, rng: np.random.Generator, count: int) -> Numbers:
        """A row of parameters for each of `count` samples, in torchvision's terms."""
        return np.empty((count, 0))

    def encode(self, sampled: Numbers) -> Numbers:
        """Those rows as the `width` numbers that applying needs."""
        return sampled


_Op = TypeVar("_Op", bound=Op)


def draw(ops: Sequence[Op], rng: np.random.Generator, count: int) -> Numbers:
    """The parameters of all these operations, side by side."""
    params = np.empty((count, sum(op.width for op in ops)), np.float32)
    for op, start in with_offsets(ops):
        if op.width:
            params[:, start : start + op.width] = op.encode(op.sample(rng, count))
    return params


def with_offsets(ops: Sequence[_Op], start: int = 0) -> Iterator[tuple[_Op, int]]:
    for op in ops:
        yield op, start
        start += op.width


@dataclass(frozen=True)
class Maybe(Op):
    """Applies `ops` to a sample with probability `p`. Parameters: 1 or 0, then those of `ops`."""

    p: float
    ops: tuple[Op, ...]

    @property
    def width(self) -> int:
        return 1 + sum(op.width for op in self.ops)

    def sample(self, rng: np.random.Generator, count: int) -> Numbers:
        return np.column_stack([rng.random(count) < self.p, draw(self.ops, rng, count)])


@dataclass(frozen=True)
class OneOf(Op):
    """Applies one of `options` to each sample. Their `p`s add up to 1, and their parameters are its own."""

    options: tuple[Maybe, ...]

    @property
    def width(self) -> int:
        return sum(option.width for option in self.options)

    def sample(self, rng: np.random.Generator, count: int) -> Numbers:
        params = draw(self.options, rng, count)
        chosen = rng.choice(len(self.options), count, p=[option.p for option in self.options])
        for at, (_, start) in enumerate(with_offsets(self.options)):
            params[:, start] = chosen == at
        return params


@dataclass(frozen=True)
class Idle(Op):
    """Draws as `twin` does, and changes nothing."""

    twin: Op

    @property
    def width(self) -> int:
        return self.twin.width

    def sample(self, rng: np.random.Generator, count: int) -> Numbers:
        return self.twin.encode(self.twin.sample(rng, count))


@dataclass(frozen=True)
class Flip(Op):
    horizontal: bool


@dataclass(frozen=True)
class Pad(Op):
    left: int
    top: int
    mode: Literal["constant", "edge", "reflect", "symmetric"]
    fill: tuple[float, ...]

    def sources(self) -> tuple[Numbers, Numbers]:
        """The input row of each output row, and likewise for columns. Not for constant padding."""
        rows, columns = (
            np.pad(np.arange(old, dtype=np.int64), (lead, new - old - lead), self.mode)
            for old, new, lead in zip(
                self.before.shape[-2:], self.after.shape[-2:], (self.top, self.left), strict=True
            )
        )
        return rows, columns


@dataclass(frozen=True)
class Crop(Op):
    """Cuts at `corner`, or at a random one. Parameters, if random: top, left."""

    corner: tuple[int, int] | None

    @property
    def width(self) -> int:
        return 0 if self.corner else 2

    def sample(self, rng: np.random.Generator, count: int) -> Numbers:
        spare = np.subtract(self.before.shape[-2:], self.after.shape[-2:])
        corners: Numbers = np.floor(rng.random((count, 2)) * (spare + 1))
        return corners


@dataclass(frozen=True)
class Resize(Op):
    """Resizes the image, or a random box of it. Parameters, if random: top, left, height, width."""

    filter: Filter
    scale: Range | None = None
    ratio: Range = (1.0, 1.0)

    @property
    def width(self) -> int:
        return 4 if self.scale else 0

    def sample(self, rng: np.random.Generator, count: int) -> Numbers:
        assert self.scale
        _, height, width = self.before.chw
        wide, tall = _box_sides(rng, count, height * width, self.scale, self.ratio)
        fits = (wide > 0) & (wide <= width) & (tall > 0) & (tall <= height)
        boxes, found = _place_first_fit(rng, tall, wide, fits, height, width)
        boxes[~found] = self.central_box(height, width)
        return boxes

    def central_box(self, height: int, width: int) -> tuple[int, int, int, int]:
        """Where no attempt fits, the box is the largest central one with an allowed ratio."""
        tall = max(1, min(height, round(width / min(self.ratio))))
        wide = max(1, min(width, round(height * max(self.ratio))))
        return (height - tall) // 2, (width - wide) // 2, tall, wide


@dataclass(frozen=True)
class Fit(Op):
    """Makes an image of any size, with packed uint8 channels, into `after`. It comes first, on the CPU.

    The parameters depend on the image's size, so `images.sizing` draws them.
    """

    arithmetic: Literal["pil", "uint8"]

    @property
    def width(self) -> int:
        return 14


@dataclass(frozen=True)
class Affine(Op):
    """Sampled: angle, shift x and y, scale, shear x and y. Encoded: the output-to-input matrix."""

    bilinear: bool
    fill: tuple[float, ...] | None
    center: tuple[float, float]  # from the middle of the image
    degrees: Range  # clockwise
    translate: tuple[float, float] = (0.0, 0.0)
    scale: Range = (1.0, 1.0)
    shear_x: Range = (0.0, 0.0)
    shear_y: Range = (0.0, 0.0)

    @property
    def width(self) -> int:
        return 6

    def sample(self, rng: np.random.Generator, count: int) -> Numbers:
        _, height, width = self.before.chw
        dx, dy = self.translate[0] * width, self.translate[1] * height
        ranges = self.degrees, (-dx, dx), (-dy, dy), self.scale, self.shear_x, self.shear_y
        sampled = np.column_stack([_uniform(rng, bounds, count) for bounds in ranges])
        sampled[:, 1:3] = np.rint(sampled[:, 1:3])
        return sampled

    def encode(self, sampled: Numbers) -> Numbers:
        # In grid_sample's units, where the image spans -1 to 1.
        _, height, width = self.before.chw
        halves = np.array([[width / 2], [height / 2]], np.float32)
        encoded: Numbers = self.matrix(sampled).astype(np.float32) / halves
        return encoded.reshape(-1, 6)

    def matrix(self, sampled: Numbers) -> Numbers:
        """In pixels from the middle of the image."""
        angle, shear_x, shear_y = np.radians(sampled[:, [0, 4, 5]]).T
        shift, scale = sampled[:, 1:3], sampled[:, 3]
        # The forward map is a rotation after two shears, so its determinant is 1 before scaling.
        a, c = np.cos(angle - shear_y) / np.cos(shear_y), np.sin(angle - shear_y) / np.cos(shear_y)
        b, d = -a * np.tan(shear_x) - np.sin(angle), -c * np.tan(shear_x) + np.cos(angle)
        inverse = (np.column_stack([d, -b, -c, a]) / scale[:, None]).reshape(-1, 2, 2)
        offset = self.center - (inverse * (shift + self.center)[:, None]).sum(2)
        return np.concatenate([inverse, offset[..., None]], axis=2)


@dataclass(frozen=True)
class Jitter(Op):
    """Sampled: the order of the four adjustments, then their factors.

    Encoded: (adjustment, factor) for each turn. Hue has the middle turn in every row, and the others
    fall before or after it, so that a batch goes to HSV and back only once.
    """

    ranges: tuple[Range | None, Range | None, Range | None, Range | None]
    style: Style

    @property
    def blends(self) -> int:
        return sum(bounds is not None for bounds in self.ranges[:HUE])

    @property
    def width(self) -> int:
        return 2 * (2 * self.blends + 1 if self.ranges[HUE] else self.blends)

    def sample(self, rng: np.random.Generator, count: int) -> Numbers:
        factors = [_uniform(rng, bounds or (1.0, 1.0), count) for bounds in self.ranges]
        return np.column_stack([rng.random((count, 4)).argsort(1), *factors])

    def encode(self, sampled: Numbers) -> Numbers:
        count = len(sampled)
        order = sampled[:, :4].astype(np.int64)
        order = order[np.array([bounds is not None for bounds in self.ranges])[order]].reshape(count, -1)
        turn = np.broadcast_to(np.arange(order.shape[1]), order.shape)
        if self.ranges[HUE]:
            turn = turn + self.blends - (order == HUE).argmax(1)[:, None]
        turns = np.tile([float(SKIP), 1.0], (count, self.width // 2, 1))
        factors = np.take_along_axis(sampled[:, 4:], order, 1)
        turns[np.arange(count)[:, None], turn] = np.stack([order, factors], axis=2)
        return turns.reshape(count, -1)


@dataclass(frozen=True)
class Blur(Op):
    """Sampled: the Gaussian's sigma. Encoded: the weights across, then those down."""

    taps: tuple[int, int]  # across and down
    sigma: Range

    @property
    def width(self) -> int:
        return sum(self.taps)

    def sample(self, rng: np.random.Generator, count: int) -> Numbers:
        return _uniform(rng, self.sigma, (count, 1))

    def encode(self, sampled: Numbers) -> Numbers:
        curves = [np.exp(-0.5 * ((np.arange(taps) - taps // 2) / sampled) ** 2) for taps in self.taps]
        weights = np.hstack([curve / curve.sum(1, keepdims=True) for curve in curves])
        return np.where(weights < _NEGLIGIBLE, 0, weights)


@dataclass(frozen=True)
class Gray(Op):
    """Luminance, in as many channels as `after` has."""

    style: Style


@dataclass(frozen=True)
class Erase(Op):
    """Parameters: top, left, height, width, and two seeds for the noise that a `value` of None means."""

    p: float
    scale: Range
    ratio: Range
    value: tuple[float, ...] | None

    @property
    def width(self) -> int:
        return 6

    def sample(self, rng: np.random.Generator, count: int) -> Numbers:
        _, height, width = self.before.chw
        tall, wide = _box_sides(rng, count, height * width, self.scale, self.ratio)
        boxes, found = _place_first_fit(rng, tall, wide, (tall < height) & (wide < width), height, width)
        boxes[~found | (rng.random(count) >= self.p)] = 0
        return np.column_stack([boxes, rng.integers(1 << 24, size=(count, 2))])


@dataclass(frozen=True)
class ToFloat(Op):
    """uint8 to float32. v1 divides by 255 and v2 multiplies by its inverse, which differ in the last bit."""

    scaling: Literal["none", "divide", "multiply"]


@dataclass(frozen=True)
class ToBytes(Op):
    """float32 to uint8: multiplies by `factor` and drops the fraction."""

    factor: float


@dataclass(frozen=True)
class Normalize(Op):
    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True)
class Cast(Op):
    """Any other change of dtype. It treats each value alone, so the transform itself is given the batch."""

    transform: Any


def _uniform(rng: np.random.Generator, bounds: Range, size: int | tuple[int, int]) -> Numbers:
    # torchvision draws float32 values.
    low, high = bounds
    return (low + (high - low) * rng.random(size)).astype(np.float32).astype(np.float64)


def _box_sides(
    rng: np.random.Generator, count: int, area: int, scale: Range, ratio: Range
) -> tuple[Numbers, Numbers]:
    """The sides of each attempted box; the first over the second is the ratio."""
    size = (count, ATTEMPTS)
    areas = area * _uniform(rng, scale, size)
    ratios = np.exp(_uniform(rng, (math.log(ratio[0]), math.log(ratio[1])), size))
    return np.rint(np.sqrt(areas * ratios)), np.rint(np.sqrt(areas / ratios))


def _place_first_fit(
    rng: np.random.Generator, tall: Numbers, wide: Numbers, fits: Numbers, height: int, width: int
) -> tuple[Numbers, Numbers]:
    """Each sample's first attempt that fits, at a random place; and whether it had one."""
    first = np.arange(len(fits)), fits.argmax(1)
    sides = np.column_stack([tall[first], wide[first]])
    corners = np.floor(rng.random(sides.shape) * (np.array([height, width]) - sides + 1))
    return np.column_stack([corners, sides]), fits[first]
