"""Memory through the step in which a window saw most of it in use."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from math import prod
from typing import NamedTuple

from truestep.analysis.arithmetic.traffic import element_bytes
from truestep.analysis.memory.blocks import PARTS, Blocks, MemoryPart
from truestep.analysis.stacks import Stacks
from truestep.analysis.sums import grouped, ranked, summed
from truestep.trace.saved.memory import MemoryChange, Phase
from truestep.trace.timeline import Frame

_POINTS = 240  # of a curve: about one for every three pixels

Parts = Mapping[MemoryPart, float]


class Moment(NamedTuple):
    progress: float  # the share of the step's allocations and frees that have been made
    parts: Parts
    phase: Phase
    frame: Frame | None
    module: str | None


class MemorySite(NamedTuple):
    """Some of what is alive at the peak, by the line and module that made it, or by its variable."""

    frame: Frame | None
    module: str | None
    name: str | None
    part: MemoryPart
    bytes: float


class StepMemory:
    def __init__(self, blocks: Blocks, stacks: Stacks) -> None:
        self.blocks, self._stacks, self._memory = blocks, stacks, blocks.memory
        changes, steps = self._memory.changes, blocks.flow.window.steps
        numbers = [action.step if (action := blocks.action(each.action)) else -1 for each in changes]
        # What the first step was left by the one before it is not known block by block.
        measured = [at for at, step in enumerate(numbers) if step >= 0 and steps[step].measured]
        self._top = max(measured or range(len(changes)), key=lambda at: changes[at].total)
        self._step = numbers[self._top]
        own = [at for at, step in enumerate(numbers) if step == self._step]
        self._span = range(own[0], own[-1] + 1)
        self.bytes = changes[self._top].total

    @cached_property
    def _parts(self) -> dict[int, MemoryPart]:
        """What has outlived a whole step is no longer an activation."""
        parts = {block: self.blocks.part(block) for block in self.blocks.makers}
        for block, action in self.blocks.makers.items():
            if parts[block] == "activations" and action and action.step < self._step - 1:
                parts[block] = "other"
        return parts

    def changes(self) -> Iterator[tuple[MemoryChange, bool]]:
        """From the window's start, each with whether it is in this step."""
        return ((each, at in self._span) for at, each in enumerate(self._memory.changes[: self._span.stop]))

    @cached_property
    def curve(self) -> Sequence[Moment]:
        """The highest moment of each stretch, and so the peak among them."""
        changes, span = self._memory.changes, self._span
        stretches = grouped(((at - span.start) * _POINTS // len(span), at) for at in span)
        chosen = {max(own, key=lambda at: changes[at].total) for own in stretches.values()} | {self._top}
        alive, found = Counter[MemoryPart](), []
        for at, (change, _) in enumerate(self.changes()):
            if change.block in self._parts:
                alive[self._parts[change.block]] += change.bytes
            if at in chosen:
                found.append(self._moment(at, alive))
        return found

    @property
    def peak(self) -> Moment:
        progress = self._progress(self._top)
        return next(each for each in self.curve if each.progress == progress)

    def _progress(self, at: int) -> float:
        return (at - self._span.start) / max(len(self._span) - 1, 1)

    def _moment(self, at: int, alive: Mapping[MemoryPart, int]) -> Moment:
        change = self._memory.changes[at]
        left, parts = change.total, dict[MemoryPart, float]()
        older: Mapping[str, int] = {str(role): size for role, size in self._memory.older.items()}
        for part in PARTS[:-1]:  # what another thread has freed still seems alive
            parts[part] = size = max(min(alive.get(part, 0) + older.get(part, 0), left), 0)
            left -= size
        action = self.blocks.action(change.action)
        stack = self._stacks.of(action.stack if action else -1)
        frame = stack.frames[-1] if stack.frames else None
        parts["other"] = left
        return Moment(self._progress(at), parts, self.blocks.phase(action), frame, stack.module or None)

    @cached_property
    def sites(self) -> Sequence[MemorySite]:
        """The largest first."""
        alive = summed((each.block, each.bytes) for each in self._memory.changes[: self._top + 1])
        made = ((self._site(block), size) for block, size in alive.items() if block >= 0 and size > 0)
        return [site._replace(bytes=size) for site, size in ranked(summed((*made, *self._older()))).items()]

    def _site(self, block: int) -> MemorySite:
        stack = action.stack if (action := self.blocks.makers.get(block)) else -1
        module = self._stacks.of(stack).module or None
        return MemorySite(self._stacks.frame(stack), module, None, self._parts.get(block, "other"), 0)

    def _older(self) -> Iterator[tuple[MemorySite, float]]:
        facts, memory, stacks = self.blocks.flow.facts, self._memory, self._stacks
        kind, left = memory.device.partition(":")[0], dict(memory.older)
        for weight in facts.weights:
            size = prod(weight.shape) * element_bytes(weight.dtype)
            if weight.device == kind and not weight.is_buffer and size <= left.get("parameters", 0):
                left["parameters"] -= size
                yield (
                    MemorySite(stacks.frame(weight.made), weight.module or None, None, "parameters", 0),
                    size,
                )
        made = stacks.frame(facts.optimizers[0].made) if len(facts.optimizers) == 1 else None
        for role, size in left.items():
            if size:
                yield MemorySite(made if role == "optimizer" else None, None, None, role, 0), size
        for holding in memory.holdings:
            if holding.bytes <= self.peak.parts["other"]:
                yield MemorySite(None, None, holding.name, "other", 0), holding.bytes

    @cached_property
    def survivors(self) -> dict[Frame, float]:
        """By line, the bytes that each step has made and left alive, where every step of the window has."""
        blocks, steps = self.blocks, len(self.blocks.flow.window.steps)
        kept = summed(
            ((frame, action.step), record.bytes)
            for block, action in blocks.makers.items()
            if (record := blocks.flow.facts.blocks[block]).freed < 0 and block not in self._memory.newer
            if action and (frame := self._stacks.frame(action.stack))
        )
        # What the last step has made may yet be freed, and the first may have begun unseen.
        whole = range(steps > 2, steps - 1)
        least = {
            frame: min((kept.get((frame, step), 0.0) for step in whole), default=0.0) for frame, _ in kept
        }
        return ranked({frame: size for frame, size in least.items() if size})
