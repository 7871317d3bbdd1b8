"""Make batches of a column of images on threads."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from truestep.loader import device as devices
from truestep.loader.buffers import Buffers
from truestep.loader.images.columns import ImageColumn
from truestep.loader.images.pil_steps import PilSteps, pil_steps
from truestep.loader.images.pipeline import ImagePipeline
from truestep.loader.images.reading import IMAGES_IN_A_TASK, Reader, View
from truestep.loader.sources.columns import Dense, Rows, unstack
from truestep.loader.threads import ThreadPool
from truestep.loader.transforms import ops
from truestep.loader.transforms.chain import Chain

if TYPE_CHECKING:
    from truestep.loader.kernels.program import Program

Values = Dense | list[Any]
Rng = Callable[[], np.random.Generator]

_DECODED_TOGETHER = 128 << 20  # bytes of whole images that wait for steps which run on each sample


class ImageFeeds:
    """Makes one epoch's feeds. Several views of one column share each image's decoding."""

    def __init__(self, pool: ThreadPool, *, reduced: bool = False) -> None:
        self._pool, self._reduced = pool, reduced
        self._readers: dict[ImageColumn, Reader] = {}

    def make(
        self, plan: ImagePipeline, rng: Rng, *, pinned: bool = False, device: torch.device | None = None
    ) -> "KernelFeed | PillowFeed":
        by_pillow = PillowFeed(plan, rng, self._pool)
        device = device if device is not None and device.type != "cpu" and not plan.rest else None
        program = plan.program(bytes_only=device is not None)  # they are a quarter as much to send
        if program is None:
            return by_pillow
        reader = Reader(plan.column, plan.prepare, self._pool, reduced=self._reduced)
        reader = reader if plan.prepare else self._readers.setdefault(plan.column, reader)
        reader.views += 1
        buffers = Buffers(pinned=pinned if device is None else device.type == "cuda")
        return KernelFeed(plan, program, rng, reader, buffers, device, by_pillow)


class PillowFeed:
    """Threads decode the images and run PIL's steps. The rest is left to the loop's thread."""

    def __init__(self, plan: ImagePipeline, rng: Rng, pool: ThreadPool) -> None:
        count = pil_steps(plan.steps)
        self._column, self._prepare, self._chain = (
            plan.column,
            PilSteps(plan.steps[:count]),
            Chain(plan.steps[count:]),
        )
        self._rng, self._pool = rng, pool
        self._together = max(pool.threads, _DECODED_TOGETHER // plan.image_bytes)

    def start(self, rows: Rows, seed: int | None = None) -> Callable[[], Values]:
        if seed is None:
            seed = int(self._rng().integers(1 << 62)) if self._prepare.random else 0
        first = self._decode(rows[: self._together], seed)

        def finish() -> Values:
            if len(rows) <= self._together:
                return self._chain(first(), self._rng)
            made, pending = list[Any](), first
            for start in range(self._together, len(rows) + self._together, self._together):
                images, pending = pending(), self._decode(rows[start : start + self._together], seed + start)
                values = self._chain(images, self._rng)
                made += unstack(values.data, values.kind) if isinstance(values, Dense) else values
            return made

        return finish

    def _decode(self, rows: Rows, seed: int) -> Callable[[], list[Any]]:
        column = self._column.take(rows.tolist())
        images: dict[int, Any] = {}

        def read(places: range) -> None:
            images.update((at, self._prepare(column.image(at), seed + at)) for at in places)

        tasks = min(len(rows), max(self._pool.threads, len(rows) // IMAGES_IN_A_TASK))
        job = self._pool.submit([partial(read, range(task, len(rows), tasks)) for task in range(tasks)])

        def decoded() -> list[Any]:
            self._pool.wait(job)
            return [images.pop(at) for at in range(len(rows))]

        return decoded


class KernelFeed:
    """Threads decode the images, bring them to one size, and run the kernels of the steps that follow."""

    def __init__(
        self,
        plan: ImagePipeline,
        program: "Program",
        rng: Rng,
        reader: Reader,
        buffers: Buffers,
        device: torch.device | None,
        by_pillow: PillowFeed,
    ) -> None:
        assert plan.sizing and plan.batched
        self._sizing, self._batched, self._rest = plan.sizing, plan.batched, Chain(plan.rest)
        self._run, self._form, self._done = program.bind_addresses(), program.after, program.covers - 1
        self._rng, self._reader, self._buffers, self._device = rng, reader, buffers, device
        self._by_pillow = by_pillow
        self._random = plan.prepare.random or plan.sizing.random or plan.batched.random

    def start(self, rows: Rows) -> Callable[[], Values]:
        count, own = len(rows), self._sizing.op.width
        # Making the loader's generator may draw from torch's, which fixed transforms leave alone.
        rng = self._rng() if self._random else np.random.default_rng(0)
        params = np.hstack([np.empty((count, own), np.float32), ops.draw(self._batched.ops, rng, count)])
        out = self._buffers.take((count, *self._form.shape), self._form.dtype)
        view = View(self._sizing, self._run, params, out, int(rng.integers(1 << 62)))
        reading = self._reader.add(rows, view)

        def finish() -> Values:
            reading.wait()
            if reading.misfit:  # torchvision gives its own result for such an image, or its own error
                # With a fresh seed, draws that lead to a misfit would come up too seldom.
                return self._by_pillow.start(rows, view.seed)()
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
