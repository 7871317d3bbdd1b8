"""One pass over a loader on the fast path."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.autograd import profiler
from torch.utils.data import default_collate
from torch.utils.data._utils.pin_memory import pin_memory

from truestep.loader import device as devices
from truestep.loader import feeds
from truestep.loader.feeds import Feed, Values
from truestep.loader.order import OddBatch, Order, Run
from truestep.loader.plan import Field, Plan
from truestep.loader.threads import ThreadPool, thread_count

# Small batches are made many at a time, since most of their cost is per call.
_RUN_BYTES_ON_HOST, _RUN_BYTES_ON_DEVICE = 2 << 20, 8 << 20
_MOST_BATCHES_IN_A_RUN = 256
_AHEAD_BYTES_PER_THREAD = 2 << 20  # further ahead, batches push one another out of the CPU's cache

_NOTHING = object()


class LoaderIter:
    """Hands out batches, and labels each fetch for torch.profiler as DataLoader's iterators do."""

    _LABEL = "enumerate(DataLoader)#LoaderIter.__next__"

    def __init__(self, maker: "Maker", length: Callable[[], int], last_step: Callable[[Any], Any] | None):
        self._maker, self._length, self._last_step = maker, length, last_step
        self._ready: Iterator[Any] = iter(())
        self._close = weakref.finalize(self, maker.close)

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
            ready = self._maker.next_run()
            if ready is None:
                self._close()
                raise StopIteration
            self._ready = ready
            batch = next(ready, _NOTHING)
        return batch if self._last_step is None else self._last_step(batch)


class Maker:
    """Starts runs of batches ahead of the loop, and finishes each when it is wanted."""

    def __init__(
        self,
        plan: Plan,
        order: Order,
        residents: devices.Residents,
        *,
        epoch: int,
        num_workers: int,
        pinned: bool,
        fetch_odd: Callable[[Any], Any],
    ) -> None:
        assert plan.source
        self._source, self._layout, self._fetch_odd = plan.source, plan.parts[0].table.layout, fetch_odd
        self._device = None if plan.device is None else devices.current(plan.device)
        self._pinned = pinned and torch.cuda.is_available() and self._device in (None, torch.device("cpu"))
        self._in_sequence = [in_sequence for _, in_sequence in self._layout.places()]
        decoding = any(field.images for part in plan.parts for field in part.fields)
        self._pool = ThreadPool(thread_count(num_workers, decoding))
        self._seeds = [epoch]
        self._seed = cache(order.transform_seed)
        batches_per_run, self._depth = self._pace(plan, order)
        self._feeds = self._make_feeds(plan, residents)
        self._runs = order.runs(batches_per_run)
        self._started: deque[Callable[[], Iterator[Any]]] = deque()

    def next_run(self) -> Iterator[Any] | None:
        while len(self._started) <= self._depth and (run := next(self._runs, None)) is not None:
            try:
                self._started.append(self._start(run))
            except IndexError as error:  # it belongs to a batch that has yet to be asked for
                self._started.append(partial(_raise, error))
        return self._started.popleft()() if self._started else None

    def close(self) -> None:
        self._pool.stop()
        self._runs, self._feeds = iter(()), []
        self._started.clear()

    def _make_feeds(self, plan: Plan, residents: devices.Residents) -> list[list[Feed]]:
        """For each field, a feed for each part of the dataset."""
        stored = plan.stored()
        placed: dict[Field, torch.Tensor | None] = dict(stored)
        if self._device is not None and self._device.type != "cpu":
            copies = residents.place(list(stored.values()), self._device, plan.options.device_memory)
            placed.update(zip(stored, copies, strict=True))
        threads = self._pool.threads
        pieces = 1 if self._depth >= threads else threads
        indices, seeds = feeds.DeviceIndices(), self._seeds

        seed = self._seed

        def make(field: Field, *place: int) -> Feed:
            rng = cache(lambda: np.random.default_rng([seed(), *seeds, *place]))
            if field.images:
                return field.images.feed(rng, self._pool, pinned=self._pinned, device=self._device)
            if field.pipeline is None:
                return feeds.SampleFeed(field.column, field.steps, rng)
            data = placed[field]
            if data is None and stored[field].device.type == "cpu":
                assert self._device
                return feeds.StreamFeed(stored[field], field.pipeline, rng, self._pool, self._device)
            data = stored[field] if data is None else data
            if data.device.type == "cpu":
                return feeds.HostFeed(
                    data, field.pipeline, rng, self._pool, pieces=pieces, pinned=self._pinned
                )
            return feeds.DeviceFeed(data, field.pipeline, rng, indices)

        return [
            [
                make(part.fields[at], part.fields.index(part.fields[at].leader or part.fields[at]), owner)
                for owner, part in enumerate(plan.parts)
            ]
            for at in range(len(self._in_sequence))
        ]

    def _pace(self, plan: Plan, order: Order) -> tuple[int, int]:
        """How many batches make a run, and how many runs are started before they are wanted."""
        if not order.known:
            return 1, order.ahead
        batch_bytes = max(1, order.batch_size * max(part.sample_bytes for part in plan.parts))
        on_host = self._device is None or self._device.type == "cpu"
        fitting = (_RUN_BYTES_ON_HOST if on_host else _RUN_BYTES_ON_DEVICE) // batch_bytes
        batches = 1 if plan.slow_steps else max(1, min(fitting, _MOST_BATCHES_IN_A_RUN))
        ahead = self._pool.threads * _AHEAD_BYTES_PER_THREAD // (batches * batch_bytes)
        return batches, max(1, min(ahead, self._pool.threads + 1))

    def _start(self, run: Run | OddBatch) -> Callable[[], Iterator[Any]]:
        if isinstance(run, OddBatch):
            return lambda: iter([self._placed(self._fetch_odd(run.keys))])
        rows, owners = self._source.locate(run.indices)
        if len(self._seeds) == 1:
            # Ranks often share a seed. Their shards differ, and so should their random transforms.
            self._seeds += rows[:1].tolist()
        if len(rows) == 0:
            pending = []
        elif owners is None:
            pending = [field[0].start(rows) for field in self._feeds]
        else:
            pending = [feeds.start_merged(field, rows, owners, self._placed) for field in self._feeds]

        def finish() -> Iterator[Any]:
            if run.on_arrival:
                run.on_arrival()
            fields = zip(pending, self._in_sequence, strict=False)
            columns = [self._split(values(), run.batch_size, in_sequence) for values, in_sequence in fields]
            return self._layout.batches(columns) if columns else iter(())

        return finish

    def _split(self, values: Values, size: int, in_sequence: bool) -> Sequence[Any]:
        if isinstance(values, list):
            # Strings are left in what they came in: a tuple for the field of a sequence, else a list.
            groups = (values[start : start + size] for start in range(0, len(values), size))
            return [self._placed(default_collate(tuple(g) if in_sequence else g)) for g in groups]  # type: ignore[arg-type]
        if self._pinned or (self._device is not None and values.device != self._device):
            values = self._placed(values)
        assert isinstance(values, torch.Tensor)
        # Ordinary views share a version counter: editing one batch would spoil backward() for the others.
        return values.unsafe_split(size) if values.shape[0] > size else (values,)

    def _placed(self, batch: Any) -> Any:
        if self._device is not None:
            batch = devices.upload_batch(batch, self._device)
        if self._pinned and not (isinstance(batch, torch.Tensor) and batch.device.type != "cpu"):
            batch = pin_memory(batch)
        return batch


def _raise(error: Exception) -> Iterator[Any]:
    raise error
