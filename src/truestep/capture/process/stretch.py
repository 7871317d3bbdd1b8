"""Stopping runs of a script, and of its edited forms, at the same step."""

import gc
import sys
import time
from typing import TYPE_CHECKING, NamedTuple

from truestep.capture.facts.length import share_done
from truestep.capture.process.rank_limits import RankLimits
from truestep.capture.stacks.user_code import UserCode
from truestep.trace.saved.recording import LoopRecord

if TYPE_CHECKING:
    from truestep.capture.steps.state import Epoch, LiveLoop

_EPOCHS_TO_SEE_ALL = 3  # once this one has begun, whatever comes between epochs has been seen twice
_EARLIEST = 0.25  # of its seconds: a first look that ended sooner would miss what is done every few epochs
_WAIT_FOR_TRAINING = (
    4  # times its seconds: a script may evaluate, or fill a buffer, for long before it trains
)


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


class Stretch(RankLimits):
    """Up to `stop`. With none, a first look of about `look` seconds chooses one. With neither, to the end."""

    code: UserCode

    def __init__(self, stop: Stop | None, look: float | None) -> None:
        super().__init__()
        self.stop, self._look = stop, look
        self.done: float | None = None  # the share of the whole run that a first look has seen
        self._loops: dict[LiveLoop, None] = {}
        self._began = 0.0
        self._is_long: bool | None = None
        self._will_train: bool | None = None

    def __bool__(self) -> bool:
        return bool(self.stop or self._look)

    def reached(self, current: "Epoch | None") -> bool:
        self.last_step = None
        if current is None or not current.settled:
            return False
        loop, name = current.loop, LoopName.of(current.loop.record)
        self._loops[loop] = None
        if self.stop.loop != name if self.stop else not self._has_seen_enough(current):
            return False
        # An optimizer marks the end of a step, not its start, so its loop is one step further on.
        ended = loop.record.counted_by == "optimizer"
        steps = sum(each.steps for each in self._loops if LoopName.of(each.record) == name) + ended
        if self.stop is None:
            self.stop = Stop(name, steps + current.step.count)
            self.done = self._share_done(current)
        self.last_step = self.stop.steps - steps + loop.steps + loop.other_steps + ended
        if steps >= self.stop.steps and not ended:
            current.step.exhausted, current.step.worked = True, False
        return steps >= self.stop.steps

    def _has_seen_enough(self, current: "Epoch") -> bool:
        """A look ends in a loop that trains if it can, since a loop that is seen once may not come again."""
        self._began = self._began or time.monotonic()
        record, spent = current.loop.record, (time.monotonic() - self._began) / (self._look or 1)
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
