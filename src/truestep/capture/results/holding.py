"""Keeping the weights on a fixed course, so that each step is compared from the same start.

Training amplifies rounding: two right runs of a deep network are far apart after ten steps, and then nothing
can be told. So each update is noted, and then replaced by a small change that is the same in every run.
"""

import contextlib
from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from truestep.capture.results.prints import plainly

_STRIDE = 0.02  # of a weight, in one change: enough to show a stale copy, and too little to spoil the model
_MOST_ON_DEVICE = 256_000_000  # bytes of copies: the rest lie on the host, as the script may fill its card


@dataclass
class _Weight:
    name: str
    number: int
    target: torch.Tensor | None = None
    moves: int = 0


class HeldWeights:
    def __init__(self, nudge: float) -> None:
        self._nudge = nudge
        self._known, self._nudged = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._shapes = Counter[tuple[int, ...]]()
        self._bytes = 0

    def name_of(self, weight: torch.Tensor) -> str:
        """By its shape, and how many of that shape were updated before it."""
        if weight not in self._known:
            shape = tuple(weight.shape)
            self._shapes[shape] += 1
            self._known[weight] = _Weight(f"{list(shape)} {self._shapes[shape]}", self._shapes[shape])
        return str(self._known[weight].name)

    def is_updated(self, weight: torch.Tensor) -> bool:
        return weight in self._known

    def nudge(self, weight: torch.Tensor) -> None:
        """Once for each weight, in a run that is to show what rounding does."""
        if self._nudge and weight not in self._nudged and weight.is_floating_point():
            self._nudged[weight] = True
            with (
                contextlib.suppress(RuntimeError, ValueError),
                plainly(weight.device),
            ):  # it is lazy, or shared
                noise = _noise(weight.numel(), len(self._nudged)).view(weight.shape)
                weight.data.add_(weight.data * (self._nudge * noise).to(weight))

    def keep(self, weight: torch.Tensor) -> None:
        """Before its first update."""
        held = self._known[weight]
        if held.target is None:
            self._bytes += weight.numel() * weight.element_size()
            device = weight.device if self._bytes <= _MOST_ON_DEVICE else torch.device("cpu")
            with torch.inference_mode(False):
                held.target = weight.data.to(device, copy=True)

    def put_back(self, weight: torch.Tensor, moves: bool) -> None:
        held = self._known[weight]
        if moves:
            held.moves += 1
            with plainly(held.target.device):
                _move(held.target, (held.number, held.moves))
        gradient = weight.grad
        if not moves and gradient is not None and gradient.is_sparse and gradient.sparse_dim() == 1:
            rows = gradient._indices()[0]  # of a table that may be far larger than a step's work
            weight.data[rows] = held.target[rows.to(held.target.device)].to(weight.device)
        else:
            weight.data.copy_(held.target)


def _move(target: torch.Tensor, seed: tuple[int, int]) -> None:
    """By a factor for each input, which keeps signs and padding rows. One that is all zero leaves zero."""
    shape = [length if axis == min(target.ndim - 1, 1) else 1 for axis, length in enumerate(target.shape)]
    noise = _STRIDE * _noise(int(np.prod(shape)), seed).view(shape).to(target)
    if seed[1] == 1 and not target.any():
        target.add_(noise)
    else:
        target.mul_(1 + noise)


def _noise(count: int, seed: int | tuple[int, int]) -> torch.Tensor:
    return torch.from_numpy(np.random.Generator(np.random.PCG64(seed)).standard_normal(count, np.float32))
