"""Run the statements from the first one that cannot be followed, for each sample, as they stand."""

import ast
from typing import Any

from truestep.loader.tracing import syntax
from truestep.loader.tracing.graph import Node, Stop, in_order
from truestep.loader.tracing.guards import is_value
from truestep.loader.tracing.interpreter import Frame
from truestep.loader.tracing.objects import Method, OpenFile
from truestep.loader.tracing.recorder import Recorder

_SEE_THE_FRAME = {"super", "locals", "vars", "eval", "exec", "__class__"}


class Rest:
    """Only transformed values come from the batch. The others are the objects that the method would have."""

    def __init__(self, recorder: Recorder, frame: Frame, statements: list[ast.stmt], dataset: Any) -> None:
        """Raises Stop if the statements could change what is batched, or if nothing worthwhile is."""
        parts = [part for statement in statements for part in ast.walk(statement)]
        names = {part.id for part in parts if isinstance(part, ast.Name)}
        code = frame.function.__code__
        self._cells = {
            name: cell
            for name, cell in zip(code.co_freevars, frame.function.__closure__ or (), strict=True)
            if name in names
        }
        self._recorder, self._nodes = recorder, list[Node]()
        self._containers: set[int] = set()
        self._variables = {
            name: self._kept(value) for name, value in frame.variables.items() if name in names
        }
        self.batched = list(
            dict.fromkeys(node for node in self._nodes if any(each.is_step for each in in_order([node])))
        )
        # An error in a `try` changes the sample, so it must be met before the later statements begin.
        self.later = [node for node in self._nodes if not set(recorder.tried).intersection(in_order([node]))]
        owners = [node.owner for node in dict.fromkeys(self._nodes) if node.owner]
        if (
            not self.batched
            or recorder.opaque_steps
            or any(owners.count(node.owner) > 1 for node in self.batched if node.owner)
        ):
            raise Stop
        if names & _SEE_THE_FRAME or any(map(_is_out_of_reach, parts)):
            raise Stop
        self._check_data_is_safe(parts, frame, dataset)
        self._function = syntax.compile_rest(frame.function, statements, [*self._variables, *self._cells])

    def __call__(self, known: dict[Node, Any]) -> Any:
        """The sample, given its row and its values of `batched`."""
        cells = (cell.cell_contents for cell in self._cells.values())
        return self._function(*(self._made(value, known) for value in self._variables.values()), *cells)

    def _kept(self, value: Any) -> Any:
        recorder = self._recorder
        if isinstance(value, Node):
            self._nodes.append(recorder.packed(value))
            return self._nodes[-1]
        if recorder.is_built(value) or type(value) is tuple:
            if recorder.is_built(value) and id(value) in self._containers:
                raise Stop  # two names for one list
            self._containers.add(id(value))
            if isinstance(value, dict):
                return recorder.built({key: self._kept(item) for key, item in value.items()})
            kept = type(value)(self._kept(item) for item in value)
            return kept if type(value) is tuple else recorder.built(kept)
        if (
            isinstance(value, Method | OpenFile)
            or recorder.varies(value)
            or (recorder.is_computed(value) and not is_value(value))
        ):
            raise Stop  # every sample would share one object that each should have had to itself
        return value

    def _made(self, value: Any, known: dict[Node, Any]) -> Any:
        if isinstance(value, Node):
            return value.evaluate(known)
        if not (self._recorder.is_built(value) or type(value) is tuple):
            return value
        if isinstance(value, dict):
            return {key: self._made(item, known) for key, item in value.items()}
        return type(value)(self._made(item, known) for item in value)

    def _check_data_is_safe(self, parts: list[ast.AST], frame: Frame, dataset: Any) -> None:
        """An edit of an array or a list leaves no trace, so those that are read must be out of reach."""
        read = {
            id(table)
            for node in in_order(self.batched)
            for table in node.args[:1]
            if not isinstance(table, Node)
        }
        values = {
            **frame.function.__globals__,
            **{name: cell.cell_contents for name, cell in self._cells.items()},
            **frame.variables,
        }
        attributes = {id(part.value): part.attr for part in parts if isinstance(part, ast.Attribute)}
        for part in parts:
            if isinstance(part, ast.Name) and part.id in values:
                value = values[part.id]
                if value is dataset:
                    value = getattr(dataset, "__dict__", {}).get(attributes.get(id(part)), dataset)
                if value is dataset or id(value) in read or getattr(value, "__self__", None) is dataset:
                    raise Stop


def _is_out_of_reach(part: ast.AST) -> bool:
    """What would mean something else in a function of its own."""
    name = part.attr if isinstance(part, ast.Attribute) else part.id if isinstance(part, ast.Name) else ""
    return isinstance(part, ast.Nonlocal) or (name.startswith("__") and not name.endswith("__"))
