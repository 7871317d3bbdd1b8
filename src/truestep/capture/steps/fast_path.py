"""The fast path through the hooks, for loops with very short steps.

Between two of torch's operators the processor's caches are cold, and the full bookkeeping of a step takes
about 0.1 ms. So once a loop is known, short steps are only counted, and a stretch of them is booked at once.
"""

from collections.abc import Callable
from time import perf_counter_ns

import torch

from truestep.capture.steps.state import Epoch, LiveStep
from truestep.trace.saved.facts import IN_A_ROW

# A loop's first steps are each booked alone, to show its warm-up, its optimizer's cycle and its inputs.
EXACT_STEPS = IN_A_ROW
_SLOWEST = 10_000_000  # a longer step is booked alone, which costs it a hundredth at most
_STRETCH = 100_000_000  # the most that is booked at once: the device's lag is not taken within it
_FEWEST = 5  # steps in a stretch, for it to save more than beginning it costs
_SPOT_CHECKS = 1.25  # a step is booked alone each time that a loop has grown by this factor
_STALL = 4  # a step this many times the usual ends the stretch, so that it stands out


class FastPath:
    def __init__(self) -> None:
        self.step: LiveStep | None = None  # None while every event takes the slow path
        self.call: object = None  # the event that begins a step
        self.evaluating = False
        self.counts_batches = False
        self.counts_calls = False  # steps are counted from model calls or backward passes
        self.wake: Callable[[], None] = lambda: None  # makes module calls seen again
        self.watch_layers: Callable[[bool], None] = lambda _watch: None
        self.watch_optimizers: Callable[[bool], None] = lambda _watch: None
        # Until then, module calls in that gradient mode tell nothing new, but for those of `leader`, an id.
        self.skip_until, self.skip_grad, self.leader = 0, False, 0
        self.leads_model = False  # then the mode is not asked for: training shows by its backward pass
        self.offset = -1  # of the leader's call, in its caller's code
        self._most = self._stall = self._until = 0

    def begin(self, current: Epoch, call: object, most_steps: int | None) -> None:
        """Call this as a step begins."""
        loop, step = current.loop, current.step
        if loop.steps < EXACT_STEPS or not (current.settled and step.timed and loop.record.rows):
            return
        if loop.record.intake.hands_out:  # its steps look short, as they leave out the loop inside them
            return
        if loop.steps >= loop.next_spot_check:
            step.is_spot_check = loop.next_spot_check > 0
            loop.next_spot_check = int(_SPOT_CHECKS * loop.steps)
            if step.is_spot_check:  # a stretch does not show whether batches have changed their size
                return
        # An epoch may end in a scrap of a step, which is not timed. Beside that, any step would be a stall.
        recent = loop.record.rows[-4:]
        usual = min(row.step // row.measured for row in [row for row in recent if row.timed] or recent)
        # Shorter at first, so that a short run has enough rows.
        stretch = min(max(loop.host_time // 8, _STRETCH // 2), _STRETCH)
        ends = [loop.next_window - loop.steps, stretch // max(usual, 1)]
        if loop.is_growing:
            ends.append(loop.next_reading - loop.steps)
        if most_steps:  # the last two take the slow path, where limits are checked
            ends.append(most_steps - loop.steps - loop.other_steps - 2)
        if min(ends) >= _FEWEST and usual <= _SLOWEST and not loop.disturbed:
            self.step, self.call, self.evaluating = step, call, loop.record.kind != "train"
            self._most, self._stall, self._until = min(ends), _STALL * usual, step.began + stretch
            self.counts_batches = loop.record.counted_by == "loader"
            self.counts_calls = loop.record.counted_by in ("model", "backward")
            step.last_began, self.skip_until = step.began, step.began + self._stall
            self.leads_model, self.skip_grad = loop.record.counted_by == "model", not self.evaluating
            self.leader, self.offset = call if isinstance(call, tuple) else (0, -1)
            self.watch_layers(loop.calls_layers)
            # Where batches count the steps, an optimizer tells nothing that `backward` has not.
            self.watch_optimizers(not (self.counts_batches and loop.calls_backward))

    def end(self) -> None:
        """Every event takes the slow path again."""
        self.step, self.skip_until, self.leads_model = None, 0, False
        self.wake()
        self.watch_layers(True)
        self.watch_optimizers(True)

    def skip_calls(self, length: int) -> None:
        """For this long, skip the module calls that are like the one that has just taken the slow path."""
        self.skip_until, self.skip_grad, self.leader = perf_counter_ns() + length, torch.is_grad_enabled(), 0

    def count(self, step: LiveStep) -> bool:
        """Count the step that begins now. False if it must take the slow path."""
        now = perf_counter_ns()
        if step.count < self._most and now < self._until and now - step.last_began < self._stall:
            step.count += 1
            step.last_began, self.skip_until = now, now + self._stall
            step.worked = step.exhausted = False
            if self.evaluating and self.counts_batches:  # in training, backward or the optimizer wakes it
                self.wake()
            return True
        return False
