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
from truestep.loader.images.feeds import ImageFeeds
from truestep.loader.order import OddBatch, Order, Run
from truestep.loader.parts import ColumnsFeed, PartFeed, TraceFeed, start_merged
from truestep.loader.plan import Field, Part, Plan
from truestep.loader.sources.columns import Dense
from truestep.loader.threads import ThreadPool, thread_count
from truestep.loader.tracing.graph import Deviation
from truestep.loader.watch import Watch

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
        fetch: Callable[[Any], Any],
        watch: Watch | None,
    ) -> None:
        """`fetch` makes a batch as DataLoader would. `watch` says when a traced dataset needs that."""
        assert plan.source
        self._source, self._layout, self._fetch = plan.source, plan.parts[0].table.layout, fetch
        self._watch, self._collate_fn = watch, plan.collate_fn
        self._whole_samples = any(part.trace and part.trace.rest for part in plan.parts)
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

    def _make_feeds(self, plan: Plan, residents: devices.Residents) -> list[PartFeed]:
        stored = plan.stored()
        placed: dict[Field, torch.Tensor | None] = {}
        # A collate_fn is given the samples where the dataset has them.
        device, pinned = (None, False) if plan.collate_fn else (self._device, self._pinned)
        if device is not None and device.type != "cpu":
            copies = residents.place(list(stored.values()), device, plan.options.device_memory)
            placed.update(zip(stored, copies, strict=True))
        threads = self._pool.threads
        pieces = 1 if self._depth >= threads else threads
        indices, seed, seeds = feeds.DeviceIndices(), self._seed, self._seeds

        images = ImageFeeds(self._pool, reduced=plan.options.reduced_decode)

        def generator(*place: int) -> feeds.Rng:
            return cache(lambda: np.random.default_rng([seed(), *seeds, *place]))

        def make(field: Field, rng: feeds.Rng) -> Feed:
            pin = pinned and field.final
            if field.images:
                return images.make(field.images, rng, pinned=pin, device=device if field.final else None)
            if field.pipeline is None:
                return feeds.SampleFeed(field.column, field.steps, rng)
            assert isinstance(field.column, Dense)
            data = placed.get(field, field.column.data)
            if data is None and field.column.data.device.type == "cpu":
                assert device
                return feeds.StreamFeed(field.column.data, field.pipeline, rng, self._pool, device)
            data = field.column.data if data is None else data
            if data.device.type == "cpu":
                return feeds.HostFeed(data, field.pipeline, rng, self._pool, pieces=pieces, pinned=pin)
            return feeds.DeviceFeed(data, field.pipeline, rng, indices)

        def make_part(owner: int, part: Part) -> PartFeed:
            # A mask's generator starts as its image's does.
            own = [
                make(each, generator(part.fields.index(each.leader or each), owner)) for each in part.fields
            ]
            if part.trace:
                return TraceFeed(part, own, bool(plan.collate_fn), generator(len(own), owner))
            return ColumnsFeed(part, own, bool(plan.collate_fn))

        return [make_part(*pair) for pair in enumerate(plan.parts)]

    def _pace(self, plan: Plan, order: Order) -> tuple[int, int]:
        """How many batches make a run, and how many runs are started before they are wanted."""
        if not order.known:
            return 1, order.ahead
        batch_bytes = max(1, order.batch_size * max(part.sample_bytes for part in plan.parts))
        on_host = self._device is None or self._device.type == "cpu"
        fitting = (_RUN_BYTES_ON_HOST if on_host else _RUN_BYTES_ON_DEVICE) // batch_bytes
        batches = (
            1
            if any(part.waits_for_the_loop for part in plan.parts)
            else max(1, min(fitting, _MOST_BATCHES_IN_A_RUN))
        )
        ahead = self._pool.threads * _AHEAD_BYTES_PER_THREAD // (batches * batch_bytes)
        return batches, max(1, min(ahead, self._pool.threads + 1))

    def _start(self, run: Run | OddBatch) -> Callable[[], Iterator[Any]]:
        if isinstance(run, OddBatch):
            return lambda: iter([self._fetched(run.keys)])
        pending = None
        if len(run.indices) and not (self._watch and self._watch.refuses(run)):
            rows, owners = self._source.locate(run.indices)
            if len(self._seeds) == 1:
                # Ranks often share a seed. Their shards differ, and so should their random transforms.
                self._seeds += rows[:1].tolist()
            if owners is None:
                pending = self._feeds[0].start(rows)
            else:
                pending = start_merged(
                    self._feeds, rows, owners, _unmoved if self._collate_fn else self._placed
                )
        return partial(self._finish, run, pending)

    def _finish(self, run: Run, pending: Callable[[], list[Values]] | None) -> Iterator[Any]:
        if run.on_arrival:
            run.on_arrival()
        watch, starts = self._watch, range(0, len(run.indices), run.batch_size)
        if watch is None:
            return self._batches(pending(), run.batch_size) if pending else iter(())
        made, failure = None, None
        try:
            made = self._batches(pending(), run.batch_size) if pending and watch.holds() else None
        except Deviation as deviation:
            watch.note(deviation)
            failure = deviation.__cause__

        def batch(start: int) -> Any:
            if made is not None and (start == 0 or watch.holds()):
                return next(made)
            try:
                return self._fetched(watch.keys(run, start))
            except OSError as error:  # ours names the file
                raise failure if isinstance(failure, OSError) else error from None

        return map(batch, starts)  # unlike a generator, it goes on after an error

    def _batches(self, fields: list[Values], size: int) -> Iterator[Any]:
        if self._collate_fn or self._whole_samples:
            collate, samples = self._collate_fn or default_collate, self._layout.samples(fields)
            groups = (samples[start : start + size] for start in range(0, len(samples), size))
            return map(self._placed, map(collate, groups))
        try:
            return self._layout.batches(
                [
                    self._split(values, size, flag)
                    for values, flag in zip(fields, self._in_sequence, strict=True)
                ]
            )
        except Exception as error:
            if self._watch and len(fields[0]) > size:  # it belongs to one batch
                raise Deviation from error
            raise

    def _fetched(self, keys: Any) -> Any:
        return self._placed(self._fetch(keys))

    def _split(self, values: Values, size: int, in_sequence: bool) -> Sequence[Any]:
        if isinstance(values, list):
            # Strings are left in what they came in: a tuple for the field of a sequence, else a list.
            groups = (values[start : start + size] for start in range(0, len(values), size))
            return [self._placed(default_collate(tuple(g) if in_sequence else g)) for g in groups]  # type: ignore[arg-type]
        if self._pinned or (self._device is not None and values.device != self._device):
            values = self._placed(values)
        assert isinstance(values, torch.Tensor)
        # Ordinary views share a version counter: editing one batch would spoil backward() for the others.
        whole, rest = divmod(len(values), size)
        return (
            values.unsafe_split_with_sizes([size] * whole + [rest] * bool(rest))
            if len(values) > size
            else (values,)
        )

    def _placed(self, batch: Any) -> Any:
        if self._device is not None:
            batch = devices.upload_batch(batch, self._device)
        if self._pinned and not (isinstance(batch, torch.Tensor) and batch.device.type != "cpu"):
            batch = pin_memory(batch)
        return batch


def _raise(error: Exception) -> Iterator[Any]:
    raise error


def _unmoved(values: Any) -> Any:
    return values
