"""`torch.vmap` for a loop that does the same to each row of some tensors, and gathers the results.

What is no tensor, branches on a value or has other effects makes it raise, or changes results, at once.
"""

import ast
from typing import NamedTuple

from truestep.analysis.code.indexing import of_piece, pick_by
from truestep.analysis.code.temporaries import readers
from truestep.findings.fixes.editing import Insert, fix
from truestep.findings.fixes.rewriting import Rewrite
from truestep.findings.model import Fix
from truestep.source import SourceLine, argument, called, items_of, names_in, walk


class _Rows(NamedTuple):
    names: list[str]
    tensors: list[str]

    def call(self, function: str) -> str:
        return f'torch.vmap({function}, randomness="different")({", ".join(self.tensors)})'


def mapped_over_rows(heading: SourceLine) -> Fix | None:
    if isinstance(heading.loop, ast.For):
        return _for_loop(heading, heading.loop)
    found = [each for each in walk(heading.statement) if isinstance(each, ast.ListComp | ast.GeneratorExp)]
    if len(found) != 1 or (node := found[0]).generators[1:] or isinstance(node.elt, ast.Tuple):
        return None
    rewrite, parent, over = Rewrite(heading), heading.file.parents[node], node.generators[0]
    if over.ifs or not (rows := _rows(rewrite, over.target, over.iter, [node.elt])):
        return None
    code = rows.call(f"lambda {', '.join(rows.names)}: {rewrite.text(node.elt)}")
    match parent:
        case ast.Call(ast.Name("sum"), [_], []):
            return fix("", rewrite.replace(parent, f"{code}.sum(0)").insert())
        case ast.Call(function) if heading.file.imported(function) == "torch.stack":
            axis = argument(parent, 1, "dim")
            moved = (
                f".movedim(0, {rewrite.text(axis)}).contiguous()" if axis and ast.unparse(axis) != "0" else ""
            )
            return fix("", rewrite.replace(parent, code + moved).insert())
    return (
        fix("", rewrite.replace(node, f"list({code})").insert()) if isinstance(node, ast.ListComp) else None
    )


def _for_loop(heading: SourceLine, loop: ast.For) -> Fix | None:
    """Its body becomes a function. All but the last statement assign variables that nothing else reads."""
    steps, rewrite, inside = loop.body[:-1], Rewrite(heading), set(walk(loop))
    if loop.orelse or not all(isinstance(e, ast.Assign) and all(map(_is_plain, e.targets)) for e in steps):
        return None
    stored = (n for e in (loop.target, *steps) for n in walk(e) if isinstance(n, ast.Name))
    if not all(inside.issuperset(readers(heading.file, e)) for e in stored if isinstance(e.ctx, ast.Store)):
        return None
    if not (gathering := _gathering(rewrite, loop)):
        return None
    result, whole = gathering
    if isinstance(result, ast.Tuple) or not (
        rows := _rows(rewrite, loop.target, loop.iter, [*steps, result])
    ):
        return None
    return fix(
        "",
        Insert(heading, f"def new__for_one({', '.join(rows.names)})"),
        *(Insert(heading.file.at(each.lineno), _own(rewrite, each)) for each in steps),
        Insert(heading.file.at(loop.body[-1].lineno), f"return {_own(rewrite, result)}"),
        Insert(heading, whole.format(rows.call("new__for_one")), "after"),
    )


def _gathering(rewrite: Rewrite, loop: ast.For) -> tuple[ast.expr, str] | None:
    """A round's result, and a statement with a place for those of all rounds."""
    match loop.body[-1], loop.target, loop.iter:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(results), "append"), [result])), _, _:
            return result, f"{results}.extend({{}})"
        case ast.AugAssign(ast.Name(total), ast.Add(), result), _, _:
            return result, f"{total} += {{}}.sum(0)"
        case ast.Assign([ast.Name(total)], ast.BinOp(ast.Name(same), ast.Add(), result)), _, _ if (
            total == same
        ):
            return result, f"{total} = {total} + {{}}.sum(0)"
        case (
            ast.Assign([ast.Subscript(ast.Name(table), ast.Name(at))], result),
            ast.Name(counter),
            ast.Call(ast.Name("range"), [count]),
        ) if at == counter:
            rows = f"{table}[:{rewrite.text(count)}]"
            return result, f"{rows} = {{}}.reshape_as({rows})"
    return None


def _own(rewrite: Rewrite, node: ast.stmt | ast.expr) -> str:
    """Its text, without the indentation of its statement."""
    line = rewrite.line.file.at(node.lineno).text
    return rewrite.text(node).replace(f"\n{line[: len(line) - len(line.lstrip())]}", "\n")


def _is_plain(target: ast.expr) -> bool:
    return all(isinstance(each, ast.Name) for each in items_of(target))


def _rows(rewrite: Rewrite, target: ast.expr, source: ast.expr, body: list[ast.AST]) -> _Rows | None:
    """For a loop over indices, `rewrite` also takes them out of the body."""
    names = list(map(ast.unparse, items_of(target)))
    match source, target:
        case ast.Call(ast.Name("zip"), given), ast.Tuple() if _is_plain(target) and len(given) == len(names):
            return _Rows(names, list(map(rewrite.text, given)))
        case ast.Call(_, given), ast.Name(counter) if called(source) == "range":
            return None if given[1:] else _by_index(rewrite, counter, given[0], body)
    return _Rows(names, [rewrite.text(source)]) if isinstance(target, ast.Name) else None


def _by_index(rewrite: Rewrite, counter: str, count: ast.expr, body: list[ast.AST]) -> _Rows | None:
    tensors: dict[str, str] = {}
    changing = {counter}.union(*(names_in(each, ast.Store) for each in body))
    for node in (n for each in body for n in walk(each) if isinstance(n, ast.Name) and n.id == counter):
        if not (pick := pick_by(rewrite.line.file, node)) or names_in(pick.node.value) & changing:
            return None
        tensor = rewrite.operand(pick.node.value) + f".movedim({pick.axis}, 0)" * bool(pick.axis)
        name = f"new__{getattr(pick.node.value, 'id', f'tensor{len(tensors)}')}_{counter}"
        rewrite.replace(pick.node, of_piece(pick, tensors.setdefault(tensor, name)))
    whole = {each.format(name) for name in tensors for each in ("len({})", "{}.size(0)", "{}.shape[0]")}
    cut = "" if ast.unparse(count) in whole and len(tensors) == 1 else f"[:{rewrite.text(count)}]"
    return _Rows(list(tensors.values()), [each + cut for each in tensors]) if tensors else None
