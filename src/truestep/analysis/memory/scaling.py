"""The largest batch that fits, from what grows with the batch and what does not."""

from collections.abc import Iterator
from math import ceil, copysign, prod, sqrt

from truestep.analysis.arithmetic.traffic import element_bytes
from truestep.analysis.flow.actions import Action
from truestep.analysis.memory.allocator import has_room
from truestep.analysis.memory.in_step import StepMemory
from truestep.analysis.memory.powers import older_inputs, powers_of, spare_in
from truestep.analysis.operator_sets import PRODUCTS
from truestep.trace.saved.memory import MemoryChange

_MOST = 2**31  # samples: more than a dimension may have in most kernels
# Shares of the batch that would fill every byte. Gaps make it a matter of chance which of them fit, and the
# script's start is not known exactly. So the answer stays a little below the first that fails.
_TRIED, _MARGIN = (0.1, 0.2, 0.3, 0.4, *(percent / 100 for percent in range(50, 90, 3))), 0.94
_SPARE = 21e6  # bytes: one of the segments that middling blocks share, which fall otherwise in each run
_ON_HOST = 0.7  # of its memory: loaders and libraries need the rest
# glibc maps a block of this many bytes by itself. Between smaller ones it was seen to leave up to 0.7 of
# their size unused, of which the rest above covers a part.
_MAPPED, _HEAP_GAPS = 32 << 20, 0.5
_MOST_REQUESTS = 20_000  # for one try, which then takes about 20 ms: the first steps tell most
# Summing many rows, as for a bias's gradient, takes scratch space on a GPU: twice the input up to this many
# bytes on the largest cards, and beyond that an eighth of it. A small batch shows none of that.
_FOR_A_SUM = 140_000_000
_WORKSPACES = 70_000_000  # bytes: the most that cuBLAS keeps for both passes
_SUMMING = 3  # in place of a power

_Request = tuple[object, int, int]  # a block, its bytes, and the power of the batch size by which they grow


class Scaling:
    def __init__(self, step: StepMemory, batch: int, fixed: float, growing: float) -> None:
        """`fixed` and `growing` are bytes that the window did not see."""
        self._step, self._batch, self._fixed, self._growing = step, batch, round(fixed), round(growing)
        self._blocks, self._inputs = step.blocks, older_inputs(step.blocks, batch)
        self._powers = powers_of(step.blocks, batch)
        self._spare = {
            block: spare_in(step.blocks.contents.get(block)) for block, power in self._powers.items() if power
        }
        for block, action in step.blocks.makers.items():
            if action and _sums(action) and not step.blocks.is_result(block):
                self._powers[block] = _SUMMING

    def largest(self, capacity: float, on_gpu: bool) -> int | None:
        """None if nothing grows. Never less than the batch that has run."""
        if (ideal := self.filling(capacity * (1 if on_gpu else _ON_HOST))) is None:
            return None
        if not on_gpu:
            room = capacity * _ON_HOST / (1 + _HEAP_GAPS * self._on_heap(ideal))
            return max(_rounded(self.filling(room) or 0), self._batch)
        requests, passed = list(self._requests()), 0
        for size in dict.fromkeys(int(ideal * share) for share in _TRIED):
            scaled = (
                (block, _scaled(amount, power, size / self._batch)) for block, amount, power in requests
            )
            if size > self._batch and not has_room(scaled, capacity - _SPARE):
                break
            passed = size
        return max(_rounded(ceil(_MARGIN * passed)), self._batch)

    def filling(self, room: float) -> int | None:
        """The batch that would need just so many bytes."""
        alive, times = [0, self._inputs + self._growing, 0, 0], float(_MOST)
        for change, is_in_step in self._step.changes():
            alive[self._powers.get(change.block, 0)] += self._asked(change)
            _, linear, square, _ = alive
            if is_in_step and (linear or square):
                steady = max(change.total + self._growing - sum(alive[1:]), 0) + self._fixed
                if (left := room - steady) <= 0:
                    return 0
                times = min(times, 2 * left / (linear + sqrt(linear**2 + 4 * square * left)))
        return size if (size := int(times * self._batch)) < _MOST else None

    def _on_heap(self, size: int) -> float:
        """The share of what grows that would lie in blocks of C's heap, with a batch of that size."""
        changes = (each for each in self._blocks.memory.changes if each.bytes > 0)
        sizes = [each.bytes * size / self._batch for each in changes if self._powers[each.block]]
        return sum(each for each in sizes if each < _MAPPED) / (sum(sizes) or 1)

    def _asked(self, change: MemoryChange) -> int:
        spare = self._spare.get(change.block, 0)
        return change.bytes - (spare if change.bytes > 0 else -spare)

    def _requests(self) -> Iterator[_Request]:
        """The window's, as if its steps were the script's first."""
        blocks, older = self._blocks, self._older()
        yield from ((object(), size, 0) for size in older.pop("start"))
        yield object(), self._inputs + self._growing, 1
        for change in blocks.memory.changes[:_MOST_REQUESTS]:
            if change.block < 0 or (power := self._powers[change.block]) == _SUMMING:
                continue
            action = blocks.makers[change.block] if change.bytes > 0 else None
            if older and action and blocks.phase(action) == "optimizer":
                yield from ((object(), size, 0) for size in older.pop("optimizer", ()))
            yield change.block, self._asked(change), power
            if older and action and self._sets_up(action) and blocks.is_result(change.block):
                yield from ((object(), size, 0) for size in older.pop(blocks.phase(action), ()))
            if action and _sums(action) and self._powers.get((given := action.arguments[0].content).block):
                yield from ((action, sign * given.bytes, _SUMMING) for sign in (1, -1))

    def _older(self) -> dict[str, list[int]]:
        """The blocks from before the window, by the phase of a first step that would make them."""
        blocks, memory = self._blocks, self._blocks.memory
        weights = [each for each in blocks.flow.facts.weights if not each.is_buffer]
        sizes = [prod(each.shape) * element_bytes(each.dtype) for each in weights]
        trained = [size for size, each in zip(sizes, weights, strict=True) if each.requires_grad]
        newer = sum(each.bytes for each in memory.changes if each.block >= 0)
        held = sum(each.bytes for each in memory.holdings)
        # What no variable leads to is the libraries' workspace, which each pass makes for its first product.
        rest = max(memory.changes[-1].total - newer - sum(memory.older.values()) - held, 0)
        workspaces = min(rest, _WORKSPACES)
        found = {
            "start": [
                *_like(sizes, memory.older.get("parameters", 0)),
                self._fixed,
                max(held + rest - workspaces - self._inputs, 0),
            ],
            "forward": [workspaces // 2],
            "backward": [workspaces // 2, *_like(trained, memory.older.get("gradients", 0))],
            "optimizer": _like(trained, memory.older.get("optimizer", 0)),
        }
        makers = (each for each in blocks.makers.values() if each and self._sets_up(each))
        for phase in found.keys() - {"start", *map(blocks.phase, makers)}:
            found["start"] += found.pop(phase)
        return found

    def _sets_up(self, action: Action) -> bool:
        is_compiled = action.sealed and action.reads_weights
        return action.name in PRODUCTS or is_compiled or self._blocks.phase(action) == "optimizer"


def _rounded(size: int) -> int:
    return round(size, 3 - len(str(size)))


def _sums(action: Action) -> bool:
    return action.name == "aten::sum" and action.backward and bool(action.arguments)


def _scaled(amount: int, power: int, times: float) -> int:
    if power != _SUMMING:
        return int(amount * times**power)
    given = abs(amount) * times
    return int(copysign(max(min(2 * given, _FOR_A_SUM), given / 8), amount))


def _like(sizes: list[int], total: int) -> list[int]:
    """So many bytes, in as many copies of these blocks as they make."""
    copies = total // sum(sizes) if any(sizes) else 0
    return [*(size for size in sizes for _ in range(copies)), total - copies * sum(sizes)]
