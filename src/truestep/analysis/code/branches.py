"""Conditions that hold for a whole loop, as a flag of the script does."""

import ast
from collections.abc import Iterator
from itertools import pairwise

from truestep.analysis.code.reach import stays_bound
from truestep.analysis.profile import LoopProfile
from truestep.source import SourceLine, calls_in, last_name, own_nodes, walk

OF_CONTAINERS = {"append", "extend", "insert", "pop", "remove", "reverse", "clear", "update", "setdefault"}
_FILLING = OF_CONTAINERS | {"add", "popleft", "appendleft"}


def is_fixed(loop: LoopProfile, test: ast.expr) -> bool:
    """Whether it is the same in every step. Calls change a module's mode, and whether a list is empty."""
    uses = (each for node in walk(test) for each in loop.source.namesakes(loop.line.file, node))
    is_filled = any(last_name(file.parents[use]) in _FILLING for file, use in uses)
    has_mode = any(isinstance(node, ast.Attribute) and node.attr == "training" for node in walk(test))
    return not (any(calls_in(test)) or is_filled or has_mode) and stays_bound(loop, test)


def fixed_conditions(loop: LoopProfile, line: SourceLine) -> list[tuple[ast.If, bool]]:
    """Each such `if` in the loop around a line, with what its test must be for the line to run."""
    pairs = ((node, inner) for node, inner in pairwise(_from_loop(loop, line)) if isinstance(node, ast.If))
    return [(node, inner in node.body) for node, inner in pairs if is_fixed(loop, node.test)]


def needed_for(loop: LoopProfile, line: SourceLine) -> Iterator[str]:
    """Code that is true wherever a line of the loop runs, and the same in every step."""
    for node, inner in pairwise(_from_loop(loop, line)):
        match node:
            case ast.If(ast.BoolOp(ast.And(), tests), body) if inner in body:
                yield from (ast.unparse(each) for each in tests if is_fixed(loop, each))
            case ast.If(test, body) if is_fixed(loop, test):
                yield ast.unparse(test if inner in body else ast.UnaryOp(ast.Not(), test))


def ruled_out(loop: LoopProfile, line: SourceLine) -> set[ast.AST]:
    """What cannot run in a loop in which this line runs, since it needs a condition the other way."""
    needs = {_plain(node.test, value) for node, value in fixed_conditions(loop, line)}
    branches = (
        branch
        for node in (own_nodes(loop.line.path[-1]) if needs else ())
        if isinstance(node, ast.If)
        for branch, value in ((node.body, True), (node.orelse, False))
        if _plain(node.test, not value) in needs
    )
    return {node for branch in branches for statement in branch for node in walk(statement)}


def _plain(test: ast.expr, value: bool) -> tuple[str, bool]:
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return _plain(test.operand, not value)
    return ast.unparse(test), value


def _from_loop(loop: LoopProfile, line: SourceLine) -> list[ast.stmt]:
    """The statements that hold a line, from the loop's own inwards."""
    return line.path[line.path.index(head) :] if (head := loop.line.loop) and head in line.path else []
