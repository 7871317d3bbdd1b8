"""How far apart two runs are, wherever both saw the same thing."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from statistics import median

import numpy as np

from truestep.analysis.sums import grouped
from truestep.capture.results.seen import END, Fingerprint, Look, Seen
from truestep.tune.checks.outputs import Pair, paired_outputs

_SAME_BATCH = 1e-5  # what batched arithmetic does to single precision
_SINGLE = float(np.finfo(np.float32).eps)
_READS_APART = 2  # two runs may be stopped on either side of a step's reads

Series = tuple[str, str, str]


@dataclass(frozen=True)
class Distance:
    look: Look
    at: int  # its place in the unedited run's order
    size: float  # relative to what is usual in its series
    own_size: float  # relative to the tensor itself
    is_exact: bool
    tells: bool  # zeros or NaNs on both sides do not
    is_float: bool = True

    @property
    def series(self) -> Series:
        return series_of(self.look)


def series_of(look: Look) -> Series:
    return look.kind, look.name, look.path


def gaps_between(base: Seen, other: Seen, negligible: float = 0.0) -> list[Distance]:
    """In the order of `base`. No gradient counts as less than `negligible` of its update's largest."""
    usual, largest = _usual_norms(base), _largest_gradients(base)
    gaps = []
    for look, ours, theirs, distance in (*_pairs(base, other), *paired_outputs(base, other)):
        if theirs is None:
            gaps.append(
                Distance(look, ours.at, distance or 0.0, distance or 0.0, False, distance is not None)
            )
            continue
        least = negligible * largest[look.update] if look.kind == "gradient" else 0.0
        gaps.append(_gap(look, ours, theirs, max(usual[series_of(look)], least)))
    return sorted(gaps, key=lambda gap: gap.at)


def drawn_anew(base: Seen, other: Seen) -> tuple[str, ...]:
    """The loaders that give other batches. One whose first batch is only cut shorter is not among them."""
    anew, trimmed = set(), set()
    for look, ours in base.prints.items():
        if look.kind != "batch" or not (theirs := other.prints.get(look)):
            continue
        if ours.shape != theirs.shape:
            trimmed |= set() if look.turn else {look.name}
        elif _gap(look, ours, theirs, 0.0).size > _SAME_BATCH and not (look.turn and look.name in trimmed):
            anew.add(look.name)
    return tuple(sorted(anew))


def _gap(look: Look, ours: Fingerprint, theirs: Fingerprint, usual: float) -> Distance:
    finite = [math.isfinite(each.norm) for each in (ours, theirs)]
    norm = max(ours.norm, theirs.norm)
    if not any(finite) or norm == 0:
        return Distance(look, ours.at, 0.0, 0.0, ours.digest == theirs.digest or not any(finite), False)
    if not all(finite) or ours.sketch.shape != theirs.sketch.shape:
        return Distance(look, ours.at, math.inf, math.inf, False, True)
    distance = float(np.linalg.norm(ours.sketch.astype(float) - theirs.sketch))
    # A count, or an index that was chosen, may be off by one through a near tie.
    blur = ours.blur if ours.is_float or look.kind not in ("read", "variable") else 1.0
    is_exact = ours.digest == theirs.digest and distance <= ours.blur + norm * _SINGLE
    distance = 0.0 if is_exact else max(distance - blur, 0.0)
    return Distance(
        look, ours.at, distance / max(norm, usual), distance / norm, is_exact, True, ours.is_float
    )


def _pairs(base: Seen, other: Seen) -> Iterator[Pair]:
    changing = _changing_state(base) | _changing_state(other)
    reads_alike = abs(base.total("read") - other.total("read")) <= _READS_APART
    end_alike = _end_alike(base, other)
    for look, ours in base.prints.items():
        theirs, turns = other.prints.get(look), (look.kind, look.name, look.update)
        if theirs is None or look.kind in ("input", "output") or (look.update == END and not end_alike):
            continue
        if look.kind == "batch" and look.name in base.loaders:  # it was set aside, and is tested apart
            continue
        if look.kind in ("loss", "read") and base.counts[turns] != other.counts[turns]:
            continue
        if (look.kind == "read" and not reads_alike) or (look.kind == "state" and look.name not in changing):
            continue
        if ours.shape == theirs.shape:
            yield Pair(look, ours, theirs)


def _end_alike(base: Seen, other: Seen) -> bool:
    """Whether both were stopped at one point."""
    if base.updates != other.updates or base.total("batch") != other.total("batch"):
        return False
    calls = [
        sum(
            count
            for (kind, _, update), count in each.counts.items()
            if (kind, update) == ("output", each.updates)
        )
        for each in (base, other)
    ]
    return (
        bool(base.total("batch")) or calls[0] == calls[1] or not all(calls)
    )  # a compiled function hides its calls


def _changing_state(seen: Seen) -> set[str]:
    """An edit may write a constant, such as a mask, in another way."""
    digests = defaultdict(set)
    for look, each in seen.prints.items():
        if look.kind == "state":
            digests[look.name].add(each.digest)
    return {name for name, each in digests.items() if len(each) > 1}


def _usual_norms(seen: Seen) -> dict[Series, float]:
    """A loss that passes through zero is not thereby more exact."""
    norms = defaultdict(list)
    for look, each in seen.prints.items():
        norms[series_of(look)].append(each.norm if math.isfinite(each.norm) else 0.0)
    return {series: 0.0 if series[0] in ("read", "state") else median(each) for series, each in norms.items()}


def _largest_gradients(seen: Seen) -> dict[int, float]:
    largest: dict[int, float] = defaultdict(float)
    for look, each in seen.prints.items():
        if look.kind == "gradient" and math.isfinite(each.norm):
            largest[look.update] = max(largest[look.update], each.norm)
    return largest


def by_series(gaps: Iterable[Distance]) -> dict[Series, list[Distance]]:
    return grouped((gap.series, gap) for gap in gaps)
