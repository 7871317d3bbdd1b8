"""Watch the random generators that a dataset could draw from, and put them back afterwards."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from truestep.loader.sources.state import reachable

Access = tuple[Callable[[], Any], Callable[[Any], object]]


class Generators:
    """The global generators, and all that the dataset can reach."""

    def __init__(self, dataset: Any = None) -> None:
        self._all: dict[str, Access] = {
            "torch's generator": (torch.get_rng_state, torch.set_rng_state),
            "NumPy's generator": (np.random.get_state, np.random.set_state),
            "Python's random module": (random.getstate, random.setstate),
        }
        if torch.cuda.is_initialized():
            self._all["torch's CUDA generator"] = torch.cuda.get_rng_state, torch.cuda.set_rng_state
        for name, value in reachable(dataset) if dataset is not None else ():
            if access := _access(value):
                self._all[name] = access

    def states(self) -> dict[str, Any]:
        return {name: get() for name, (get, _) in self._all.items()}

    def used_since(self, states: dict[str, Any]) -> list[str]:
        return [name for name, state in self.states().items() if _frozen(state) != _frozen(states[name])]

    @contextmanager
    def restored(self) -> Iterator[None]:
        states = self.states()
        try:
            yield
        finally:
            for name, (_, put) in self._all.items():
                put(states[name])


def _access(value: Any) -> Access | None:
    if isinstance(value, torch.Generator | np.random.RandomState):
        return value.get_state, value.set_state
    if isinstance(value, np.random.Generator):
        return (lambda: value.bit_generator.state), lambda state: setattr(value.bit_generator, "state", state)
    return (value.getstate, value.setstate) if type(value) is random.Random else None


def _frozen(state: Any) -> bytes:
    return state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state)
