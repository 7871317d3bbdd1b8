"""What a finding on memory says in figures. Sizes are bytes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from truestep.analysis.memory.blocks import MemoryPart
from truestep.analysis.memory.growth import Growth
from truestep.analysis.memory.remedies import Remedy
from truestep.trace.saved.memory import Shortage
from truestep.trace.timeline import Frame

MEMORY_GROWTH, OUT_OF_MEMORY = "memory-growth", "out-of-memory"


class Leak(NamedTuple):
    growth: Growth
    device: str
    name: str | None  # of what keeps it
    kept: Frame | None
    made: Frame | None
    steps_left: float | None  # after the last that ran, until memory is full


class PostMortem(NamedTuple):
    shortage: Shortage
    parts: Mapping[MemoryPart, float]
    need: float
    remedies: Sequence[tuple[Remedy, str]]  # each with its advice
    is_guess: bool = False  # nothing shows how far the step had come
