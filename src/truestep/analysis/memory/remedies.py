"""What would make a failed step fit, and how much each change frees."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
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
_UNKNOWN_BATCH = 32  # the most parts into which a batch of unknown size is taken to split
_FOR_GAPS = 0.96  # of the memory is counted on for a smaller batch: with a tiny one, little else is to spare
_MOST_DIVISORS = 10_000  # that are tried: a mistaken shape can be of any size
_FUSIBLE = ("Adam", "AdamW", "SGD")
_WASTE = ("release", "no-grad")  # it may go on growing, so the first remedy always ends it
_OTHER_NUMBERS = ("mixed-precision", "smaller-optimizer", "half-weights")  # they change how a model learns


class Lever(NamedTuple):
    id: RemedyId
    apply: Callable[[Need], Need]


class Remedy(NamedTuple):
    """One change, or several where none is enough alone."""

    ids: Sequence[RemedyId]
    frees: float
    fits: bool
    batch: int | None = None  # the smaller one, where the present one is known
    parts: int = 1  # into which a batch is split


@dataclass(frozen=True)
class Remedies:
    shortage: Shortage
    need: Need
    trains: bool
    batch: int  # 0 if unknown
    kept: float  # bytes that have piled up over the steps
    has_run: bool  # whole steps of the same loop have
    is_guess: bool  # nothing shows how far the step had come

    def ranked(self) -> list[Remedy]:
        """Those that fit come first, and among them those that leave results and speed alone."""
        levers = list(self._levers())
        alone = [
            each for lever in levers if (each := self._remedy([lever])).frees >= _WORTH * self.need.total
        ]
        fitting = [each for each in alone if each.fits]
        waste = [each.ids[0] for each in alone if each.ids[0] in _WASTE]
        gentle = [each for each in levers if each.id not in _OTHER_NUMBERS]
        if not (fitting and fitting[0].ids[0] in (waste or [each.id for each in gentle])):
            first = self._together(gentle, waste) or ([] if fitting else self._together(levers, waste))
            fitting = first + [each for each in fitting if each not in first]
        return fitting + sorted((each for each in alone if not each.fits), key=lambda each: -each.frees)

    def _together(self, levers: list[Lever], kept: Sequence[RemedyId]) -> list[Remedy]:
        """As few as fit, if all do."""
        levers = [each for each in levers if each.id not in ("fragmentation", "mixed-precision")]
        if not self._remedy(levers).fits:
            return []
        for lever in (each for each in levers[::-1] if each.id not in kept):
            if self._remedy(fewer := [each for each in levers if each is not lever]).fits:
                levers = fewer
        return [self._remedy(levers)] if levers else []

    def _remedy(self, levers: Sequence[Lever]) -> Remedy:
        ids, capacity = [each.id for each in levers], self.shortage.capacity
        need, batch = reduce(lambda need, lever: lever.apply(need), levers, self.need), None
        if "smaller-batch" in ids:
            sizes, capacity = _smaller_sizes(self._nominal), round(_FOR_GAPS * capacity)
            batch = next((size for size in sizes if self._with(need, size).fits(capacity)), sizes[0])
            need = self._with(need, batch)
        frees, fits = self.need.total - need.total, need.fits(capacity)
        if ids == ["release"]:  # its first steps have fitted
            fits = fits or (self.has_run and self.kept > self.shortage.wanted)
        elif ids == ["fragmentation"]:
            frees, fits = self.shortage.reserved - self.shortage.allocated, self.need.total <= capacity
        elif self.shortage.phase == "elsewhere":  # nothing tells what the rest of that line would ask for
            fits = False
        return Remedy(
            ids, frees, fits, batch if self.batch else None, -(-self._nominal // (batch or self._nominal))
        )

    @property
    def _nominal(self) -> int:
        return self.batch or _UNKNOWN_BATCH

    def _with(self, need: Need, batch: int) -> Need:
        """Gradients that accumulate are each made whole, before they are added."""
        share, adding = (
            batch / self._nominal,
            max((each.largest for each in self.shortage.updates), default=0),
        )
        in_flight = share * need.in_flight + adding * self.trains
        return replace(need, activations=share * need.activations, in_flight=in_flight)

    def _levers(self) -> Iterator[Lever]:
        """In the order in which they are offered."""
        shortage, holding, left = self.shortage, self.movable, left_by_checkpoints(self.shortage)
        in_step, updates = shortage.phase != "elsewhere", shortage.updates if self.trains else []
        is_split = bool(shortage.wanted) and shortage.allocated + shortage.wanted <= shortage.capacity
        is_fusible = all(each.type in _FUSIBLE and each.package.startswith("torch.optim") for each in updates)
        batches = Lever("smaller-batch", lambda need: need)
        scratch = 3 * max((each.largest for each in updates), default=0)
        levers = [
            (self.kept, Lever("release", partial(_without, self.kept))),
            (in_step and shortage.has_graph and not self.trains, Lever("no-grad", self._without_graph)),
            (is_split and shortage.device != "cpu", Lever("fragmentation", lambda need: need)),
            (is_fusible, Lever("fused-optimizer", partial(replace, scratch=0))),
            (in_step and self.batch > 1, batches),
            (
                self.trains and left < 1,
                Lever("checkpointing", lambda n: replace(n, activations=left * n.activations)),
            ),
            (in_step and not self.batch, batches),
            (holding, Lever("move-to-host", partial(_without, holding.bytes if holding else 0))),
            (in_step and not shortage.is_half, Lever("mixed-precision", _under_autocast)),
            (
                any(map(state_of, updates)),
                Lever("smaller-optimizer", partial(replace, state=0, scratch=scratch)),
            ),
            (in_step and not shortage.is_half, Lever("half-weights", _halved)),
        ]
        return (lever for applies, lever in levers if applies)

    @property
    def movable(self) -> Holding | None:
        """A variable that fills much of a GPU, and is neither a graph nor what has piled up."""
        large = (
            each for each in self.shortage.holdings if each.bytes >= _LARGE_HOLDING * self.shortage.capacity
        )
        found = next((each for each in large if not each.in_graphs), None)
        return found if self.shortage.device != "cpu" and not self.kept else None

    def _without_graph(self, need: Need) -> Need:
        graphs = sum(each.in_graphs for each in self.shortage.holdings)
        return replace(need, activations=0, other=max(need.other - graphs, 0))


def _without(amount: float, need: Need) -> Need:
    return replace(need, other=max(need.other - amount, 0))


def _under_autocast(need: Need) -> Need:
    return replace(need, activations=_AUTOCAST_LEAVES * need.activations + need.parameters / 2)


def _halved(need: Need) -> Need:
    halves = {name: size / 2 for name, size in vars(need).items() if name != "other"}
    return replace(need, **halves)


def _smaller_sizes(batch: int) -> list[int]:
    """From the largest down: those that divide it, unless hardly any does."""
    small = [size for size in range(1, min(math.isqrt(batch), _MOST_DIVISORS) + 1) if batch % size == 0]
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
