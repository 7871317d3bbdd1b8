"""What a program assigns to or changes in place, and when it may do so."""

import ast
import re
import sys
from collections.abc import Collection, Iterator

from truestep.analysis.code.reach import reads_of
from truestep.source import FunctionNode, LoopNode, Source, SourceFile, bound_by, called, last_name
from truestep.trace.timeline import Frame

_WRITES = {"append", "extend", "insert", "pop", "remove", "clear", "update", "sort", "reverse", "fill"}
_LIBRARIES = {"torch", "numpy", *sys.stdlib_module_names}  # their `append` or `remove` is a function


def changes_in(source: Source) -> Iterator[tuple[SourceFile, ast.expr]]:
    """Each expression that is assigned to, or whose object is changed."""
    for file in source.files.values():
        for each in filter(None, map(_changed_by, file.parents)):
            if file.imported(each).partition(".")[0] not in _LIBRARIES:
                yield file, each


def _changed_by(node: ast.AST) -> ast.expr | None:
    match node:
        case ast.Call(args=[shuffled]) if called(node) == "shuffle":
            return shuffled
        case ast.Call(ast.Name("setattr"), [owner, ast.Constant(str(name)), _]):
            return ast.copy_location(ast.Attribute(owner, name, ast.Store()), node)
        case ast.Call(ast.Attribute(owner, name)) if name in _WRITES or re.search("(?<!_)_$", name):
            return owner
    is_set = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
    return node if is_set and isinstance(node, ast.expr) else None


def holders(changed: ast.expr) -> Iterator[ast.expr]:
    """The variables and attributes whose contents a change reaches: `a.b` and `a`, for `a.b[0] = 1`."""
    if isinstance(changed, ast.Attribute | ast.Name):
        yield changed
    if isinstance(changed, ast.Subscript) or (
        isinstance(changed, ast.Attribute) and isinstance(changed.ctx, ast.Load)
    ):
        yield from holders(changed.value)


def may_change(
    source: Source, since: Frame | None, attributes: Collection[str], variables: Collection[str]
) -> bool:
    """Whether one of these may change once a line of the script's top level has run."""
    for file, changed in changes_in(source):
        for node in holders(changed):
            if isinstance(node, ast.Attribute):
                if node.attr in attributes and _sets_attribute_later(file, node, since):
                    return True
            elif last_name(node) in variables and _sets_variable_later(source, file, node, since):
                return True
    return False


def _sets_attribute_later(file: SourceFile, node: ast.Attribute, since: Frame | None) -> bool:
    line = file.at(node.lineno)
    if line.function and line.function.name != "__init__":
        return True
    is_building = line.function and last_name(node.value) == "self"
    return not is_building and _runs_later(file, node, since)


def _sets_variable_later(source: Source, file: SourceFile, node: ast.expr, since: Frame | None) -> bool:
    scope, name = file.variable(node)
    if scope is None or name == "self" or any(_is_counter(each, node) for each in file.above(node)):
        return False
    if _scope_of(file, node) is not scope:
        return True
    reads = ((at, use) for at, use in reads_of(source, file, node) if isinstance(use, ast.expr))
    is_captured = any(at is not file or _scope_of(at, use) not in (scope, file.tree) for at, use in reads)
    # What is changed in place may also be held under another name.
    is_given = any(isinstance(each, ast.arg) for _, each in source.namesakes(file, node))
    is_held = isinstance(getattr(node, "ctx", None), ast.Load) and (is_given or scope is file.tree)
    is_repeated = (
        scope is not file.tree and sum(bool(bound_by(e)) for _, e in source.namesakes(file, node)) > 1
    )
    return (is_captured and is_repeated) or ((is_captured or is_held) and _runs_later(file, node, since))


def _is_counter(outer: ast.AST, node: ast.expr) -> bool:
    return isinstance(outer, ast.comprehension) and node in ast.walk(outer.target)


def _scope_of(file: SourceFile, node: ast.AST) -> ast.AST:
    return next((each for each in file.above(node) if isinstance(each, FunctionNode | ast.Lambda)), file.tree)


def _runs_later(file: SourceFile, node: ast.expr, since: Frame | None) -> bool:
    line = file.at(node.lineno)
    follows = since is not None and since.file == file.name and since.line < line.number
    return (follows and not line.function) or any(isinstance(each, LoopNode) for each in line.path)
