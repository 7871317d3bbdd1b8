"""Describing loaders, without reading from them."""

import contextlib
import weakref
from functools import cache
from time import perf_counter_ns
from typing import Any

import numpy as np
import torch
from torch.utils import data

from truestep.capture.facts.origins import Origins
from truestep.trace.saved.facts import LoaderFacts
from truestep.trace.saved.recording import LoaderRecord

# Another sampler's `__len__` may be slow, or draw random numbers.
_SIZED = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)
_MOST_LOADERS = 256  # past this, lengths no longer tell them apart: each step may make one of a new length
_ROUNDS, _TRIES = 500, 5  # of an empty loop: the quickest try is undisturbed, and all take under 0.1 ms


class LoaderRecords:
    """Like loaders opened from one place share a record, as when a new one is made each epoch."""

    def __init__(self, origins: Origins) -> None:
        self.origins = origins
        self._last: dict[int, weakref.ref[Any]] = {}  # the loader, by its record's id
        self._records: dict[tuple[object, ...], LoaderRecord] = {}
        self.samples: dict[int, int] = {}  # in an epoch, by a record's id, where the last batch may be short

    def describe(self, loader: Any, stack: int) -> LoaderRecord:
        """`loader` may also be an iterator over one."""
        dataset = _setting(loader, "dataset")
        while isinstance(dataset, data.Subset):
            dataset = dataset.dataset
        sampler = getattr(loader, "_index_sampler", None)
        batches = None
        if type(sampler) is data.BatchSampler and type(sampler.sampler) in _SIZED:
            batches = len(sampler)
        size = getattr(sampler, "batch_size", None)
        record = LoaderRecord(
            id=len(self._records),
            loader=type(loader).__name__,
            dataset=type(dataset).__name__,
            batch_size=size if isinstance(size, int) else None,
            batches=batches if len(self._records) < _MOST_LOADERS else None,
            workers=int(_setting(loader, "num_workers") or 0),
            persistent=bool(_setting(loader, "persistent_workers")),
            pin_memory=bool(_setting(loader, "pin_memory")),
        )
        key = (stack, record.dataset, record.batch_size, record.batches, record.workers)
        if key not in self._records:
            record.facts, record.python_round = _facts(loader), _python_round()
            record.made, record.dataset_made = map(self.origins.stack_of, (loader, dataset))
            with contextlib.suppress(Exception):  # the user's classes can fail in any way
                record.transforms_made = self._transforms_made(dataset)
            if record.batches and sampler and not sampler.drop_last:
                self.samples[record.id] = len(sampler.sampler)
        record = self._records.setdefault(key, record)
        if isinstance(loader, data.DataLoader):
            self._note_again(record, loader)
        return record

    def _note_again(self, record: LoaderRecord, loader: Any) -> None:
        last, self._last[record.id] = self._last.get(record.id), weakref.ref(loader)
        if record.made != self.origins.stack_of(loader):
            record.made = -1
        record.remade |= last is not None and last() is None
        if record.batches and (last is None or last() is not loader):
            with contextlib.suppress(Exception):  # the user's classes can fail in any way
                record.held += len(loader.dataset)

    def _transforms_made(self, dataset: object) -> dict[str, int]:
        from truestep.loader.transforms.steps import name_of, steps_of

        held = (value for value in vars(dataset).values() if callable(value))
        made = {name_of(step): self.origins.stack_of(step) for value in held for step in steps_of(value)}
        return {name: stack for name, stack in made.items() if stack >= 0}

    def mean_batch(self, record: LoaderRecord) -> float:
        """Its samples, or 0 if they are not known."""
        samples = self.samples.get(record.id)
        return samples / record.batches if samples and record.batches else record.batch_size or 0


@cache
def _python_round() -> float:
    def once() -> int:
        began = perf_counter_ns()
        for _ in range(_ROUNDS):
            pass
        return perf_counter_ns() - began

    return min(once() for _ in range(_TRIES)) / _ROUNDS


def _setting(loader: object, name: str) -> Any:
    return getattr(loader, name if hasattr(loader, "dataset") else f"_{name}", None)


def _facts(loader: object) -> LoaderFacts | None:
    """Called once for each loader, as its first epoch begins."""
    if not isinstance(loader, data.DataLoader):
        return None
    from truestep.capture.facts.dataset_state import names_read
    from truestep.loader.advice import advise

    advice = advise(loader)
    facts = LoaderFacts(
        source_is_fast=advice.source_is_fast,
        cacheable=advice.cacheable,
        default_collate=advice.default_collate,
        transforms=list(advice.transforms),
        per_sample_transforms=list(advice.per_sample_transforms),
        obstacles=list(advice.obstacles),
        shuffles=isinstance(loader.sampler, data.RandomSampler),
        iterable=isinstance(loader.dataset, data.IterableDataset),
        stays_slow=advice.stays_slow,
    )
    with contextlib.suppress(Exception):  # the user's classes can fail in any way
        facts.reads = names_read(loader)
    dataset = loader.dataset
    while isinstance(dataset, data.Subset):
        dataset, facts.subsets = dataset.dataset, facts.subsets + 1
    if advice.cacheable:
        with contextlib.suppress(Exception):  # the user's classes can fail in any way
            _add_attributes(facts, dataset)
    return facts


def _add_attributes(facts: LoaderFacts, dataset: Any) -> None:
    from truestep.loader.transforms.chain import obstacles
    from truestep.loader.transforms.steps import steps_of

    for name, value in {**vars(type(dataset)), **getattr(dataset, "__dict__", {})}.items():
        if name.startswith("__"):
            continue
        if isinstance(value, torch.Tensor):
            facts.on_device |= value.device.type != "cpu"
            if value.ndim and value.layout == torch.strided and len(value) == len(dataset):
                facts.tensors.append(name)
        elif type(value) is np.ndarray:
            if value.ndim and value.dtype.kind in "biuf" and len(value) == len(dataset):
                facts.arrays.append(name)
        elif value is None:
            facts.unset.append(name)
        elif callable(value) and not any(obstacles(steps_of(value), None)):
            facts.batched.append(name)
