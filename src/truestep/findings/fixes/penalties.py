"""A sum over the elements of many tensors, as one sum over them all."""

import ast

from truestep.analysis.code.temporaries import readers
from truestep.findings.fixes.editing import Insert, fix
from truestep.findings.fixes.inlining import Inlining, TensorCall
from truestep.findings.model import Fix
from truestep.source import SourceLine, called, calls_in, names_in, walk

_BY_ELEMENT = {"abs", "pow", "square"}


def over_all_elements(heading: SourceLine) -> Fix | None:
    """For `sum(term for each in tensors)`, or a loop that only adds such a term to a total."""
    rewrite = Inlining(heading)
    match heading.loop:
        case ast.For(
            ast.Name(name) as each,
            source,
            [ast.AugAssign(_, ast.Add(), term) | ast.Assign(_, ast.BinOp(ast.Name(), ast.Add(), term))],
            [],
        ):
            if _adds_up(rewrite, term, name) and set(walk(term)).issuperset(readers(heading.file, each)):
                return fix("", rewrite.replace(source, f"[{_joined(name, rewrite.text(source))}]").insert())
    for node in calls_in(heading.statement):
        match node:
            case ast.Call(ast.Name("sum"), [ast.GeneratorExp(term, [over]) | ast.ListComp(term, [over])], []):
                if (
                    isinstance(over.target, ast.Name)
                    and not over.ifs
                    and _adds_up(rewrite, term, name := over.target.id)
                ):
                    before = Insert(
                        heading, f"new__elements = {_joined(name, rewrite.text(over.iter))}", "before"
                    )
                    for use in (
                        each for each in walk(term) if isinstance(each, ast.Name) and each.id == name
                    ):
                        rewrite.replace(use, "new__elements")
                    return fix("", before, rewrite.replace(node, rewrite.operand(term)).insert())
    return None


def _joined(name: str, tensors: str) -> str:
    return f"torch.cat([{name}.flatten() for {name} in {tensors}])"


def _adds_up(reading: Inlining, term: ast.expr, name: str) -> bool:
    """Whether its value for two tensors joined is the sum of its values for each."""
    match reading.call(term) or term:
        case ast.BinOp(left, ast.Add(), right):
            return _adds_up(reading, left, name) and _adds_up(reading, right, name)
        case ast.BinOp(norm, ast.Pow(), ast.Constant(2)):
            return _order(reading, norm, name) == "2"
        case ast.BinOp(part, ast.Mult() | ast.Div(), by) if name not in names_in(by):
            return _adds_up(reading, part, name)
        case ast.BinOp(by, ast.Mult(), part) if name not in names_in(by):
            return _adds_up(reading, part, name)
        case TensorCall("sum", inner, [], options) if not options:
            is_plain = not any(isinstance(each, ast.Subscript | ast.MatMult) for each in walk(inner))
            return is_plain and name in names_in(inner) and {*map(called, calls_in(inner))} <= _BY_ELEMENT
    return _order(reading, term, name) == "1"


def _order(reading: Inlining, node: ast.expr, name: str) -> str | None:
    """Of a norm over all of a tensor's elements. `linalg.norm` takes a matrix for more than that."""
    match reading.call(node):
        case TensorCall("norm", ast.Name(same), given, options) if same == name and options.keys() <= {"p"}:
            orders = [ast.unparse(each) for each in (*given, *options.values())] or ["2"]
            return None if orders[1:] or "linalg" in ast.unparse(node) else orders[0]
    return None
