"""A statement that joins a new piece onto all the earlier ones, and so copies them in every step."""

import ast

from truestep.findings.detail.names import imported
from truestep.findings.detail.phrases import with_code
from truestep.findings.evidence import Evidence
from truestep.findings.host.private import other_uses
from truestep.findings.host.quoting import names_in
from truestep.findings.host.spots import Spot

# Joining copies the piece, which may be overwritten later. So must gathering it.
_COPIES = {
    **{f"torch.{name}": "({}).clone()" for name in ("cat", "concat", "concatenate", "vstack", "hstack")},
    **{f"numpy.{name}": "np.copy({})" for name in ("concatenate", "vstack", "hstack", "append")},
    "pandas.concat": "({}).copy()",
}


def joins(evidence: Evidence, spot: Spot) -> bool:
    """Whether it is `whole = cat([whole, piece])`."""
    return _join(evidence, spot) is not None


def _join(evidence: Evidence, spot: Spot) -> tuple[ast.Call, list[ast.expr], list[ast.AST]] | None:
    """The call, the two that it joins, and its other arguments."""
    if not (isinstance(spot.code, ast.Assign) and isinstance(call := spot.code.value, ast.Call)):
        return None
    listed = call.args and isinstance(call.args[0], ast.List | ast.Tuple)
    items = getattr(call.args[0], "elts", []) if listed else call.args[:2]
    if imported(evidence, spot.frame.file, call.func) not in _COPIES or len(items) != 2:
        return None
    options: list[ast.AST] = [*call.args[1 if listed else 2 :], *call.keywords]
    return (call, items, options) if ast.unparse(items[0]) == ast.unparse(spot.code.targets[0]) else None


def joined_once(evidence: Evidence, spot: Spot) -> str | None:
    if not (found := _join(evidence, spot)):
        return None
    call, (whole, piece), options = found
    name, function = ast.unparse(whole), ast.unparse(call.func)
    told = f"Each step copies all of `{name}` so far."
    if (
        not isinstance(whole, ast.Name)
        or name in names_in(piece)
        or other_uses(evidence, spot.frame, name) != []
    ):
        return f"{told} Make room ahead, write each piece into that, and use the part that is filled."
    full = imported(evidence, spot.frame.file, call.func)
    first, copy = name, _COPIES[full].format(ast.unparse(piece))
    if full == "numpy.append":
        function = "np.concatenate"
        if not options:
            first, copy = f"np.ravel({name})", f"{copy}.ravel()"
    arguments = ", ".join(["new__pieces", *map(ast.unparse, options)])
    return with_code(
        f"{told} Nothing else in the loop uses it, so gather the pieces in a list, and join them once.",
        f"new__pieces = [{first}]  # just before the loop",
        f"new__pieces.append({ast.unparse(ast.parse(copy))})  # in place of line {spot.frame.line}",
        f"{name} = {function}({arguments})  # just after the loop",
    )
