"""What goes into a loop's model, and what becomes of its results."""

import ast
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from truestep.findings.detail.statements import around, called, calls_in, holds
from truestep.findings.evidence import Evidence

# These take a model's result beside values that never reach the model.
_GATHERS = {"append", "extend", "cat", "concatenate", "stack", "vstack", "hstack", "max", "min", "print"}
_COUNTS = {"range", "trange", "count"}
# What these give has no graph behind it.
_READS = {"item", "tolist", "numpy", "detach", "argmax", "eq", "size", "float", "int", "len", "print"}


@dataclass
class Flow:
    """Where the model's input comes from."""

    sampled: bool  # from what the loop iterates over, or from data that its counter indexes
    carried: bool  # from the step before, as in decoding or a simulation


def for_loop(evidence: Evidence) -> ast.For | None:
    """The loop's statement, if it iterates over something. A comprehension is given as a `for` loop."""
    frame = evidence.account.record.frame if evidence.account else None
    if not (frame and (statements := around(evidence, frame))):
        return None
    for node in ast.walk(statements[-1]):
        if isinstance(node, ast.For) and node.lineno == frame.line:
            return node
        if isinstance(node, ast.ListComp | ast.GeneratorExp) and not hasattr(statements[-1], "body"):
            body = ast.copy_location(ast.Expr(node.elt), statements[-1])
            return ast.For(node.generators[-1].target, node.generators[-1].iter, [body], [])
    return None


def flow_into(loop: ast.For, model_lines: Collection[int]) -> Flow:
    """Follows names backward through the loop's body, from the statements that run the model."""
    needed, indexes, assigned = set[str](), set[str](), set[str]()
    for statement in sorted(_simple_statements(loop), key=lambda node: -node.lineno):
        stored = _names(statement, ast.Store)
        assigned |= stored
        read: list[ast.AST] = []
        if any(holds(statement, line) for line in model_lines):
            calls = (call for call in calls_in(statement) if called(call) not in _GATHERS)
            read = [each for call in calls for each in (*call.args, *call.keywords)]
        elif stored & needed:
            read = [statement]
        if not isinstance(statement, ast.AugAssign):
            needed -= stored
        for node in read:
            needed |= _names(node, ast.Load)
            for each in ast.walk(node):
                if isinstance(each, ast.Subscript):
                    indexes |= _names(each.slice, ast.Load)
    targets = _names(loop.target, ast.Store)
    counts = any(called(call) in _COUNTS for call in calls_in(loop.iter))
    return Flow(bool(targets & (indexes if counts else needed)), bool(needed & assigned - targets))


def keeps_graph(loop: ast.For, lines: Collection[int]) -> bool:
    """Whether a result of the statements on these lines may outlive its step, with its graph."""
    live, read = set[str](), set[str]()
    for statement in sorted(_simple_statements(loop), key=lambda node: node.lineno):
        read |= _names(statement, ast.Load) - live
        builds = any(holds(statement, line) for line in lines)
        value = getattr(statement, "value", None)
        if isinstance(statement, ast.Expr) and isinstance(value, ast.Call) and called(value) in _GATHERS:
            value = ast.Tuple(value.args, ast.Load()) if called(value) != "print" else None
        if value is not None and _has_graph(value, live, builds):
            targets = getattr(statement, "targets", [statement])
            if any(not isinstance(n, ast.Name | ast.Tuple | ast.Store) for t in targets for n in ast.walk(t)):
                return True
            live |= _names(statement, ast.Store)
    # A name that is read before it is given such a result carries it into the next step.
    return bool(live & read - _names(loop.target, ast.Store))


def _has_graph(node: ast.AST, live: set[str], builds: bool) -> bool:
    if isinstance(node, ast.Compare | ast.JoinedStr):
        return False
    if isinstance(node, ast.Call):
        # `float(loss)` reads a number, and `loss.float()` does not.
        if called(node) in _READS and (isinstance(node.func, ast.Name) or called(node) != "float"):
            return False
        if builds:
            return True
    return getattr(node, "id", "") in live or any(
        _has_graph(n, live, builds) for n in ast.iter_child_nodes(node)
    )


def _simple_statements(loop: ast.For) -> Iterator[ast.stmt]:
    return (node for node in ast.walk(loop) if isinstance(node, ast.stmt) and not hasattr(node, "body"))


def _names(node: ast.AST, context: type[ast.expr_context]) -> set[str]:
    return {
        each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, context)
    }
