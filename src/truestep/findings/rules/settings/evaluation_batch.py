"""An evaluation in batches of a size that suits training, though it keeps no activations."""

from collections.abc import Iterator

from truestep.analysis.profile import LoopProfile
from truestep.analysis.views.batch_size import FixedParts, batch_size, depends_on_size, has_room, in_memory
from truestep.findings.fixes.evaluation import larger_evaluation_batch
from truestep.findings.model import Finding
from truestep.findings.phrases import cost
from truestep.findings.rules.settings.offering import setting, total

_GROWTH = 4  # times the size: that takes away most of the fixed costs, and seldom needs training's memory
_LARGEST = 256  # samples: a larger batch was chosen for evaluation already
_NOTABLE = 0.25  # of the step: the fixed costs are an estimate, so there must be much of them


def evaluation_batch(loop: LoopProfile) -> Iterator[Finding]:
    operations = loop.operations
    if loop.role != "eval" or not operations or not loop.record.loaders:
        return
    size = batch_size(loop, operations)
    if not size or size > _LARGEST or not has_room(operations, size, _GROWTH * size):
        return
    if in_memory(loop, _GROWTH * size) < _GROWTH * size:
        return
    parts = FixedParts(loop, operations, size)
    touched = [(charge.site, ms * parts.of(charge)) for charge, ms in loop.ledger.charges.items()]
    if total(touched) >= _NOTABLE * loop.step_ms:
        why = (
            f"With {size} sample{'s' * (size > 1)} to a batch, {cost(loop, total(touched))} goes to "
            "costs that do not grow with the batch. An evaluation keeps no activations, so it has room."
        )
        frame, fix = larger_evaluation_batch(loop, _GROWTH * size)
        changes = depends_on_size(loop, operations)
        yield setting(loop, "evaluation-batch", touched, why, fix, frame or loop.frame, changes)
