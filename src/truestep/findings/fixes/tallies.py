"""Counting into a tensor with one call, where a loop does it for each element, as for a confusion matrix."""

import ast
import re

from truestep.analysis.code.elements import as_addition
from truestep.analysis.code.reach import reads_of
from truestep.analysis.profile import LoopProfile
from truestep.analysis.views.conversions import unbinds_indices
from truestep.analysis.views.statements import Statement
from truestep.findings.fixes.rewriting import Rewrite
from truestep.findings.model import Edit, Fix
from truestep.source import SourceLine, calls_in, items_of, last_name, walk


def tallied(loop: LoopProfile, group: list[Statement]) -> Fix | None:
    """For `for a, b in zip(these, those): table[a, b] += 1`. No trial would see a wrong count."""
    body = group[0]
    heading = next((each for each in group if each.line.loop is body.inner_loops[-1]), None)
    if not (heading and isinstance(node := heading.line.loop, ast.For)) or node.orelse or node.body[1:]:
        return None
    file, names, addition = body.line.file, items_of(node.target), as_addition(node.body[0])
    wholes = [node.iter]
    if isinstance(node.iter, ast.Call) and file.imported(node.iter.func) == "zip":
        wholes = node.iter.args
    if not (addition and isinstance(addition.op, ast.Add) and isinstance(addition.value, ast.Constant)):
        return None
    table, keys = _keys(addition.target)
    later = (
        use for name in names for _, use in reads_of(loop.source, file, name) if use not in {*walk(node)}
    )
    if len(names) != len(wholes) or sorted(keys) != sorted(map(last_name, names)) or any(later):
        return None
    is_tensor = "add_" in body.ran and last_name(table) and not any(calls_in(table))
    if not (is_tensor and unbinds_indices(loop, heading, len(names))):
        return None
    rewrite, sources = Rewrite(heading.line), dict(zip(map(last_name, names), wholes, strict=True))
    name = rewrite.text(table)
    places = ", ".join(f"{rewrite.operand(sources[key])}.to({name}.device).long()" for key in keys)
    amount = f"{name}.new_tensor({rewrite.text(addition.value)})"
    code = f"{name}.index_put_(({places}{',' * (len(keys) == 1)}), {amount}, accumulate=True)"
    return Fix("Count them all with one call.", [_instead_of_loop(heading.line, node, code)])


def _keys(node: ast.expr) -> tuple[ast.expr, list[str]]:
    if not isinstance(node, ast.Subscript):
        return node, []
    table, keys = _keys(node.value)
    plain = (re.sub(r"^int\((\w+)\)$|\.(long|item)\(\)", r"\1", ast.unparse(e)) for e in items_of(node.slice))
    return table, [*keys, *plain]


def _instead_of_loop(heading: SourceLine, node: ast.For, code: str) -> Edit:
    """Its comments go above."""
    old = heading.file.text.split("\n")[node.lineno - 1 : node.end_lineno]
    comments = [found[0] for each in old if (found := re.search(r"""#[^'"]*$""", each))]
    new = "\n".join(old[0][: node.col_offset] + each for each in [*comments, code])
    return Edit(heading.file.name, node.lineno, "\n".join(old), new, code)
