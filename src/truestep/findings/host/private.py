"""Variables that a loop only adds to, so that it does not matter what they hold until it ends."""

import ast

from truestep.findings.detail.names import Function, bound_by, own_nodes
from truestep.findings.detail.statements import around, holds, is_alone, tree_of
from truestep.findings.evidence import Evidence
from truestep.findings.host.quoting import step_loop
from truestep.trace.timeline import Frame


def other_uses(evidence: Evidence, frame: Frame, name: str) -> list[ast.stmt] | None:
    """The step's statements, other than that on this line, that use a variable.

    None where code elsewhere could see it while the loop runs, or the line is not in the loop's own function.
    """
    loop, path = step_loop(evidence), around(evidence, frame)
    if loop is None or loop not in path or not is_alone(evidence, frame):
        return None
    leaving = (ast.Return, ast.Yield, ast.YieldFrom, ast.Await)
    scope = next(
        (node for node in reversed(path) if isinstance(node, Function)), tree_of(evidence, frame.file)
    )
    if path[-1] not in own_nodes(loop) or any(isinstance(node, leaving) for node in own_nodes(loop)):
        return None
    for node in ast.walk(scope):
        if isinstance(node, ast.Global | ast.Nonlocal) and name in node.names:
            return None
        if isinstance(node, Function | ast.Lambda) and node is not scope:
            inside = list(ast.walk(node))
            if name not in map(bound_by, inside) and any(getattr(each, "id", "") == name for each in inside):
                return None
    lines = {node.lineno for node in ast.walk(loop) if isinstance(node, ast.Name) and node.id == name}
    others = (line for line in sorted(lines) if not holds(path[-1], line))
    return [around(evidence, Frame(frame.file, line, ""))[-1] for line in others]


def starts_as(evidence: Evidence, frame: Frame, name: str, kind: type[ast.expr]) -> bool:
    """Whether a variable comes to the loop as a literal of this kind, which nothing else holds."""
    loop, path = step_loop(evidence), around(evidence, frame)
    scope = next(
        (node for node in reversed(path) if isinstance(node, Function)), tree_of(evidence, frame.file)
    )
    nodes = [node for node in own_nodes(scope) if loop and getattr(node, "lineno", 0) < loop.lineno]
    literals = {
        target
        for node in nodes
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value
        for whole in (node.targets if isinstance(node, ast.Assign) else [node.target])
        for target, value in zip(_items(whole), _items(node.value), strict=False)
        if isinstance(value, kind) and (kind is ast.Constant or len(getattr(node, "targets", [0])) == 1)
    }
    before = [node for node in nodes if name in (getattr(node, "id", ""), bound_by(node))]
    return before[-1] in literals if before else kind is ast.Constant


def _items(node: ast.expr) -> list[ast.expr]:
    return node.elts if isinstance(node, ast.Tuple) else [node]
