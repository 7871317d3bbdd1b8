"""Make runs of batches by a plan."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.pin_memory import pin_memory

from truestep.loader import device as devices
from truestep.loader import feeds
from truestep.loader.feeds import Feed, Values
from truestep.loader.images.feeds import ImageFeeds
from truestep.loader.keys import maker_of
from truestep.loader.order import OddBatch, Run
from truestep.loader.pace import Pace
from truestep.loader.parts import ColumnsFeed, PartFeed, Started, TraceFeed, start_merged
from truestep.loader.plan import Field, Part, Plan
from truestep.loader.seeding import Generators, Rng, Seeding
from truestep.loader.sources.columns import Dense, Form
from truestep.loader.threads import ThreadPool
from truestep.loader.tracing.edits import Edits
from truestep.loader.tracing.graph import Deviation, in_order
from truestep.loader.tracing.views import with_packed_windows
from truestep.loader.transforms.chain import Pipeline, obstacle
from truestep.loader.watch import Watch


class Destination(NamedTuple):
    device: torch.device | None
    pinned: bool
    residents: devices.Residents


class Maker:
    def __init__(
        self,
        plan: Plan,
        seeding: Seeding,
        pace: Pace,
        *,
        fetch: Callable[[Any], Any],
        watch: Watch | None,
        destination: Destination | None = None,
    ) -> None:
        """`fetch` makes a batch as DataLoader would, and `watch` says when a traced dataset needs that."""
        assert plan.source
        self._source, self._layout, self._fetch = plan.source, plan.parts[0].table.layout, fetch
        self._watch, self._seeding, self._pace = watch, seeding, pace
        self._pool = ThreadPool(pace.threads)
        self._as_key = maker_of(0 if plan.key is None else plan.key)
        self._for_workers = not plan.watched and destination is not None
        self._collate_fn = plan.collate_fn or (default_collate if plan.followed_in_part else None)
        device, pinned, residents = destination or Destination(None, False, devices.Residents())
        self._device = None if device is None else devices.current(device)
        self._pinned = pinned and torch.cuda.is_available() and self._device in (None, torch.device("cpu"))
        self._in_sequence = [in_sequence for _, in_sequence in self._layout.places()]
        self._feeds = self._make_feeds(plan, residents)

    def start(self, run: Run | OddBatch, number: int) -> Callable[[], Iterator[Any]]:
        """Begin whatever can be done ahead. The result gives the batches, once they are wanted."""
        if isinstance(run, OddBatch):
            return lambda: iter([self._fetched(run.keys)])
        if run.batch_size < self._pace.fewest:
            return partial(self._one_by_one, run)
        started, generators = None, None
        if not self._source.has(run.indices):
            if len(run.indices) > run.batch_size:
                return partial(self._apart, run)
            # Only the dataset knows what it makes of such an index.
            return lambda: iter([self._fetched_from(run, 0)])
        if len(run.indices) and not (self._watch and self._watch.refuses(run)):
            rows, owners = self._source.places_of(run.indices)
            generators = self._seeding.begin(number, rows)
            if owners is None:
                started = self._feeds[0].start(rows)
            else:
                started = start_merged(self._feeds, rows, owners, _same if self._collate_fn else self._placed)
        return partial(self._finish, run, started, generators)

    def close(self) -> None:
        self._pool.stop()
        self._feeds = []

    def _make_feeds(self, plan: Plan, residents: devices.Residents) -> list[PartFeed]:
        stored, pieces = plan.stored(), self._pace.pieces
        placed: dict[Field, torch.Tensor | None] = {}
        device, pinned = (None, False) if plan.made_on_host else (self._device, self._pinned)
        if device is not None and device.type != "cpu":
            copies = residents.place(list(stored.values()), device, plan.options.device_memory)
            placed.update(zip(stored, copies, strict=True))
        indices, images = feeds.DeviceIndices(), ImageFeeds(self._pool, reduced=plan.options.reduced_decode)

        def make(field: Field, rng: Rng) -> Feed:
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
                if not field.steps and (self._pace.checks_whole or not plan.watched):
                    data = with_packed_windows(data)
                return feeds.HostFeed(data, field.pipeline, rng, self._pool, pieces=pieces, pinned=pin)
            return feeds.DeviceFeed(data, field.pipeline, rng, indices)

        def make_part(owner: int, part: Part) -> PartFeed:
            # A mask's generator starts as its image's does.
            places = [part.fields.index(each.leader or each) for each in part.fields]
            own = list(map(make, part.fields, (Rng(self._seeding, at, owner) for at in places)))
            if not part.trace:
                return ColumnsFeed(part, own, bool(plan.collate_fn))
            reads = zip(part.trace.program.reads, part.fields, strict=True)
            kept = [node for node, each in reads if placed.get(each) is not None]
            edits = (
                Edits(part.trace.program, kept, singly=self._pace.batches == 1, whole=self._pace.checks_whole)
                if plan.watched
                else None
            )
            return TraceFeed(part, own, bool(plan.collate_fn), Rng(self._seeding, len(own), owner), edits)

        return [make_part(*pair) for pair in enumerate(plan.parts)]

    def _finish(self, run: Run, started: Started | None, generators: Generators | None) -> Iterator[Any]:
        self._seeding.current = generators or self._seeding.current
        watch, size = self._watch, run.batch_size
        last_step = self._collated if self._collate_fn else _same
        if watch is None:
            try:
                made = self._batches(started.fields(), size) if started else iter(())
            except Exception:
                if len(run.indices) <= size:
                    raise
                return self._apart(run)
            return map(last_step, made) if self._collate_fn else made
        ready, failure = None, None
        try:
            if started and watch.holds() and started.unchanged(0, size):
                ready = self._batches(started.fields(), size)
        except Deviation as deviation:
            watch.note(deviation)
            failure = deviation.__cause__
            if isinstance(failure, OSError) and len(run.indices) > size:
                return self._apart(run)

        def batch(start: int) -> Any:
            if started and ready is not None:
                found = next(ready)
                if start == 0 or (watch.holds() and started.unchanged(start, start + size)):
                    return last_step(found)
            try:
                return self._fetched_from(run, start)
            except OSError as error:  # ours names the file
                raise (
                    failure if isinstance(failure, OSError) and str(error) in str(failure) else error
                ) from None

        return map(batch, range(0, len(run.indices), size))  # unlike a generator, it goes on after an error

    def _apart(self, run: Run) -> Iterator[Any]:
        """Make each batch alone, so that an error comes at its own and costs no other."""
        size = run.batch_size
        runs = (Run(run.indices[start : start + size], size) for start in range(0, len(run.indices), size))
        return map(lambda each: next(self.start(each, 0)()), runs)  # noqa: C417  (it goes on after an error)

    def _fetched_from(self, run: Run, start: int) -> Any:
        """Workers would not have drawn from the loop's generators."""
        with self._seeding.globally(int(run.indices[start])) if self._for_workers else nullcontext():
            return self._fetched(run.keys_from(self._as_key, start))

    def _one_by_one(self, run: Run) -> Iterator[Any]:
        keys = partial(run.keys_from, self._as_key)
        return map(self._fetched, map(keys, range(0, len(run.indices), run.batch_size)))

    def _batches(self, fields: list[Values], size: int) -> Iterator[Any]:
        """For a collate_fn, they are lists of samples."""
        if self._collate_fn:
            samples = self._layout.samples(fields)
            return (samples[start : start + size] for start in range(0, len(samples), size))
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

    def _collated(self, samples: list[Any]) -> Any:
        assert self._collate_fn
        return self._placed(self._collate_fn(samples))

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
        whole, rest = divmod(values.shape[0], size)
        if whole + bool(rest) <= 1:
            return (values,)
        # Ordinary views share a version counter: editing one batch would spoil backward() for the others.
        return values.unsafe_split_with_sizes([size] * whole + [rest] * bool(rest))

    def _placed(self, batch: Any) -> Any:
        if self._device is not None:
            batch = devices.upload_batch(batch, self._device)
        if self._pinned and not (isinstance(batch, torch.Tensor) and batch.device.type != "cpu"):
            batch = pin_memory(batch)
        return batch


def load_kernels(plan: Plan) -> None:
    """Before a fork, so that each worker need not. A per-sample step is taken to keep its input's form."""
    chains: list[tuple[list[Any], Form | None, torch.Tensor | None]] = []
    for part in plan.parts:
        for field in part.fields:
            if isinstance(field.column, Dense):
                chains.append((field.steps, field.column.form, field.column.data))
            elif field.images and (program := field.images.program(bytes_only=False)):
                program.bind_addresses()
                after = field.images.batched.after if field.images.batched else None
                chains.append((field.images.rest, after, None))
        if part.trace:
            forms, found = part.trace.program.forms, part.trace.program.chains.values()
            for source, nodes in found:
                known = next(each for each in reversed(list(in_order([source]))) if not each.opaque)
                chains.append(([each.function for each in nodes], forms[known], None))
    for steps, form, data in chains:
        pipeline = form and Pipeline([step for step in steps if obstacle(step) is None], form)
        if form and pipeline and pipeline.program:
            packed = torch.empty((1, *form.shape), dtype=form.dtype, device="cpu")
            for example in (packed,) if data is None else (packed, data):
                pipeline.program.bind(pipeline.view(example))


def _same(values: Any) -> Any:
    return values
