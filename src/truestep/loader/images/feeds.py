"""Make batches of a column of images on threads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from truestep.loader import device as devices
from truestep.loader.buffers import Buffers
from truestep.loader.images.columns import CHANNELS, ImageColumn, Opened, fixed_steps
from truestep.loader.images.pipeline import ImagePipeline
from truestep.loader.images.sizing import Misfit, Sizing
from truestep.loader.sources.columns import Dense, Rows, unstack
from truestep.loader.threads import Job, ThreadPool
from truestep.loader.transforms import ops
from truestep.loader.transforms.chain import Chain
from truestep.loader.transforms.steps import apply_steps

if TYPE_CHECKING:
    from truestep.loader.kernels.program import Program, Runner

Values = Dense | list[Any]
Rng = Callable[[], np.random.Generator]

_IMAGES_IN_A_TASK = 8
_DECODED_TOGETHER = 128 << 20  # bytes of whole images that wait for steps which run on each sample


class ImageFeeds:
    """Makes one epoch's feeds. Several views of one column share each image's decoding."""

    def __init__(self, pool: ThreadPool) -> None:
        self._pool = pool
        self._readers: dict[ImageColumn, _Reader] = {}

    def make(
        self, plan: ImagePipeline, rng: Rng, *, pinned: bool = False, device: torch.device | None = None
    ) -> "KernelFeed | PillowFeed":
        by_pillow = PillowFeed(plan, rng, self._pool)
        device = device if device is not None and device.type != "cpu" and not plan.rest else None
        program = plan.program(bytes_only=device is not None)  # they are a quarter as much to send
        if program is None:
            return by_pillow
        reader = _Reader(plan.column, plan.prepare, self._pool)
        reader = reader if plan.prepare else self._readers.setdefault(plan.column, reader)
        reader.views += 1
        buffers = Buffers(pinned=pinned if device is None else device.type == "cuda")
        return KernelFeed(plan, program, rng, reader, buffers, device, by_pillow)


class PillowFeed:
    """Threads decode the images with PIL. The transform runs on the loop's thread, when it is wanted."""

    def __init__(self, plan: ImagePipeline, rng: Rng, pool: ThreadPool) -> None:
        count = fixed_steps(plan.steps)
        self._column, self._prepare, self._chain = plan.column, plan.steps[:count], Chain(plan.steps[count:])
        self._rng, self._pool = rng, pool
        self._together = max(pool.threads, _DECODED_TOGETHER // plan.image_bytes)

    def start(self, rows: Rows) -> Callable[[], Values]:
        first = self._decode(rows[: self._together])

        def finish() -> Values:
            if len(rows) <= self._together:
                return self._chain(first(), self._rng)
            made, pending = list[Any](), first
            for start in range(self._together, len(rows) + self._together, self._together):
                images, pending = pending(), self._decode(rows[start : start + self._together])
                values = self._chain(images, self._rng)
                made += unstack(values.data, values.kind) if isinstance(values, Dense) else values
            return made

        return finish

    def _decode(self, rows: Rows) -> Callable[[], list[Any]]:
        column = self._column.take(rows.tolist())
        images: dict[int, Any] = {}

        def read(places: range) -> None:
            images.update((at, apply_steps(self._prepare, column.image(at))) for at in places)

        tasks = min(len(rows), max(self._pool.threads, len(rows) // _IMAGES_IN_A_TASK))
        job = self._pool.submit([partial(read, range(task, len(rows), tasks)) for task in range(tasks)])

        def decoded() -> list[Any]:
            self._pool.wait(job)
            return [images.pop(at) for at in range(len(rows))]

        return decoded


class KernelFeed:
    """Threads take each image from its file to its place in the batch, while it is in the CPU's cache."""

    def __init__(
        self,
        plan: ImagePipeline,
        program: "Program",
        rng: Rng,
        reader: "_Reader",
        buffers: Buffers,
        device: torch.device | None,
        by_pillow: PillowFeed,
    ) -> None:
        assert plan.sizing and plan.batched
        self._sizing, self._batched, self._rest = plan.sizing, plan.batched, Chain(plan.rest)
        self._run, self._form, self._done = program.bind_addresses(), program.after, program.covers - 1
        self._rng, self._reader, self._buffers, self._device = rng, reader, buffers, device
        self._by_pillow = by_pillow

    def start(self, rows: Rows) -> Callable[[], Values]:
        count, own = len(rows), self._sizing.op.width
        # Making the loader's generator may draw from torch's, which fixed transforms leave alone.
        rng = self._rng() if self._sizing.random or self._batched.random else np.random.default_rng(0)
        params = np.hstack([np.empty((count, own), np.float32), ops.draw(self._batched.ops, rng, count)])
        out = self._buffers.take((count, *self._form.shape), self._form.dtype)
        view = _View(self._sizing, self._run, params, out, int(rng.integers(1 << 62)))
        reading = self._reader.add(rows, view)

        def finish() -> Values:
            reading.wait()
            if reading.misfit:  # torchvision gives its own result for such an image, or its own error
                return self._by_pillow.start(rows)()
            images = out if self._device is None else devices.upload(out, self._device)
            return self._finish(self._batched.finish(images, params[:, own:], self._done), reading.column)

        return finish

    def _finish(self, images: torch.Tensor, column: ImageColumn) -> Values:
        kind = self._batched.after.kind
        if kind != "pil":
            return self._rest(Dense(images, kind), self._rng)
        values = unstack(images.cpu(), kind)
        for at, image in enumerate(values):
            image.info = column.info(at)
        return self._rest(values, self._rng)


@dataclass
class _View:
    """One field's batch, waiting to be filled."""

    sizing: Sizing
    run: "Runner"
    params: ops.Numbers
    out: torch.Tensor
    seed: int

    def draw(self, at: int, image: Opened, random: Random) -> int:
        """Set the parameters for an image, and return how many of its rows they need."""
        if CHANNELS.get(image.mode) != self.sizing.after.shape[0] or not image.height * image.width:
            raise Misfit
        own, reach = self.sizing.draw(image.height, image.width, random)
        self.params[at, : len(own)] = own
        return reach


class _Reader:
    """Begins to read some rows once all the views of its column have asked for them."""

    def __init__(self, column: ImageColumn, prepare: list[Any], pool: ThreadPool) -> None:
        self._column, self._prepare, self._pool = column, prepare, pool
        self.views = 0
        self._waiting: tuple[Rows, _Reading] | None = None

    def add(self, rows: Rows, view: _View) -> "_Reading":
        if self._waiting and not self._waiting[1].job and np.array_equal(self._waiting[0], rows):
            reading = self._waiting[1]
        else:
            reading = _Reading(self._column.take(rows.tolist()), self._prepare, self._pool)
        reading.views.append(view)
        self._waiting = None if len(reading.views) == self.views else (rows, reading)
        if self._waiting is None:
            reading.submit()
        return reading


class _Reading:
    def __init__(self, column: ImageColumn, prepare: list[Any], pool: ThreadPool) -> None:
        self.column, self._prepare, self._pool = column, prepare, pool
        self.views: list[_View] = []
        self.job: Job | None = None
        self.misfit = False
        self._addresses = np.zeros(len(column), np.int64)

    def submit(self) -> Job:
        if self.job is None:
            starts = range(0, len(self.column), _IMAGES_IN_A_TASK)
            self.job = self._pool.submit([partial(self._fill, start) for start in starts])
        return self.job

    def wait(self) -> None:
        # Only the first view to wait is told of an error. The others then meet it for themselves.
        try:
            self._pool.wait(self.submit())
        except BaseException:
            self.misfit = True
            raise

    def _fill(self, start: int) -> None:
        column, prepare = self.column, self._prepare
        stop, together = min(start + _IMAGES_IN_A_TASK, len(column)), column.in_memory and not prepare
        randoms = [Random(view.seed + start) for view in self.views]
        for at in range(start, stop):
            image = Opened.of(apply_steps(prepare, column.image(at))) if prepare else column.open(at)
            try:
                reach = max(
                    view.draw(at, image, random) for view, random in zip(self.views, randoms, strict=True)
                )
            except Misfit:
                self.misfit = True
                return
            pixels = image.pixels(reach)
            self._addresses[at] = pixels.ctypes.data
            if not together or at == stop - 1:
                for view in self.views:
                    view.run(self._addresses, view.params, view.out, start if together else at, at + 1)
