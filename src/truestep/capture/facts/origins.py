"""Where the program created its modules and optimizers. None of them is kept alive."""

import contextlib
import weakref
from collections.abc import Iterator
from functools import partial
from types import FrameType
from typing import Any, TypeVar

import torch

from truestep.capture.stacks.places import Places

T = TypeVar("T")
_MOST = 20_000  # objects: a program that makes modules in every step must not pay for this for ever


class Origins:
    def __init__(self, places: Places) -> None:
        self._places = places
        self._known: dict[int, tuple[weakref.ref[Any], int]] = {}  # by id, as an object may have no hash
        self.room = _MOST
        self.stepped = weakref.WeakValueDictionary[int, Any]()  # optimizers, by id, however old they are

    def note(self, made: object, frame: FrameType) -> None:
        """`frame` is inside its `__init__`. Its own class's lines do not say which one it is."""
        self.room -= 1
        frames = self._places.user_frames(frame)
        while frames and frames[0].f_code.co_name == "__init__" and _subject(frames[0]) is made:
            del frames[0]
        # The callback is all C: in Python, what a signal's handler raised there would be dropped.
        key, known = id(made), self._known
        with contextlib.suppress(TypeError):  # it allows no weak reference
            known[key] = weakref.ref(made, partial(known.pop, key)), self._places.stack_of(frames)

    def stack_of(self, made: object) -> int:
        """-1 for a copy, and for what was made before the recording began."""
        return self._known.get(id(made), (None, -1))[1]

    def optimizers(self) -> list[Any]:
        """With those that were made before the recording began, once they have taken a step."""
        return list(
            {**{id(each): each for each in self.alive(torch.optim.Optimizer)}, **self.stepped}.values()
        )

    def alive(self, kind: type[T]) -> Iterator[T]:
        every = (reference() for reference, _ in list(self._known.values()))
        return (each for each in every if issubclass(type(each), kind))  # type: ignore[misc]


def _subject(frame: FrameType) -> object:
    return frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None
