"""The edits that RandAugment and its relatives choose among, and the operation that applies a few in turn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from truestep.loader.transforms.ops import Affine, Numbers, Op

# What each one's value is: a slope, pixels or degrees; a factor; bits kept, a threshold, levels added.
IDENTITY, SHEAR_X, SHEAR_Y, TRANSLATE_X, TRANSLATE_Y, ROTATE = range(6)
BRIGHTNESS, COLOR, CONTRAST, SHARPNESS = range(6, 10)
POSTERIZE, SOLARIZE, SOLARIZE_ADD, AUTOCONTRAST, EQUALIZE, INVERT = range(10, 16)
NEAREST, BILINEAR, BICUBIC = range(3)

# A turn's parameters. The first three are 1 or 0: whether it changes values, warps by nearest pixels, or
# warps by interpolation. The matrix gives the input's x, then y, as: per column, per row, whole, fraction.
ON_VALUES, ON_NEAREST, ON_SMOOTH, KIND, VALUE, RADIUS, MATRIX = range(7)
TURN = MATRIX + 8
FIXED_ONE = 1 << 16  # PIL finds nearest pixels in fixed point
LARGEST_SIDE = 4096  # so that those sums stay within 32 bits

Draw = Callable[[np.random.Generator, int], Numbers]


@dataclass(frozen=True)
class Edit:
    kind: int
    values: Draw
    p: float = 1.0


@dataclass(frozen=True)
class Policy:
    """`choose` gives each sample `turns` places in `edits`. A warp samples with one of `filters`."""

    edits: tuple[Edit, ...]
    turns: int
    choose: Draw
    filters: tuple[int, ...] = (NEAREST,)

    def has(self, *kinds: int) -> bool:
        return any(edit.kind in kinds for edit in self.edits)

    @property
    def warps(self) -> bool:
        return self.has(*range(SHEAR_X, ROTATE + 1))


def in_sequences(sequences: Sequence[Sequence[Edit]]) -> Policy:
    """A policy that applies one of these sequences, which have one length."""
    found = tuple(edit for sequence in sequences for edit in sequence)
    (turns,) = {len(sequence) for sequence in sequences}
    return Policy(found, turns, any_of(np.arange(len(found)).reshape(-1, turns)))


def any_of(values: Any) -> Draw:
    return partial(_pick, np.asarray(values))


def _pick(values: Numbers, rng: np.random.Generator, count: int) -> Numbers:
    picked: Numbers = values[rng.integers(len(values), size=count)]
    return picked


@dataclass(frozen=True)
class Augment(Op):
    """On uint8, by PIL's formulas. Sampled: the kind, value and filter of each turn."""

    policy: Policy
    fill: tuple[float, ...]

    @property
    def width(self) -> int:
        return TURN * self.policy.turns

    def sample(self, rng: np.random.Generator, count: int) -> Numbers:
        chosen = self.policy.choose(rng, count).reshape(-1)
        kinds, chances = np.array([(edit.kind, edit.p) for edit in self.policy.edits])[chosen].T
        values = np.zeros(len(chosen))
        for at in np.unique(chosen):
            places = np.flatnonzero(chosen == at)
            values[places] = self.policy.edits[at].values(rng, len(places))
        kinds[rng.random(len(chosen)) >= chances] = IDENTITY
        return np.column_stack([kinds, values, rng.choice(self.policy.filters, len(chosen))]).reshape(
            count, -1
        )

    def encode(self, sampled: Numbers) -> Numbers:
        kinds, values, filters = sampled.reshape(-1, 3).T
        return _turns(kinds, values, filters, self._matrix(kinds, values)).reshape(len(sampled), -1)

    def _matrix(self, kinds: Numbers, values: Numbers) -> Numbers:
        """From the output to the input, in pixels from the top left corner."""

        def only(kind: int) -> Numbers:
            return np.where(kinds == kind, values, 0.0)

        _, height, width = self.before.chw
        angle = -np.radians(only(ROTATE) % 360)
        cos, sin = np.cos(angle).round(15), np.sin(angle).round(15)
        x = width / 2 - (cos * width + sin * height) / 2 - only(TRANSLATE_X)
        y = height / 2 - (cos * height - sin * width) / 2 - only(TRANSLATE_Y)
        return np.column_stack([cos, sin + only(SHEAR_X), x, only(SHEAR_Y) - sin, cos, y]).reshape(-1, 2, 3)


@dataclass(frozen=True)
class Warp(Augment):
    """One turn that is `affine`, as PIL interpolates it: the image's edge is sharp, and not faded."""

    affine: Affine

    @classmethod
    def of(cls, affine: Affine, radius: int) -> "Warp":
        policy = in_sequences([[Edit(ROTATE, any_of([0]))]])
        fill = affine.fill or (0.0,) * affine.before.shape[0]
        return cls(affine.before, affine.after, replace(policy, filters=(radius,)), fill, affine)

    def sample(self, rng: np.random.Generator, count: int) -> Numbers:
        return self.affine.sample(rng, count)

    def encode(self, sampled: Numbers) -> Numbers:
        _, height, width = self.before.chw
        matrix, middle, ones = (
            self.affine.matrix(sampled),
            np.array([width, height]) / 2,
            np.ones(len(sampled)),
        )
        matrix[..., 2] += middle - (matrix[..., :2] * middle).sum(2)
        return _turns(ROTATE * ones, 0 * ones, self.policy.filters[0] * ones, matrix)


def _turns(kinds: Numbers, values: Numbers, filters: Numbers, matrix: Numbers) -> Numbers:
    warps, nearest = (kinds >= SHEAR_X) & (kinds <= ROTATE), filters == NEAREST
    matrix[..., 2] += matrix[..., 0] * 0.5 + matrix[..., 1] * 0.5  # from the first pixel's middle
    fixed = np.floor(matrix[nearest] * FIXED_ONE + 0.5) / FIXED_ONE
    matrix[nearest] = fixed.clip(-4 * LARGEST_SIDE, 4 * LARGEST_SIDE)
    matrix = np.concatenate([matrix[..., :2], *np.divmod(matrix[..., 2:], 1)], axis=2).reshape(-1, 8)
    values = np.where(kinds == SOLARIZE, np.ceil(values), values)
    gates = kinds > ROTATE, warps & nearest, warps & ~nearest
    return np.column_stack([*gates, kinds, values, filters, matrix])
