"""The indices of an epoch's batches, taking from each random generator what DataLoader takes, and when."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch.utils import data

from truestep.loader.sources.columns import Rows
from truestep.loader.sources.source import as_indices

# These draw all they need before they give an index, so reading them to the end early changes nothing.
_DRAWN_AT_ONCE = (data.DistributedSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_MOST_DRAWN_AHEAD = 1 << 20  # a larger num_samples stands for "endless"


class Run(NamedTuple):
    """Consecutive batches that are made together. All but the last have `batch_size` samples."""

    indices: Rows
    batch_size: int
    # To be called just before the first of them is handed out.
    on_arrival: Callable[[], object] | None = None
    # The indices as a sampler of the user's gave them.
    keys: Any = None

    def keys_from(self, as_key: Callable[[int], Any], start: int) -> Any:
        """The indices of one of the batches, as the sampler gave them."""
        if self.keys is not None:
            return self.keys
        indices = self.indices[start : start + self.batch_size].tolist()
        return indices if as_key is int else list(map(as_key, indices))


class OddBatch(NamedTuple):
    """What a sampler gave in place of a list of integers."""

    keys: Any


class Order:
    """Make one for each `iter()` of a loader. `seed` is the number that DataLoader seeds its workers with."""

    def __init__(self, loader: data.DataLoader[Any], seed: int | None = None) -> None:
        """Pass `seed` where DataLoader would not draw one, as when its workers persist."""
        self._batches = cast(Any, loader.batch_sampler)
        self.known = is_known(self._batches)
        # With workers, DataLoader asks its sampler for this many batches more than it has handed out.
        self.ahead = loader.num_workers * (loader.prefetch_factor or 0)
        self._pulled: Iterator[Any] = iter(()) if self.known else iter(self._batches)
        if seed is None:
            seed = _draw_seed(loader.generator)
            if loader.num_workers and not self.known:
                self._pulled = iter(self._batches)
        self.seed = seed
        self._seeds_transforms = loader.generator is None or loader.num_workers > 0

    def transform_seed(self) -> int:
        """Without workers, DataLoader's transforms draw from the global generator, not the loader's."""
        return self.seed if self._seeds_transforms else _draw_seed(None)

    @property
    def batch_size(self) -> int:
        """Only for a known sampler."""
        return int(self._batches.batch_size)

    def runs(self, batches_per_run: int) -> Iterator[Run | OddBatch]:
        if not self.known:
            return map(single_run, chain(list(islice(self._pulled, self.ahead)), self._pulled))
        runs = self._whole_epoch(batches_per_run)
        if self.ahead:
            next(runs)
        return (run for run in runs if run is not None)

    def _whole_epoch(self, batches_per_run: int) -> Iterator[Run | None]:
        """Yields None once the order has been drawn, and then the runs."""
        size = self.batch_size
        indices, last_draw = _drawn(self._batches.sampler)
        # Where, in samples handed out, DataLoader would find that the sampler has no more.
        exhausted = (len(indices) // size - self.ahead) * size
        if last_draw and exhausted < 0:
            last_draw()
            last_draw = None
        end = len(indices) // size * size if self._batches.drop_last else len(indices)
        yield None
        starts = sorted({*range(0, end, size * batches_per_run), *([exhausted] if last_draw else [])})
        for start, stop in zip(starts, [*starts[1:], end], strict=False):
            yield Run(indices[start:stop], size, last_draw if start == exhausted else None)


def is_known(batches: Any) -> bool:
    """Whether the whole order can be taken at the start. Other samplers are asked batch by batch."""
    if type(batches) is not data.BatchSampler:
        return False
    sampler = batches.sampler
    if type(sampler) is data.RandomSampler:
        finite = sampler.num_samples <= max(_MOST_DRAWN_AHEAD, len(sampler.data_source))
        return (sampler.generator is None and finite) or _is_one_shuffle(sampler)
    return type(sampler) in (data.SequentialSampler, *_DRAWN_AT_ONCE) and _has_integers(sampler)


def _has_integers(sampler: Any) -> bool:
    return not hasattr(sampler, "indices") or as_indices(sampler.indices) is not None


def _is_one_shuffle(sampler: Any) -> bool:
    return not sampler.replacement and sampler.num_samples == len(sampler.data_source)


def _draw_seed(generator: torch.Generator | None) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())


def _drawn(sampler: Any) -> tuple[Rows, Callable[[], object] | None]:
    """All of the sampler's indices, and what it does to its generator when it runs out."""
    if type(sampler) is data.SequentialSampler:
        return np.arange(len(sampler), dtype=np.int64), None
    if type(sampler) is not data.RandomSampler or not _is_one_shuffle(sampler):
        return np.fromiter(sampler, np.int64), None
    count, generator = len(sampler), sampler.generator
    if generator is None:
        return torch.randperm(count, generator=torch.Generator().manual_seed(_draw_seed(None))).numpy(), None

    def shuffle() -> torch.Tensor:
        return torch.randperm(count, generator=generator)

    return shuffle().cpu().numpy(), shuffle


def single_run(batch: Iterable[Any]) -> Run | OddBatch:
    keys = list(batch) if isinstance(batch, Iterator) else batch
    indices = as_indices(keys)
    return OddBatch(keys) if indices is None or not len(indices) else Run(indices, len(indices), keys=keys)
