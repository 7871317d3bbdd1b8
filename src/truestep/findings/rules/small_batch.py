"""Batches so small that a step is mostly fixed costs: Python, dispatch and the optimizer."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from truestep.analysis.profile import LoopProfile
from truestep.analysis.replay.replay import Change
from truestep.analysis.views.batch_size import (
    FixedParts,
    batch_size,
    depends_on_size,
    has_room,
    in_memory,
    mixes_samples,
)
from truestep.analysis.views.operations import Operations
from truestep.findings import places
from truestep.findings.fixes.loaders import larger_batches
from truestep.findings.model import Explained, Finding
from truestep.findings.phrases import cost

# By whether the loop trains: the largest batch that counts as small, and the one to suggest.
# Any small model spends most of its step on fixed costs, and batches above these are a choice, not a slip.
_SIZES = {True: (8, 64), False: (16, 256)}
_DOMINANT = 0.4  # of the step: the batch size is a hyperparameter, and not to be touched for less
_BARELY_BATCHED = 2  # samples: a training batch of more was chosen, and changing it changes the training
_RIVAL = 0.1  # of the step: beside such a batch, another fault of this size is the one to mend
_STRONG_RIVAL = 0.25  # and beside any training batch, one of this size comes first
_GAIN = " The gain is for the same samples,"
_OF_SMALL_BATCHES = ("small-batch", "launch-bound", "per-sample-loading")  # their costs come of the size


def small_batch(loop: LoopProfile, _: Explained) -> Iterator[Finding]:
    # Each step of a rollout or of generation needs the last one's result, so steps cannot be joined.
    if (operations := loop.operations) and loop.role not in ("rollout", "generation"):
        training = any(each.backward for each in operations.all)
        small, larger = _SIZES[training]
        size = batch_size(loop, operations)
        if not size or size > small:
            return
        parts = FixedParts(loop, operations, size)
        fixed, window = parts.total(loop.ledger), loop.windows[0].ledger
        # Recording only adds to fixed costs, so they must dominate its steps too.
        if fixed >= _DOMINANT * loop.step_ms and parts.total(window) >= _DOMINANT * window.step_ms:
            larger = in_memory(loop, _fitting(operations, size, larger))
            if larger >= 2 * size:
                yield _finding(loop, operations, parts, fixed, (size, larger), training)


def giving_way(loop: LoopProfile, found: Sequence[Finding]) -> Iterator[Finding]:
    """The findings, with `small-batch` left out or put last where another fault is the one to mend."""
    others = [each for each in found if each.saves and each.id not in _OF_SMALL_BATCHES]
    rival = max((each.saves or 0.0 for each in others), default=0.0)
    for each in found:
        if each.id != "small-batch" or not (loop.flow and loop.operations and each.change):
            yield each
        elif loop.windows[0].differentiates and (batch_size(loop, loop.operations) or 0) > _BARELY_BATCHED:
            yield from [each] * (rival < _RIVAL)
        elif not _is_mostly_theirs(loop, each.change, others):
            comes_last = loop.windows[0].differentiates and rival >= _STRONG_RIVAL
            why = each.why.partition(_GAIN)[0]
            yield replace(each, why=why, gain_unknown=True) if comes_last else each


def _is_mostly_theirs(loop: LoopProfile, own: Change, others: Sequence[Finding]) -> bool:
    gains = {charge: ms * (1 - own.factor(charge)) for charge, ms in loop.ledger.charges.items()}
    changes = filter(None, (each.change for each in others))
    shared = (sum(ms * (1 - each.factor(charge)) for charge, ms in gains.items()) for each in changes)
    return 2 * max(shared, default=0.0) > sum(gains.values())


def _fitting(operations: Operations, size: int, larger: int) -> int:
    """The size to suggest: no more than `larger`, and at least four times as many as now."""
    while larger >= 8 * size and not has_room(operations, size, larger):
        larger //= 2
    return larger


def _finding(
    loop: LoopProfile,
    operations: Operations,
    parts: FixedParts,
    fixed: float,
    sizes: tuple[int, int],
    training: bool,
) -> Finding:
    size, larger = sizes
    why = (
        f"With {size} sample{'s' * (size > 1)} to a batch, {cost(loop, fixed)} goes to costs that do not "
        f"grow with the batch: Python, calling operators{', the optimizer' * training}."
        f"{_GAIN} {larger} at a time."
    )
    if training:
        advice = "Use larger batches. That makes fewer updates, so the learning rate may need tuning."
    elif mixes_samples(operations):
        advice = "Use larger batches. The step works across its batch, so results can depend on the size."
    else:
        advice = "Use larger batches."
    if size == 1:
        advice += " Samples must be of one shape, and code that expects a single one must take several."
    else:
        advice += " Code that relies on the size, or counts batches, must change with it."
    change = Change(lambda charge: 1 - parts.of(charge) * (1 - size / larger))
    fix = larger_batches(loop, advice, larger)
    return Finding(
        "small-batch",
        loop.frame,
        why,
        fix,
        change,
        changes_results=training or depends_on_size(loop, operations),
        place=places.taking_batches(loop),
    )
