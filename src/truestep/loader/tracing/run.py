"""Make a program's outputs for many rows."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
import torch

from truestep.loader.sources.columns import Dense, Rows, snapshot
from truestep.loader.tracing.edits import Edits, Unchanged
from truestep.loader.tracing.graph import Deviation, Node
from truestep.loader.tracing.program import Program
from truestep.loader.tracing.stacking import Batch, samples, stacked
from truestep.loader.transforms.chain import Chain

# Begins to gather and transform some rows. The result gives them, once they are wanted.
Start = Callable[[Rows], Callable[[], Batch]]


class Runner:
    """A program, and what it uses for one epoch."""

    def __init__(
        self,
        program: Program,
        reads: list[Start],
        rng: Callable[[], np.random.Generator],
        edits: Edits | None,
    ) -> None:
        self.program, self.rng, self.edits = program, rng, edits
        self.reads = dict(zip(program.reads, reads, strict=True))
        # The per-sample steps whose results are wanted, and whether batched steps follow.
        self.handed_on = dict.fromkeys(program.outputs, False) | {
            source: True for source, _ in program.chains.values()
        }
        self.chains = {
            node: Chain([step.function for step in steps]) for node, (_, steps) in program.chains.items()
        }


class Run:
    """The nodes' values for some rows. The reads begin at once, and the rest is done when it is wanted."""

    def __init__(self, runner: Runner, rows: Rows) -> None:
        self._runner, self._program, self._count = runner, runner.program, len(rows)
        self._batches: dict[Node, Batch] = {self._program.row: Dense(torch.from_numpy(rows), "number")}
        self._pending: dict[Node, Callable[[], Batch]] = {}
        self._error: Exception | None = None
        self._witnesses: list[Unchanged] = [runner.edits.of_whole] if runner.edits else []
        try:
            for node in self._program.reads:
                if not (runner.edits and node in runner.edits.late):
                    self._pending[node] = self._start(node)
        except Exception as error:
            self._error = error

    def unchanged(self, start: int, stop: int) -> bool:
        """Whether the dataset still holds, for this span of the rows, all that has been read from it."""
        try:
            for witness in self._witnesses:
                if not witness(start, stop):
                    return False
        except Exception:  # a row has gone
            return False
        return True

    def outputs(self) -> list[Batch]:
        """Raises Deviation, before any unknown code has run, if the method itself must make these rows."""
        try:
            for assumption in self._program.assumptions:
                if not assumption.holds(self._samples(assumption.question)):
                    raise Deviation(assumption)
            if self._error:
                raise self._error
            for node in self._program.nodes:
                if not node.opaque:
                    self._batch(node)
        except Deviation:
            raise
        except Exception as error:
            raise Deviation from error
        self._run_in_turn()
        return [self._batch(node) for node in self._program.outputs]

    def _run_in_turn(self) -> None:
        steps = self._program.in_turn
        given = {each: self._samples(each) for step in steps for each in step.inputs if each not in steps}
        made: dict[Node, list[Any]] = {step: [] for step in steps if step in self._runner.handed_on}
        for at in range(self._count if steps else 0):
            known = {node: values[at] for node, values in given.items()}
            for step in steps:
                value = known[step.args[0]]
                value = known[step] = step.function(snapshot(value) if step.args[0] in given else value)
                if step in made:  # it may write every sample to one buffer
                    made[step].append(snapshot(value) if self._runner.handed_on[step] else value)
        self._batches.update(made)

    def _start(self, node: Node) -> Callable[[], Batch]:
        read, edits = self._program.reads[node], self._runner.edits
        rows = read.rows(self._integers(read.at), self._integers(read.end) if read.end else None)
        if edits and (witness := edits.of_read(node, rows)):
            self._witnesses.append(witness)
        return self._runner.reads[node](rows)

    def _batch(self, node: Node) -> Batch:
        if node not in self._batches:
            self._batches[node] = self._make(node)
        return self._batches[node]

    def _make(self, node: Node) -> Batch:
        program = self._program
        if node in program.reads:
            return (self._pending.pop(node, None) or self._start(node))()
        if node in program.chains:
            source, steps = program.chains[node]
            values = self._batch(source)
            if any(step.in_place for step in steps):
                values = (
                    snapshot(values) if isinstance(values, list) else Dense(values.data.clone(), values.kind)
                )
            return self._runner.chains[node](
                values if isinstance(values, Dense) else list(values), self._runner.rng
            )
        if (
            node in program.rules
            and (found := program.apply(node, self._batch, program.rules[node])) is not None
        ):
            return found
        if node.in_place or any(isinstance(value, Node) for value in node.kwargs.values()):
            inputs = node.inputs
            return [
                node.call(dict(zip(inputs, each, strict=True)))
                for each in zip(*map(self._samples, inputs), strict=True)
            ]
        columns: list[Iterable[Any]] = [
            self._samples(each) if isinstance(each, Node) else repeat(each, self._count) for each in node.args
        ]
        made = list(map(partial(node.function, **node.kwargs) if node.kwargs else node.function, *columns))
        if self._runner.edits and node in self._runner.edits.look_ups:
            self._witnesses.append(Edits.of_look_up(node, columns[1], made))
        return made

    def _samples(self, node: Node) -> list[Any]:
        return samples(self._batch(node), node.example)

    def _integers(self, node: Node) -> Rows:
        found = stacked(self._batch(node), node.example, self._program.forms[node])
        if found is None:
            raise Deviation("an index is not an integer")
        return np.ascontiguousarray(found.data.cpu().numpy(), np.int64)
