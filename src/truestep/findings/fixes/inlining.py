"""Rewriting a formula that is spread over several statements, as if it were one expression."""

import ast
from collections.abc import Collection
from typing import NamedTuple

from truestep.analysis.code.temporaries import block_of, definer, readers
from truestep.findings.fixes.editing import Insert, fix
from truestep.findings.fixes.removing import instead_of_several
from truestep.findings.fixes.rewriting import Rewrite
from truestep.findings.model import Fix
from truestep.source import SourceLine, called, names_in, walk


class TensorCall(NamedTuple):
    """`x.name(...)` or `torch.name(x, ...)`."""

    name: str
    subject: ast.expr
    arguments: list[ast.expr]
    options: dict[str | None, ast.expr]


class Inlining(Rewrite):
    """The assignments that it has looked through go, when their formula is replaced."""

    def __init__(self, line: SourceLine) -> None:
        super().__init__(line)
        self._block = block_of(line.file, line.statement) if line.statement else []
        self._origins: dict[ast.expr, ast.Assign] = {}

    def value(self, node: ast.expr) -> ast.expr:
        """For a variable, what an earlier statement of the same block has put in it."""
        match found := definer(self.line.file, node) if isinstance(node, ast.Name) else None:
            case ast.Assign([ast.Name()], value) if found in self._block:
                self._origins[node] = found
                return self.value(value)
        return node

    def call(self, node: ast.expr) -> TensorCall | None:
        if not isinstance(node := self.value(node), ast.Call):
            return None
        options = {each.arg: each.value for each in node.keywords}
        if self.line.file.imported(node.func).startswith("torch.") and node.args:
            return TensorCall(called(node), node.args[0], node.args[1:], options)
        is_method = isinstance(node.func, ast.Attribute)
        return TensorCall(called(node), node.func.value, node.args, options) if is_method else None  # type: ignore[attr-defined]

    def instead(self, node: ast.expr, code: str, kept: Collection[ast.expr], before: str = "") -> Fix | None:
        """`code` takes the place of `node`, and of the formula it needs only the `kept` parts."""
        whole = {part for each in kept for part in walk(each)}
        replaced, gone = [*walk(node)], list[ast.Assign]()
        for part in replaced:
            origin = self._origins.get(part) if isinstance(part, ast.Name) and part not in whole else None
            if origin and origin not in gone:
                gone.append(origin)
                replaced += walk(origin.value)
        gone.sort(key=lambda each: each.lineno)
        if not self._can_go(gone, set(replaced) - whole, whole):
            return None
        changed = self.replace(node, code).insert().code
        made = fix("", Insert(self.line, f"{before}\n{changed}".lstrip()))
        return instead_of_several(made, self.line, gone)

    def _can_go(self, gone: list[ast.Assign], dropped: set[ast.AST], kept: set[ast.AST]) -> bool:
        """Whether nothing else reads them, and what is kept would be the same by the last statement."""
        targets = (target for each in gone for target in each.targets if isinstance(target, ast.Name))
        if not all(dropped.issuperset(readers(self.line.file, each)) for each in targets):
            return False
        others = (
            each for each in self._block if each not in gone and each.lineno < self.line.path[-1].lineno
        )
        for other in others:
            moved = {n.id for n in kept if isinstance(n, ast.Name) and n.lineno < other.lineno}
            is_plain = isinstance(other, ast.Assign | ast.Assert)
            stores = (each for each in walk(other) if isinstance(getattr(each, "ctx", None), ast.Store))
            if any(moved & names_in(each) for each in (stores if is_plain else [other])):
                return False
        return True
