"""What would make a failed step fit, and how much each change frees."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Literal, NamedTuple

from truestep.analysis.memory.needs import Need, state_of
from truestep.analysis.sums import grouped
from truestep.trace.saved.memory import Holding, Shortage

RemedyId = Literal[
    "release",
    "no-grad",
    "fused-optimizer",
    "smaller-batch",
    "checkpointing",
    "move-to-host",
    "mixed-precision",
    "smaller-optimizer",
    "half-weights",
    "fragmentation",
]

_WORTH = 0.03  # of the need: a change that frees less is not offered
_LARGE_HOLDING = 0.1  # of the memory
_AUTOCAST_LEAVES = 0.65  # of the activations: norms, softmax and losses stay in float32
_FUSIBLE = ("Adam", "AdamW", "SGD")
_ALIVE_WITHOUT_GRAPH = 1.5  # times what is in flight: inputs and skipped connections stay too


class Lever(NamedTuple):
    id: RemedyId
    apply: Callable[[Need], Need]


class Remedy(NamedTuple):
    """One change, or several where none is enough alone."""

    ids: Sequence[RemedyId]
    frees: float
    fits: bool
    batch: int | None = None  # the smaller one


@dataclass(frozen=True)
class Remedies:
    shortage: Shortage
    need: Need
    trains: bool
    batch: int
    kept: float  # bytes that have piled up over the steps
    has_run: bool  # whole steps of the same loop have

    def ranked(self) -> list[Remedy]:
        """Those that fit come first, and among them those that leave results and speed alone."""
        levers = list(self._levers())
        alone = [
            each for lever in levers if (each := self._remedy([lever])).frees >= _WORTH * self.need.total
        ]
        fitting = [each for each in alone if each.fits] or self._together(levers)
        return fitting + sorted((each for each in alone if not each.fits), key=lambda each: -each.frees)

    def _together(self, levers: list[Lever]) -> list[Remedy]:
        levers = [each for each in levers if each.id != "fragmentation"]
        if not self._remedy(levers).fits:
            return []
        for lever in levers[::-1]:
            if self._remedy(fewer := [each for each in levers if each is not lever]).fits:
                levers = fewer
        return [self._remedy(levers)] if levers else []

    def _remedy(self, levers: Sequence[Lever]) -> Remedy:
        ids, capacity = [each.id for each in levers], self.shortage.capacity
        need, batch = reduce(lambda need, lever: lever.apply(need), levers, self.need), None
        if "smaller-batch" in ids:
            sizes = _smaller_sizes(self.batch)
            batch = next((size for size in sizes if self._with(need, size).fits(capacity)), sizes[0])
            need = self._with(need, batch)
        frees, fits = self.need.total - need.total, need.fits(capacity)
        if ids == ["release"]:  # its first steps have fitted
            fits = self.has_run and self.kept > self.shortage.wanted
        elif ids == ["fragmentation"]:
            frees, fits = self.shortage.reserved - self.shortage.allocated, self.need.total <= capacity
        return Remedy(ids, frees, fits, batch)

    def _with(self, need: Need, batch: int) -> Need:
        """Gradients that accumulate are each made whole, before they are added."""
        share, adding = batch / self.batch, max((each.largest for each in self.shortage.updates), default=0)
        in_flight = share * need.in_flight + adding * self.trains
        return replace(need, activations=share * need.activations, in_flight=in_flight)

    def _levers(self) -> Iterator[Lever]:
        shortage, kept = self.shortage, self.kept
        if kept:
            yield Lever("release", lambda need: replace(need, other=max(need.other - kept, 0)))
        if shortage.has_graph and not self.trains:
            yield Lever("no-grad", self._without_graph)
        if shortage.allocated + shortage.wanted <= shortage.capacity and shortage.wanted:
            yield Lever("fragmentation", lambda need: need)
        if self.trains and all(each.type in _FUSIBLE for each in shortage.updates):
            yield Lever("fused-optimizer", lambda need: replace(need, scratch=0))
        if self.batch > 1:
            yield Lever("smaller-batch", lambda need: need)
        if self.trains and (left := left_by_checkpoints(shortage)) < 1:
            yield Lever("checkpointing", lambda need: replace(need, activations=left * need.activations))
        if holding := self.movable:
            yield Lever("move-to-host", lambda need: replace(need, other=max(need.other - holding.bytes, 0)))
        if not shortage.is_half:
            yield Lever("mixed-precision", self._under_autocast)
        if self.trains and any(map(state_of, shortage.updates)):
            scratch = 3 * max(each.largest for each in shortage.updates)
            yield Lever("smaller-optimizer", lambda need: replace(need, state=0, scratch=scratch))
        if not shortage.is_half:
            yield Lever("half-weights", _halved)

    @property
    def movable(self) -> Holding | None:
        """A variable that fills much of a GPU, and is neither a graph nor what has piled up."""
        large = (
            each for each in self.shortage.holdings if each.bytes >= _LARGE_HOLDING * self.shortage.capacity
        )
        found = next((each for each in large if not each.in_graphs), None)
        return found if self.shortage.device != "cpu" and not self.kept else None

    def _without_graph(self, need: Need) -> Need:
        graphs = max(sum(each.in_graphs for each in self.shortage.holdings), 0)
        in_flight = min(_ALIVE_WITHOUT_GRAPH * need.in_flight, need.activations + need.in_flight)
        return replace(need, activations=0, in_flight=in_flight, other=max(need.other - graphs, 0))

    def _under_autocast(self, need: Need) -> Need:
        return replace(need, activations=_AUTOCAST_LEAVES * need.activations + need.parameters / 2)


def _halved(need: Need) -> Need:
    halves = {name: size / 2 for name, size in vars(need).items() if name != "other"}
    return replace(need, **halves)


def _smaller_sizes(batch: int) -> list[int]:
    """From the largest down: those that divide it, unless hardly any does."""
    small = [size for size in range(1, math.isqrt(batch) + 1) if batch % size == 0]
    even = {*small, *(batch // size for size in small)} - {batch}
    halved = {batch >> times for times in range(1, batch.bit_length())}
    return sorted(even if 2 * len(even) > len(halved) else halved, reverse=True)


def left_by_checkpoints(shortage: Shortage) -> float:
    """The share of the activations: what lies outside the blocks, their inputs, and one block's insides."""
    layers = shortage.layers
    blocks = grouped((each.block, each) for each in layers if each.block)
    if len(blocks) < 2:
        return 1.0
    whole = [own for own in blocks.values() if all(each.uses for each in own)]
    usual = sum(each.saved for own in whole for each in own) / (sum(map(len, whole)) or 1)
    sizes = [(each.block, each.saved if each.uses and usual else usual or 1) for each in layers]
    inside = sum(size for block, size in sizes if block) / (sum(size for _, size in sizes) or 1)
    largest = max(sum(size for block, size in sizes if block == name) for name in blocks)
    inputs = len(blocks) / sum(map(len, blocks.values()))  # one is about as large as what a layer saves
    return min(1 - inside + inside * inputs + largest / (sum(size for _, size in sizes) or 1), 1.0)
