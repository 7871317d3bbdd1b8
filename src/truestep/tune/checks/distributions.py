"""Whether two loaders' batches come from one distribution.

The unit of every test is the batch, since one draw may serve all of its samples.
"""

from collections.abc import Iterator

import numpy as np

from truestep.capture.results.seen import Array, DrawnBatch, LoaderSeen
from truestep.tune.model import Verdict

_ALARM = 5.0  # standard errors: among a thousand tests, chance gets there in one verdict of 3,000
_QUANTILES = (0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97)  # where samples are counted; the ends show rare steps
_SLACK = 0.005  # of a sample's range: other kernels may move a pixel by one level in 255
_SAME_SAMPLE = 0.03  # of the spread between samples: what such levels come to
# Noise, of that spread, under which such levels do not tell one side's draws from the other's.
_HAZE, _OUTLINE_HAZE = 0.2, 0.4
_NEIGHBOURS, _SHUFFLES = 3, 200  # as many as a draw has twins among a crop's places; enough for a spread
_FEWEST = 8  # batches on each side, for a test to be made
_TRAITS = ("size", "mean", "spread", *["roughness"] * 3, "variety between draws")


def verdict_on_batches(base: LoaderSeen, edited: LoaderSeen) -> Verdict | None:
    """None if they pass."""
    if min(len(base.again), len(edited.again)) < _FEWEST:
        return Verdict(
            "unchecked", "it draws other batches, from a loader whose samples cannot be drawn again"
        )
    reason = next(_differences(base, edited), None)
    return Verdict("different", reason) if reason else None


def _differences(base: LoaderSeen, edited: LoaderSeen) -> Iterator[str]:
    yield from _in_order(base, edited)
    paths = _paths(base.again)
    if paths != _paths(edited.again):
        yield "the batches have other parts"
    for path in paths:
        yield from _in_fixed_part(base, edited, path)
        yield from _in_traits(base.again, edited.again, path, "samples that are drawn many times differ")
    both = base.again + edited.again
    sketches, outlines = [each.sketches for each in both], [each.outlines for each in both]
    for points in (_points(sketches, _HAZE), _points(outlines, _OUTLINE_HAZE)):
        if points is not None and _neighbours_apart(base.again, edited.again, points) > _ALARM:
            yield "samples that are drawn many times come out otherwise, as when an augmentation is lost"
    # Workers that persist do not see what the script changes in its dataset between epochs.
    last = min(each.given[-1].epoch if each.given else 0 for each in (base, edited))
    for first in sorted({1, 2, last // 2 + 1, last}):
        ours, theirs = ([batch for batch in each.given if batch.epoch >= first] for each in (base, edited))
        for path in _paths(ours + theirs) if min(len(ours), len(theirs)) >= _FEWEST else ():
            yield from _in_traits(ours, theirs, path, f"the batches from epoch {first} on differ")


def _paths(batches: list[DrawnBatch]) -> list[str]:
    return sorted(set.intersection(*(set(batch.traits) for batch in batches)))


def _in_order(base: LoaderSeen, edited: LoaderSeen) -> Iterator[str]:
    old, new = (len(each.orders[0][0]) for each in (base, edited))
    if old != new:
        yield f"a batch has {new:,} samples, not {old:,}"
    if base.length != edited.length:
        yield f"an epoch has {edited.length:,} batches, not {base.length:,}"
    # Each of these is known to one part in the root of the count, or better.
    error = (2 / sum(map(len, base.orders[0]))) ** 0.5
    highest = max(max(batch) for each in (base, edited) for batch in each.orders[0]) or 1
    ours, theirs = (_manner(each.orders, highest) for each in (base, edited))
    if base.orders != edited.orders and abs(ours - theirs).max() > min(_ALARM * error, 0.9):
        yield "the samples are not chosen or shuffled in the same way"


def _manner(orders: list[list[list[int]]], highest: int) -> Array:
    """The shares of samples that follow their neighbour, keep their place and are new, and their mean."""
    first, second = (np.concatenate(each) for each in orders)
    count = min(len(first), len(second))
    follow, stay = (
        (np.diff(first) == 1).sum() / max(len(first) - 1, 1),
        (first[:count] == second[:count]).mean(),
    )
    return np.array([follow, stay, 2 * len(set(first)) / len(first), 2 * first.mean() / highest])


def _in_fixed_part(base: LoaderSeen, edited: LoaderSeen, path: str) -> Iterator[str]:
    """What is not drawn, such as a label, must be the same for each sample."""
    if any(path not in batch.sketches for batch in base.twice + edited.twice):
        return
    ours, theirs = (np.concatenate([batch.sketches[path] for batch in each.twice]) for each in (base, edited))
    if (
        _variety(base.again, path).any()
        or not np.array_equal(ours[: len(ours) // 2], ours[len(ours) // 2 :])
        or ours.shape != theirs.shape
    ):
        return
    spread = _spread(ours) or float(np.linalg.norm(ours[0]))
    limit = 1e-5 if path in base.again[0].whole else _SAME_SAMPLE
    if np.linalg.norm(ours - theirs, axis=1).max() > limit * spread:
        yield f"{_part(path)} of a batch holds other values for the same samples"


def _in_traits(ours: list[DrawnBatch], theirs: list[DrawnBatch], path: str, subject: str) -> Iterator[str]:
    batches = ours + theirs
    traits = np.concatenate([batch.traits[path] for batch in batches])
    samples, owners = _samples(batches)
    slack = 0.0 if path in ours[0].whole else _SLACK * (np.median(traits[:, 0]) or np.ptp(traits[:, 2]))
    values = traits[:, 1:]
    if samples.any():  # they are known, so each draw has an earlier one to be set beside
        values = np.column_stack([values, np.concatenate([_variety(each, path) for each in (ours, theirs)])])
    above = np.empty((len(_QUANTILES), *values.shape))  # how far each lies over its sample's quantiles
    for sample in np.unique(samples):
        own = samples == sample
        above[:, own] = values[own] - np.quantile(values[own], _QUANTILES, axis=0)[:, None]
    slack += 1e-5 * abs(values).max(0)
    starts, sizes = np.flatnonzero(np.diff(owners, prepend=-1)), np.bincount(owners)[:, None]
    is_ours = np.arange(len(batches)) < len(ours)
    for sign in (1, -1):
        far, near = (
            np.add.reduceat(sign * above > each, starts, 1, dtype=float) / sizes for each in (slack, 0)
        )
        for side in (is_ours, ~is_ours):
            excess = _standard_errors(far[:, side], near[:, ~side]).max(0)
            if excess.max() > _ALARM:
                yield f"{subject} in the {_TRAITS[int(excess.argmax())]} of {_part(path)}"


def _standard_errors(a: Array, b: Array) -> Array:
    """By which the first mean is the greater, along the second axis."""
    variance = np.concatenate([a, b], 1).var(1, ddof=1) * (1 / a.shape[1] + 1 / b.shape[1])
    return (a.mean(1) - b.mean(1)) / np.sqrt(variance + 1e-12)


def _variety(batches: list[DrawnBatch], path: str) -> Array:
    """How far each draw is from the one before it of the same sample, for each element."""
    sketches = np.concatenate([batch.sketches[path] for batch in batches])
    sizes = np.concatenate([batch.traits[path][:, 1] for batch in batches])
    samples, distances = _samples(batches)[0], np.zeros(len(sketches))
    for own in (samples == sample for sample in np.unique(samples)):
        distances[own] = np.linalg.norm(sketches[own] - np.roll(sketches[own], 1, 0), axis=1)
    distances[distances < 1e-5 * np.linalg.norm(sketches, axis=1)] = 0.0
    return distances / np.sqrt(sizes)


def _points(tables: list[dict[str, Array]], haze: float) -> Array | None:
    """A row for each draw, in which every part that varies counts alike."""
    generator, parts = np.random.default_rng(0), []
    for path in sorted(set.intersection(*map(set, tables))):
        part = np.concatenate([table[path] for table in tables])
        if spread := _spread(part):
            parts.append(part / spread + generator.normal(0, haze / part.shape[1] ** 0.5, part.shape))
    return np.concatenate(parts, 1) if parts else None


def _neighbours_apart(ours: list[DrawnBatch], theirs: list[DrawnBatch], points: Array) -> float:
    """The standard errors by which a draw's nearest neighbours are too often from its own side."""
    batches, generator = ours + theirs, np.random.default_rng(0)
    samples, owners = _samples(batches)
    # A batch may share its draws within itself, and with its counterpart on the other side.
    turns = np.where(owners < len(ours), owners, owners - len(ours))
    nearest = np.empty((len(points), _NEIGHBOURS), int)
    for own in (np.flatnonzero(samples == sample) for sample in np.unique(samples)):
        distances = (points[own] ** 2).sum(1) - 2 * points[own] @ points[own].T
        distances[turns[own, None] == turns[own]] = np.inf
        nearest[own] = owners[own][np.argpartition(distances, _NEIGHBOURS, 1)[:, :_NEIGHBOURS]]
    is_ours = np.arange(len(batches)) < len(ours)
    sides = [is_ours, *(generator.permutation(is_ours) for _ in range(_SHUFFLES))]
    alike = np.array([(side[nearest] == side[owners, None]).mean() for side in sides])
    return float((alike[0] - alike[1:].mean()) / (alike[1:].std() + 1e-12))


def _samples(batches: list[DrawnBatch]) -> tuple[Array, Array]:
    """Of each row: its index in the dataset, and the number of its batch."""
    owners = np.repeat(np.arange(len(batches)), [len(batch.samples) for batch in batches])
    return np.concatenate([batch.samples for batch in batches]), owners


def _spread(sketches: Array) -> float:
    return float(np.sqrt(sketches.astype(float).var(0).sum()))


def _part(path: str) -> str:
    name = path.removeprefix(".")
    return f"part {int(name) + 1}" if name.isdigit() else f"`{name}`" if name else "the data"
