"""cache=True: read any map-style dataset once, into columns."""

import math
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from truestep.loader.annotations import is_annotated
from truestep.loader.images.caching import decode_all
from truestep.loader.images.columns import DecodedImages, ImageFiles, spread
from truestep.loader.images.pil_steps import fixed_steps
from truestep.loader.sources import memory
from truestep.loader.sources.columns import (
    Column,
    Dense,
    Loose,
    column_of,
    is_pil,
    pixels,
    snapshot,
    unstack,
)
from truestep.loader.sources.copies import Copies
from truestep.loader.sources.layout import FIELD, Layout, first_field, with_first_field
from truestep.loader.sources.randomness import Generators
from truestep.loader.sources.reading import Inseparable, Reader, has_torchvision_transform
from truestep.loader.sources.state import Snapshot
from truestep.loader.sources.table import Table
from truestep.loader.threads import thread_count
from truestep.loader.transforms.steps import apply_steps, steps_of, stock_name

_PROBES = 8
_MEMORY_SHARE = 0.9
_EVEN_OUT = "Resize, crop or pad the samples to one shape, or pass a collate_fn."
_FIXED_SIZING = ("Resize", "CenterCrop")


@dataclass
class _Entry:
    dataset: Any
    rows: Sequence[int]
    table: Table
    separate: bool
    # What went into the stored values. When it differs, they are read again.
    made_with: Any = None


class Cache:
    """The tables read for one loader, by their place among its dataset's leaves."""

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}
        self._decoded: dict[int, tuple[Any, DecodedImages, int]] = {}

    def __reduce__(self) -> Any:
        """A copy reads the samples for itself: what would show that they are current cannot be copied."""
        return Cache, ()

    def decoded(self, at: int, table: Table, rows: Sequence[int], transform: Any, may_differ: bool) -> Table:
        """The table, with these rows of its first column, of image files, in memory."""
        files, steps = table.columns[0], steps_of(table.transform) + steps_of(transform)
        assert isinstance(files, ImageFiles)
        images, count = self.images(at, table.name, files, rows, steps, may_differ)
        columns = [images, *table.columns[1:]]
        return replace(table, name=f"{table.name} (cached)", columns=columns, steps_done=count)

    def images(
        self, at: int, name: str, files: ImageFiles, rows: Sequence[int], steps: list[Any], may_differ: bool
    ) -> tuple[DecodedImages, int]:
        """These rows of the files, decoded, and how many of the steps they have been through."""
        made_with = rows, files.take(rows).paths, files.mode, list(map(repr, steps[: fixed_steps(steps)]))
        if at not in self._decoded or self._decoded[at][0] != made_with:
            self._decoded.pop(at, None)
            examples = [files.image(rows[place]) for place in spread(len(rows))]
            done = _worth_doing_once(steps, examples) if examples else []
            examples = [apply_steps(done, image) for image in examples]
            _check_room(name, len(rows), examples)
            if len(set(map(_signature, examples))) > 1 and not may_differ:
                with Generators().restored():
                    _check_evened_out(name, steps[len(done) :], examples)
            with _progress_bar() as bar:
                advance = partial(bar.advance, bar.add_task(f"Caching {name}", total=len(rows)))
                images = decode_all(files, rows, done, thread_count(0, decoding=True), advance)
            self._decoded[at] = made_with, images, len(done)
        return self._decoded[at][1:]

    def table(
        self, at: int, dataset: Any, rows: Sequence[int], transform: Any, may_differ: bool, *, whole: bool
    ) -> Table:
        """The dataset's `rows`, in order. With `whole`, they are wanted only one sample at a time."""
        entry = self._entries.get(at)
        current = entry and entry.dataset is dataset and entry.rows == rows
        if entry is None or not current or entry.made_with != _made_with(entry, transform):
            del entry  # frees the old table before the new one is read
            self._entries.pop(at, None)
            entry = self._entries[at] = _read(dataset, rows, transform, may_differ, whole)
            entry.made_with = _made_with(entry, transform)
        return replace(entry.table, transform=dataset.transform if entry.separate else None)


def _steps(dataset: Any, separate: bool, transform: Any) -> list[Any]:
    return (steps_of(dataset.transform) if separate else []) + steps_of(transform)


def _made_with(entry: _Entry, transform: Any) -> Any:
    steps = _steps(entry.dataset, entry.separate, transform)
    state = Snapshot(entry.dataset, skip=[entry.dataset.transform] if entry.separate else [])
    return bool(steps), [repr(step) for step in steps[: entry.table.steps_done]], state


def _read(dataset: Any, rows: Sequence[int], transform: Any, may_differ: bool, whole: bool) -> _Entry:
    def read(separate: bool) -> _Entry:
        reader = Reader(dataset, separate)
        with reader.without_trace():
            table = _read_table(reader, rows, _steps(dataset, separate, transform), may_differ, whole)
        return _Entry(dataset, rows, table, separate)

    if has_torchvision_transform(dataset):
        with suppress(Inseparable):
            return read(True)
    return read(False)


def _read_table(
    reader: Reader, rows: Sequence[int], steps: list[Any], may_differ: bool, whole: bool
) -> Table:
    name = type(reader.dataset).__name__
    if not rows:
        return Table(f"{name} (cached)", FIELD, [Loose([])])
    probes = reader.probe(sorted({rows[round(at)] for at in np.linspace(0, len(rows) - 1, _PROBES)}))
    annotated = is_annotated(probes[rows[0]])  # masks must be resized with their images
    done = [] if annotated else _worth_doing_once(steps, [first_field(sample) for sample in probes.values()])
    may_differ |= annotated and bool(steps)

    def prepared(sample: Any) -> Any:
        return with_first_field(sample, apply_steps(done, first_field(sample))) if done else sample

    probes = {row: prepared(sample) for row, sample in probes.items()}
    example = probes[rows[0]]
    layout = Layout.of(example, whole_first=bool(steps))
    if whole and not steps:
        layout = FIELD
    elif whole:
        layout = replace(layout, children=(FIELD,) * len(layout.children))
    _check_room(name, len(rows), list(probes.values()))
    writers = [
        _Writer(
            f"sample{place} of {name}",
            len(rows),
            may_differ or (at == 0 and len(steps) > len(done)),
            Copies() if whole and (at or not steps) else None,
        )
        for at, (place, _) in enumerate(layout.places())
    ]
    if len({_signature(first_field(sample)) for sample in probes.values()}) > 1 and not may_differ:
        _check_evened_out(name, steps[len(done) :], [first_field(sample) for sample in probes.values()])
    with _progress_bar() as bar:
        for row in bar.track(reader.watched(rows), len(rows), description=f"Caching {name}"):
            sample = probes.pop(row) if row in probes and not whole else prepared(reader.read(row))
            try:
                values = list(layout.fields(sample))
            except LookupError:
                cause = f"samples {rows[0]} and {row} have different fields, or lists of different lengths"
                raise ValueError(f"{name} is ragged: {cause}") from None
            for writer, value in zip(writers, values, strict=True):
                writer.add(row, value)
    del sample, values, value  # what is still alive now is the dataset's own
    if len(writers[0].examples) > 1 and not may_differ:
        _check_evened_out(name, steps[len(done) :], writers[0].examples)
    return Table(f"{name} (cached)", layout, [writer.column() for writer in writers], steps_done=len(done))


def _worth_doing_once(steps: list[Any], images: list[Any]) -> list[Any]:
    """Leading resizes and centre crops, where they make the images smaller or give them one size."""
    count = next((at for at, step in enumerate(steps) if stock_name(step) not in _FIXED_SIZING), len(steps))
    if count and (is_pil(images[0]) or isinstance(images[0], torch.Tensor)):
        uneven = len(set(map(_signature, images))) > 1
        if uneven or _nbytes(apply_steps(steps[:count], images[0])) < _nbytes(images[0]):
            return steps[:count]
    return []


def _check_evened_out(name: str, steps: list[Any], values: list[Any]) -> None:
    results = [apply_steps(steps, snapshot(value)) for value in values]
    shapes = sorted({shape for _, shape in map(_signature, results) if shape is not None})
    if len(shapes) > 1:
        raise ValueError(
            f"{name} is ragged: the first field has shapes {list(shapes[0])} and {list(shapes[-1])}, "
            f"which cannot share a batch. {_EVEN_OUT}"
        )


def _check_room(name: str, count: int, samples: list[Any]) -> None:
    needs: dict[torch.device, float] = {}
    for sample in samples:
        for value in Layout.of(sample).fields(sample):
            device = value.device if isinstance(value, torch.Tensor) else torch.device("cpu")
            needs[device] = needs.get(device, 0) + _nbytes(value) * count / len(samples)
    for device, needed in needs.items():
        if needed > (free := memory.available(device)) * _MEMORY_SHARE:
            raise ValueError(
                f"{name} is too large for cache=True: its {count:,} samples need about "
                f"{needed / 1e9:,.1f} GB of memory, and {device} has {free / 1e9:,.1f} GB free. "
                "Store the data in a NumPy memory map, or leave cache off."
            )


def _nbytes(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return value.numel() * value.itemsize if value.layout == torch.strided else sys.getsizeof(value)
    if is_pil(value):
        return math.prod(value.size) * len(value.getbands())
    return value.nbytes if isinstance(value, np.ndarray) else sys.getsizeof(value)


def _signature(value: Any) -> tuple[Any, tuple[int, ...] | None]:
    """A value's dtype or mode, and its shape if it has one."""
    if is_pil(value):
        return value.mode, (len(value.getbands()), value.height, value.width)
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.dtype, tuple(value.shape)
    return None, None


def _progress_bar() -> Any:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    piped = not (console.is_terminal or console.is_jupyter)
    return Progress(console=console, redirect_stdout=False, redirect_stderr=False, disable=piped)


class _Writer:
    """Fills one column: a tensor for as long as the values have one form, else a list."""

    def __init__(self, name: str, count: int, may_differ: bool, copies: Copies | None) -> None:
        self._name, self._count, self._may_differ, self._copies = name, count, may_differ, copies
        self._loose = False
        self._dense: Dense | None = None
        self._items: list[Any] = []
        self._filled = 0
        self._shapes: dict[Any, int] = {}
        self.examples: list[Any] = []  # one value of each of the first few shapes

    def add(self, row: int, value: Any) -> None:
        if getattr(value, "requires_grad", False):
            raise ValueError(f"cache=True cannot keep {self._name}: it requires gradients")
        self._note_shape(row, value)
        if self._copies:
            return self._copies.add(value)
        found = None if self._loose else pixels(value)
        if found and self._filled == 0:
            tensor, kind = found
            self._dense = Dense(tensor.new_empty((self._count, *tensor.shape)), kind)
        if self._dense and found and self._dense.holds(*found):
            self._dense.data[self._filled] = found[0]
        else:
            if self._dense:
                self._items = list(map(snapshot, unstack(self._dense.data[: self._filled], self._dense.kind)))
            self._dense, self._loose = None, True
            self._items.append(snapshot(value))
        self._filled += 1

    def column(self) -> Column:
        if self._copies:
            return self._copies.column()
        return self._dense or DecodedImages.of(self._items) or column_of(self._items)

    def _note_shape(self, row: int, value: Any) -> None:
        _, shape = _signature(value)
        if shape in self._shapes or len(self._shapes) >= _PROBES:
            return
        if self._shapes and shape is not None and not self._may_differ:
            first, first_row = next(iter(self._shapes.items()))
            raise ValueError(
                f"{self._name} is ragged: its shape is {list(first or ())} at index {first_row} "
                f"and {list(shape)} at index {row}. {_EVEN_OUT}"
            )
        self._shapes[shape] = row
        self.examples.append(snapshot(value))
