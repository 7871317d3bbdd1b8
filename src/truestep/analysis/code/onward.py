"""Where a tensor's graph goes from a variable: through assignments, containers, arguments and results."""

import ast
from collections.abc import Iterable, Iterator

from truestep.analysis.code.gradients import DIFFERENTIATING
from truestep.analysis.code.keeper_uses import ADDING, Mention
from truestep.analysis.code.reach import Found, parameters_given, reads_of
from truestep.source import FunctionNode, Source, SourceFile, called, last_name

_ENDING = {"item", "tolist", "detach", "data", "numpy", "shape", "size", "float", "int", "len", "print"}


def reached_from(source: Source, variables: Iterable[Found]) -> list[tuple[SourceFile, ast.expr]]:
    """The names that may be read with that graph behind them."""
    pending, found = list(dict.fromkeys(variables)), dict[tuple[SourceFile, ast.expr], None]()
    for variable in pending:
        for file, node in reads_of(source, *variable):
            if isinstance(node, ast.expr) and (file, node) not in found and _keeps_graph(file, node):
                found[file, node] = None
                pending += (each for each in _given(source, file, node) if each not in pending)
    return list(found)


def is_differentiated(source: Source, uses: Iterable[Mention]) -> bool:
    """Whether it may go on to a backward pass. What a function gives to an unseen caller may."""
    for file, node in reached_from(source, ((each.file, each.node) for each in uses)):
        above = list(file.above(node))
        if any(isinstance(each, ast.Call) and called(each) in DIFFERENTIATING for each in above):
            return True
        function = next((each for each in above if isinstance(each, FunctionNode)), None)
        is_result = isinstance(Mention(file, node).statement, ast.Return)
        if is_result and function and (function.name == "forward" or not reads_of(source, file, function)):
            return True
    return False


def _keeps_graph(file: SourceFile, node: ast.expr) -> bool:
    for each in file.above(node):
        is_method = isinstance(each, ast.Attribute) and each.attr != "float"
        name = last_name(each) if is_method else getattr(getattr(each, "func", None), "id", "")
        if name in _ENDING:
            return False
    return True


def _given(source: Source, file: SourceFile, node: ast.expr) -> Iterator[Found]:
    part: ast.AST = node
    for outer in file.above(node):
        match outer:
            case ast.Call(function) if part is not function:
                value = part.value if isinstance(part, ast.keyword) else part
                yield from parameters_given(source, file, outer, value)
                if isinstance(function, ast.Attribute) and function.attr in ADDING:
                    yield from _variables(file, function.value)
            case ast.Assign(targets):
                yield from (each for target in targets for each in _variables(file, target))
            case ast.AugAssign(target) | ast.AnnAssign(target) | ast.For(target) | ast.NamedExpr(target):
                yield from _variables(file, target)
            case ast.Return():
                yield file, next(each for each in file.above(outer) if isinstance(each, FunctionNode))
        if isinstance(part := outer, ast.stmt):
            return


def _variables(file: SourceFile, target: ast.expr) -> Iterator[Found]:
    if isinstance(target, ast.Tuple | ast.List):
        yield from (each for part in target.elts for each in _variables(file, part))
    elif isinstance(target, ast.Subscript | ast.Starred):
        yield from _variables(file, target.value)
    elif last_name(target):
        yield file, target
