"""One pass over a loader on the fast path."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.autograd import profiler

from truestep.loader.maker import Maker
from truestep.loader.order import OddBatch, Order, Run
from truestep.loader.pace import Pace

_NOTHING = object()


class LoaderIter:
    """Hands out batches, and labels each fetch for torch.profiler as DataLoader's iterators do."""

    _LABEL = "enumerate(DataLoader)#LoaderIter.__next__"

    def __init__(
        self,
        next_run: Callable[[], Iterator[Any] | None],
        close: Callable[[], None],
        length: Callable[[], int],
        last_step: Callable[[Any], Any] | None,
    ) -> None:
        self._next_run, self._length, self._last_step = next_run, length, last_step
        self._ready: Iterator[Any] = iter(())
        self._close = weakref.finalize(self, close)

    def __iter__(self) -> "LoaderIter":
        return self

    def __len__(self) -> int:
        return self._length()

    def __next__(self) -> Any:
        if profiler._is_profiler_enabled:
            with profiler.record_function(self._LABEL):
                return self._fetch(next(self._ready, _NOTHING))
        batch = next(self._ready, _NOTHING)
        return self._fetch(batch) if batch is _NOTHING or self._last_step is not None else batch

    def _fetch(self, batch: Any) -> Any:
        while batch is _NOTHING:
            self._ready = iter(())  # lets go of the last run, so that its memory can serve the next
            ready = self._next_run()
            if ready is None:
                self._close()
                raise StopIteration
            self._ready = ready
            batch = next(ready, _NOTHING)
        return batch if self._last_step is None else self._last_step(batch)


class Schedule:
    """Starts runs of batches ahead of the loop, and finishes each when it is wanted."""

    def __init__(self, new_maker: Callable[[Any], Maker], order: Order, pace: Pace) -> None:
        """`new_maker` is given the first indices of a sampler of the user's, and otherwise None."""
        self._maker = new_maker(None) if order.known else new_maker
        self._depth, self._together = pace.depth, pace.batches > 1
        self._runs: Iterator[tuple[int, Run | OddBatch]] = enumerate(order.runs(pace.batches))
        self._started: deque[tuple[Run | OddBatch, Callable[[], Iterator[Any]]]] = deque()

    def next_run(self) -> Iterator[Any] | None:
        with _for_any_use():
            self._start_runs()
        if not self._started:
            return None
        run, finish = self._started.popleft()
        if isinstance(run, Run) and run.on_arrival:
            run.on_arrival()
        with _for_any_use() if self._together else nullcontext():
            return finish()

    def _start_runs(self) -> None:
        while len(self._started) <= self._depth and (found := next(self._runs, None)) is not None:
            number, run = found
            if not isinstance(self._maker, Maker):
                self._maker = self._maker(run.keys)
            self._started.append((run, self._maker.start(run, number)))

    def close(self) -> None:
        if isinstance(self._maker, Maker):
            self._maker.close()
        self._runs = iter(())
        self._started.clear()


def _for_any_use() -> AbstractContextManager[Any]:
    """Later batches may be wanted for training, although this one is wanted in inference mode."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()
