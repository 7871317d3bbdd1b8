"""Columns of PIL images that need not have one size: files, or pixels in memory."""

import math
import os
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from truestep.loader.images import jpeg
from truestep.loader.images.jpeg import Bytes
from truestep.loader.sources.columns import Rows, Unsupported, is_pil
from truestep.loader.sources.originals import is_original

CHANNELS = {"L": 1, "RGB": 3}
MARGIN = 32  # bytes after an image that a kernel may read

_PROBES = 8
_buffers = threading.local()


@dataclass
class Opened:
    """An image whose size is known.

    `pixels(rows, reduction)` gives at least its first rows, packed, and a margin. It first divides each side
    by `reduction`, a power of two, rounding up.
    """

    mode: str
    height: int
    width: int
    pixels: Callable[[int, int], Bytes]
    most_reduction: int = 1

    @classmethod
    def of(cls, image: Any) -> "Opened":
        return cls(image.mode, image.height, image.width, lambda rows, reduction: _packed(image))


class ImageColumn(ABC):
    # Whether `open` gives pixels that outlive the next call to it.
    in_memory: bool

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, rows: Sequence[int]) -> "ImageColumn":
        """These rows, as a column that any thread may read."""

    @abstractmethod
    def image(self, row: int) -> Any:
        """The PIL image that the dataset would have given."""

    @abstractmethod
    def open(self, row: int) -> Opened: ...

    @abstractmethod
    def info(self, row: int) -> dict[Any, Any]:
        """The image's metadata, which PIL carries from step to step."""

    @abstractmethod
    def probe(self) -> set[tuple[str, int, int]]:
        """The modes, heights and widths of some of the images."""

    def values(self, rows: Rows) -> list[Any]:
        return [self.image(row) for row in rows.tolist()]


class ImageFiles(ImageColumn):
    """Each row is `Image.open(path).convert(mode)`; with a mode of None, it is not converted."""

    in_memory = False

    def __init__(self, paths: Sequence[Any], mode: str | None) -> None:
        self.paths, self.mode = paths, mode

    def __len__(self) -> int:
        return len(self.paths)

    def __str__(self) -> str:
        return f"{len(self):,} image files, decoded on threads"

    def take(self, rows: Sequence[int]) -> "ImageFiles":
        return ImageFiles([self.paths[row] for row in rows], self.mode)

    def image(self, row: int) -> Any:
        with self._reading(row) as image:
            image.load()
            return image if self.mode is None else image.convert(self.mode)

    def open(self, row: int) -> Opened:
        found = jpeg.parse(_contents(self.paths[row])) if jpeg.available() else None
        mode = self.mode or (found and found.mode)
        # PIL has its own formula for grey, and its own limit on size.
        if found is None or mode not in ("RGB", found.mode) or _too_large(found.height * found.width):
            return Opened.of(self.image(row))
        return Opened(
            mode, found.height, found.width, partial(self._decode, row, found, mode), found.most_reduction
        )

    def info(self, row: int) -> dict[Any, Any]:
        with self._reading(row) as image:
            return dict(image.info)

    def probe(self) -> set[tuple[str, int, int]]:
        found = set()
        for row in spread(len(self)):
            with suppress(Exception), self._reading(row) as image:  # raised when the row is wanted
                found.add((self.mode or image.mode, image.height, image.width))
        return found

    def _decode(self, row: int, found: jpeg.Jpeg, mode: str, rows: int, reduction: int) -> Bytes:
        size = found.height * found.width * CHANNELS[mode] + MARGIN
        if len(getattr(_buffers, "pixels", ())) < size:
            _buffers.pixels = np.empty(size, np.uint8)
        pixels: Bytes = _buffers.pixels
        if found.decode(mode, rows, pixels, reduction):
            return pixels
        image = self.image(row)
        if (image.mode, image.height, image.width) != (mode, found.height, found.width):
            raise OSError(f"the image {self.paths[row]} changed while it was being read")
        return _packed(image.reduce(reduction))

    @contextmanager
    def _reading(self, row: int) -> Iterator[Any]:
        from PIL import Image

        path = self.paths[row]
        try:
            with Image.open(path) as image:
                yield image
        except Exception as error:
            if os.fsdecode(path) in str(error):
                raise
            raise OSError(f"cannot read the image {os.fsdecode(path)}: {error}") from error


@dataclass(frozen=True)
class Stored:
    """A grey or RGB image as packed pixels; any other as it is."""

    mode: str
    height: int
    width: int
    data: Any
    info: dict[Any, Any]

    @classmethod
    def of(cls, image: Any) -> "Stored":
        data = _packed(image) if image.mode in CHANNELS else image.copy()
        return cls(image.mode, image.height, image.width, data, image.info)


class DecodedImages(ImageColumn):
    """`stored` may lack the rows that no sampler can ask for."""

    in_memory = True

    def __init__(self, stored: dict[int, Stored], length: int) -> None:
        self._stored, self._length = stored, length

    @classmethod
    def of(cls, items: Sequence[Any]) -> "DecodedImages | None":
        """A copy of these, if they are all PIL images."""
        if len(items) and all(map(is_pil, items)):
            return cls(dict(enumerate(map(Stored.of, items))), len(items))
        return None

    def __len__(self) -> int:
        return self._length

    def __str__(self) -> str:
        from rich.filesize import decimal

        size = sum(one.height * one.width * CHANNELS.get(one.mode, 4) for one in self._stored.values())
        return f"{len(self._stored):,} decoded images, {decimal(size)} on cpu"

    def take(self, rows: Sequence[int]) -> "DecodedImages":
        return DecodedImages({at: self._stored[row] for at, row in enumerate(rows)}, len(rows))

    def image(self, row: int) -> Any:
        from PIL import Image

        one = self._stored[row]
        if one.mode not in CHANNELS:
            return one.data.copy()
        image = Image.frombytes(one.mode, (one.width, one.height), one.data)
        image.info = self.info(row)
        return image

    def open(self, row: int) -> Opened:
        one = self._stored[row]
        return Opened(one.mode, one.height, one.width, lambda rows, reduction: one.data)

    def info(self, row: int) -> dict[Any, Any]:
        return dict(self._stored[row].info)

    def probe(self) -> set[tuple[str, int, int]]:
        return {(one.mode, one.height, one.width) for one in self._stored.values()}


def folder_columns(dataset: Any) -> tuple[ImageFiles, list[Any]]:
    """The files and labels of torchvision's ImageFolder or DatasetFolder."""
    vision = sys.modules["torchvision"]
    folder = vision.datasets.folder
    usual = dataset.loader is folder.default_loader and vision.get_image_backend() == "PIL"
    if not usual and dataset.loader is not folder.pil_loader:
        raise Unsupported(f"{type(dataset).__name__} has a loader of its own")
    if not all(
        is_original(function, "torchvision") for function in (folder.default_loader, folder.pil_loader)
    ):
        raise Unsupported("torchvision's image loader has been replaced")
    return ImageFiles([path for path, _ in dataset.samples], "RGB"), [label for _, label in dataset.samples]


def spread(count: int) -> list[int]:
    return sorted({round(at) for at in np.linspace(0, count - 1, _PROBES)}) if count else []


def _contents(path: Any) -> bytearray:
    with open(path, "rb", buffering=0) as file:
        data = bytearray(os.fstat(file.fileno()).st_size)
        del data[file.readinto(data) :]
    return data


def _too_large(pixels: int) -> bool:
    return pixels > (sys.modules["PIL.Image"].MAX_IMAGE_PIXELS or math.inf)


def _packed(image: Any) -> Bytes:
    return np.frombuffer(image.tobytes() + bytes(MARGIN), np.uint8)
