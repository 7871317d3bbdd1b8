"""Trace a dataset, check the trace against the method itself, and keep it for as long as it holds."""

import ast
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np
import torch

from truestep.loader.annotations import is_annotated
from truestep.loader.keys import maker_of
from truestep.loader.sources.columns import Unsupported, is_pil, snapshot
from truestep.loader.sources.layout import FIELD, Layout, first_field, with_first_field
from truestep.loader.sources.randomness import Generators
from truestep.loader.sources.reading import same
from truestep.loader.sources.state import seeds_torch, state_of
from truestep.loader.tracing.graph import Assumption, Deviation, Node, Stop, identity, in_order
from truestep.loader.tracing.guards import Guards
from truestep.loader.tracing.interpreter import Frame, Interpreter, Returned
from truestep.loader.tracing.objects import Method, OpenFile
from truestep.loader.tracing.program import Probe, Program
from truestep.loader.tracing.recorder import Recorder
from truestep.loader.tracing.rest import Rest
from truestep.loader.transforms.lowering import takes_array_as_tensor
from truestep.loader.transforms.steps import steps_of

_PROBES, _MOST_BRANCHES_CHECKED = 8, 64


@dataclass(frozen=True)
class Trace:
    program: Program
    layout: Layout
    guards: Guards
    # Where the method could not be followed to its end: what runs the rest of it, and why.
    rest: Rest | None = None
    stopped: str | None = None

    @property
    def unknown_steps(self) -> list[Any]:
        return [step.function for step in self.program.in_turn]


class Tracer:
    """Keeps one dataset's trace from epoch to epoch."""

    def __init__(self) -> None:
        self._varying: set[Any] = set()
        self._made_for: tuple[Any, ...] = ()
        self._guards = Guards()
        self._outcome: Trace | str | None = None
        self.raised = False  # the last attempt met an error, which the next may not

    def __reduce__(self) -> Any:
        return Tracer, ()

    def trace(self, dataset: Any, key: Any, transform: Any) -> Trace:
        """`key` is an index of the type that the dataset is given. Raises Unsupported, naming the line."""
        made_for = id(dataset), len(dataset), type(key), getattr(key, "dtype", None), id(transform)
        if (
            self._outcome is None
            or made_for != self._made_for
            or not (self._guards.complete and self._guards.hold())
        ):
            self._held = dataset, transform  # so that their ids stay theirs
            with Generators().restored():
                self._made_for, self._outcome = made_for, self._trace(dataset, key, transform)
        if isinstance(self._outcome, str):
            raise Unsupported(self._outcome)
        return self._outcome

    def distrust(self, assumption: Assumption) -> None:
        self._varying.add(assumption.key)
        self._outcome = None

    def _trace(self, dataset: Any, key: Any, transform: Any) -> Trace | str:
        while True:
            attempt = _Attempt(dataset, key, self._varying)
            self._guards, self.raised = attempt.recorder.guards, False
            try:
                return attempt.trace(transform)
            except Deviation as deviation:
                self._varying.add(deviation.args[0].key)
            except Stop as stop:
                self.raised = stop.raised
                return _sentence(dataset, stop)
            except Exception as error:  # DataLoader will raise it in its turn, if the fault is the dataset's
                self.raised, self._guards.complete = True, False
                return _sentence(dataset, Stop(f"checking it raised {type(error).__name__}: {error}"))


class _Attempt:
    def __init__(self, dataset: Any, key: Any, varying: set[Any]) -> None:
        self._dataset, self._key, self._varying = dataset, key, varying
        self._as_key = maker_of(key)
        self._rows = sorted({round(at) for at in np.linspace(0, len(dataset) - 1, _PROBES)})
        self.recorder = Recorder(0, varying)
        self._interpreter = Interpreter(self.recorder)

    def trace(self, transform: Any) -> Trace:
        frame, statements = self._begin()
        done = 0
        try:
            while not isinstance(outcome := _advance(frame, statements), Returned):
                done += 1
        except Stop as stop:
            self.recorder.guards.complete &= not stop.raised
            if transform is None and any(node.is_step for node in self.recorder.nodes):
                again = _Attempt(self._dataset, self._key, self._varying)
                if partly := again._up_to(done, stop):
                    self.recorder.guards.include(again.recorder.guards)
                    return partly
            raise
        own = self._spread(outcome.value)
        sample = own if transform is None else self._transformed(own, transform)
        layout = Layout.of(sample)
        outputs = list(map(self.recorder.packed, layout.fields(sample)))
        self._check_unknown_steps()
        return Trace(self._program(outputs, self._probes(own)), layout, self.recorder.guards)

    def _up_to(self, count: int, stop: Stop) -> Trace | None:
        """A trace of the first statements, if they are worth batching and the others can do without them."""
        frame, statements = self._begin()
        for _ in range(count):
            _advance(frame, statements)
        try:
            rest = Rest(self.recorder, frame, statements, self._dataset)
        except Stop:
            return None
        program = self._program(rest.batched, self._probes(None), rest.later)
        return Trace(program, FIELD, self.recorder.guards, rest, _sentence(self._dataset, stop))

    def _begin(self) -> tuple[Frame, list[ast.stmt]]:
        recorder, dataset = self.recorder, self._dataset
        if recorder.guards.read(getattr, dataset, "__getitems__", None):
            raise Stop("it has a __getitems__, which fetches whole batches")
        method = recorder.guards.read(getattr, type(dataset), "__getitem__")
        if not isinstance(method, FunctionType) or not self._rows or not len(dataset):
            raise Stop("it is not written in Python" if len(dataset) else "there are no samples")
        recorder.guards.read(_default_dtype, None)
        index = recorder.row
        if self._as_key is not int:
            index = recorder.node(self._as_key, [index], {}, "index")
        frame = Frame(self._interpreter, method, [dataset, index], {})
        return frame, list(frame.body)

    def _spread(self, value: Any) -> Any:
        """The sample, with its tuples and dicts taken apart as DataLoader would."""
        recorder, objects = self.recorder, self._interpreter.objects
        if isinstance(value, Node):
            value = recorder.packed(value)
            if not value.opaque and type(value.example) in (tuple, dict) and 0 < len(value.example) <= 16:
                try:
                    with recorder.attempt():
                        parts = (
                            objects.entries(value)
                            if type(value.example) is dict
                            else tuple(objects.items(value))
                        )
                        return self._spread(recorder.built(parts))
                except Stop:
                    pass
            return value
        if isinstance(value, Method | OpenFile) or (isinstance(value, slice) and recorder.varies(value)):
            raise Stop("it returns a method, a file or a slice")
        if not (recorder.is_built(value) or type(value) is tuple) or not value:
            recorder.guards.contents(value)
            fresh = recorder.is_built(value) or recorder.is_computed(value)
            return recorder.node(snapshot if fresh else identity, [value], {}, "constant")
        if isinstance(value, dict):
            return {key: self._spread(item) for key, item in value.items()}
        return type(value)(map(self._spread, value))

    def _transformed(self, sample: Any, transform: Any) -> Any:
        recorder, layout, first = self.recorder, Layout.of(sample), first_field(sample)
        if not isinstance(first, Node) or is_annotated(
            layout.sample([node.example for node in layout.fields(sample)])
        ):
            raise Stop("transform= is given more than one value")
        if isinstance(first.example, list | tuple | dict):
            raise Stop("transform= is given more than one value")
        if isinstance(first.example, np.ndarray) and takes_array_as_tensor(
            steps_of(transform), first.example.shape
        ):
            first = recorder.apply(torch.tensor, [first])
        return with_first_field(sample, self._spread(self._interpreter.calls.transform(transform, first)))

    def _check_unknown_steps(self) -> None:
        """These run a batch at a time, after all that is known, so nothing else may depend on them."""
        steps = self.recorder.opaque_steps
        if any(state_of(step) & self.recorder.guards.owners for step in steps):
            raise Stop("a transform shares state with the rest of the method")
        if seeds_torch(steps):
            raise Stop("a transform seeds the generator that others draw from")

    def _probes(self, own: Any) -> list[Probe]:
        probes = [self._probe(self._rows[0], own)]
        for row in self._rows[1:]:
            with suppress(OSError):  # a bad file belongs to its own batch
                probes.append(self._probe(row, own))
        return probes

    def _probe(self, row: int, own: Any) -> Probe:
        """Every node's value. If the method is known to change nothing, it is run too, on the same draws."""
        recorder = self.recorder
        questions = {each.question: each for each in recorder.assumptions}
        compares = own is not None and not recorder.opaque_steps
        known: Probe = {recorder.row: row}
        with Generators().restored():
            for node in recorder.nodes:
                if not node.opaque:
                    answer = node.evaluate(known)
                    if node in questions and not questions[node].holds([answer]):
                        raise Deviation(questions[node])
        if compares:
            layout = Layout.of(own)
            if not same(
                layout.sample([known[node] for node in layout.fields(own)]), self._dataset[self._as_key(row)]
            ):
                raise Stop(f"following it does not give sample {row}")
        return known

    def _check_branches(self) -> None:
        """On more samples, where that is cheap: a branch that is found only later costs a slow epoch."""
        count = len(self._dataset)
        rows = (
            np.random.default_rng(0).integers(count, size=min(_MOST_BRANCHES_CHECKED, count // 16)).tolist()
        )
        for each in self.recorder.assumptions:
            if not each.about_form and not any(is_pil(node.example) for node in in_order([each.question])):
                answers: list[Any] = []
                with suppress(Exception):  # it belongs to that sample's batch
                    answers += (each.question.evaluate({self.recorder.row: row}) for row in rows)
                if not each.holds(answers):
                    raise Deviation(each)

    def _program(self, outputs: list[Node], probes: list[Probe], later: Sequence[Node] = ()) -> Program:
        self._check_branches()
        return Program(self.recorder, len(self._dataset), outputs, probes, later)


def _default_dtype(_: None) -> torch.dtype:
    return torch.get_default_dtype()


def _advance(frame: Frame, statements: list[ast.stmt]) -> Returned | None:
    """Follow the first statement, and put in its place those that it leads to."""
    if not statements:
        return Returned(None)
    outcome = frame.step(statements[0])
    statements[:1] = outcome if isinstance(outcome, list) else []
    return outcome if isinstance(outcome, Returned) else None


def _sentence(dataset: Any, stop: Stop) -> str:
    place = f" at {stop.place}" if stop.place else ""
    return f"{type(dataset).__name__}.__getitem__ cannot be batched{place}: {stop}"
