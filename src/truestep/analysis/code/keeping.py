"""The statement that adds to something that keeps memory, and whether any takes away from it."""

import ast
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

from truestep.analysis.code.reach import parameters_given, reads_of
from truestep.source import LoopNode, Source, SourceFile, SourceLine, called, calls_in, last_name, walk
from truestep.trace.saved.memory import ITEM, Keeper

_ADDING = {"append", "appendleft", "extend", "extendleft", "insert", "add", "update", "setdefault", "put"}
_TAKING = {"pop", "popleft", "popitem", "remove", "discard", "get_nowait"}
_LEADING_ON = {"setdefault", "get"}  # they give an item, as a subscript does

# What the source does besides adding: it keeps it to some size, or starts it anew from time to time.
Bound = Literal["trimmed", "renewed"]


@dataclass(frozen=True)
class Keeping:
    line: SourceLine
    name: str  # as that line has it
    value: ast.expr | None = None  # what it adds, where that is all of an item or of a sum


@dataclass(frozen=True)
class _Use:
    file: SourceFile
    node: ast.expr
    whole: ast.expr  # with the subscripts that follow it

    @property
    def line(self) -> SourceLine:
        return self.file.at(self.node.lineno)

    @property
    def parent(self) -> ast.AST:
        return self.file.parents[self.whole]

    @property
    def method(self) -> ast.Call | None:
        call = self.file.parents.get(self.parent) if isinstance(self.parent, ast.Attribute) else None
        return call if isinstance(call, ast.Call) and call.func is self.parent else None


def keeping_of(source: Source, keeper: Keeper, ran: Collection[tuple[str, int]]) -> Keeping | None:
    """`ran` holds the lines of the loop. None unless one statement is likelier than any other."""
    names = _names(keeper)[::-1]
    uses = list(_uses(source, keeper))
    adding = [(use, found) for use in uses if (found := _adding(use))]
    if not adding:
        # A library adds to it, when it is called or handed over.
        handed = (
            [use for use in _named(source, {name}) if _is_handed(use)] for name in (*names, *keeper.aliases)
        )
        in_loop = ([use for use in own if _has_run(use.line, ran)] for own in handed)
        adding = [(use, Keeping(use.line, ast.unparse(use.node))) for use in next(filter(None, in_loop), [])]
    ranked = [((_has_run(use.line, ran), _is_in_scope(use, keeper)), found) for use, found in adding]
    best = max((rank for rank, _ in ranked), default=None)
    likeliest = {found.line.innermost: found for rank, found in ranked if rank == best}
    return next(iter(likeliest.values())) if len(likeliest) == 1 else None


def bound_of(source: Source, keeper: Keeper) -> Bound | None:
    uses = [
        use
        for use in _uses(source, keeper)
        if _is_in_scope(use, keeper) or last_name(use.node) in keeper.aliases
    ]
    if any(_trims(use, keeper) for use in uses):
        return "trimmed"
    return "renewed" if any(_renews(source, use) for use in uses) else None


def _names(keeper: Keeper) -> list[str]:
    return [name for name in keeper.path if name != ITEM] or [""]


def _uses(source: Source, keeper: Keeper) -> Iterator[_Use]:
    last = _names(keeper)[-1]
    return _named(source, {last, *keeper.aliases} | _parameters(source, last))


def _parameters(source: Source, name: str) -> set[str]:
    """The names that it has in the functions to which it is given."""
    calls = ((use, use.file.parents[use.node]) for use in _named(source, {name}))
    given = (
        parameters_given(source, use.file, call, use.node)
        for use, call in calls
        if isinstance(call, ast.Call)
    )
    return {each.arg for own in given for _, each in own if isinstance(each, ast.arg)}


def _named(source: Source, names: Collection[str]) -> Iterator[_Use]:
    for file in source.files.values():
        for node in file.parents:
            if isinstance(node, ast.Name | ast.Attribute) and last_name(node) in names:
                yield _Use(file, node, _with_items(file, node))


def _with_items(file: SourceFile, node: ast.expr) -> ast.expr:
    parent = file.parents[node]
    if isinstance(parent, ast.Subscript) and parent.value is node:
        return _with_items(file, parent)
    call = file.parents.get(parent)
    if isinstance(parent, ast.Attribute) and parent.attr in _LEADING_ON and isinstance(call, ast.Call):
        goes_on = isinstance(file.parents[call], ast.Attribute | ast.Subscript)
        return _with_items(file, call) if goes_on else node
    return node


def _adding(use: _Use) -> Keeping | None:
    name, statement = ast.unparse(use.node), use.line.innermost
    if (call := use.method) and called(call) in _ADDING and call.args:
        is_item = called(call) in ("append", "appendleft", "insert")
        return Keeping(use.line, name, call.args[-1] if is_item else None)
    if not isinstance(getattr(use.whole, "ctx", None), ast.Store):
        return None
    if isinstance(statement, ast.AugAssign):
        return Keeping(use.line, name, statement.value)
    if isinstance(statement, ast.Assign):
        if last_name(use.node) in map(last_name, walk(statement.value)):
            return None if _cuts(statement.value, use) else Keeping(use.line, name)
        if use.whole is not use.node:
            return Keeping(use.line, name, statement.value if statement.targets == [use.whole] else None)
    return None


def _cuts(value: ast.expr, use: _Use) -> bool:
    """Whether an assignment keeps only an end of it."""
    slices = (each for each in walk(value) if isinstance(each, ast.Subscript))
    own = (each for each in slices if last_name(use.node) in map(last_name, walk(each.value)))
    return any(
        isinstance(each, ast.Slice) and (each.lower or each.upper) for s in own for each in walk(s.slice)
    )


def _is_handed(use: _Use) -> bool:
    call = use.method or use.file.parents[use.node]
    call = use.file.parents[call] if isinstance(call, ast.keyword) else call
    return (
        isinstance(call, ast.Call)
        and bool(call.args or call.keywords)
        and called(call) not in ("len", "print")
    )


def _has_run(line: SourceLine, ran: Collection[tuple[str, int]]) -> bool:
    return (line.file.name, line.number) in ran


def _is_in_scope(use: _Use, keeper: Keeper) -> bool:
    """Whether it can be the very variable, or an attribute of that class, and not a namesake."""
    names = _names(keeper)
    if last_name(use.node) != names[-1]:
        return False
    if isinstance(use.node, ast.Attribute):
        classes = [each.name for each in use.line.path if isinstance(each, ast.ClassDef)]
        is_own = last_name(use.node.value) in ("self", "cls")
        return (
            not is_own
            or keeper.owner in ("", "type")
            or bool(set(classes) & _lineage(use.file, keeper.owner))
        )
    scope = use.file.variable(use.node)[0]
    return bool(names[1:]) or getattr(scope, "name", "") == keeper.function or _is_enclosing(use, keeper)


def _is_enclosing(use: _Use, keeper: Keeper) -> bool:
    return any(getattr(each, "name", None) == keeper.function for each in use.line.path)


def _lineage(file: SourceFile, name: str) -> set[str]:
    """A class, and its bases as far as the file shows them."""
    classes = {each.name: each for each in file.parents if isinstance(each, ast.ClassDef)}
    found = [name]
    for each in found:
        found += (
            base for base in map(last_name, getattr(classes.get(each), "bases", ())) if base not in found
        )
    return set(found)


def _trims(use: _Use, keeper: Keeper) -> bool:
    statement, context = use.line.innermost, getattr(use.whole, "ctx", None)
    if (call := use.method) and called(call) in _TAKING:
        return True
    if use.whole is not use.node:
        is_ring = (
            keeper.type == "list" and keeper.path[-1] != ITEM and use.file.parents[use.node] is use.whole
        )
        return isinstance(context, ast.Del) or (is_ring and isinstance(context, ast.Store))
    if isinstance(context, ast.Store):
        return isinstance(statement, ast.Assign) and _cuts(statement.value, use)
    # Its length is compared with something, in a condition that decides whether it is added to or emptied.
    measuring = use.parent if isinstance(use.parent, ast.Call) and called(use.parent) == "len" else None
    if not (
        measuring and isinstance(use.file.parents[measuring], ast.Compare) and isinstance(statement, ast.If)
    ):
        return False
    inside = (node for block in (statement.body, statement.orelse) for each in block for node in walk(each))
    own = [
        _Use(use.file, n, _with_items(use.file, n))
        for n in inside
        if isinstance(n, ast.expr) and last_name(n) == last_name(use.node)
    ]
    return any(map(_adding, own)) or any(
        isinstance(each, ast.Return | ast.Continue) for each in statement.body
    )


def _renews(source: Source, use: _Use) -> bool:
    """Whether it is emptied, or given another value, by a statement that runs again and again."""
    is_given = isinstance(getattr(use.node, "ctx", None), ast.Store) and not _adding(use)
    if not (is_given or ((call := use.method) and called(call) == "clear")):
        return False
    line = use.line
    if any(isinstance(each, LoopNode) for each in line.path):
        return True
    if not (function := line.function) or function.name == "__init__":
        return False
    callers = [
        at.at(each.lineno) for at, each in reads_of(source, line.file, function) if isinstance(each, ast.expr)
    ]
    # A method that nothing in sight calls is a trainer's hook.
    return not callers or any(isinstance(each, LoopNode) for caller in callers for each in caller.path)


def is_differentiated(source: Source, keeper: Keeper) -> bool:
    """Whether what it holds may go on to a backward pass, other than by way of the step's own loss."""
    names = {_names(keeper)[-1], *keeper.aliases}
    statements = [n for file in source.files.values() for n in file.parents if isinstance(n, ast.stmt)]
    for _ in statements:
        reading = [each for each in statements if names & _read_by(each)]
        if any(
            isinstance(each, ast.Expr) and {"backward", "grad"} & {*map(called, calls_in(each))}
            for each in reading
        ):
            return True
        reached = {last_name(node) for each in reading for node in _given_by(each)} - {""}
        if reached <= names:
            return False
        names |= reached
    return False


def _read_by(statement: ast.stmt) -> set[str]:
    parts = (
        [statement.iter]
        if isinstance(statement, ast.For)
        else []
        if hasattr(statement, "body")
        else [statement]
    )
    nodes = (node for part in parts for node in walk(part))
    return {last_name(node) for node in nodes if isinstance(getattr(node, "ctx", None), ast.Load)}


def _given_by(statement: ast.stmt) -> Iterator[ast.AST]:
    match statement:
        case ast.Assign(targets):
            yield from (node for each in targets for node in ast.walk(each) if last_name(node) != "self")
        case ast.AugAssign(target) | ast.AnnAssign(target) | ast.For(target):
            yield from (node for node in ast.walk(target) if last_name(node) != "self")
        case ast.Expr(ast.Call(ast.Attribute(holder, method))) if method in _ADDING:
            yield holder
