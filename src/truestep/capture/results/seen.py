"""What an observed run leaves. Reading it needs no torch."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Kind = Literal["batch", "input", "output", "loss", "gradient", "update", "state", "read", "variable"]
Array = Any  # NumPy's, which must not be imported ahead of the script
END = -1  # in place of an update, for what is seen when the script has stopped


class Look(NamedTuple):
    """Where a tensor was seen, in terms that an edit leaves as they are."""

    kind: Kind
    name: str  # of the loader, model, weight or variable
    update: int  # how many had been made. Batches are counted by `turn` alone.
    turn: int = 0  # among those of its kind and name since that update
    path: str = ""  # within a batch or an output


@dataclass
class Fingerprint:
    shape: tuple[int, ...]
    is_float: bool
    digest: int  # of every bit, but not of the elements' order
    sketch: Array  # a fixed projection, which keeps distances roughly
    norm: float
    blur: float = 0.0  # the distance that the numbers' type cannot resolve
    rows: dict[int, Array] = field(default_factory=dict)  # a sketch of each row, by the rows' length
    at: int = 0  # its place in the run's order


@dataclass
class DrawnBatch:
    """A batch, sample by sample. Its tables are by the path within the batch."""

    samples: list[int]  # their indices in the dataset, where those are known
    sketches: dict[str, Array] = field(default_factory=dict)
    outlines: dict[str, Array] = field(default_factory=dict)  # of pictures
    traits: dict[str, Array] = field(default_factory=dict)  # see `samples.traits_of`
    whole: set[str] = field(default_factory=set)  # the paths of whole numbers
    epoch: int = 0


@dataclass
class LoaderSeen:
    orders: list[list[list[int]]] = field(default_factory=list)  # two epochs' first batches, as indices
    length: int = 0
    twice: list[DrawnBatch] = field(default_factory=list)  # many samples, and then the same ones again
    again: list[DrawnBatch] = field(default_factory=list)  # a few samples, each drawn many times
    given: list[DrawnBatch] = field(default_factory=list)  # what the script would have had


@dataclass
class Seen:
    prints: dict[Look, Fingerprint] = field(default_factory=dict)
    counts: Counter[tuple[Kind, str, int]] = field(default_factory=Counter)  # of turns, up to each update
    loaders: dict[str, LoaderSeen] = field(default_factory=dict)
    # The optimizer's numbers, by the name of a weight and the update.
    settings: dict[tuple[str, int], dict[str, tuple[float, ...]]] = field(default_factory=dict)
    updates: int = 0
    is_held: bool = False
    draws: bool = False  # its steps draw from a global generator
    grain: float = 0.0  # the spacing of the coarsest floats that it computed with
    doubt: str | None = None  # a clause: why nothing can be concluded from this run

    def total(self, kind: Kind) -> int:
        return sum(count for (each, _, _), count in self.counts.items() if each == kind)
