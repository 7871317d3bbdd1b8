"""What each block that a window allocated is for, and whether it grows with the batch."""

from collections.abc import Iterator
from functools import cached_property
from math import prod
from typing import Literal

from truestep.analysis.arithmetic.traffic import element_bytes
from truestep.analysis.flow.actions import Action, Content
from truestep.analysis.flow.graph import DataFlow
from truestep.analysis.flow.sizes import elements_of
from truestep.analysis.operator_sets import aten
from truestep.trace.saved.memory import Phase, WindowMemory

MemoryPart = Literal["parameters", "gradients", "optimizer", "activations", "other"]
PARTS: tuple[MemoryPart, ...] = ("parameters", "gradients", "optimizer", "activations", "other")

_PAIRING = aten("mm matmul linear einsum cdist cosine_similarity")  # they may meet each sample with each


class Blocks:
    def __init__(self, flow: DataFlow, memory: WindowMemory) -> None:
        self.flow, self.memory = flow, memory
        by_op = {action.op.id: action for action in flow.actions}
        self._actions = [by_op.get(record.op) for record in flow.facts.actions]
        self.makers = {each.block: self.action(each.action) for each in memory.changes if each.bytes > 0}
        self._contents: dict[int, Content] = {}
        for content in (each for action in flow.actions for each in action.gives):
            self._contents.setdefault(content.block, content)
        self._gradients = {each.given.block for each in flow.backward.gradients} | {
            content.block for each in flow.backward.gradients for a in each.actions for content in a.gives
        }

    def action(self, number: int) -> Action | None:
        return self._actions[number] if number >= 0 else None

    def phase(self, action: Action | None) -> Phase:
        if action and action.backward:
            return "backward"
        if action is None or action.in_fetch:
            return "elsewhere"
        # Lightning runs both passes inside the optimizer's step.
        in_optimizer = self.flow.window.in_optimizer.at(action.op.start)
        if action in self._after_backward and (in_optimizer or action in self.flow.updates):
            return "optimizer"
        return "elsewhere" if action in self._after_backward else "forward"

    @cached_property
    def _after_backward(self) -> set[Action]:
        """Those from a backward pass up to the next forward pass, which begins by reading weights."""
        found, is_after = set(), False
        for action in self.flow.actions:
            leads_on = action in self.flow.differentiated or action.in_fetch
            is_after = action.backward or (is_after and not leads_on)
            if is_after:
                found.add(action)
        return found

    def part(self, block: int) -> MemoryPart:
        if block in self.memory.newer:
            return self.memory.newer[block]
        if block in self._gradients:
            return "gradients"
        return "activations" if self.is_result(block) and block not in self._of_weights else "other"

    def is_result(self, block: int) -> bool:
        """And no scratch space of one operator's."""
        return block in self._contents

    @cached_property
    def _of_weights(self) -> set[int]:
        """Those that come of weights and their gradients alone, or that only become a weight's gradient."""
        found = {*self.memory.newer, *self._gradients}

        def is_of_weights(content: Content) -> bool:
            return bool(content.weight) or content.block in found

        for action in self.flow.actions:
            given = [each.content for each in action.arguments if each.shape]
            if self.phase(action) == "optimizer" or (given and all(map(is_of_weights, given))):
                found.update(each.block for each in action.gives)
        for content in (
            each for action in self.flow.actions[::-1] if action.backward for each in action.gives
        ):
            results = [each for reader in content.readers for each in reader.gives]
            # It may be cast on its way.
            alike = (each.bytes in (0, content.bytes, 2 * content.bytes) for each in results)
            if results and all(alike) and all(map(is_of_weights, results)):
                found.add(content.block)
        return found

    def powers(self, batch: int) -> dict[int, int]:
        """By what power of the batch size each block grows. In doubt, it grows."""
        squares = set(self._squares(batch))
        sizes = {content.bytes for content in squares}
        found = {}
        for block, action in self.makers.items():
            if content := self._contents.get(block):
                grows = block not in self._of_weights and elements_of(content) % batch == 0
                is_square = content in squares or (action and action.backward and content.bytes in sizes)
                found[block] = grows * (2 if is_square else 1)
            else:
                results = action.gives if action and self.phase(action) != "optimizer" else []
                found[block] = int(any(each.block not in self._of_weights for each in results))
        return found

    def _squares(self, batch: int) -> Iterator[Content]:
        """A matrix with a row and a column for each sample, as a contrastive loss has, and its results."""
        found = set[Content]()
        for action in (each for each in self.flow.actions if not each.backward):
            given = [each for each in action.arguments if each.shape]
            pairs = (
                action.name in _PAIRING and len(given) == 2 and all(len(each.shape) == 2 for each in given)
            )
            pairs = pairs and not any(
                each.content.weight or each.content.block in self._of_weights for each in given
            )
            inherited = {elements_of(each.content) for each in given if each.content in found}
            for content in action.gives:
                elements = elements_of(content)
                if elements and (elements in inherited or (pairs and elements % batch**2 == 0)):
                    found.add(content)
                    yield content

    def older_batches(self, batch: int) -> int:
        """The bytes of inputs that were on the device before the window, and have the batch's size."""
        facts, kind = self.flow.facts, self.memory.device.partition(":")[0]
        weights = {each.block for each in facts.weights} | {each.gradient for each in facts.weights}
        given = (
            each
            for action in self.flow.actions
            if self.phase(action) == "forward"
            for each in action.arguments
        )
        largest: dict[int, tuple[int, tuple[int, ...]]] = {}
        for tensor in (
            each.tensor for each in given if each.tensor.device == kind and each.tensor.weight < 0
        ):
            if not (facts.blocks[tensor.block].bytes or tensor.block in weights):
                own = prod(tensor.shape) * element_bytes(tensor.dtype), tensor.shape
                largest[tensor.block] = max(largest.get(tensor.block, own), own)
        return sum(size for size, shape in largest.values() if batch in shape[:2])
