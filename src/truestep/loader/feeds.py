"""Ways to make one field of a run of batches: on CPU threads, on a device, streamed, or sample by sample."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import torch

from truestep.loader import device as devices
from truestep.loader import seeding
from truestep.loader.buffers import Buffers, array_over, row_taker, tensor_over
from truestep.loader.sources.columns import Column, Dense, Rows
from truestep.loader.threads import ThreadPool
from truestep.loader.transforms import ops
from truestep.loader.transforms.chain import Chain, Pipeline, no_params

# The field's values for all the rows: stacked, or a list of samples that are yet to be collated.
Values = torch.Tensor | list[Any]
# A tensor's values are of the kind that the field's pipeline gives. Other feeds say which, with a Dense.
Pending = Callable[[], Values | Dense]
Rng = Callable[[], np.random.Generator]

_DRAWN_TOGETHER = 4096
_TASK_BYTES = 1 << 20  # handing over less than this to a thread costs more than it saves
_LONG_TASK_BYTES = 4 << 20  # the loop may be busy with a task of the next batch when its own is ready
_INLINE_BYTES = 512 << 10
_TINY_BYTES = 64 << 10


class Feed(Protocol):
    def start(self, rows: Rows) -> Pending:
        """Begin whatever can be done ahead. The result is called on the loop's thread, when it is wanted."""
        ...


class Draws:
    """A pipeline's parameters, drawn many at a time. A sample's do not depend on how they are taken."""

    def __init__(self, pipeline: Pipeline, rng: Rng) -> None:
        self._ops, self._rng = pipeline.ops if pipeline.random else None, rng
        self._left = no_params(0)

    def take(self, count: int) -> ops.Numbers:
        if self._ops is None:
            return no_params(count)
        if isinstance(self._rng, seeding.Rng) and self._rng.per_batch:
            return ops.draw(self._ops, self._rng(), count)
        if len(self._left) < count:
            blocks = range(len(self._left), count, _DRAWN_TOGETHER)
            drawn = [ops.draw(self._ops, self._rng(), _DRAWN_TOGETHER) for _ in blocks]
            self._left = np.concatenate([self._left, *drawn] if len(self._left) else drawn)
        taken, self._left = self._left[:count], self._left[count:]
        return taken


class HostFeed:
    """`pieces` is how many tasks to cut a run into: one will do where several runs are under way."""

    def __init__(
        self, data: torch.Tensor, pipeline: Pipeline, rng: Rng, pool: ThreadPool, *, pieces: int, pinned: bool
    ) -> None:
        self._pipeline, self._draws, self._pool, self._pieces = pipeline, Draws(pipeline, rng), pool, pieces
        self._buffers = Buffers(pinned=pinned)
        data, program = pipeline.view(data), pipeline.program
        self._done = program.covers if program else 0
        self._form = program.after if program else pipeline.before
        self._fill = program.bind(data) if program else _gatherer(data)
        self._row_bytes = max(self._form.nbytes, pipeline.before.nbytes)
        self._finished = self._done == len(pipeline.ops) and self._form.shape == pipeline.after.shape
        plain = not pipeline.ops and self._finished and not pinned and _is_packed(array_over(data))
        self._plain = array_over(data) if plain else None

    def start(self, rows: Rows) -> Pending:
        count = len(rows)
        size = count * self._row_bytes
        if self._plain is not None and size <= _TINY_BYTES:
            picked = tensor_over(self._plain.take(rows, 0), self._form.dtype)
            return lambda: picked
        params = self._draws.take(count)
        out = self._buffers.take((count, *self._form.shape), self._form.dtype)
        job = None
        if size <= _INLINE_BYTES and not self._done:
            self._fill(rows, params, out, 0, count)
        else:
            pieces = min(count, max(1, min(self._pieces, size // _TASK_BYTES), size // _LONG_TASK_BYTES))
            spans = pairwise(count * piece // pieces for piece in range(pieces + 1))
            job = self._pool.submit([partial(self._fill, rows, params, out, *span) for span in spans])

        def finish() -> Values:
            if job:
                self._pool.wait(job)
            return out if self._finished else self._pipeline.finish(out, params, self._done)

        return finish


class DeviceFeed:
    """The data is on the device, whose own queue does the reading ahead."""

    def __init__(self, data: torch.Tensor, pipeline: Pipeline, rng: Rng, indices: "DeviceIndices") -> None:
        self._data, self._pipeline, self._draws = pipeline.view(data), pipeline, Draws(pipeline, rng)
        self._indices = indices

    def start(self, rows: Rows) -> Pending:
        params = self._draws.take(len(rows))  # now, so that a mask keeps step with its image after an error

        def finish() -> Values:
            picked = self._data.index_select(0, self._indices.of(rows, self._data.device))
            return self._pipeline.finish(picked, params)

        return finish


class DeviceIndices:
    """Uploads a run's rows once for all of its fields."""

    def __init__(self) -> None:
        self._last: tuple[Rows, torch.Tensor] | None = None

    def of(self, rows: Rows, device: torch.device) -> torch.Tensor:
        if self._last is None or self._last[0] is not rows or self._last[1].device != device:
            self._last = rows, devices.upload(torch.from_numpy(rows), device)
        return self._last[1]


class StreamFeed:
    """A thread gathers the rows, as stored, into pinned memory and copies them over on a side stream."""

    def __init__(
        self, data: torch.Tensor, pipeline: Pipeline, rng: Rng, pool: ThreadPool, device: torch.device
    ):
        self._pipeline, self._draws, self._pool, self._device = pipeline, Draws(pipeline, rng), pool, device
        data = pipeline.view(data)
        order = sorted(range(1, data.ndim), key=data.stride().__getitem__, reverse=True)
        self._stored = data.permute(0, *order)
        self._restore = [0, *(1 + order.index(dim) for dim in range(1, data.ndim))]
        self._gather = _gatherer(self._stored)
        self._stream = devices.side_stream(device) if device.type == "cuda" else None

    def start(self, rows: Rows) -> Pending:
        sent: list[Any] = []
        params = self._draws.take(len(rows))
        job = self._pool.submit([lambda: sent.extend(self._send(rows))])

        def finish() -> Values:
            self._pool.wait(job)
            picked, arrived = sent
            if arrived is not None:
                consumer = torch.cuda.current_stream(self._device)
                consumer.wait_event(arrived)
                picked.record_stream(consumer)
            return self._pipeline.finish(picked.permute(self._restore), params)

        return finish

    def _send(self, rows: Rows) -> tuple[torch.Tensor, Any]:
        with devices.working_on(self._stream):
            shape = (len(rows), *self._stored.shape[1:])
            staged = Buffers(pinned=self._stream is not None).take(shape, self._stored.dtype)
            self._gather(rows, no_params(0), staged, 0, len(rows))
            return devices.upload(staged, self._device), self._stream and self._stream.record_event()


class SampleFeed:
    """Runs the user's own code, so it works on the loop's thread, and only when the batch is wanted."""

    def __init__(self, column: Column, steps: list[Any], rng: Rng) -> None:
        self._column, self._chain, self._rng = column, Chain(steps), rng

    def start(self, rows: Rows) -> Pending:
        return partial(self._make, rows)

    def _make(self, rows: Rows) -> Dense | list[Any]:
        column = self._column
        if isinstance(column, Dense):
            indices = devices.upload(torch.from_numpy(rows), column.data.device)
            return self._chain(Dense(column.data[indices], column.kind), self._rng)
        return self._chain(column.values(rows), self._rng)


def _gatherer(data: torch.Tensor) -> Callable[[Rows, ops.Numbers, torch.Tensor, int, int], None]:
    """Copies rows with NumPy, which releases the GIL and, unlike torch, starts no threads of its own."""
    source = array_over(data)
    take = row_taker(source)

    def gather(rows: Rows, params: ops.Numbers, out: torch.Tensor, start: int, stop: int) -> None:
        if _is_packed(source):
            source.take(rows[start:stop], 0, array_over(out)[start:stop], "clip")
        else:
            array_over(out)[start:stop] = take(rows[start:stop])

    return gather


def _is_packed(array: ops.Numbers) -> bool:
    """If it is not, take() copies the whole array first."""
    return array.flags.c_contiguous and array.flags.aligned
