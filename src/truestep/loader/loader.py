"""The public class."""

import inspect
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

from truestep.loader import device as devices
from truestep.loader import epoch, explanation, frameworks, workers
from truestep.loader.fallback import CachedSamples, Finishing, TransformThenCollate, finish
from truestep.loader.maker import Destination, Maker, load_kernels
from truestep.loader.options import NAMES, Options, names_taken
from truestep.loader.order import Order
from truestep.loader.pace import Pace
from truestep.loader.plan import Plan
from truestep.loader.planning import Memory, check_batchable, make_plan
from truestep.loader.seeding import Seeding
from truestep.loader.sources.cache import Cache
from truestep.loader.sources.source import leaves_of
from truestep.loader.sources.state import Snapshot
from truestep.loader.threads import thread_count
from truestep.loader.transforms.steps import fingerprint
from truestep.loader.watch import Watch

_T_co = TypeVar("_T_co", covariant=True)
_TAKES_IN_ORDER = "in_order" in inspect.signature(DataLoader.__init__).parameters  # from torch 2.6


class _State:
    """What a loader keeps between epochs."""

    def __init__(self, cache: Cache | None = None, warned: str | None = None) -> None:
        self.memory = Memory(cache or Cache())
        self.warned = warned
        self.residents = devices.Residents()
        self.obstacles: list[str] = []  # in the latest plan
        self.epochs = 0
        self.costs: workers.Costs | None = None
        # With persistent workers: the seed of the first epoch, and their loader with what it was made for.
        self.seed: int | None = None
        self.workers: tuple[Any, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "workers": None, "costs": None}


class Loader(DataLoader[_T_co]):
    """A DataLoader that fetches and transforms a batch at a time.

    It takes every argument of `torch.utils.data.DataLoader`, and gives the same batches in the same order.
    What it does not recognise still works, at DataLoader's speed and with a warning; see `explain`.

    Args:
        device: Where batches are wanted. Small data is kept there, and larger data is streamed.
        transform: Applied to each sample's first field, after the dataset's own transform.
        batch_transform: Applied last, on the device. It takes and returns the whole batch.
        cache: Read each sample of an unrecognised map-style dataset once, now, and keep it in memory.
        device_memory: The most bytes of data to keep on `device`. 0 streams everything.
        reduced_decode: Decode a large JPEG at a smaller scale, which changes its pixels a little.
    """

    device: torch.device | None
    transform: Callable[[Any], Any] | None
    batch_transform: Callable[[Any], Any] | None
    cache: bool
    device_memory: float | None
    reduced_decode: bool

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: torch.device | str | int | None = None,
        transform: Callable[[Any], Any] | None = None,
        batch_transform: Callable[[Any], Any] | None = None,
        cache: bool = False,
        device_memory: float | None = None,
        reduced_decode: bool = False,
    ) -> None:
        original = frameworks.rebuilt_by_lightning()
        if isinstance(collate_fn, frameworks.Carrier):
            carried = collate_fn.options
            device = carried.device if device is None else device
            transform = carried.transform if transform is None else transform
            batch_transform = carried.batch_transform if batch_transform is None else batch_transform
            device_memory = carried.device_memory if device_memory is None else device_memory
            reduced_decode = reduced_decode or carried.reduced_decode
            collate_fn = collate_fn.collate_fn
        if not hasattr(dataset, "__getitem__") and not isinstance(dataset, torch.utils.data.IterableDataset):
            raise TypeError(f"dataset must be indexable or an IterableDataset, not {type(dataset).__name__}")
        self._given_options = Options(
            device, transform, batch_transform, cache, device_memory, reduced_decode
        )
        vars(self).update({name: getattr(self._given_options, name) for name in self._option_names()})
        self.in_order = in_order
        self._between_epochs = _State()
        if isinstance(original, Loader):
            self._between_epochs = _State(
                original._between_epochs.memory.cache, original._between_epochs.warned
            )
        newer: dict[str, Any] = {"in_order": in_order} if _TAKES_IN_ORDER else {}
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            **newer,
        )
        plan = self._plan()
        # Many datasets are made ready only as each epoch begins.
        if not any(tracer.raised for tracer in self._between_epochs.memory.tracers.values()):
            self._warn(plan)

    @property
    def collate_fn(self) -> Callable[[Any], Any]:
        """As given; but where a loader built from it would lose something, a function that carries that."""
        options = self._options()
        if frameworks.is_accelerate(sys._getframe(1)):
            frameworks.follow_into_accelerate()
        elif options.transform is None and options.batch_transform is None and options.device is None:
            return self._collate_fn
        return frameworks.Carrier(self, options, self._collate_fn)

    @collate_fn.setter
    def collate_fn(self, function: Callable[[Any], Any]) -> None:
        # Under its public name, where Lightning looks for the arguments to rebuild with.
        vars(self)["collate_fn"] = (
            function.collate_fn if isinstance(function, frameworks.Carrier) else function
        )

    @property
    def _collate_fn(self) -> Callable[[Any], Any]:
        function: Callable[[Any], Any] = vars(self)["collate_fn"]
        return function

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        plan, state = self._plan(), self._between_epochs
        options = plan.options
        self._warn(plan)
        if plan.obstacles:
            return self._through_dataloader(plan)
        check_batchable(plan)
        state.epochs += self.persistent_workers
        costs = self._costs(plan) if plan.shared else None
        if costs and costs.favour_workers:
            return self._through_workers(plan, costs)
        order = Order(self, state.seed)
        state.seed = order.seed if self.persistent_workers else None
        pace = Pace.of(plan, order, thread_count(self.num_workers, plan.decodes))
        seeding = Seeding(order.transform_seed, state.epochs, per_batch=plan.shared)
        schedule = epoch.Schedule(partial(self._maker, plan, seeding, pace), order, pace)
        last_step = (
            None if options.batch_transform is None else partial(finish, None, options.batch_transform)
        )
        next_run = workers.timed(schedule.next_run, costs) if costs else schedule.next_run
        return epoch.LoaderIter(next_run, schedule.close, self.__len__, last_step)

    def explain(self) -> str:
        """How the next epoch's batches will be made, and what, if anything, is done one sample at a time."""
        plan = self._plan()
        processes = self.num_workers if plan.shared and self._costs(plan).favour_workers else 0
        return explanation.explain(plan, self._between_epochs.residents, processes)

    def check_worker_number_rationality(self) -> None:
        """Left to the DataLoader that starts the workers, if one does."""

    def _option_names(self) -> list[str]:
        return [name for name in NAMES if name not in names_taken(type(self), Loader)]  # type: ignore[arg-type]

    def _options(self) -> Options:
        """As given, or as set since."""
        given = self._given_options
        now = {name: getattr(self, name) for name in self._option_names()}
        return (
            given
            if all(value is getattr(given, name) for name, value in now.items())
            else replace(given, **now)
        )

    def _plan(self) -> Plan:
        plan = make_plan(self, self._collate_fn, self._options(), self._between_epochs.memory)
        self._between_epochs.obstacles = plan.obstacles
        return plan

    def _warn(self, plan: Plan) -> None:
        message = explanation.warning(plan)
        if message and message != self._between_epochs.warned:
            self._between_epochs.warned = message
            warnings.warn(message, stacklevel=3)

    def _maker(self, plan: Plan, seeding: Seeding, pace: Pace, first_keys: Any) -> Maker:
        state = self._between_epochs
        if state.memory.learn(first_keys) and any(part.trace for part in plan.parts):
            again = self._plan()
            alike = not again.obstacles and again.waits_for_the_loop == plan.waits_for_the_loop
            plan = again if alike else plan
        if plan.shared and plan.collate_fn:
            plan = replace(plan, collate_fn=partial(workers.collate_copies, plan.collate_fn))
        destination = Destination(plan.device, self.pin_memory, state.residents)
        return Maker(
            plan, seeding, pace, fetch=self._fetcher(plan), watch=self._watch(plan), destination=destination
        )

    def _fetcher(self, plan: Plan) -> Callable[[Any], Any]:
        collate, transform = plan.collate_fn or self._collate_fn, plan.options.transform
        if transform is not None:
            collate = TransformThenCollate(transform, collate, True)
        return partial(_fetch, self.dataset, collate)

    def _watch(self, plan: Plan) -> Watch | None:
        traced = any(part.trace for part in plan.parts)
        return Watch(plan, self) if traced else None

    def _costs(self, plan: Plan) -> workers.Costs:
        state, made_for = self._between_epochs, (plan.slow_steps, plan.own_code)
        if state.costs is None or state.costs.made_for != made_for:
            state.costs = workers.Costs(made_for, plan, self.timeout)
        return state.costs

    def _through_workers(self, plan: Plan, costs: workers.Costs) -> Iterator[Any]:
        state = self._between_epochs
        # Persistent workers hold a copy of everything, so they are replaced when something has changed.
        # New ones would start a counter or a generator of the user's over, so those are kept, as torch's are.
        used = self.dataset, plan.options.transform, self._collate_fn
        contents = Snapshot(used) if self.persistent_workers and not costs.keeps_state else None
        made_for = costs, type(plan.key), contents
        if state.workers and (
            state.workers[1][:2] == made_for[:2] if costs.keeps_state else state.workers[1] == made_for
        ):
            processes = state.workers[0]
        else:
            state.workers = None
            load_kernels(plan)
            threads = max(1, thread_count(0, plan.decodes) // self.num_workers)
            make = partial(_worker_maker, plan, threads, self._fetcher(plan), self._watch(plan))
            processes = workers.Workers(self, make, costs, state.memory.learn)
        batches = processes.epoch(state.seed, state.epochs)
        if self.persistent_workers:
            state.workers, state.seed = (processes, made_for), state.seed or batches.seed
        return _finished(batches, plan)

    def _through_dataloader(self, plan: Plan) -> Iterator[Any]:
        # Persistent workers hold copies of the transforms, so they are replaced when a transform is.
        names, options = ("transform", "target_transform"), plan.options
        transforms = [getattr(leaf, name, None) for leaf in leaves_of(self.dataset) for name in names]
        made_for = [fingerprint(transform) for transform in (*transforms, options.transform)]
        if self._between_epochs.workers and self._between_epochs.workers[1] == made_for:
            plain = self._between_epochs.workers[0]
        else:
            plain = object.__new__(DataLoader)
            vars(plain).update(vars(self), _between_epochs=None)
            if plan.cached:
                vars(plain)["dataset"] = CachedSamples(plan)
            elif options.transform is not None:
                batched = self.batch_sampler is not None
                plain.collate_fn = TransformThenCollate(options.transform, self._collate_fn, batched)
            self._between_epochs.workers = (plain, made_for) if self.persistent_workers else None
        plain._IterableDataset_len_called = self._IterableDataset_len_called  # for torch's warning of excess
        return _finished(iter(plain), plan)

    def _rebuilt_as(self, plain: DataLoader[Any]) -> "Loader[_T_co]":
        """A Loader like this one, with the dataset, samplers and other arguments of a plain DataLoader."""
        loader = object.__new__(type(self))
        vars(loader).update(vars(self))
        vars(loader).update(vars(plain), collate_fn=self._collate_fn)
        loader._between_epochs = _State(self._between_epochs.memory.cache, self._between_epochs.warned)
        return loader


def _finished(batches: Iterator[Any], plan: Plan) -> Iterator[Any]:
    if plan.device is None and plan.options.batch_transform is None:
        return batches
    return Finishing(batches, partial(finish, plan.device, plan.options.batch_transform))


def _worker_maker(
    plan: Plan, threads: int, fetch: Callable[[Any], Any], watch: Watch | None, seed: int, epoch: int
) -> Maker:
    seeding = Seeding(lambda: seed, epoch, per_batch=True)
    return Maker(plan, seeding, Pace.in_a_worker(plan, threads), fetch=fetch, watch=watch)


def _fetch(dataset: Any, collate: Callable[[Any], Any], keys: Any) -> Any:
    many = getattr(dataset, "__getitems__", None)
    return collate(many(keys) if many else [dataset[key] for key in keys])
