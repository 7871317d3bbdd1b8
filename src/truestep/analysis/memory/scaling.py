"""The largest batch that fits, from what grows with the batch and what does not."""

from bisect import bisect_left

import numpy as np

from truestep.analysis.memory.in_step import StepMemory

# Of the memory, what tensors can count on. The rest is lost between blocks, or on the host to its loaders.
USABLE = {True: 0.88, False: 0.7}
_MOST = 2**31  # samples: more than a dimension may have in most kernels


def largest_batch(step: StepMemory, batch: int, room: float, fixed: float, growing: float) -> int | None:
    """`fixed` and `growing` are bytes that the window did not see. None if nothing grows."""
    powers, alive, rows = step.blocks.powers(batch), [0, step.blocks.older_batches(batch), 0], []
    for change, is_in_step in step.changes():
        if power := powers.get(change.block):
            alive[power] += change.bytes
        if is_in_step:
            rows.append((max(change.total - alive[1] - alive[2], 0) + fixed, alive[1] + growing, alive[2]))
    terms = np.array(rows, dtype=float)

    def is_too_large(size: int) -> bool:
        return bool((terms @ (1.0, size / batch, (size / batch) ** 2)).max() > room)

    if not is_too_large(_MOST):
        return None
    return max(bisect_left(range(_MOST), True, key=is_too_large) - 1, batch)  # this one has run
