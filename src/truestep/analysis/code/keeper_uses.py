"""The places in the source that name something in which a census found memory."""

import ast
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from truestep.analysis.code.reach import parameters_given, reads_of
from truestep.source import Source, SourceFile, SourceLine, called, calls_in, last_name, walk
from truestep.trace.saved.memory import ITEM, Keeper

Ran = Collection[tuple[str, int]]  # the files and lines that are known to run in a loop's steps

ADDING = {"append", "appendleft", "extend", "extendleft", "insert", "add", "update", "setdefault"}
ADDING |= {"put", "put_nowait", "heappush", "insort"}
_LEADING_ON = {"setdefault", "get"}  # they give an item, as a subscript does
_MODULES = ("heapq", "bisect")  # whose functions act on their first argument


@dataclass(frozen=True)
class Mention:
    file: SourceFile
    node: ast.expr

    @property
    def line(self) -> SourceLine:
        return self.file.at(self.node.lineno)

    @property
    def statement(self) -> ast.AST:
        return next(each for each in self.file.above(self.node) if isinstance(each, ast.stmt))

    @property
    def whole(self) -> ast.expr:
        """With the subscripts that follow it."""
        return _with_items(self.file, self.node)

    @property
    def parent(self) -> ast.AST:
        return self.file.parents[self.whole]

    @property
    def method(self) -> ast.Call | None:
        """A call that acts on it."""
        if isinstance(call := self.parent, ast.Call) and call.args[:1] == [self.whole]:
            return call if self.file.imported(call.func).startswith(_MODULES) else None
        call = self.file.parents[self.parent] if isinstance(self.parent, ast.Attribute) else self.parent
        return call if isinstance(call, ast.Call) and call.func is self.parent else None

    @property
    def action(self) -> str:
        return called(call) if (call := self.method) else ""

    @property
    def is_stored(self) -> bool:
        return isinstance(getattr(self.whole, "ctx", None), ast.Store)

    @property
    def keys(self) -> list[ast.expr]:
        return [each.slice for each in self._between() if isinstance(each, ast.Subscript)]

    def is_read_in(self, node: ast.AST | None) -> bool:
        text = ast.unparse(self.node)
        own = (each for each in walk(node) if last_name(each) == last_name(self.node))
        fetched = (each.args[1] for each in calls_in(node) if called(each) == "getattr" and each.args[1:])
        is_fetched = any(getattr(each, "value", None) == last_name(self.node) for each in fetched)
        return is_fetched or any(ast.unparse(each) == text for each in own)

    def has_run(self, ran: Ran) -> bool:
        lines = range(self.line.path[-1].lineno, self.node.lineno + 1)
        return any((self.file.name, each) in ran for each in lines)

    def _between(self) -> Iterator[ast.AST]:
        node: ast.AST = self.node
        while node is not self.whole:
            yield (node := self.file.parents[node])


def names_of(keeper: Keeper) -> list[str]:
    return [name for name in keeper.path if name != ITEM] or [""]


def named(source: Source, names: Collection[str]) -> Iterator[Mention]:
    for file in source.files.values():
        for node in file.parents:
            if isinstance(node, ast.Name | ast.Attribute) and last_name(node) in names:
                yield Mention(file, node)


def mentions_of(source: Source, keeper: Keeper) -> list[Mention]:
    """By its own name, by those that the census saw, and by those under which it is passed on."""
    last = names_of(keeper)[-1]
    own = (each for each in named(source, {last, *keeper.aliases}) if not _is_namesake(each, keeper))
    found = [each for each in own if not _has_other_key(each, keeper)]
    for each in found:
        others = (Mention(at, n) for at, n in _passed_on(source, each, keeper) if isinstance(n, ast.expr))
        found += [other for other in others if other not in found and not _has_other_key(other, keeper)]
    return found


def _passed_on(source: Source, use: Mention, keeper: Keeper) -> Iterator[tuple[SourceFile, ast.AST]]:
    file, given = use.file, list[tuple[SourceFile, ast.AST]]()
    match use.parent, file.parents.get(use.parent):
        case (ast.Call() as call, _) | (ast.keyword(), ast.Call() as call):
            given += parameters_given(source, file, call, use.whole)
        case ast.Assign([ast.Name() as target], value), _ if value is use.whole:
            given.append((file, target))
        case ((ast.Tuple() | ast.List()), ast.For(target)):
            given.append((file, target))
        case ast.Attribute(_, "values" | "items"), _ if keeper.path[-1] == ITEM:
            if isinstance(loop := use.statement, ast.For):
                given.append((file, getattr(loop.target, "elts", [loop.target])[-1]))
    return (read for each in given for read in reads_of(source, *each))


def _with_items(file: SourceFile, node: ast.expr) -> ast.expr:
    parent = file.parents[node]
    if isinstance(parent, ast.Subscript) and parent.value is node:
        return _with_items(file, parent)
    call = file.parents.get(parent)
    if isinstance(parent, ast.Attribute) and parent.attr in _LEADING_ON and isinstance(call, ast.Call):
        goes_on = isinstance(file.parents[call], ast.Attribute | ast.Subscript)
        return _with_items(file, call) if goes_on else node
    return node


def _has_other_key(use: Mention, keeper: Keeper) -> bool:
    first = use.keys[0] if use.keys and keeper.key else None
    return isinstance(first, ast.Constant) and isinstance(first.value, str) and first.value != keeper.key


def _is_namesake(use: Mention, keeper: Keeper) -> bool:
    """Whether it must be another variable, or another class's attribute."""
    names = names_of(keeper)
    if last_name(use.node) != names[-1] or names[-1] in keeper.aliases:
        return False
    if isinstance(use.node, ast.Attribute):
        classes = {each.name for each in use.line.path if isinstance(each, ast.ClassDef)}
        if last_name(use.node.value) not in ("self", "cls") or keeper.owner in ("type", "function"):
            return False
        lineage = _lineage(use.file, keeper.owner)
        return not names[1:] or bool(lineage and not classes & lineage)
    scope = use.file.variable(use.node)[0]
    if names[1:]:  # an attribute; or a variable of a class, or one that a function closes over
        return keeper.owner != "function" and scope is not None
    functions = (getattr(each, "name", None) for each in (scope, *use.line.path))
    return keeper.function not in functions if keeper.function else scope is not use.file.tree


def _lineage(file: SourceFile, name: str) -> set[str]:
    """A class and its bases. Empty if the file does not define it, so that any class there may be a base."""
    classes = {each.name: each for each in file.parents if isinstance(each, ast.ClassDef)}
    found = [name] * (name in classes)
    for each in found:
        bases = map(last_name, getattr(classes.get(each), "bases", ()))
        found += (base for base in bases if base not in found)
    return set(found)
