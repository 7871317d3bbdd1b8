"""Decide how each node's batch is made: gathered, by a rule, by transforms, or a sample at a time."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from truestep.loader.images import ImageFiles
from truestep.loader.sources.columns import Dense, Form, is_pil
from truestep.loader.sources.reading import same
from truestep.loader.tracing import frames, library, rounding, rules, sizes, views
from truestep.loader.tracing.graph import PACKERS, Assumption, Node, Stop, in_order
from truestep.loader.tracing.recorder import Recorder
from truestep.loader.tracing.rules import Rule
from truestep.loader.tracing.stacking import Batch, form_of, samples, stacked
from truestep.loader.tracing.views import Read
from truestep.loader.transforms.chain import Pipeline, obstacle, obstacles

# Every node's value for one sample.
Probe = dict[Node, Any]


class Program:
    def __init__(
        self, recorder: Recorder, count: int, outputs: list[Node], probes: list[Probe], later: Sequence[Node]
    ):
        """`later` are worked out for each sample by what follows the program."""
        row, assumptions = recorder.row, recorder.assumptions
        self.row, self.outputs, self._count, self._probes = row, outputs, count, probes
        self.reads: dict[Node, Read] = {}
        self.rules: dict[Node, Rule] = {}
        # A run of transforms, by its last node: the node that it starts from, and the steps.
        self.chains: dict[Node, tuple[Node, tuple[Node, ...]]] = {}
        nodes = list(in_order([*(each.question for each in assumptions), *outputs, *recorder.nodes]))
        self.forms: dict[Node, Form | None] = {
            node: None if node.opaque else form_of(node.example) for node in nodes
        }
        self._steady = {row}  # their form is the same for every sample
        self._cells: dict[Node, frames.Cells] = {}
        self._decisive = rounding.decisive(
            self.forms, {each.question for each in assumptions if each.about_form}
        )
        for node in nodes:
            self._choose(node)
        doubtful = [
            each
            for each in assumptions
            if not (each.about_form and self._steady.issuperset(each.question.inputs))
        ]
        self._ask(doubtful, recorder, later)
        if unused := self._unused_views(nodes):
            if not any(node.is_step for node in nodes):
                raise Stop("it takes a little from a large view", at=min(unused, key=nodes.index))
            # They are indexed for each sample, and so no gather vouches for any form.
            self._ask(assumptions, recorder, later)
            unused = self._unused_views(nodes)
            self.reads = {node: read for node, read in self.reads.items() if node not in unused}
            self.rules = {
                node: rule for node, rule in self.rules.items() if unused.isdisjoint([node, *rule.inputs])
            }
        # Steps of unknown code, and those between them, see each sample in turn, as under DataLoader.
        unknown = [node for node in recorder.nodes if node.unknown]
        before = set(in_order(unknown))
        self.in_turn = [node for node in recorder.nodes if node.opaque and node in before]
        self._fuse_steps()
        self.nodes = list(self._needed())
        self.reads = {node: self.reads[node] for node in self.nodes if node in self.reads}
        del self._probes
        made = [node for node in self.nodes if node in self.reads or not sizes.is_view(node)]
        sizes.check_held(made, outputs)
        self.sample_bytes = sum(sizes.nbytes(node.example) for node in {*made, *outputs})

    @property
    def saves_work(self) -> bool:
        """Tensors that are found one by one cost more to check and stack than they do to collate."""
        batched = {*self.reads, *self.rules}
        found = sum(node not in batched and isinstance(node.example, torch.Tensor) for node in self.outputs)
        return not found or len(batched) > found

    def inputs_of(self, node: Node) -> list[Node]:
        if node in self.reads:
            return [each for each in (self.reads[node].at, self.reads[node].end) if each]
        if node in self.chains:
            return [self.chains[node][0]]
        return self.rules[node].inputs if node in self.rules else node.inputs

    def is_final(self, node: Node) -> bool:
        """Whether nothing more is computed from it, so that it may be made on any device."""
        return not any(node in self.inputs_of(each) for each in self.nodes)

    def report(self) -> Iterator[tuple[Node, str | None]]:
        """Each operation but reads and cheap look-ups, and why it runs on each sample if it does."""
        for node in self.nodes:
            if node in self.in_turn:
                yield node, obstacle(node.function) or "lies between steps that run on each sample"
            elif node in self.chains:
                source, steps = self.chains[node]
                causes = obstacles([step.function for step in steps], self.forms[source])
                if self.forms[source] is None and causes[0] is None and not source.opaque:
                    causes[0] = "is given samples of different sizes or types"
                yield from zip(steps, causes, strict=True)
            elif node in self.rules:
                yield node, None
            elif node not in self.reads and _is_costly(node):
                yield node, "has no batched form for these values"

    def _ask(self, assumptions: list[Assumption], recorder: Recorder, later: Sequence[Node]) -> None:
        self.assumptions = list(assumptions)
        self._roots = [*(each.question for each in assumptions), *self.outputs]
        # A value that is never used is still made: an error in it would have changed or ended the sample.
        covered = {*in_order([*self._roots, *later]), *(each.question for each in recorder.assumptions)}
        for node in reversed(recorder.nodes):
            if node not in covered and node.function not in PACKERS:
                self._roots.append(node)
                covered.update(in_order([node]))

    def _unused_views(self, nodes: list[Node]) -> set[Node]:
        forms = {each.question for each in self.assumptions if each.about_form}
        wanted = {node: 0 if node in forms else math.inf for node in self._roots}
        return sizes.mostly_unused(nodes, wanted, self.inputs_of)

    def _choose(self, node: Node) -> None:
        if node.opaque or node is self.row:
            return
        if node in self._decisive:
            if node.is_step:
                raise Stop(
                    f"it makes whole numbers of what {node.name} gives, which batching would round", at=node
                )
            return
        if node.is_step:
            form = self.forms[node.args[0]]
            if node.args[0] in self._steady and form and Pipeline([node.function], form).covers:
                self._steady.add(node)
            return
        if not is_pil(node.example) and sizes.is_too_large_to_try(node):
            return
        if read := _tried(views.read_of, node, self.reads, self.row, self._count):
            if isinstance(read.column, ImageFiles):
                self.reads[node] = read
                return
            if _tried(self._gives_the_probes, node, self._read_probes, read):
                self.reads[node] = read
                self._steady.add(node)
                return
        cells = _tried(frames.cells_of, node, self._cells)
        if cells:
            self._cells[node] = cells
        rule = _tried(cells.rule, node) if cells else _tried(rules.rule_of, node)
        if rule and _tried(self._gives_the_probes, node, self._apply_to_probes, rule):
            self.rules[node] = rule
            if not cells and self._steady.issuperset(rule.inputs):
                self._steady.add(node)
        elif (rule := _tried(rules.ragged_rule_of, node)) and _tried(
            self._gives_the_probes, node, self._apply_to_probes, rule
        ):
            self.rules[node] = rule

    def _gives_the_probes(self, node: Node, make: Callable[[Node, Any], Batch], how: Any) -> bool:
        expected, found = [probe[node] for probe in self._probes], make(node, how)
        if isinstance(found, list):
            return same(found, expected)
        wanted = stacked(expected, node.example, self.forms[node])
        if wanted is None or found.form != wanted.form or found.data.device != wanted.data.device:
            return False
        if found.data.is_meta:
            return True
        one, other = found.data.cpu(), wanted.data.cpu()
        if (
            one.is_floating_point()
            and rules.category_of(node) in ("map", "reduce", "other")
            and node not in self._cells
        ):
            # Vector instructions and the order of a sum can change the last bits.
            error = 8 * torch.finfo(one.dtype).eps
            scale = float(other.nan_to_num(0, 0, 0).abs().max()) if other.numel() else 0.0
            return torch.allclose(one, other, error, error * scale, equal_nan=True)
        return bool(((one == other) | ((one != one) & (other != other))).all())

    def _read_probes(self, node: Node, read: Read) -> Batch:
        assert isinstance(read.column, Dense)
        at, end = (
            each and np.array([int(probe[each]) for probe in self._probes]) for each in (read.at, read.end)
        )
        rows = read.rows(at, end).tolist()  # type: ignore[arg-type]
        return Dense(torch.stack([read.column.data[row] for row in rows]), read.column.kind)

    def _apply_to_probes(self, node: Node, rule: Rule) -> Batch:
        found = self.apply(node, lambda each: [probe[each] for probe in self._probes], rule)
        if found is None:
            raise ValueError("the samples differ in form")
        return found

    def apply(self, node: Node, batch_of: Callable[[Node], Batch], rule: Rule) -> Batch | None:
        """The rule's result, or None if it is not for these values."""
        if rule.ragged:
            lists = samples(batch_of(rule.inputs[0]))
            return _tried(rule.function, lists)  # type: ignore[no-any-return]
        inputs = [stacked(batch_of(each), each.example, self.forms[each]) for each in rule.inputs]
        data = [each.data for each in inputs if each is not None]
        if len(data) < len(inputs):
            return None
        try:
            result = rule.function(*data)
        except Exception:
            return None
        form = self.forms[node]
        if isinstance(result, list):
            return result
        return stacked(Dense(result, form.kind), None, form) if form and len(result) == len(data[0]) else None

    def _needed(self) -> Iterator[Node]:
        seen: set[Node] = set()

        def visit(node: Node) -> Iterator[Node]:
            if node not in seen:
                seen.add(node)
                for each in self.inputs_of(node):
                    yield from visit(each)
                yield node

        for node in self._roots:
            yield from visit(node)

    def _fuse_steps(self) -> None:
        """Join transforms to each other and to the read before them, if nothing needs what is between."""
        nodes = list(self._needed())
        uses = Counter([*self._roots, *(each for node in nodes for each in self.inputs_of(node))])
        others = {
            each
            for node in nodes
            if not node.is_step or node in self.in_turn
            for each in self.inputs_of(node)
        }
        for node in filter(lambda node: node.is_step and node not in self.in_turn, nodes):
            source = node.args[0]
            read, alone = self.reads.get(source), uses[source] == 1
            is_file = read is not None and isinstance(read.column, ImageFiles)
            if read and (alone or not (read.steps or (is_file and source in others))):
                self.reads[node] = replace(read, steps=(*read.steps, node))
            elif source in self.chains and alone:
                self.chains[node] = self.chains[source][0], (*self.chains[source][1], node)
            else:
                self.chains[node] = source, (node,)


def _tried(function: Callable[..., Any], *args: Any) -> Any:
    """None if it fails in any way, which leaves the node to be made a sample at a time."""
    with suppress(Exception):
        return function(*args)
    return None


def _is_large(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray) or is_pil(value) or library.is_pandas(value)


def _is_costly(node: Node) -> bool:
    if node.function in PACKERS or not node.args or not node.inputs:
        return False
    table = node.args[0].example if isinstance(node.args[0], Node) else node.args[0]
    if node.name == "getitem" and isinstance(table, list | tuple | dict):
        return False
    return (
        _is_large(node.example)
        or library.is_pandas(table)
        or any(_is_large(each.example) for each in node.operands if node.name in _ON_VALUES)
    )


_ON_VALUES = ("int", "float", "item", "tolist", "truth", "sum", "mean", "min", "max")
