"""`--steps` and `--seconds`."""

from dataclasses import dataclass
from time import perf_counter_ns
from types import FrameType
from typing import TYPE_CHECKING

from truestep.capture.stacks.frames import frames_from

if TYPE_CHECKING:
    from truestep.capture.steps.state import Epoch, LiveLoop

SECOND = 1_000_000_000  # in nanoseconds
# `--seconds` counts from the first step. A script gets at least this long to reach it.
_TIME_TO_START = 15 * SECOND
# Imports do not count towards that, up to this long: from a network disk they can take minutes.
_TIME_TO_IMPORT = 120 * SECOND
# Past the limit, a step has this long to end before it is cut.
_TIME_TO_END = 2 * SECOND


class LimitReached(BaseException):
    """Unwinds the script. Like KeyboardInterrupt, it passes `except Exception`."""


def comes_of_limit(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, LimitReached):
        error = error.__context__
    return error is not None


def stopped_early(loops: "list[LiveLoop]") -> str | None:
    """A warning, if what the user wants to see may have been still to come."""
    real = [loop for loop in loops if loop.is_real]
    if not real:
        return "The limit stopped the program before any loop was seen to repeat. Try a higher one."
    if any(loop.record.kind == "train" for loop in real):
        return None
    longest = max(real, key=lambda loop: loop.steps).record.frame
    return (
        f"The limit stopped the program{f' in the loop at {longest.where},' if longest else ''} before any "
        "training loop was seen. If it trains later on, try a higher one."
    )


@dataclass
class Limits:
    steps: int | None = None  # of any one loop
    seconds: float | None = None

    def __post_init__(self) -> None:
        self.last_step = self.steps  # no window or stretch of steps is planned past it
        self._stepping, self._imported = False, 0
        self._length = int((self.seconds or 0) * SECOND)
        self._deadline = perf_counter_ns() + max(self._length, _TIME_TO_START) - _TIME_TO_END
        self._seen: tuple[Epoch | None, int] = (None, 0)

    def __bool__(self) -> bool:
        return bool(self.steps or self.seconds)

    def last_step_of(self, loop: "LiveLoop") -> int | None:
        return self.last_step

    def sampled(self, frame: FrameType, time: int) -> None:
        """The program spent `time` at `frame`, in no loop."""
        if self.seconds and not self._stepping and self._imported < _TIME_TO_IMPORT:
            files = (each.f_code.co_filename for each in frames_from(frame))
            if "<frozen importlib._bootstrap>" in files:
                self._imported += time
                self._deadline += time

    def is_overdue(self) -> bool:
        return bool(self.seconds) and perf_counter_ns() > self._deadline + _TIME_TO_END

    def reached(self, current: "Epoch | None") -> bool:
        """Ask after each event. If it is so between steps, the step that has just begun is cancelled."""
        now = perf_counter_ns()
        if current and not self._stepping:
            self._stepping, self._deadline = True, now + self._length
        seen, self._seen = self._seen, (current, current.count if current else 0)
        between = current is not None and seen != self._seen
        reached = self.is_overdue() or (between and bool(self.seconds) and now > self._deadline)
        if current is None:
            return reached
        # An optimizer marks the end of a step, not its start, so its loop is one step further on.
        ended = current.loop.record.counted_by == "optimizer"
        if self.steps:
            reached |= current.loop.steps + current.loop.other_steps + len(current.held) + ended >= self.steps
        if reached and not ended:
            current.step.exhausted, current.step.worked = True, False
        return reached
