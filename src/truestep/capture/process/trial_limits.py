"""Stopping runs of a script, and of its edited forms, at the same step."""

import gc
import sys
import time
from typing import TYPE_CHECKING, NamedTuple

from truestep.capture.facts.length import share_done
from truestep.capture.process.limits import SECOND
from truestep.capture.process.rank_limits import RankLimits
from truestep.capture.stacks.user_code import UserCode
from truestep.trace.saved.recording import LoopRecord

if TYPE_CHECKING:
    from truestep.capture.steps.state import Epoch, LiveLoop

_EPOCHS_TO_SEE_ALL = 3  # once this one has begun, whatever comes between epochs has been seen twice
_EARLIEST = 0.25  # of its seconds: a first look that ended sooner would miss what is done every few epochs
_WAIT_FOR_TRAINING = 4  # times its seconds: a script may evaluate or fill a buffer before it trains


class LoopName(NamedTuple):
    """What edits leave alone, as they do not its line. Loops that share it count as one."""

    file: str
    function: str
    kind: str | None

    @classmethod
    def of(cls, record: LoopRecord) -> "LoopName":
        frame = record.frame
        return cls(frame.file if frame else "", frame.function if frame else "", record.kind)


class Stop(NamedTuple):
    loop: LoopName
    steps: int


class TrialLimits(RankLimits):
    """Up to `stop`. With none, a first look of about `look` seconds chooses one. With neither, to the end."""

    code: UserCode

    def __init__(self, stop: Stop | None, look: float | None) -> None:
        super().__init__()
        self.stop, self._look = stop, look
        self.done: float | None = None  # the share of the whole run that a first look has seen
        self._loops: set[LiveLoop] = set()
        self._began = 0.0
        self._is_long: bool | None = None
        self._will_train: bool | None = None

    def __bool__(self) -> bool:
        return bool(self.stop or self._look)

    def last_step_of(self, loop: "LiveLoop") -> int | None:
        if self.stop is None or LoopName.of(loop.record) != self.stop.loop:
            return None
        return self.stop.steps - self._steps(loop) + loop.steps + loop.other_steps

    def reached(self, current: "Epoch | None") -> bool:
        if current is None or not current.settled:
            return False
        loop, name = current.loop, LoopName.of(current.loop.record)
        self._loops.add(loop)
        if self.stop.loop != name if self.stop else not self._has_seen_enough(current):
            return False
        # An optimizer marks the end of a step, not its start, so its loop is one step further on.
        ended = loop.record.counted_by == "optimizer"
        steps = self._steps(loop) + ended
        self.stop = self.stop or Stop(name, steps + 1)
        if steps < self.stop.steps:
            return False
        if self._look:
            self.stop, self.done = Stop(name, steps), self._share_done(current)
        if not ended:
            current.step.exhausted, current.step.worked = True, False
        return True

    def _steps(self, loop: "LiveLoop") -> int:
        """With those of its namesakes."""
        name = LoopName.of(loop.record)
        return sum(each.steps for each in {loop, *self._loops} if LoopName.of(each.record) == name)

    def _has_seen_enough(self, current: "Epoch") -> bool:
        """A look ends in a loop that trains if it can, since a loop that is seen once may not come again."""
        self._began = self._began or time.monotonic()
        compiling = sum(each.record.compiling for each in self._loops) / SECOND
        record, spent = current.loop.record, (time.monotonic() - self._began - compiling) / (self._look or 1)
        if spent < _EARLIEST or not current.loop.is_real:
            return False
        if record.kind != "train":
            return spent >= 1 and (spent >= _WAIT_FOR_TRAINING or not self._has_optimizer())
        if self._is_long is None and record.epochs >= _EPOCHS_TO_SEE_ALL:
            done = self._share_done(current)
            self._is_long = bool(done and spent > done)
        return spent >= 1 or bool(self._is_long)

    def _share_done(self, current: "Epoch") -> float | None:
        batches = current.loader and current.loader.batches
        return share_done(sys._getframe(), self.code, (current.count, batches) if batches else None)

    def _has_optimizer(self) -> bool:
        if self._will_train is None:
            kind = sys.modules["torch"].optim.Optimizer
            self._will_train = any(issubclass(type(each), kind) for each in gc.get_objects())
        return self._will_train
