"""The statement that adds to something that keeps memory."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from truestep.analysis.code.keeper_uses import ADDING, Mention, Ran, mentions_of, named, names_of
from truestep.analysis.code.onward import reached_from
from truestep.analysis.code.reach import reads_of
from truestep.source import Source, SourceLine, called, last_name, names_in, walk
from truestep.trace.saved.memory import GRADIENT, Keeper

_ONE_ITEM = ("append", "appendleft", "insert")
_IN_PLACE = ("add_", "copy_", "lerp_", "mul_", "sub_", "addcmul_", "index_add_", "scatter_add_")


@dataclass(frozen=True)
class Keeping:
    line: SourceLine
    name: str  # as that line has it
    value: ast.expr | None = None  # what it adds, where that is all of an item or of a sum


def keeping_of(source: Source, keeper: Keeper, ran: Ran) -> Keeping | None:
    """None unless one statement is likelier than any other."""
    found = next(filter(None, map(list, _candidates(source, keeper, ran))), [])
    running = [each for each in found if (each.line.file.name, each.line.number) in ran]
    likeliest = {each.line.innermost: each for each in running or found}
    return next(iter(likeliest.values())) if len(likeliest) == 1 else None


def _candidates(source: Source, keeper: Keeper, ran: Ran) -> Iterator[Iterator[Keeping]]:
    """The surest kind first."""
    names, own = names_of(keeper), mentions_of(source, keeper)
    yield _by_torch(source, keeper)
    is_fresh = any(each.is_stored and each.has_run(ran) and not adding(each) for each in own)
    if keeper.nodes > 0 and not keeper.items and is_fresh:
        yield _carried_to(source, own, ran)
    yield filter(None, map(adding, own))
    for name in (*reversed(names), *keeper.aliases):
        running = [use for use in named(source, {name}) if use.has_run(ran)]
        if name != names[-1]:  # what holds it is made anew from itself, as a table is
            yield (_keeping(use) for use in running if is_carried(use) and not _is_given(source, use, ran))
        # A library adds to it, when it is called or handed over.
        if names[1:] or keeper.items:
            yield (_keeping(use) for use in running if _is_handed(use))


def adding(use: Mention) -> Keeping | None:
    statement = use.statement
    if (call := use.method) and use.action in (*ADDING, *_IN_PLACE) and call.args:
        return _keeping(use, call.args[-1] if use.action in _ONE_ITEM else None)
    if use.is_stored and isinstance(statement, ast.AugAssign):
        return _keeping(use, statement.value)
    if is_carried(use):
        return _keeping(use)
    if use.is_stored and use.keys and isinstance(statement, ast.Assign) and not _is_empty(statement.value):
        return _keeping(use, statement.value if statement.targets == [use.whole] else None)
    return None


def is_carried(use: Mention) -> bool:
    """Whether it is given a value that is made from all of its last one."""
    if not (use.is_stored and isinstance(statement := use.statement, ast.Assign)):
        return False
    return use.is_read_in(statement.value) and not cuts(use)


def cuts(use: Mention) -> bool:
    """Whether it is given an end of itself, or itself without its graph."""
    for node in walk(getattr(use.statement, "value", None)) if use.is_stored else ():
        if isinstance(node, ast.Subscript) and use.is_read_in(node.value):
            if any(isinstance(each, ast.Slice) and (each.lower or each.upper) for each in walk(node.slice)):
                return True
        elif last_name(node) == "detach" and ast.unparse(node) == f"{ast.unparse(use.whole)}.detach":
            return True
    return False


def is_shared(source: Source, keeping: Keeping) -> bool:
    """Whether what it adds is given to a function from several places, not all of which may give a tensor."""
    if not (function := keeping.line.function):
        return False
    parameters = {each.arg for each in walk(function.args) if isinstance(each, ast.arg)} - {"self", "cls"}
    callers = reads_of(source, keeping.line.file, function)
    return bool(parameters & names_in(keeping.value) and callers[1:])


def _keeping(use: Mention, value: ast.expr | None = None) -> Keeping:
    is_record = any(isinstance(each, ast.Constant) for each in use.keys[:1])
    return Keeping(use.line, ast.unparse(use.file.parents[use.node] if is_record else use.node), value)


def _by_torch(source: Source, keeper: Keeper) -> Iterator[Keeping]:
    """The calls that make torch add to a module's hooks, or to the graph of a gradient."""
    last = names_of(keeper)[-1]
    for file, call in source.calls() if last == GRADIENT or keeps_hooks(keeper) else ():
        if last == GRADIENT and any(each.arg == "create_graph" for each in call.keywords):
            yield from [Keeping(file.at(call.lineno), ".grad")] * (called(call) == "backward")
        elif called(call).replace("full_", "") == f"register{last[:-1]}":
            yield Keeping(file.at(call.lineno), last)


def keeps_hooks(keeper: Keeper) -> bool:
    return names_of(keeper)[-1] in ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")


def _carried_to(source: Source, own: list[Mention], ran: Ran) -> Iterator[Keeping]:
    """A graph is counted for the nearest variable, which may only be made from the one that carries it."""
    statements = {use.statement for use in own if use.is_stored}
    for file in source.files.values():
        for use in (Mention(file, n) for n in file.parents if isinstance(n, ast.Name | ast.Attribute)):
            if is_carried(use) and use.has_run(ran) and not _is_given(source, use, ran):
                reached = {Mention(*each).statement for each in reached_from(source, [(file, use.node)])}
                yield from [_keeping(use)] * bool(statements & reached)


def _is_given(source: Source, use: Mention, ran: Ran) -> bool:
    """Whether that variable also gets a value of its own in each step."""
    nodes = [(at, node) for at, node in source.namesakes(use.file, use.node)]
    others = (Mention(at, node) for at, node in nodes if isinstance(node, ast.expr))
    is_parameter = any(isinstance(node, ast.arg) for _, node in nodes) and not any(
        isinstance(each, ast.For | ast.While) for each in use.line.path
    )
    return is_parameter or any(each.is_stored and each.has_run(ran) and not adding(each) for each in others)


def _is_empty(value: ast.expr) -> bool:
    if isinstance(value, ast.Call):
        return last_name(value.func) in ("list", "dict", "set", "deque") and not value.args
    return isinstance(value, ast.Constant) or ast.unparse(value) in ("[]", "{}")


def _is_handed(use: Mention) -> bool:
    call = use.method or use.file.parents[use.node]
    call = use.file.parents[call] if isinstance(call, ast.keyword) else call
    if not isinstance(call, ast.Call) or called(call) in ("len", "print"):
        return False
    return bool(call.args or call.keywords) or called(call) == last_name(use.node)
