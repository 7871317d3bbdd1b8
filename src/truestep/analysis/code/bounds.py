"""What the source does, besides adding to it, with something that keeps memory."""

import ast
from collections.abc import Iterator
from functools import cached_property

from truestep.analysis.code.keeper_uses import Mention, Ran, mentions_of, named, names_of
from truestep.analysis.code.keeping import adding, cuts
from truestep.analysis.code.onward import is_differentiated
from truestep.analysis.code.reach import reads_of
from truestep.source import FunctionNode, LoopNode, Source, SourceLine, called, last_name, names_in, walk
from truestep.trace.saved.memory import ITEM, Keeper

_TAKING = {"pop", "popleft", "popitem", "remove", "discard", "get_nowait"}
_TAKING |= {"heappop", "heappushpop", "heapreplace"}
_EMPTYING = {"clear", "reset"}


class Bounds:
    def __init__(self, source: Source, keeper: Keeper, ran: Ran) -> None:
        self._source, self._keeper, self._ran = source, keeper, ran
        self._uses = mentions_of(source, keeper)
        self._adding = [each for each in self._uses if adding(each)]

    @property
    def is_trimmed(self) -> bool:
        """Whether it is kept to some size, as a buffer that may still be filling is."""
        repeated = (each for each in self._uses if self._repeats(each.line))
        return any(map(self._takes, repeated)) or any(map(self._is_limited, self._adding))

    @property
    def is_renewed(self) -> bool:
        """Whether it is started anew, by a statement that runs again and again."""
        return any(self._repeats(each.line) for each in self._renewals)

    @property
    def is_renewed_in_steps(self) -> bool:
        return any(each.has_run(self._ran) for each in self._renewals)

    @property
    def is_read(self) -> bool:
        """Whether anything is done with its items."""
        others = (each for each in self._uses if not each.is_stored and each.statement not in self._additions)
        return any(not _is_measured(each) for each in others) or (self._keeper.items <= 0 < len(self._adding))

    @property
    def is_by_sample(self) -> bool:
        """Whether it is a dataset's cache, which is read back, and is full after one epoch."""
        for use in self._adding:
            function = use.line.function
            if function and function.name == "__getitem__" and use.keys:
                own = (each for each in self._uses if each.line.function is function)
                return any(each.statement is not use.statement for each in own)
        return False

    def is_added_to(self, line: SourceLine) -> bool:
        return line.innermost in self._additions

    @cached_property
    def is_differentiated(self) -> bool:
        return is_differentiated(self._source, self._uses)

    @cached_property
    def _additions(self) -> set[ast.AST]:
        return {each.statement for each in self._adding}

    @cached_property
    def _renewals(self) -> list[Mention]:
        given = (each for each in self._uses if each.is_stored and not adding(each))
        own = [each for each in given if not self._is_first_value(each)]
        owners = named(self._source, names_of(self._keeper)[:-1])
        return own + [each for each in (*self._uses, *owners) if each.action in _EMPTYING]

    def _is_first_value(self, use: Mention) -> bool:
        """As after `if bank is None`, or beside an `else` that adds."""
        if use.line.function and use.line.function.name == "__init__":
            return True
        condition = use.file.parents[use.statement]
        if not isinstance(condition, ast.If):
            return False
        other = condition.orelse if use.statement in condition.body else condition.body
        is_sized = any(isinstance(e, ast.Gt | ast.GtE | ast.Mod) for e in walk(condition.test))
        asks = last_name(use.node) in ast.unparse(condition.test) and not is_sized
        return asks or bool(self._additions.intersection(other))

    def _repeats(self, line: SourceLine, seen: tuple[FunctionNode, ...] = ()) -> bool:
        if any(isinstance(each, LoopNode) for each in line.path):
            return True
        if not (function := line.function) or function in seen or function.name == "__init__":
            return False
        uses = reads_of(self._source, line.file, function)
        callers = [at.at(each.lineno) for at, each in uses if isinstance(each, ast.expr)]
        # A method that nothing in sight calls is a trainer's hook.
        return not callers or any(self._repeats(each, (*seen, function)) for each in callers)

    def _takes(self, use: Mention) -> bool:
        is_deleted = bool(use.keys) and isinstance(getattr(use.whole, "ctx", None), ast.Del)
        is_got = use.action == "get" and self._keeper.type.endswith("Queue")
        return use.action in _TAKING or is_got or is_deleted or cuts(use)

    def _is_limited(self, use: Mention) -> bool:
        """Whether this addition overwrites an item, or is made only up to some count."""
        if use.is_stored and use.keys:
            is_slot = self._keeper.type == "list" and self._keeper.path[-1] != ITEM and not use.keys[1:]
            if is_slot or (self._keeper.items and self._wraps_around(use)):
                return True
        return any(self._counts(use, smaller) for smaller in _smaller_sides(use))

    def _wraps_around(self, use: Mention) -> bool:
        """Whether its key is a remainder."""
        key = use.keys[0]
        others = self._source.namesakes(use.file, key) if last_name(key) else ()
        stores = (Mention(at, node) for at, node in others if isinstance(node, ast.expr))
        given = [each.statement for each in stores if each.is_stored]
        values = (getattr(each, "value", None) for each in given)
        return any(map(_is_remainder, (key, *values, *given)))

    def _counts(self, use: Mention, side: ast.expr) -> bool:
        """Whether it is the keeper's length, or a count that rises with it and not with the steps."""
        if any(each.node in set(walk(side)) for each in self._uses):
            return True
        if isinstance(side, ast.Call):
            return called(side) == "len" and names_in(side) <= {"len", "self"}
        block = use.file.parents[use.statement]
        beside = () if isinstance(block, LoopNode) else ast.iter_child_nodes(block)
        stores = (n for each in beside if not hasattr(each, "body") for n in walk(each))
        counts = (ast.unparse(n) for n in stores if isinstance(getattr(n, "ctx", None), ast.Store))
        return ast.unparse(side) in counts


def _smaller_sides(use: Mention) -> Iterator[ast.expr]:
    """What must be less than something else for its statement to run."""
    part = use.statement
    for outer in use.file.above(part):
        before = getattr(outer, "body", []) if part in getattr(outer, "body", ()) else []
        for each in before[: before.index(part)] if before else ():
            if isinstance(each, ast.If) and isinstance(each.body[-1], ast.Return | ast.Continue):
                yield from _smaller_in(each.test, holds=False)
        if isinstance(outer, ast.If):
            yield from _smaller_in(outer.test, holds=part in outer.body)
        if isinstance(part := outer, FunctionNode):
            return


def _smaller_in(test: ast.expr, holds: bool) -> Iterator[ast.expr]:
    match test:
        case ast.Compare(left, [ast.Lt() | ast.LtE()], [right]):
            yield left if holds else right
        case ast.Compare(left, [ast.Gt() | ast.GtE()], [right]):
            yield right if holds else left
        case ast.Compare(ast.Call() as left, [ast.Eq()]) if not holds:
            yield left
        case ast.BoolOp(operator, values) if isinstance(operator, ast.And) == holds:
            yield from (side for each in values for side in _smaller_in(each, holds))


def _is_remainder(node: ast.AST | None) -> bool:
    is_text = isinstance(getattr(node, "left", None), ast.Constant)
    return isinstance(getattr(node, "op", None), ast.Mod) and not is_text


def _is_measured(use: Mention) -> bool:
    return isinstance(use.parent, ast.Call) and called(use.parent) == "len"
