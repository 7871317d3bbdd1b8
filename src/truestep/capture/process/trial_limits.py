"""Stopping runs of a script, and of its edited forms, at the same step."""

import gc
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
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
    place: int = 0  # among the lines of such loops, in the order in which they first ran

    @classmethod
    def of(cls, record: LoopRecord, earlier: Iterable[LoopRecord]) -> "LoopName":
        """`earlier` are the run's loops in that order, and may go on past this one."""
        frame, lines = record.frame, set[int]()
        if frame is None:
            return cls("", "", record.kind)
        for each in earlier:
            other = each.frame
            if other and (other.file, other.function, each.kind) == (frame.file, frame.function, record.kind):
                if other.line == frame.line:
                    break
                lines.add(other.line)
        return cls(frame.file, frame.function, record.kind, len(lines))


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
        self._loops: dict[LiveLoop, None] = {}  # in order
        self._is_asked = False
        self._began = 0.0
        self._is_long: bool | None = None
        self._will_train: bool | None = None

    def __bool__(self) -> bool:
        return bool(self.stop or self._look)

    def last_step_of(self, loop: "LiveLoop") -> int | None:
        if self.stop is None or self._name_of(loop) != self.stop.loop:
            return None
        return self.stop.steps - self._steps(loop) + loop.steps + loop.other_steps

    def reached(self, current: "Epoch | None") -> bool:
        """A sample asks too, and may come in the middle of an answer."""
        if current is None or not current.settled or self._is_asked:
            return False
        try:
            self._is_asked = True
            return self._is_reached(current)
        finally:
            self._is_asked = False

    def _is_reached(self, current: "Epoch") -> bool:
        loop, name = current.loop, self._name_of(current.loop)
        self._loops[loop] = None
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
        others = [each for each in self._loops if each is not loop and each.record.kind == loop.record.kind]
        return loop.steps + sum(each.steps for each in others if self._name_of(each) == self._name_of(loop))

    def _name_of(self, loop: "LiveLoop") -> LoopName:
        return LoopName.of(loop.record, (each.record for each in self._loops if each.is_real))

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
        with suppress(Exception):  # it would be raised in the script
            return share_done(sys._getframe(), self.code, (current.count, batches) if batches else None)
        return None

    def _has_optimizer(self) -> bool:
        if self._will_train is None:
            kind = sys.modules["torch"].optim.Optimizer
            self._will_train = any(issubclass(type(each), kind) for each in gc.get_objects())
        return self._will_train
