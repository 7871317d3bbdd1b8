"""Which assignment gives a variable the value that is read."""

import ast
from itertools import pairwise

from truestep.source import FunctionNode, LoopNode, SourceFile, names_in


def block_of(file: SourceFile, statement: ast.AST) -> list[ast.stmt]:
    """The statements that stand with it, itself among them."""
    blocks = (getattr(file.parents[statement], name, None) for name in ("body", "orelse", "finalbody"))
    return next((each for each in blocks if isinstance(each, list) and statement in each), [])


def definer(file: SourceFile, read: ast.Name) -> ast.Assign | None:
    """None where it may have been any of several, or was no plain assignment in the same function."""
    for node, parent in pairwise([read, *file.above(read)]):
        block = block_of(file, node)
        for earlier in reversed(block[: block.index(node)] if isinstance(node, ast.stmt) and block else []):
            if read.id in names_in(earlier, ast.Store):
                return earlier if isinstance(earlier, ast.Assign) else None
        binds = isinstance(parent, LoopNode | ast.ListComp | ast.GeneratorExp | ast.SetComp | ast.DictComp)
        if isinstance(parent, FunctionNode | ast.Lambda) or (
            binds and read.id in names_in(parent, ast.Store)
        ):
            return None
    return None


def readers(file: SourceFile, target: ast.Name) -> list[ast.AST]:
    """All that may read what an assignment puts in this variable."""
    line = file.at(target.lineno)
    statement = next(each for each in file.above(target) if isinstance(each, ast.stmt))
    loops = {node for node in line.path if isinstance(node, LoopNode)}

    def may_read(node: ast.Name) -> bool:
        if found := definer(file, node):
            return found is statement
        heads = (each for each in file.above(node) if isinstance(each, ast.For | ast.ListComp))
        if any(each is not statement and _counts_with(each, node) for each in heads if each not in loops):
            return False
        is_earlier = node.lineno < target.lineno or statement in file.above(node)
        is_beside = file.at(node.lineno).function is line.function and loops.isdisjoint(file.above(node))
        return not (is_earlier and is_beside)

    named = (each for each in file.variables.get(file.variable(target), ()) if isinstance(each, ast.Name))
    reads = (
        e for e in named if not isinstance(e.ctx, ast.Store) or isinstance(file.parents[e], ast.AugAssign)
    )
    return [each for each in reads if may_read(each)]


def _counts_with(loop: ast.For | ast.ListComp, read: ast.Name) -> bool:
    """Whether the variable is this loop's own where it is read."""
    heads = [loop] if isinstance(loop, ast.For) else loop.generators
    return any(read.id in names_in(each.target) and read not in ast.walk(each.iter) for each in heads)
