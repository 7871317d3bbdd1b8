"""The user's own statements, found by line and quoted with a change made."""

import ast
import warnings
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import lru_cache

from truestep.findings.evidence import Evidence
from truestep.trace.timeline import Frame

_LONGEST_QUOTE = 160


@lru_cache(maxsize=16)
def _parsed(source: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


def tree_of(evidence: Evidence, file: str) -> ast.Module:
    """Empty if the file was not kept, or is not Python."""
    return _parsed("\n".join(line.rstrip("\r\n") for line in evidence.sources.get(file, [])))


def holds(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def around(evidence: Evidence, frame: Frame | None) -> list[ast.stmt]:
    """The statements that hold a line, outermost first."""
    nodes = ast.walk(tree_of(evidence, frame.file)) if frame else ()
    return [node for node in nodes if frame and isinstance(node, ast.stmt) and holds(node, frame.line)]


def statement_at(evidence: Evidence, frame: Frame | None) -> ast.stmt | None:
    """A copy of the simple statement that has a line to itself."""
    return deepcopy(around(evidence, frame)[-1]) if is_alone(evidence, frame) else None


def is_alone(evidence: Evidence, frame: Frame | None) -> bool:
    """Whether a line holds one simple statement, so that its time is that statement's."""
    found = around(evidence, frame)
    if not found or hasattr(found[-1], "body"):
        return False
    return all(hasattr(node, "body") and node.lineno < found[-1].lineno for node in found[:-1])


def all_calls(evidence: Evidence) -> Iterator[tuple[str, ast.Call]]:
    """Every call in the user's files, with its file."""
    return ((file, call) for file in evidence.sources for call in calls_in(tree_of(evidence, file)))


def calls_in(node: ast.AST | None) -> Iterator[ast.Call]:
    return (each for each in (ast.walk(node) if node else ()) if isinstance(each, ast.Call))


def called(call: ast.Call) -> str:
    """The last name of what is called: "conv2d" for `F.conv2d(x, w)`."""
    function = call.func
    return function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", "")


def argument(call: ast.Call, position: int, name: str) -> ast.expr | None:
    if position < len(call.args):
        return call.args[position]
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def rewritten(statement: ast.stmt | None, change: Callable[[ast.expr], str | None]) -> str | None:
    """The statement with each expression replaced by the code that `change` gives for it, innermost first.

    None if nothing changed, or the result is too long to quote.
    """
    if statement is None:
        return None
    changes = []

    class Rewriter(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            self.generic_visit(node)
            if isinstance(node, ast.expr) and (code := change(node)) is not None:
                changes.append(code)
                return ast.parse(code, mode="eval").body
            return node

    text = quoted(Rewriter().visit(deepcopy(statement)))
    return text if changes and len(text) <= _LONGEST_QUOTE else None


def quoted(node: ast.AST) -> str:
    """As people write it: without the brackets that `ast.unparse` puts around an assigned tuple."""
    if isinstance(node, ast.Assign) and isinstance(node.value, ast.Tuple) and len(node.value.elts) > 1:
        sides = [ast.unparse(side) for side in (*node.targets, node.value)]
        return " = ".join(side[1:-1] if side[0] == "(" else side for side in sides)
    return ast.unparse(node)


def loop_frame(evidence: Evidence, stack: int) -> Frame | None:
    """The line in the loop's own body from which a stack was reached, or else its innermost line."""
    record = evidence.account.record if evidence.account else None
    if record and record.frame and record.last_line:
        for frame in reversed(evidence.frames(stack)):
            if frame.file == record.frame.file and record.frame.line <= frame.line <= record.last_line:
                return frame
    return evidence.frame(stack)
