"""Lists that hold nothing but the elements of something else, in order, and what becomes of them."""

import ast
from typing import NamedTuple

from truestep.analysis.code.elements import TO_TENSOR
from truestep.analysis.code.reach import ends_of, is_shared, reads_of
from truestep.analysis.profile import LoopProfile
from truestep.analysis.views.statements import Statement
from truestep.source import Source, SourceFile, SourceLine, called, calls_in, items_of, names_in, walk

# The full names of those that make a tensor from a list, by default on the CPU.
MAKERS = {f"torch.{name}" for name in TO_TENSOR - {"new_tensor"}}
_CASTS = ("float", "int")
_SAME_VALUES = ("item", "tolist", "numpy", "cpu", "detach")
_NOT_ONCE = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Rebuilt(NamedTuple):
    source: ast.expr
    cast: str = ""  # "float" or "int", if each element goes through that


def rebuilt_from(file: SourceFile, node: ast.expr) -> Rebuilt:
    """The `x` of `x.tolist()`, `[[float(v) for v in row] for row in x]` and their like. Or else the node."""
    match node:
        case ast.Call(ast.Attribute(inner, name), [], []) if name in _SAME_VALUES:
            return rebuilt_from(file, inner)
        case ast.Call(function, [inner], []) if (name := file.imported(function)) in _CASTS:
            found = rebuilt_from(file, inner)
            return Rebuilt(node) if found.cast else Rebuilt(found.source, name)
        case ast.Call(function, [inner], []) if file.imported(function) in ("list", "torch.from_numpy"):
            found = rebuilt_from(file, inner)
            # `from_numpy` is a detour only for what was a tensor before.
            return found if file.imported(function) == "list" or found.source is not inner else Rebuilt(node)
        case ast.Call(function, [cast, inner], []) if file.imported(function) == "map":
            found = rebuilt_from(file, inner)
            if file.imported(cast) in _CASTS and not found.cast:
                return Rebuilt(found.source, file.imported(cast))
        case ast.ListComp(element, [ast.comprehension(ast.Name(name), over, [])]):
            each = rebuilt_from(file, element)
            if whole := over if ast.unparse(each.source) == name else _indexed(each.source, name, over):
                found = rebuilt_from(file, whole)
                return Rebuilt(node) if found.cast else Rebuilt(found.source, each.cast)
    return Rebuilt(node)


def _indexed(element: ast.expr, index: str, over: ast.expr) -> ast.expr | None:
    """The `x[i]` of `x[i, j]` or `x[i][j]`, where `j` goes over the whole of that axis."""
    if not isinstance(element, ast.Subscript):
        return None
    *others, last = items_of(element.slice)
    whole = root = element.value
    if others:
        whole = ast.Subscript(whole, ast.Tuple(others, ast.Load()) if others[1:] else others[0], ast.Load())
    while isinstance(root, ast.Subscript):
        others = [*items_of(root.slice), *others]
        root = root.value
    name, axis = ast.unparse(root), len(others)
    sizes = (f"len({ast.unparse(whole)})", f"{name}.shape[{axis}]", f"{name}.size({axis})")
    plain = all(isinstance(each, ast.Name) for each in others) and index not in names_in(whole)
    covers = ast.unparse(last) == index and ast.unparse(over) in (f"range({size})" for size in sizes)
    return whole if plain and covers and not any(calls_in(root)) else None


def may_be_array(file: SourceFile, node: ast.expr) -> bool:
    """Whether an expression may take a tensor apart itself, and so stand for something else."""
    listing = any(isinstance(each, ast.comprehension | ast.List) for each in walk(node))
    return listing or any(
        called(call) in ("numpy", "tolist") or file.imported(call.func).startswith("numpy.")
        for call in calls_in(node)
    )


def in_turn(line: SourceLine, calls: list[ast.Call]) -> list[ast.Call]:
    """In the order in which they return. Empty if one may run more or less often than its statement."""
    unsure = {call for node in walk(line.code) if isinstance(node, _NOT_ONCE) for call in calls_in(node)}
    return sorted(calls, key=lambda call: line.file.span(call)[1]) if unsure.isdisjoint(calls) else []


def tensors_made_of(source: Source, file: SourceFile, listing: ast.Call) -> list[ast.Call]:
    """The calls that a list is given to, if it has no other use than to become a tensor as it is."""
    outer = file.parents[listing]
    is_returned = isinstance(outer, ast.Tuple) and isinstance(file.parents[outer], ast.Return)
    if not (is_returned or isinstance(outer, ast.Assign | ast.Return)):
        return []
    found = []
    for end in ends_of(source, (file, listing), set(), loosely=False):
        call = file.parents.get(end)
        if not (isinstance(call, ast.Call) and call.args == [end] and file.imported(call.func) in MAKERS):
            return []
        if not isinstance(end, ast.Name | ast.Attribute | ast.Call):  # it lies in a longer list
            return []
        found.append(call)
    return found


def lists_for(source: Source, maker: SourceLine, taker: SourceLine) -> bool:
    """Whether one statement calls `tolist`, and another makes a tensor of that."""
    listings = (call for call in calls_in(maker.code) if called(call) == "tolist")
    takers = {each for call in listings for each in tensors_made_of(source, maker.file, call)}
    return not takers.isdisjoint(calls_in(taker.code))


def serves_recorded_calls(loop: LoopProfile, statement: Statement) -> bool:
    """Whether it is given only the kind of data that was recorded. All samples count as one kind."""
    line, fetching = statement.line, loop.fetching
    collates = fetching and any(each.statement is statement and each.collates for each in fetching.lines)
    if collates or not is_shared(loop, line):
        return True
    callers = [each for stack in statement.stacks for each in loop.source_lines(stack)[-2:-1]]
    uses = reads_of(loop.source, line.file, line.function) if line.function else []
    ran = {each.innermost for each in callers if not is_shared(loop, each)}
    return bool(uses) and all(file.at(getattr(use, "lineno", 0)).innermost in ran for file, use in uses)
