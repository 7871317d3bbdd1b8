"""Read a dataset's samples as they are before its own random transform, and check that they are constant."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from truestep.loader.sources.columns import is_pil, snapshot
from truestep.loader.sources.layout import Layout, first_field, with_first_field
from truestep.loader.sources.randomness import Generators
from truestep.loader.sources.state import reachable
from truestep.loader.transforms.steps import steps_of

_WATCHED_TOGETHER = 64
_REMEDY = "Move the random or changing work into transform= or batch_transform=, or leave cache off."


class Inseparable(Exception):
    """The dataset does more with its transform than apply it, last, to a sample's first field."""


class _StandIn:
    """Takes the place of a dataset's transform, and of its result: nothing can be computed from it."""

    def __init__(self) -> None:
        self.given: list[Any] = []

    def __call__(self, value: Any) -> Any:
        self.given.append(value)
        return self


class Reader:
    """With `separate`, samples come without the dataset's `transform`, which can then be run on batches."""

    def __init__(self, dataset: Any, separate: bool) -> None:
        self.dataset, self.separate = dataset, separate
        self.generators = Generators(dataset)
        self._seeds_itself = False

    @contextmanager
    def without_trace(self) -> Iterator[None]:
        """Leaves the generators as they were, and lets no transform work in place on the data."""
        in_place = [
            each
            for _, each in reachable(self.dataset)
            if isinstance(each, torch.nn.Module) and vars(each).get("inplace")
        ]
        try:
            for step in in_place:
                vars(step)["inplace"] = False
            with self.generators.restored():
                yield
        finally:
            for step in in_place:
                vars(step)["inplace"] = True

    def read(self, row: int) -> Any:
        """The sample may share memory with the dataset."""
        if not self.separate:
            return self._fetch(row)
        stand_in, attributes = _StandIn(), vars(self.dataset)
        transform, attributes["transform"] = attributes["transform"], stand_in
        try:
            sample = self._fetch(row)
        except Exception:
            attributes["transform"] = transform
            self._fetch(row)  # if this fails too, the fault is the sample's
            raise Inseparable from None
        finally:
            attributes["transform"] = transform
        places = [value is stand_in for value in Layout.of(sample, whole_first=True).fields(sample)]
        if len(stand_in.given) != 1 or not places[0] or any(places[1:]):
            raise Inseparable
        return with_first_field(sample, stand_in.given[0])

    def probe(self, rows: Sequence[int]) -> dict[int, Any]:
        """Read each of these twice. Raises ValueError if a sample could differ from one read to the next."""
        samples = {}
        for row in rows:
            before = self.generators.states()
            samples[row] = snapshot(self.read(row))
            drew, between = self.generators.used_since(before), self.generators.states()
            if not same(samples[row], self.read(row)):
                raise self._refusal(f"sample {row} changes between reads")
            # A dataset that seeds a generator for each sample leaves it in the same state both times.
            if used := [name for name in self.generators.used_since(between) if name in drew]:
                cause = f"it draws random numbers from {used[0]}, so its samples can change between reads"
                raise self._refusal(cause)
            self._seeds_itself |= bool(drew)
        if self.separate:
            for row in rows[:2]:
                self._check_separable(row, samples[row])
        return samples

    def watched(self, rows: Sequence[int]) -> Iterator[int]:
        """Yields the rows for reading, and catches the draws that only a few samples make."""
        for start in range(0, len(rows), _WATCHED_TOGETHER):
            some, before = rows[start : start + _WATCHED_TOGETHER], self.generators.states()
            yield from some
            # It may have been another thread that drew, so look closer before refusing.
            if not self._seeds_itself and self.generators.used_since(before):
                self.probe(some)

    def _fetch(self, row: int) -> Any:
        many = getattr(self.dataset, "__getitems__", None)
        try:
            samples = many([row]) if many else [self.dataset[row]]
        except OSError as error:
            raise _located(error, self.dataset, row) from None
        if not isinstance(samples, list | tuple) or len(samples) != 1:
            raise TypeError(
                f"cache=True needs {type(self.dataset).__name__}.__getitems__ to give a list of samples"
            )
        return samples[0]

    def _check_separable(self, row: int, sample: Any) -> None:
        attributes = vars(self.dataset)
        transform = attributes["transform"]
        attributes["transform"] = lambda value: transform(snapshot(value))  # a step may work in place
        try:
            with self.generators.restored():
                expected = snapshot(self._fetch(row))
        finally:
            attributes["transform"] = transform
        with self.generators.restored():
            found = with_first_field(sample, self.dataset.transform(snapshot(first_field(sample))))
        if not same(expected, found):
            raise Inseparable

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(f"cache=True cannot keep {type(self.dataset).__name__}: {cause}. {_REMEDY}")


def _located(error: OSError, dataset: Any, row: int) -> OSError:
    """The error of a file that is cut short does not say which file that is."""
    if type(error) is not OSError or error.filename:
        return error
    listed = getattr(dataset, "samples", None)
    entry = f", {listed[row]}" if isinstance(listed, list) and row < len(listed) else ""
    return OSError(f"{error} (sample {row} of {type(dataset).__name__}{entry})").with_traceback(
        error.__traceback__
    )


def has_torchvision_transform(dataset: Any) -> bool:
    transform = getattr(dataset, "__dict__", {}).get("transform")
    return any(type(step).__module__.startswith("torchvision.") for step in steps_of(transform))


def same(one: Any, other: Any) -> bool:
    """Whether two samples are equal. NaN equals NaN, and objects that cannot be compared count as equal."""
    layout = Layout.of(one)
    try:
        return all(map(_same_value, layout.fields(one), list(layout.fields(other))))
    except LookupError:
        return False


def _same_value(one: Any, other: Any) -> bool:
    if is_pil(one) and is_pil(other):
        return bool((one.mode, one.size, one.tobytes()) == (other.mode, other.size, other.tobytes()))
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        if one.shape != other.shape or one.is_meta:
            return one.shape == other.shape
        one, other = one.to_dense(), other.to_dense()
    elif isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        if one.shape != other.shape:
            return False
    elif type(one) is not type(other):
        return False
    elif not isinstance(one, str | bytes | int | float | np.generic):
        return not hasattr(one, "__dict__") or same(vars(one), vars(other))
    equal = (one == other) | ((one != one) & (other != other))
    return bool(equal if isinstance(equal, bool) else equal.all())
