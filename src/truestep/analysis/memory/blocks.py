"""What each block that a window allocated is for."""

from functools import cached_property
from typing import Literal

from truestep.analysis.flow.actions import Action, Content, upstream
from truestep.analysis.flow.graph import DataFlow
from truestep.trace.saved.memory import Phase, WindowMemory

MemoryPart = Literal["parameters", "gradients", "optimizer", "activations", "other"]
PARTS: tuple[MemoryPart, ...] = ("parameters", "gradients", "optimizer", "activations", "other")


class Blocks:
    def __init__(self, flow: DataFlow, memory: WindowMemory) -> None:
        self.flow, self.memory = flow, memory
        by_op = {action.op.id: action for action in flow.actions}
        self._actions = [by_op.get(record.op) for record in flow.facts.actions]
        self.makers = {each.block: self.action(each.action) for each in memory.changes if each.bytes > 0}
        self.contents: dict[int, Content] = {}
        for content in (each for action in flow.actions for each in action.gives):
            self.contents.setdefault(content.block, content)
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
        """Those from a backward pass up to the next forward pass. A window begins as it ends."""
        found, is_after = set[Action](), False
        for action in (*self.flow.actions, *self.flow.actions):
            leads_on = action in self.flow.differentiated or (action in self.to_loss and action.reads_weights)
            is_after = action.backward or (is_after and not (leads_on or action.in_fetch))
            (found.add if is_after else found.discard)(action)
        return found

    @cached_property
    def to_loss(self) -> set[Action]:
        """With those of frozen layers, and those that prepare inputs."""
        updates = self.flow.updates
        return upstream(self.flow.differentiated, lambda e: not (e.backward or e.sealed or e in updates))

    def part(self, block: int) -> MemoryPart:
        if block in self.memory.newer:
            return self.memory.newer[block]
        if block in self._gradients:
            return "gradients"
        return "activations" if self.is_result(block) and block not in self.of_weights else "other"

    def is_result(self, block: int) -> bool:
        """And no scratch space of one operator's."""
        return block in self.contents

    @cached_property
    def of_weights(self) -> set[int]:
        """Those that come of weights and their gradients alone, or that only become a weight's gradient."""
        found = {*self.memory.newer, *self._gradients}

        def is_of_weights(content: Content) -> bool:
            return bool(content.weight) or content.block in found

        shapes = {each.shape for each in self.flow.facts.weights}
        for action in self.flow.actions:
            is_between = (phase := self.phase(action)) == "elsewhere" and not action.in_fetch
            # Between steps, what has a weight's shape is a copy of it, such as a moving average.
            copies = shapes if is_between and action not in self.to_loss else ()
            given = [is_of_weights(e.content) or e.shape in copies for e in action.arguments if e.shape]
            if phase == "optimizer" or (given and all(given)):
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
