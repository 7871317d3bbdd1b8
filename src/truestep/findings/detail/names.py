"""What the names in the user's files stand for."""

import ast
from collections.abc import Iterator
from functools import lru_cache

from truestep.findings.detail.statements import around, tree_of
from truestep.findings.evidence import Evidence
from truestep.trace.timeline import Frame

Function = ast.FunctionDef | ast.AsyncFunctionDef
_SCOPES = (Function, ast.ClassDef, ast.Lambda, ast.comprehension)


def bound_by(node: ast.AST) -> str | None:
    """The name that a node gives a value."""
    if isinstance(node, ast.Name):
        return node.id if isinstance(node.ctx, ast.Store) else None
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    if isinstance(node, ast.arg):
        return node.arg
    return node.name if isinstance(node, Function | ast.ClassDef) else None


def own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """Those of a module or a function, without what is inside its own functions and comprehensions."""
    for child in ast.iter_child_nodes(scope):
        yield child
        if not isinstance(child, _SCOPES):
            yield from own_nodes(child)


def visible_at(evidence: Evidence, frame: Frame) -> set[str]:
    """The names that code on a line can use."""
    path = around(evidence, frame)
    functions = [node for node in path if isinstance(node, Function)]
    *outer, innermost = [tree_of(evidence, frame.file), *functions]
    last = (path[-1].end_lineno or 0) if path else frame.line
    nodes = [node for scope in outer for node in own_nodes(scope)]
    nodes += [node for node in own_nodes(innermost) if getattr(node, "lineno", 0) <= last]
    return {name for node in nodes if (name := bound_by(node))}


def imported(evidence: Evidence, file: str, node: ast.expr) -> str:
    """A library's or a built-in object by its full name: "numpy.save" for `np.save`. Otherwise empty."""
    if isinstance(node, ast.Attribute):
        owner = imported(evidence, file, node.value)
        return owner and f"{owner}.{node.attr}"
    return _meanings(tree_of(evidence, file)).get(node.id, node.id) if isinstance(node, ast.Name) else ""


@lru_cache(maxsize=16)
def _meanings(tree: ast.Module) -> dict[str, str]:
    """Each name that a file binds: what it imports under it, or nothing if it also binds it otherwise."""
    meanings, own = dict[str, str](), set[str]()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            meanings |= {str(bound_by(e)): e.name if e.asname else str(bound_by(e)) for e in node.names}
        elif isinstance(node, ast.ImportFrom):
            meanings |= {str(bound_by(e)): f"{'.' * node.level}{node.module}.{e.name}" for e in node.names}
        elif not isinstance(node, ast.alias) and (name := bound_by(node)):
            own.add(name)
    return meanings | dict.fromkeys(own, "")
