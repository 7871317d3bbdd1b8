"""Take each image from its file to its place in one or more batches, while it is in the CPU's cache."""

from dataclasses import dataclass
from functools import partial
from random import Random
from typing import TYPE_CHECKING

import numpy as np
import torch

from truestep.loader.images.columns import CHANNELS, ImageColumn, Opened
from truestep.loader.images.pil_steps import PilSteps
from truestep.loader.images.sizing import Misfit, Placement, Sizing
from truestep.loader.sources.columns import Rows
from truestep.loader.threads import Job, ThreadPool
from truestep.loader.transforms.ops import Numbers

if TYPE_CHECKING:
    from truestep.loader.kernels.program import Runner

IMAGES_IN_A_TASK = 8


@dataclass
class View:
    """One field's batch, waiting to be filled."""

    sizing: Sizing
    run: "Runner"
    params: Numbers
    out: torch.Tensor
    seed: int

    def place(self, image: Opened, random: Random) -> Placement:
        if CHANNELS.get(image.mode) != self.sizing.after.shape[0] or not image.height * image.width:
            raise Misfit
        return self.sizing.place(image.height, image.width, random)


class Reader:
    """Begins to read some rows once all the views of its column have asked for them."""

    def __init__(self, column: ImageColumn, prepare: PilSteps, pool: ThreadPool, *, reduced: bool) -> None:
        self.column, self.prepare, self.pool, self.reduced = column, prepare, pool, reduced
        self.views = 0
        self._waiting: tuple[Rows, Reading] | None = None

    def add(self, rows: Rows, view: View) -> "Reading":
        if self._waiting and not self._waiting[1].job and np.array_equal(self._waiting[0], rows):
            reading = self._waiting[1]
        else:
            reading = Reading(self, rows)
        reading.views.append(view)
        self._waiting = None if len(reading.views) == self.views else (rows, reading)
        if self._waiting is None:
            reading.submit()
        return reading


class Reading:
    def __init__(self, reader: Reader, rows: Rows) -> None:
        self.column = reader.column.take(rows.tolist())
        self._prepare, self._pool, self._reduced = reader.prepare, reader.pool, reader.reduced
        self.views: list[View] = []
        self.job: Job | None = None
        self.misfit = False
        self._addresses = np.zeros(len(rows), np.int64)

    def submit(self) -> Job:
        if self.job is None:
            starts = range(0, len(self.column), IMAGES_IN_A_TASK)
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
        column, views = self.column, self.views
        stop, together = min(start + IMAGES_IN_A_TASK, len(column)), column.in_memory and not self._prepare
        randoms = [Random(view.seed + start) for view in views]
        for at in range(start, stop):
            if self._prepare:
                image = Opened.of(self._prepare(column.image(at), views[0].seed + at))
            else:
                image = column.open(at)
            try:
                places = [view.place(image, random) for view, random in zip(views, randoms, strict=True)]
            except Misfit:
                self.misfit = True
                return
            reduction = (
                min(image.most_reduction, *(each.reduction for each in places)) if self._reduced else 1
            )
            for view, place in zip(views, places, strict=True):
                place.reduce(reduction)
                view.params[at, : view.sizing.op.width] = place.numbers()
            pixels = image.pixels(max(place.reach for place in places), reduction)
            self._addresses[at] = pixels.ctypes.data
            if not together or at == stop - 1:
                for view in views:
                    view.run(self._addresses, view.params, view.out, start if together else at, at + 1)
