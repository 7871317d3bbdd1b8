"""Describing a loader's batches sample by sample, so that their distributions can be compared."""

import contextlib
import copy
import zlib
from collections.abc import Callable, Iterator
from itertools import islice
from time import monotonic
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from truestep.capture.results.alignment import reseed
from truestep.capture.results.prints import as_floats, folded, leaves, plainly, to_numpy
from truestep.capture.results.seen import DrawnBatch, LoaderSeen

# A flip leaves the distribution of most pictures as it is. It shows only where the same picture is drawn
# again and again, and a crop's 81 places must then each come up more than once.
_REPEATED, _DRAWS = 4, 256
_DISTINCT = 64  # samples, to see that what is not drawn is the same
_BATCH = 16  # one draw may serve a whole batch, so it is the number of batches that counts
_SECONDS, _FEWEST_BATCHES = 4.0, 24  # slow samples get this long, unless that would leave no power
_COLUMNS = 61  # of a sample's sketch: a prime
_OUTLINE, _SMALLEST_PICTURE = 4, 16  # cells along a side, each of several pixels
_IN_ORDER = 4096  # indices of an epoch, which show how it is shuffled


def probe(
    loader: DataLoader[Any], iterate: Callable[[Any], Iterator[Any]], seen: LoaderSeen, side: str
) -> None:
    """Draw from a copy of the loader. What cannot be drawn stays empty. Each side has its own draws."""
    if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
        return
    with contextlib.suppress(Exception):
        seen.length = len(loader)
    with contextlib.suppress(Exception):
        reseed("order")
        seen.orders = [_order(loader), _order(loader)]
        reseed(side)
        size, count = min(len(seen.orders[0][0]), _BATCH), len(loader.dataset)  # type: ignore[arg-type]
        distinct = np.random.Generator(np.random.PCG64(0)).permutation(count)[:_DISTINCT].tolist()
        twice = (distinct * _DISTINCT)[: _DISTINCT // size * size] * 2
        again = (distinct * _REPEATED)[:_REPEATED] * _DRAWS
        batches = BatchSampler(twice + again, size, drop_last=True)
        drawn, deadline = [], monotonic() + _SECONDS
        for samples, batch in zip(batches, iterate(_with(loader, batches)), strict=False):
            drawn.append(described(batch, samples))
            if monotonic() > deadline and len(drawn) * size >= len(twice) + _FEWEST_BATCHES * _BATCH:
                break
        seen.twice, seen.again = drawn[: len(twice) // size], drawn[len(twice) // size :]


def _order(loader: Any) -> list[list[int]]:
    batches, count = [], 0
    for batch in loader.batch_sampler:
        batches.append([int(each) for each in batch])
        if (count := count + len(batches[-1])) >= _IN_ORDER:
            break
    return batches


def _with(loader: Any, batches: BatchSampler) -> Any:
    other = object.__new__(type(loader))
    vars(other).update(vars(loader), batch_sampler=batches, persistent_workers=False, _iterator=None)
    if "_between_epochs" in vars(other):  # truestep.Loader's
        other._between_epochs = copy.copy(other._between_epochs)
        other._between_epochs.workers = None
    return other


def described(batch: Any, samples: list[int]) -> DrawnBatch:
    drawn = DrawnBatch(samples)
    for path, tensor in [*leaves(batch), *_texts(batch)]:
        with plainly(tensor.device):
            values = as_floats(tensor).float().nan_to_num(0.0, 0.0, 0.0)
            # A part that is not cut by sample stands for each of them.
            rows = values if values.shape[:1] == (len(samples),) else values[None]
            if rows.numel():
                sketch = to_numpy(folded(rows.reshape(len(rows), -1), _COLUMNS))
                sketch = np.pad(sketch, ((0, 0), (0, _COLUMNS - sketch.shape[1])))
                repeats = len(samples) // len(rows)
                drawn.sketches[path] = sketch.repeat(repeats, 0)
                if rows.ndim > 3 and min(rows.shape[-2:]) >= _SMALLEST_PICTURE:
                    drawn.outlines[path] = to_numpy(_outlines(rows)).repeat(repeats, 0)
                drawn.traits[path] = to_numpy(traits_of(rows)).repeat(repeats, 0)
        if not tensor.is_floating_point() and tensor.dtype != torch.uint8:
            drawn.whole.add(path)
    return drawn


def traits_of(rows: torch.Tensor) -> torch.Tensor:
    """Of each: its range, size, mean and spread, and the steps along its last three dimensions."""
    flat = rows.reshape(len(rows), -1)
    traits = [flat.amax(1) - flat.amin(1), torch.full_like(flat[:, 0], flat.shape[1])]
    traits += flat.mean(1), flat.std(1, correction=0)
    for axis in (-1, -2, -3):
        has_steps = rows.ndim > -axis and rows.shape[axis] > 1
        traits.append(rows.diff(dim=axis).abs().flatten(1).mean(1) if has_steps else 0 * traits[1])
    return torch.stack(traits, 1)


def _outlines(pictures: torch.Tensor) -> torch.Tensor:
    """The middle of each, blurred and at one contrast. A flip shows there through warps and jitter."""
    top, left = (length // 5 for length in pictures.shape[-2:])
    middles = pictures[..., top:-top, left:-left].flatten(1, -3)[:, :3]
    coarse = torch.nn.functional.adaptive_avg_pool2d(middles, _OUTLINE).flatten(2)
    return torch.nn.functional.normalize((coarse - coarse.mean(2, keepdim=True)).flatten(1), eps=1e-4)


def _texts(batch: Any) -> Iterator[tuple[str, torch.Tensor]]:
    parts = (
        batch.items() if isinstance(batch, dict) else enumerate(batch) if type(batch) in (list, tuple) else ()
    )
    for name, part in islice([("", batch), *parts], _BATCH):
        if type(part) in (list, tuple) and part and all(isinstance(each, str) for each in part):
            numbers = [zlib.crc32(each.encode(errors="replace")) >> 12 for each in part]
            yield f".{name}", torch.from_numpy(np.array(numbers))
