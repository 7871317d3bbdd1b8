"""cache=True for image files: decode each once, on threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from truestep.loader.images.columns import DecodedImages, ImageFiles, Stored
from truestep.loader.transforms.steps import apply_steps

_READ_TOGETHER = 256


def decode_all(
    files: ImageFiles, rows: Sequence[int], steps: list[Any], threads: int, advance: Callable[[int], None]
) -> DecodedImages:
    """These rows, after steps that any thread may run. `advance` is told how many more are done."""

    def read(some: ImageFiles, at: int) -> Stored:
        return Stored.of(apply_steps(steps, some.image(at)))

    stored: dict[int, Stored] = {}
    with ThreadPoolExecutor(threads, "truestep-loader") as pool:
        for start in range(0, len(rows), _READ_TOGETHER):
            some = rows[start : start + _READ_TOGETHER]
            stored.update(zip(some, pool.map(partial(read, files.take(some)), range(len(some))), strict=True))
            advance(len(some))
    return DecodedImages(stored, len(files))
