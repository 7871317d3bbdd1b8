"""Where a loop's counter picks one piece of a tensor."""

import ast
from typing import NamedTuple

from truestep.source import SourceFile, items_of


class Pick(NamedTuple):
    node: ast.Subscript
    axis: int
    rest: list[ast.expr]  # the indices that remain, for the piece


def pick_by(file: SourceFile, counter: ast.Name) -> Pick | None:
    """For `x[i]`, `x[:, i]` or `x[:, i, 2:]`."""
    index = parent if isinstance(parent := file.parents[counter], ast.Tuple) else counter
    if not isinstance(node := file.parents[index], ast.Subscript) or node.slice is not index:
        return None
    items = items_of(index)
    axis = items.index(counter)
    after = items[axis + 1 :]
    if not all(map(_is_whole, items[:axis])) or not all(
        isinstance(e, ast.Slice | ast.Constant) for e in after
    ):
        return None
    return Pick(node, axis, [] if all(map(_is_whole, after)) else [*items[:axis], *after])


def of_piece(pick: Pick, piece: str) -> str:
    return f"{piece}[{', '.join(map(ast.unparse, pick.rest))}]" if pick.rest else piece


def _is_whole(index: ast.expr) -> bool:
    return ast.unparse(index) == ":"
