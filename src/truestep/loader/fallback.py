"""The pieces that let torch's DataLoader make a Loader's batches."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

from truestep.loader.annotations import is_annotated, transform_together
from truestep.loader.device import upload_batch
from truestep.loader.plan import Plan
from truestep.loader.sources.columns import Dense, unstack
from truestep.loader.sources.layout import first_field, with_first_field
from truestep.loader.sources.source import as_indices
from truestep.loader.transforms.chain import Chain
from truestep.loader.transforms.lowering import takes_array_as_tensor
from truestep.loader.transforms.steps import apply_steps, name_of, steps_of


class TransformThenCollate:
    """A collate_fn that first applies `transform=`, to all the samples at once where it can."""

    def __init__(self, transform: Any, collate_fn: Callable[[Any], Any], batched: bool) -> None:
        self._transform, self._collate_fn, self._batched = transform, collate_fn, batched
        self._steps = steps_of(transform)
        self._chain = Chain(self._steps)

    def __reduce__(self) -> Any:
        return TransformThenCollate, (self._transform, self._collate_fn, self._batched)

    def __call__(self, samples: Any) -> Any:
        if self._transform is None:
            return self._collate_fn(samples)
        if is_annotated(samples[0] if self._batched else samples):
            together = partial(transform_together, self._steps)
            return self._collate_fn(list(map(together, samples)) if self._batched else together(samples))
        if not self._batched:
            return self._collate_fn(with_first_field(samples, self._transform(self._input(samples))))
        values = self._chain([self._input(sample) for sample in samples], _rng_from_torch)
        if isinstance(values, Dense):
            if self._collate_fn is default_collate and values.kind != "pil":
                return with_first_field(
                    default_collate([with_first_field(s, 0) for s in samples]), values.data
                )
            values = unstack(values.data, values.kind)
        return self._collate_fn([with_first_field(*pair) for pair in zip(samples, values, strict=True)])

    def _input(self, sample: Any) -> Any:
        value = first_field(sample)
        if isinstance(value, np.ndarray) and takes_array_as_tensor(self._steps, value.shape):
            return torch.from_numpy(value.copy())
        return value


def _rng_from_torch() -> np.random.Generator:
    # DataLoader seeds torch's generator in each worker.
    return np.random.default_rng(int(torch.empty((), dtype=torch.int64, device="cpu").random_()))


class CachedSamples(Dataset[Any]):
    """A plan's columns as a dataset, with every transform applied."""

    def __init__(self, plan: Plan) -> None:
        assert plan.source
        # The user's datasets are left behind, so that workers are not sent them as well.
        self._source = plan.source.without_leaves()
        self._parts = [
            (part.table.layout, [(f.column, [] if f.leader else f.steps) for f in part.fields])
            for part in plan.parts
        ]
        self._added = steps_of(plan.options.transform)

    def __len__(self) -> int:
        return self._source.size

    def __getitems__(self, indices: Any) -> list[Any]:
        found = as_indices(indices)
        if found is None or len(self._parts) > 1 or self._added:
            return [self[index] for index in indices]
        layout, fields = self._parts[0]
        rows, _ = self._source.locate(found)
        samples = zip(*(column.values(rows) for column, _ in fields), strict=True)
        steps = [steps for _, steps in fields]
        if any(steps):
            return [layout.sample(list(map(apply_steps, steps, values))) for values in samples]
        return layout.samples(list(zip(*samples, strict=True)))

    def __getitem__(self, index: Any) -> Any:
        if not hasattr(index, "__index__"):
            raise TypeError(f"cache=True needs integer indices, but the sampler gave {type(index).__name__}")
        rows, owners = self._source.locate(np.array([index.__index__()], np.int64))
        layout, fields = self._parts[0 if owners is None else owners[0]]
        values, steps = [column.values(rows)[0] for column, _ in fields], [steps for _, steps in fields]
        if self._added and is_annotated(layout.sample(values)):
            steps[0] = steps[0][: -len(self._added)]
            return transform_together(self._added, layout.sample(list(map(apply_steps, steps, values))))
        return layout.sample(list(map(apply_steps, steps, values)))


def finish(device: torch.device | None, batch_transform: Callable[[Any], Any] | None, batch: Any) -> Any:
    """The last things done to a batch."""
    if device is not None:
        batch = upload_batch(batch, device)
    if batch_transform is not None and (batch := batch_transform(batch)) is None:
        raise TypeError(
            f"batch_transform ({name_of(batch_transform)}) returned None; it must return the batch"
        )
    return batch


class Finishing:
    """DataLoader's iterator, with a last step for each batch."""

    def __init__(self, batches: Any, last_step: Callable[[Any], Any]) -> None:
        self._batches, self._last_step = batches, last_step

    def __iter__(self) -> Iterator[Any]:
        return self

    def __len__(self) -> int:
        return len(self._batches)

    def __next__(self) -> Any:
        batch = next(self._batches)
        if not torch.autograd.profiler._is_profiler_enabled:
            return self._last_step(batch)
        with torch.autograd.profiler.record_function("enumerate(DataLoader)#Finishing.__next__"):
            return self._last_step(batch)
