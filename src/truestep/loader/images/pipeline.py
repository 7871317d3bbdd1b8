"""Plan a transform for a column of images, and make batches of it on threads."""

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from typing import Any

import numpy as np
import torch

from truestep.loader import device as devices
from truestep.loader.buffers import Buffers
from truestep.loader.images.columns import CHANNELS, ImageColumn, Opened, fixed_steps
from truestep.loader.images.sizing import Misfit, Sizing, sizing_of, unchanged
from truestep.loader.sources.columns import Dense, Form, Rows, unstack
from truestep.loader.threads import ThreadPool
from truestep.loader.transforms import ops
from truestep.loader.transforms.chain import Chain, Pipeline, obstacles
from truestep.loader.transforms.steps import apply_steps

Values = Dense | list[Any]
Rng = Callable[[], np.random.Generator]

_IMAGES_IN_A_TASK = 8
_ANY_SIZE = 4096, 4096  # to plan for, where the size does not matter


class ImagePipeline:
    """The steps in four groups, any of which may be empty.

    `prepare` is run by PIL, on threads. `sizing` brings the images to one size, and `batched` follows it.
    `rest` begins with a step that runs on each sample. Without a `sizing`, all steps are in `rest`.
    """

    def __init__(self, column: ImageColumn, steps: Sequence[Any]) -> None:
        self.column, self.steps = column, list(steps)
        self.prepare: list[Any] = []
        self.sizing: Sizing | None = None
        self.batched: Pipeline | None = None
        self.rest = self.steps
        probes = column.probe()
        self.sample_bytes = max((4 * 3 * height * width for _, height, width in probes), default=1)
        modes = {mode for mode, _, _ in probes}
        if len(modes) == 1 and modes <= set(CHANNELS):
            self._plan(modes.pop(), {probe[1:] for probe in probes})
        self.obstacles: list[str | None]
        if self.batched is None:
            found = obstacles(self.steps, None)
            why = "is given images of different sizes, or that are not grey or RGB"
            self.obstacles = [found[0] or why, *found[1:]] if found else []
        else:
            self.sample_bytes = max(self.batched.before.nbytes, self.batched.after.nbytes)
            self.obstacles = [None] * (len(self.steps) - len(self.rest))
            self.obstacles += obstacles(self.rest, self.batched.after)
        self.after = self.batched.after if self.batched and not self.rest else None

    def __str__(self) -> str:
        return f"{self.column} -> {self.after}" if self.after else str(self.column)

    def feed(
        self, rng: Rng, pool: ThreadPool, *, pinned: bool, device: torch.device | None
    ) -> "KernelFeed | PillowFeed":
        if self.sizing is None or _kernels().build([self.sizing.op]) is None:
            return PillowFeed(self.column, self.steps, rng, pool)
        return KernelFeed(self, rng, pool, pinned, device)

    def _plan(self, mode: str, sizes: set[tuple[int, int]]) -> None:
        start, sizing, channels = 0, None, CHANNELS[mode]
        for start in range(fixed_steps(self.steps) + 1):
            channels = _channels_after(self.steps[start - 1], channels) if start else channels
            if sizing := sizing_of(self.steps[start:], Form("pil", (channels, *_ANY_SIZE), torch.uint8)):
                break
        if sizing is None and len(sizes) == 1:
            start, sizing = 0, unchanged(Form("pil", (CHANNELS[mode], *sizes.pop()), torch.uint8))
        if sizing is None:
            return
        batched = Pipeline(self.steps[start + sizing.covers :], sizing.after)
        if sizing.covers or batched.covers:
            self.prepare, self.sizing, self.batched = self.steps[:start], sizing, batched
            self.rest = self.steps[start + sizing.covers + batched.covers :]


class PillowFeed:
    """Threads decode the images with PIL. The transform runs on the loop's thread, when it is wanted."""

    def __init__(self, column: ImageColumn, steps: list[Any], rng: Rng, pool: ThreadPool) -> None:
        count = fixed_steps(steps)
        self._column, self._prepare, self._chain = column, steps[:count], Chain(steps[count:])
        self._rng, self._pool = rng, pool

    def start(self, rows: Rows) -> Callable[[], Values]:
        column = self._column.take(rows.tolist())
        images: list[Any] = [None] * len(rows)

        def read(start: int) -> None:
            for at in range(start, min(start + _IMAGES_IN_A_TASK, len(images))):
                images[at] = apply_steps(self._prepare, column.image(at))

        job = self._pool.submit([partial(read, at) for at in range(0, len(images), _IMAGES_IN_A_TASK)])

        def finish() -> Values:
            self._pool.wait(job)
            return self._chain(images, self._rng)

        return finish


class KernelFeed:
    """Threads take each image from its file to its place in the batch, while it is in the CPU's cache."""

    def __init__(
        self, plan: ImagePipeline, rng: Rng, pool: ThreadPool, pinned: bool, device: torch.device | None
    ):
        assert plan.sizing and plan.batched
        self._plan, self._sizing, self._batched = plan, plan.sizing, plan.batched
        self._rng, self._pool, self._rest = rng, pool, Chain(plan.rest)
        self._device = device if device is not None and device.type != "cpu" and not plan.rest else None
        on_host = self._batched.ops
        if self._device is not None:  # bytes are a quarter as much to send
            floats = (at for at, op in enumerate(on_host) if op.after.dtype != torch.uint8)
            on_host, pinned = on_host[: next(floats, len(on_host))], self._device.type == "cuda"
        program = _kernels().build([self._sizing.op, *on_host])
        self._run, self._form, self._done = program.bind_addresses(), program.after, program.covers - 1
        self._buffers = Buffers(pinned=pinned)

    def start(self, rows: Rows) -> Callable[[], Values]:
        count, own = len(rows), self._sizing.op.width
        # Making the loader's generator may draw from torch's, which fixed transforms leave alone.
        rng = self._rng() if self._sizing.random or self._batched.random else np.random.default_rng(0)
        params = np.hstack([np.empty((count, own), np.float32), ops.draw(self._batched.ops, rng, count)])
        out = self._buffers.take((count, *self._form.shape), self._form.dtype)
        column, addresses = self._plan.column.take(rows.tolist()), np.zeros(count, np.int64)
        fill, starts = partial(self._fill, column, addresses, params, out), range(0, count, _IMAGES_IN_A_TASK)
        seeds = rng.integers(1 << 62, size=len(starts)).tolist()
        misfits: list[int] = []
        job = self._pool.submit([partial(fill, misfits, *task) for task in zip(starts, seeds, strict=True)])

        def finish() -> Values:
            self._pool.wait(job)
            if misfits:
                # torchvision gives its own result for these images, or its own error.
                return PillowFeed(self._plan.column, self._plan.steps, self._rng, self._pool).start(rows)()
            images = out if self._device is None else devices.upload(out, self._device)
            return self._finish(self._batched.finish(images, params[:, own:], self._done), column)

        return finish

    def _fill(
        self,
        column: ImageColumn,
        addresses: Rows,
        params: ops.Numbers,
        out: torch.Tensor,
        misfits: list[int],
        start: int,
        seed: int,
    ) -> None:
        prepare, random = self._plan.prepare, Random(seed)
        stop, together = min(start + _IMAGES_IN_A_TASK, len(column)), column.in_memory and not prepare
        for at in range(start, stop):
            image = Opened.of(apply_steps(prepare, column.image(at))) if prepare else column.open(at)
            try:
                if CHANNELS.get(image.mode) != self._sizing.after.shape[0] or not image.height * image.width:
                    raise Misfit
                own, reach = self._sizing.draw(image.height, image.width, random)
            except Misfit:
                return misfits.append(at)
            pixels = image.pixels(reach)
            params[at, : len(own)], addresses[at] = own, pixels.ctypes.data
            if not together:
                self._run(addresses, params, out, at, at + 1)
        if together:
            self._run(addresses, params, out, start, stop)

    def _finish(self, images: torch.Tensor, column: ImageColumn) -> Values:
        kind = self._batched.after.kind
        if kind != "pil":
            return self._rest(Dense(images, kind), self._rng)
        values = unstack(images.cpu(), kind)
        for at, image in enumerate(values):
            image.info = column.info(at)
        return self._rest(values, self._rng)


def _channels_after(step: Any, channels: int) -> int:
    return 3 if type(step).__name__ == "RGB" else getattr(step, "num_output_channels", channels)


def _kernels() -> Any:
    return importlib.import_module("truestep.loader.kernels.program")
