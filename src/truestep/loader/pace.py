"""How many batches are made together, and how far ahead of the loop."""

import math
from typing import NamedTuple

from truestep.loader.order import Order
from truestep.loader.plan import Plan
from truestep.loader.sources.columns import Dense
from truestep.loader.tracing.edits import memory_of

# Small batches are made many at a time, since most of their cost is per call.
_RUN_BYTES_ON_HOST, _RUN_BYTES_ON_DEVICE = 2 << 20, 8 << 20
_MOST_BATCHES_IN_A_RUN = 256
_AHEAD_BYTES_PER_THREAD = 2 << 20  # further ahead, batches push one another out of the CPU's cache
_MOST_BYTES_COMPARED = 64 << 10  # checking more rows than this for edits costs more than a run for each batch
_COMPARED_PER_GATHERED = 6  # bytes, in the same time
# A run costs about as much as this many samples do, with batched transforms and without.
_FEWEST_TRANSFORMED, _FEWEST_GATHERED = 2, 12


class Pace(NamedTuple):
    batches: int  # in a run
    depth: int  # how many runs are started before they are wanted
    threads: int
    fewest: float  # a batch of fewer samples is left to the dataset itself
    # Whether rows that are read as they are lie in so little memory that all of it is checked for edits.
    checks_whole: bool = False

    @property
    def pieces(self) -> int:
        """How many tasks to cut a run into: one will do where several runs are under way."""
        return 1 if self.depth >= self.threads else self.threads

    @classmethod
    def in_a_worker(cls, plan: Plan, threads: int) -> "Pace":
        return cls(1, 0, threads, _fewest(plan, True))

    @classmethod
    def of(cls, plan: Plan, order: Order, threads: int) -> "Pace":
        if not order.known:
            return cls(1, order.ahead, threads, _fewest(plan, True))
        batch_bytes = max(1, order.batch_size * max(part.sample_bytes for part in plan.parts))
        on_host = plan.device is None or plan.device.type == "cpu"
        fitting = (_RUN_BYTES_ON_HOST if on_host else _RUN_BYTES_ON_DEVICE) // batch_bytes
        singly = plan.waits_for_the_loop
        plain = _plain_reads(plan) if plan.watched and on_host else []
        compared = order.batch_size * sum(each.form.nbytes for each in plain)
        held = sum(each.nbytes for each in memory_of(plain))
        whole = compared > _MOST_BYTES_COMPARED and held <= _COMPARED_PER_GATHERED * compared
        compared = 0 if whole else compared
        batches = (
            1 if singly or compared > _MOST_BYTES_COMPARED else min(fitting, _MOST_BATCHES_IN_A_RUN) or 1
        )
        ahead = threads * _AHEAD_BYTES_PER_THREAD // (batches * batch_bytes)
        return cls(batches, max(1, min(ahead, threads + 1)), threads, _fewest(plan, singly), whole)


def _plain_reads(plan: Plan) -> list[Dense]:
    fields = [each for part in plan.parts if part.trace for each in part.fields if not each.steps]
    return [each.column for each in fields if isinstance(each.column, Dense) and each.column.data.is_cpu]


def _fewest(plan: Plan, singly: bool) -> float:
    if plan.cached or plan.decodes or (plan.device is not None and not plan.made_on_host):
        return 0
    programs = [part.trace.program for part in plan.parts if part.trace]
    transforms = any(each.steps for part in plan.parts for each in part.fields)
    if transforms or any(program.chains or program.in_turn for program in programs):
        # The dataset would draw from the generator of whichever process it is in.
        return _FEWEST_TRANSFORMED if singly and (programs or plan.slow_steps) and not plan.shared else 0
    if plan.collate_fn and len(programs) == len(plan.parts) and not any(each.rules for each in programs):
        return math.inf  # the samples would be put together only to be taken apart
    if len(programs) == len(plan.parts) and not any(each.saves_work for each in programs):
        return math.inf
    return _FEWEST_GATHERED if singly and programs else 0
