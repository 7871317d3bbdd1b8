"""Matching two runs' model calls, which an edit may drop, join, trim or shorten."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import median_low
from typing import NamedTuple

import numpy as np

from truestep.capture.results.plan import DENSE
from truestep.capture.results.seen import Array, Fingerprint, Look, Seen

_SAME_INPUT = 0.05  # more than any precision's rounding: such a call has been given another job
_SOUGHT, _FOUND = 64, 0.95  # rows that are looked for on the other side, and the share that must be there
_LONG = 32  # calls: one more or less in so many comes of where the run was stopped
_BEFORE_COMPILED = 2  # calls: a warm-up or a prompt's may be seen, where a compiled function hides the rest

Calls = dict[int, Fingerprint]  # by turn


class Pair(NamedTuple):
    look: Look
    ours: Fingerprint
    theirs: Fingerprint | None
    distance: float | None = None  # without `theirs`: that of the rows, if those could be compared


def paired_outputs(base: Seen, other: Seen) -> Iterator[Pair]:
    groups = _groups(other)
    for group, ours in _groups(base).items():
        if theirs := groups.get(group):
            yield from _pairs(base, other, group, ours, theirs)


def _groups(seen: Seen) -> dict[Look, Calls]:
    groups: dict[Look, Calls] = defaultdict(dict)
    for look, each in seen.prints.items():
        if look.kind == "output":
            groups[look._replace(turn=0)][look.turn] = each
    return groups


def _pairs(base: Seen, other: Seen, group: Look, ours: Calls, theirs: Calls) -> Iterator[Pair]:
    counts = [each.counts["output", group.name, group.update] for each in (base, other)]
    is_trained = group.update < base.updates and counts[0] <= calls_in_a_step(base, group.name)
    turns = sorted(ours.keys() & theirs.keys())
    in_step = counts[0] == counts[1] or (min(counts) > _LONG and max(counts) - min(counts) == 1)
    if in_step and all(ours[turn].shape == theirs[turn].shape for turn in turns):
        for look in (group._replace(turn=turn) for turn in turns):
            if not is_trained or _same_input(base, other, look):
                yield Pair(look, ours[look.turn], theirs[look.turn])
        return
    # Where all that one side computed is among the other's, calls were dropped or repeated.
    by_digest = [{each.digest: turn for turn, each in calls.items() if each.rows} for calls in (ours, theirs)]
    if (both := by_digest[0].keys() & by_digest[1].keys()) and len(both) == min(map(len, by_digest)):
        for turn, their_turn in ((by_digest[0][digest], by_digest[1][digest]) for digest in both):
            yield Pair(group._replace(turn=turn), ours[turn], theirs[their_turn])
    elif not is_trained:  # otherwise the loss and the gradients tell
        last = max((turn for turn, each in ours.items() if each.rows), default=min(ours))
        yield Pair(group._replace(turn=last), ours[min(ours)], None, _rows_apart(ours, theirs))


def cut_off(base: Seen, other: Seen) -> tuple[int, int] | None:
    """Both counts, if `other` makes the first calls alike and then no more, as after a hidden error."""
    groups = _groups(other)
    for group, ours in _groups(base).items():
        theirs = groups.get(group, {})
        fewer, count = (each.counts["output", group.name, group.update] for each in (other, base))
        shared = [(ours[turn], theirs[turn]) for turn in ours.keys() & theirs.keys()]
        later = {each.digest for turn, each in ours.items() if turn > fewer}
        is_alike = len(shared) > _BEFORE_COMPILED and all(_are_near(*pair) for pair in shared)
        if is_alike and later - {each.digest for each, _ in shared}:
            return fewer, count
    return None


def calls_in_a_step(seen: Seen, model: str) -> int:
    """How often it is usually called between two updates. Calls beyond those evaluate it."""
    return median_low(
        [seen.counts["output", model, update] for update in range(min(seen.updates, DENSE))] or [0]
    )


def _same_input(base: Seen, other: Seen, output: Look) -> bool:
    ours, theirs = (each.prints.get(output._replace(kind="input", path=".0")) for each in (base, other))
    return ours is None or theirs is None or _are_near(ours, theirs)


def _are_near(ours: Fingerprint, theirs: Fingerprint) -> bool:
    if ours.shape != theirs.shape:
        return False
    return bool(np.linalg.norm(ours.sketch - theirs.sketch) <= _SAME_INPUT * ours.norm)


def _rows_apart(ours: Calls, theirs: Calls) -> float | None:
    """How well the rows of one side are found among those of the other."""
    tables = [_tables(ours), _tables(theirs)]
    lengths = tables[0].keys() & tables[1].keys()
    if not lengths:
        return None
    a, b = (table[max(lengths)] for table in tables)
    scale = float(np.sqrt((a**2).sum(1).mean())) if len(a) and len(b) else 0.0
    return min(_farthest(a, b), _farthest(b, a)) / scale if scale else None


def _tables(calls: Calls) -> dict[int, Array]:
    parts = defaultdict(list)
    for each in calls.values():
        for length, rows in each.rows.items():
            parts[length].append(rows[np.isfinite(rows).all(1)])
    return {length: np.concatenate(each) for length, each in parts.items()}


def _farthest(sought: Array, among: Array) -> float:
    chosen = np.random.default_rng(0).permutation(len(sought))[:_SOUGHT]
    columns = np.ascontiguousarray(among.T)
    nearest = [((columns - row[:, None]) ** 2).sum(0).min() for row in sought[chosen]]
    return float(np.sqrt(np.quantile(nearest, _FOUND, method="higher")))
