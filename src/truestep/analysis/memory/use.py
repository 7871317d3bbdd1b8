"""`MemoryUse`: all that is known of one loop's memory. Sizes are bytes."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from truestep.analysis.flow.graph import DataFlow
from truestep.analysis.memory.blocks import Blocks
from truestep.analysis.memory.growth import Growth, growth_in
from truestep.analysis.memory.in_step import Parts, StepMemory
from truestep.analysis.memory.scaling import Scaling
from truestep.analysis.memory.series import measures_of
from truestep.analysis.sums import grouped
from truestep.analysis.views.progress import batch_of
from truestep.analysis.window.analyse import Window
from truestep.trace.saved.memory import MemoryLog
from truestep.trace.timeline import Frame

if TYPE_CHECKING:
    from truestep.analysis.profile import LoopProfile

_ALIKE = 1.02  # a window whose peak is no higher than this beside another's shows the same
# Bytes. Libraries fill caches of their own on the host, so with no keeper it takes this much to tell.
_UNEXPLAINED = 200e6
_CLOSE = 0.3  # of a rate: a window sees only tensors, and few steps


class MemoryUse:
    def __init__(self, loop: "LoopProfile", log: MemoryLog) -> None:
        self._loop, self.log = loop, log
        self.device = self.step.blocks.memory.device if self.step else log.device
        self.on_gpu = self.device != "cpu"

    @cached_property
    def step(self) -> StepMemory | None:
        """Of the window with the highest peak."""
        loop = self._loop

        def height(window: Window) -> float:
            changes = window.facts.memory.changes if window.facts and window.facts.memory else []
            if _has_lost_its_owners(loop, window):
                return 0
            is_usual = loop.flow and loop.flow.window is window
            return max((each.total for each in changes), default=0) * (_ALIKE if is_usual else 1)

        window = max(loop.windows, key=height, default=None)
        if (
            not (window and window.facts and window.facts.memory and height(window))
            or loop.record.unseen_device
        ):
            return None
        flow = loop.flow if loop.flow and loop.flow.window is window else None
        flow = flow or DataFlow(window, window.facts, loop.module_spans.get(window, ()), loop.ledger)
        return StepMemory(Blocks(flow, window.facts.memory), loop.stacks)

    @cached_property
    def peak(self) -> float | None:
        """Also from torch's own, where that rose in this loop. cuDNN's search takes whatever is free."""
        settings, log = self._loop.record.settings, self.log
        first = log.first_peak if self.step else max(log.first_peak, log.early_peak)
        counted = max(log.later_peak, 0 if settings and settings.cudnn_benchmark else first)
        if not self.step:
            return counted or None
        # The CPU has no such count, so there the tensors that have piled up since the window are added.
        window, kept = self.step.blocks.flow.window, 0.0
        later = self._loop.timing.all_steps - (window.first_step or 0) - len(window.steps)
        for each in self.growths if not self.on_gpu else ():
            if each.keeper and each.keeper.device > each.keeper.host and not each.in_workers:
                kept += min(each.rate * max(later, 0), each.size)
        return max(self.step.bytes + kept, counted)

    @property
    def unseen(self) -> float:
        """Of the peak, what came on top in a step that no window saw."""
        return self.peak - self.step.bytes if self.peak and self.step else 0.0

    @property
    def parts(self) -> Parts | None:
        """They add up to the peak."""
        parts = self.step.peak.parts if self.step else None
        return parts and {**parts, "other": parts["other"] + self.unseen}

    @property
    def reserved(self) -> float | None:
        seen = self.step.blocks.memory.reserved if self.step else 0
        return max(self.log.reserved, seen, self.peak or 0) if self.on_gpu else None

    @property
    def capacity(self) -> float | None:
        """The most that tensors could have."""
        if self.on_gpu:
            return self.log.capacity or None
        return self.log.host_free + self.step.bytes if self.log.host_free and self.step else None

    @cached_property
    def batch(self) -> int | None:
        return batch_of(self._loop)

    @cached_property
    def largest_batch(self) -> int | None:
        if not (self.step and self.batch and self.capacity) or self._loop.record.replays:
            return None
        is_kept = any(each.on_gpu == self.on_gpu for each in self.growths)
        scaling = Scaling(self.step, self.batch, self.unseen * is_kept, self.unseen * (not is_kept))
        return scaling.largest(self.capacity, self.on_gpu)

    @cached_property
    def growths(self) -> Sequence[Growth]:
        """The quickest first."""
        in_workers = grouped(
            (_key(growth), growth)
            for log in self._loop.worker_memory
            for growth in growth_in(log, in_workers=True)
        )
        largest = (max(own, key=lambda each: each.size) for own in in_workers.values())
        return sorted(filter(self._is_own, [*growth_in(self.log), *largest]), key=lambda each: -each.rate)

    def _is_own(self, growth: Growth) -> bool:
        """What grows between epochs counts for training, unless an evaluation keeps it."""
        if not (growth.keeper or growth.on_gpu or growth.size > _UNEXPLAINED or self.made_by(growth)):
            return False
        others = (
            each for loop in self._loop.evaluations if loop.memory for each in growth_in(loop.memory.log)
        )
        is_theirs = (each.within_epochs and _key(each) == _key(growth) for each in others)
        return growth.within_epochs or not (self._loop.training_loops or any(is_theirs))

    def made_by(self, growth: Growth) -> Frame | None:
        """The line whose tensors outlive their steps, where it accounts for much of a growth."""
        if not self.step or growth.on_gpu != self.on_gpu or growth.in_workers or not growth.within_epochs:
            return None
        if growth.keeper and growth.keeper.device <= 0 and not growth.holds_graphs:
            return None
        survivors = self.step.survivors
        alike = [frame for frame, size in survivors.items() if abs(size - growth.rate) < _CLOSE * growth.rate]
        is_all = abs(sum(survivors.values()) - growth.rate) < _CLOSE * growth.rate
        if growth.keeper and len(survivors) == 1:  # batches differ in size, and the window saw few
            alike = [frame for frame, size in survivors.items() if size > _CLOSE**2 * growth.rate]
        return alike[0] if len(alike) == 1 else next(iter(survivors)) if is_all else None

    def rate_on(self, gpu: bool) -> float | None:
        """What each step keeps. None if the loop was too short to tell."""
        rate = sum(each.rate for each in self.growths if each.on_gpu == gpu)
        return rate if rate or any(measures_of(self.log, gpu)) else None

    def free(self, gpu: bool) -> float | None:
        if not gpu:
            return self.log.host_free or None
        return max(self.log.capacity - self.peak, 0) if self.log.capacity and self.peak else None


def _has_lost_its_owners(loop: "LoopProfile", window: Window) -> bool:
    """As when the loop's function has returned before it closed. Nothing then tells what is a weight."""
    if not ((facts := window.facts) and facts.memory) or (
        window.in_optimizer.items and not facts.memory.optimizers
    ):
        return True
    spans = loop.module_spans.get(window, ())
    return not facts.models and any(loop.stacks.of(each.stack).module for each in spans)


def _key(growth: Growth) -> object:
    """The same thing may be reached from other variables in another loop."""
    keeper = growth.keeper
    return growth.on_gpu, keeper and (
        keeper.type,
        keeper.item_type,
        keeper.path[-1] if keeper.path[1:] else "",
    )
