"""What loaders give. Where two runs draw other batches, one lends its own to the other."""

import copy
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.utils.data import DataLoader, get_worker_info

from truestep.capture.hooks.patches import Patches, Within
from truestep.capture.results.alignment import reseed
from truestep.capture.results.notes import Notes
from truestep.capture.results.plan import Watch, is_due
from truestep.capture.results.prints import leaves
from truestep.capture.results.samples import described, probe
from truestep.capture.results.seen import LoaderSeen, Look

_MOST_ALIKE = 4  # datasets of one length that are told apart: a script may make a new one for each epoch
_MOST_LENT, _MOST_BYTES = 16, 64_000_000  # of one loader and size. After those, they are given again.
_DESCRIBED = 32  # batches in each doubling of their count, which is enough to test each stretch of the run


class BatchWatcher:
    def __init__(self, patches: Patches, notes: Notes, watch: Watch, fetching: Within) -> None:
        self._patches, self._notes, self._watch, self._fetching = patches, notes, watch, fetching
        self._datasets: dict[int, list[object]] = defaultdict(list)
        self._epochs = Counter[str]()
        self._lending = _Lending(watch)
        self.watch_loaders(DataLoader)

    def watch_loaders(self, kind: Any) -> None:
        plain, notes, fetch = kind.__iter__, self._notes, self._fetch

        class Batches:
            def __init__(self, iterator: Iterator[Any], name: str) -> None:
                self._iterator, self._name = iterator, name

            def __iter__(self) -> "Batches":
                return self

            def __next__(self) -> Any:
                return fetch(self._iterator, self._name)

            def __len__(self) -> int:
                return len(self._iterator)  # type: ignore[arg-type]

            def __getattr__(self, name: str) -> Any:
                return getattr(self._iterator, name)

        @functools.wraps(plain)
        def watched_batches(loader: Any) -> Any:
            if is_dynamo_compiling() or notes.fetching or get_worker_info():
                return plain(loader)
            with self._fetching():
                name = self._open(loader, plain)
                return Batches(plain(loader), name)

        self._patches.patch(kind, "__iter__", watched_batches)

    def _open(self, loader: Any, iterate: Callable[[Any], Iterator[Any]]) -> str:
        name = self._name_of(loader.dataset)
        self._epochs[name] += 1
        if name in self._watch.lent and name not in self._notes.seen.loaders:
            side = "borrower" if self._watch.lender else "lender"
            probe(loader, iterate, self._notes.seen.loaders.setdefault(name, LoaderSeen()), side)
        if self._watch.aligned:
            reseed(f"{name} epoch {self._epochs[name]}")
        return name

    def _name_of(self, dataset: Any) -> str:
        try:
            length = len(dataset)
        except (TypeError, NotImplementedError):
            length = 0
        alike = self._datasets[length]
        number = next((number for number, each in enumerate(alike) if each is dataset), len(alike))
        if len(alike) == number < _MOST_ALIKE:
            alike.append(dataset)
        return f"{length}-{number}"

    def _fetch(self, iterator: Iterator[Any], name: str) -> Any:
        notes = self._notes
        try:
            with self._fetching():
                batch = next(iterator)
            turn = notes.turn("batch", name)
            if is_due(turn):
                notes.note_frames()
                notes.note(Look("batch", name, 0, turn), batch)
            return self._swapped(batch, name, turn) if name in self._watch.lent else batch
        finally:
            if self._watch.aligned:
                reseed(f"{name} batch {notes.seen.counts['batch', name, 0]} of {self._epochs[name]}")

    def _swapped(self, batch: Any, name: str, turn: int) -> Any:
        tensors = [each for _, each in leaves(batch) if each.ndim]
        size = min((len(each) for each in tensors), default=0)
        if size and turn % max((1 << turn.bit_length()) // (2 * _DESCRIBED), 1) == 0:
            drawn = described(batch, [0] * size)
            drawn.epoch = self._epochs[name]
            self._notes.seen.loaders[name].given.append(drawn)
        # Where each part has a length of its own, no batch is like another.
        shelf = f"{name}-{size if len({len(each) for each in tensors}) == 1 else 0}"
        try:
            return self._lending.swap(batch, shelf, tensors[0].device if tensors else None)
        except Exception:
            self._notes.seen.doubt = "it draws other batches, which cannot be copied from one run to another"
            return batch


class _Lending:
    def __init__(self, watch: Watch) -> None:
        self._folder, self._lends = Path(watch.lender or watch.folder), watch.lender is None
        self._shelves: dict[str, list[Any]] = defaultdict(list)
        self._turns, self._bytes = Counter[str](), Counter[str]()

    def swap(self, batch: Any, name: str, device: torch.device | None) -> Any:
        shelf, turn = self._shelves[name], self._turns[name]
        self._turns[name] += 1
        file = self._folder / f"{name}-{turn}.pt"
        if self._lends and turn < _MOST_LENT and self._bytes[name] < _MOST_BYTES:
            torch.save(batch, file)
            self._bytes[name] += file.stat().st_size
        if turn == len(shelf) and file.exists():
            shelf.append(torch.load(file, map_location=device, weights_only=False))
        return copy.deepcopy(shelf[turn % len(shelf)]) if shelf else batch
