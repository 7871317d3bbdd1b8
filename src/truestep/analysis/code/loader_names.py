"""The words in the source through which a loop's loaders came to be torch's DataLoader."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from truestep.analysis.code.loaders import POSITIONS
from truestep.analysis.profile import LoopProfile
from truestep.source import Source, SourceFile, SourceLine, argument, called, calls_in, walk
from truestep.trace.saved.recording import LoaderRecord

_TORCHS = ("torch.utils.data.DataLoader", "torch.utils.data.dataloader.DataLoader")


class LoaderName(NamedTuple):
    line: SourceLine
    node: ast.expr


def names_behind(loop: LoopProfile, loader: LoaderRecord) -> list[LoaderName]:
    """On the line that made it, or where what that line calls got its value.

    Accelerate makes a loader of its own from the user's, which may then be any with that batch size.
    """
    line = loop.source.at(loop.stacks.frame(loader.made))
    found = list(_named(line.file, line.code)) or list(_behind_aliases(loop.source, line))
    if found or not (loader.made < 0 or "prepare" in line.calls):
        return found
    calls = ((file, call) for file, call in loop.source.calls() if _may_have_size(call, loader.batch_size))
    return [each for file, call in calls for each in _named(file, call.func)]


def _behind_aliases(source: Source, line: SourceLine) -> Iterator[LoaderName]:
    """As in `kind = DataLoader`, `make = partial(DataLoader, ...)` and `def make(kind=DataLoader)`."""
    for call in calls_in(line.code):
        for file, node in source.namesakes(line.file, call.func):
            match parent := file.parents[node]:
                case ast.Assign(targets, value) if node in targets:
                    yield from _named(file, value)
                case ast.AnnAssign(target, _, value) if node is target:
                    yield from _named(file, value)
                case ast.arguments():
                    given = [*parent.posonlyargs, *parent.args]
                    defaults = dict(zip(reversed(given), reversed(parent.defaults), strict=False))
                    others = dict(zip(parent.kwonlyargs, parent.kw_defaults, strict=True))
                    yield from _named(file, {**defaults, **others}.get(node))  # type: ignore[call-overload]


def _named(file: SourceFile, within: ast.AST | None) -> Iterator[LoaderName]:
    for node in walk(within):
        if isinstance(node, ast.expr) and _is_torchs(file, node) and _is_for_making(file, node):
            line = file.at(node.lineno)
            # Of several statements on a line, only the last can be changed.
            if line.span[0] <= file.span(node)[0] < line.span[1]:
                yield LoaderName(line, node)


def _is_torchs(file: SourceFile, node: ast.expr) -> bool:
    if (name := file.imported(node)) != "DataLoader":
        return name in _TORCHS
    starred = (n for n in file.tree.body if isinstance(n, ast.ImportFrom) and n.names[0].name == "*")
    return [each.module for each in starred] == ["torch.utils.data"]


def _is_for_making(file: SourceFile, node: ast.expr) -> bool:
    """And not for a test of a type, or an annotation."""
    match file.parents[node]:
        case ast.Call(function) as call:
            return function is node or called(call) == "partial"
        case ast.AnnAssign(value=value):
            return value is node
        case parent:
            return isinstance(parent, ast.Assign | ast.IfExp | ast.arguments)


def _may_have_size(call: ast.Call, size: int | None) -> bool:
    given = argument(call, POSITIONS.index("batch_size"), "batch_size")
    return not isinstance(given, ast.Constant) or given.value == size
