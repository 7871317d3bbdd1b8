"""Converting data whole, where a statement does it an element at a time."""

import ast
from collections.abc import Callable

from truestep.analysis.code.elements import COMPREHENSIONS, TO_TENSOR, TYPED, builds_list, has_comprehension
from truestep.analysis.code.rebuilding import lists_for, serves_recorded_calls
from truestep.analysis.profile import LoopProfile
from truestep.analysis.views.statements import Statement
from truestep.findings.fixes.editing import Insert, fix, sketch
from truestep.findings.fixes.rewriting import Rewrite, rewritten
from truestep.findings.fixes.round_trips import at_once, without_lists_between
from truestep.findings.fixes.tallies import tallied
from truestep.findings.fixes.vectorise import CHECK, whole_comprehension, without_loop
from truestep.findings.model import Fix
from truestep.source import called, walk

_AT_ONCE = "Do it for all elements in one call: with broadcasting, a mask, `torch.where` or an index tensor."
_WHOLE = "Leave the data in its tensor, and work on all of it at once."
_JOINED = (
    "If the list holds arrays, let NumPy join them. If it holds lists of numbers, store the data as arrays "
    "from the start."
)
_WORTH_CHANGING = 0.1  # of the costliest statement's time: cheaper ones would only lengthen the fix


def converted_whole(loop: LoopProfile, group: list[Statement], looping: bool = False) -> Fix:
    first = group[0]
    if looping and first.inner_loop:
        return tallied(loop, group) or without_loop(first) or Fix(_AT_ONCE)
    costly = [
        each for each in group if each.ms >= _WORTH_CHANGING * first.ms and each.line.file is first.line.file
    ]
    simple = sorted((e for e in costly if isinstance(e.line.code, ast.stmt)), key=lambda e: e.line.number)
    listed = any(builds_list(loop, statement) for statement in costly)
    joins = not (looping or listed or any(map(_computes, _elements(first))))
    makers = [each for each in loop.statements.all if lists_for(loop.source, each.line, first.line)]
    if code := without_lists_between(loop, list(dict.fromkeys([*simple, *makers]))):
        return fix(_WHOLE, *code, sure=all(serves_recorded_calls(loop, each) for each in [*simple, *makers]))
    if code := [insert for each in simple if (insert := at_once(loop, each, joins))]:
        advice = _JOINED if all("np.array(" in each.code for each in code) else _WHOLE
        return fix(advice, *code, sure=all(serves_recorded_calls(loop, each) for each in simple))

    def each(change: Callable[[Rewrite, ast.expr], str | None]) -> list[Insert]:
        return [insert for each in simple if (insert := rewritten(each.line, change))]

    only_lists = any("tolist" in s.line.calls for s in costly) and not any(
        has_comprehension(s.line) for s in costly
    )
    # A list cannot be indexed by many positions at once, as a tensor can.
    indexes = any(isinstance(node, ast.Subscript) for statement in costly for node in _elements(statement))
    code = [] if indexes and "select" not in first.ran else each(_without_lists)
    if code := code or (each(_without_tolist) if only_lists and costly[1:] else []):
        return sketch(f"{_WHOLE} {CHECK}", *code)
    if listed:
        return Fix(
            "Do without the list: give `torch.as_tensor` the array or tensor that its elements come from."
        )
    if not joins:
        return Fix(_AT_ONCE)
    return Fix(
        "Keep the data in tensors or arrays, not in lists. `torch.from_numpy` and `.numpy()` go between the "
        "two without copying."
    )


def _elements(statement: Statement) -> list[ast.expr]:
    return [node.elt for node in walk(statement.line.code) if isinstance(node, COMPREHENSIONS)]


def _computes(element: ast.expr) -> bool:
    """NumPy would join plain numbers no faster, and as float64."""
    if isinstance(element, ast.Call):
        function = ast.unparse(element.func)
        return called(element) in ("float", "int", "item") or function.startswith(("math.", "random."))
    return isinstance(element, (ast.BinOp, *COMPREHENSIONS))


def _without_tolist(rewrite: Rewrite, node: ast.expr) -> str | None:
    """For lists that one statement makes and another turns back into a tensor."""
    match node:
        case ast.Call(ast.Attribute(value, "tolist")):
            return rewrite.operand(value)
        case ast.Call(args=[given, *_]) if called(node) in TO_TENSOR:
            return _as_tensor(rewrite, node, rewrite.text(given))
    return None


def _without_lists(rewrite: Rewrite, node: ast.expr) -> str | None:
    """For a tensor that is taken apart only to be put together again."""
    match node:
        case ast.Call(args=[ast.Call(ast.Attribute(value, "numpy")), *_]) if called(node) == "from_numpy":
            return rewrite.operand(value)
        case ast.Call(args=[ast.Call(ast.Attribute(value, "tolist")), *_]) if called(node) in TO_TENSOR:
            return _as_tensor(rewrite, node, rewrite.text(value))
        case ast.Call(args=[ast.ListComp() as given, *_]) if called(node) in {"stack", *TO_TENSOR}:
            if whole := whole_comprehension(rewrite.text(given)):
                plain = (
                    isinstance(whole, ast.Call) and called(node) in ("tensor", "stack") and not node.keywords
                )
                return ast.unparse(whole) if plain else _as_tensor(rewrite, node, ast.unparse(whole))
    return None


def _as_tensor(rewrite: Rewrite, call: ast.Call, source: str) -> str:
    options = [rewrite.text(each) for each in call.keywords if each.arg in ("dtype", "device")]
    if dtype := TYPED.get(called(call)):
        options = [f"dtype=torch.{dtype}"]
    return f"torch.as_tensor({', '.join([source, *options])})"
