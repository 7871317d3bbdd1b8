"""A measure between all pairs of rows, without the tensor that holds every pair's features."""

import ast
from collections.abc import Collection

from truestep.analysis.flow.actions import Action
from truestep.analysis.flow.patterns import short_name, tensors_of
from truestep.findings.fixes.inlining import Inlining, TensorCall
from truestep.findings.model import Fix
from truestep.source import SourceLine, items_of, walk

_WIDENING = ("unsqueeze", "expand", "expand_as", "repeat")
_NORMS = ("norm", "vector_norm")
_COSINE = "torch.nn.functional.normalize({}, dim=-1, eps=1e-8)"
# Through a product, a distance near 0 keeps only half its digits. Its square loses nothing that counts.
_EXACT = 'torch.cdist({0}, {1}, compute_mode="donot_use_mm_for_euclid_dist")'

Measure = tuple[str, ast.expr, ast.expr]  # the code, with a place for each of its two tensors


def between_pairs(line: SourceLine, found: Collection[Action]) -> Fix | None:
    """`line` reduces the pairs. A mistake about the tensors' axes would show at once."""
    pairing = (each for each in found if short_name(each) in ("sub", "mul", "cosine_similarity"))
    first = min(pairing, key=lambda each: each.index, default=None)
    if not first or len(given := tensors_of(first)) != 2:
        return None
    second = given[1].tensor
    is_swapped = len(second.shape) > 2 and (second.shape[-2] == 1 or not second.strides[-2])
    last = {"-1", str(max(len(each.shape) for each in given) - 1)}
    for node in (each for each in walk(line.statement) if isinstance(each, ast.Call)):
        reading = Inlining(line)
        if (call := reading.call(node)) and (measure := _measure(reading, call, last)):
            code, *wide = measure
            rows = [_narrow(reading, each) for each in (wide[::-1] if is_swapped else wide)]
            return reading.instead(node, code.format(*map(reading.operand, rows)), rows)
    return None


def _measure(reading: Inlining, call: TensorCall, last: set[str]) -> Measure | None:
    options = {name: ast.unparse(value) for name, value in call.options.items()}
    names = {"cosine_similarity": ("x2", "dim"), **dict.fromkeys(_NORMS, ("p", "dim"))}.get(
        call.name, ("dim",)
    )
    options |= zip((*names, "more"), map(ast.unparse, call.arguments), strict=False)
    if (options.pop("dim", None) or options.pop("axis", None)) not in last:
        return None
    if call.name == "cosine_similarity" and options.keys() == {"x2"} and call.arguments:
        return f"({_COSINE} @ {_COSINE}.mT)", call.subject, call.arguments[0]
    if call.name in _NORMS and options.keys() <= {"p", "ord"} and {*options.values()} <= {"2"}:
        return _of_difference(reading, _EXACT, call.subject)
    if call.name in ("sum", "mean") and not options and (summed := _summed(reading, call.subject)):
        return summed if call.name == "sum" else (f"({summed[0]} / {{0}}.size(-1))", *summed[1:])
    return None


def _summed(reading: Inlining, node: ast.expr) -> Measure | None:
    squared = "torch.cdist({0}, {1}).square()"
    match reading.call(node) or reading.value(node):
        case (
            ast.BinOp(base, ast.Pow(), ast.Constant(2))
            | TensorCall("pow", base, [ast.Constant(2)])
            | TensorCall("square", base)
        ):
            return _of_difference(reading, squared, base)
        case TensorCall("abs", base):
            return _of_difference(reading, "torch.cdist({0}, {1}, p=1)", base)
        case ast.BinOp(left, ast.Mult(), right):
            is_square = ast.dump(left) == ast.dump(right)
            return _of_difference(reading, squared, left) if is_square else ("({0} @ {1}.mT)", left, right)
    return None


def _of_difference(reading: Inlining, code: str, node: ast.expr) -> Measure | None:
    match reading.value(node):
        case ast.BinOp(left, ast.Sub(), right):
            return code, left, right
    return None


def _narrow(reading: Inlining, node: ast.expr) -> ast.expr:
    """Without what gives it an axis for the other tensor's rows."""
    match reading.call(node) or reading.value(node):
        case TensorCall(name, inner) if name in _WIDENING:
            return inner if name == "unsqueeze" else _narrow(reading, inner)
        case ast.Subscript(inner, index) if {*map(ast.unparse, items_of(index))} <= {":", "...", "None"}:
            return inner
    return node
