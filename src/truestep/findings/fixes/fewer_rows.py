"""Giving a layer only the rows whose results are used. If it mixes rows after all, that shows at once."""

import ast

from truestep.findings.fixes.inlining import Inlining, TensorCall
from truestep.findings.model import Fix
from truestep.source import SourceLine, argument, called, calls_in, walk

_LAYOUT = ("view", "reshape", "flatten", "contiguous", "transpose", "permute", "movedim")
_IGNORED = "ignore_index"


def picked_first(layer: SourceLine, picking: SourceLine) -> Fix | None:
    """`layer(hidden[:, -1])` for `layer(hidden)[:, -1]`."""
    for node in walk(picking.statement):
        reading = Inlining(picking)
        is_read = isinstance(getattr(node, "ctx", None), ast.Load)
        if is_read and isinstance(node, ast.Subscript) and (call := _layer_call(reading, node.value, layer)):
            rows = f"{reading.operand(call.args[0])}{_index(reading, node)}"
            return reading.instead(node, f"{reading.text(call.func)}({rows})", [call, node.slice])
    return None


def with_targets_only(layer: SourceLine, loss: SourceLine) -> Fix | None:
    """For a loss that adds up or averages over the targets that it does not ignore."""
    for node in calls_in(loss.statement):
        reading, scores, targets = Inlining(loss), argument(node, 0, "input"), argument(node, 1, "target")
        if not (scores and targets and node.args[1:] and (ignored := _ignored(reading, node))):
            continue
        plain = _without_layout(reading, scores)
        cut = value if isinstance(value := reading.value(plain), ast.Subscript) else None
        if call := _layer_call(reading, cut.value if cut else plain, layer):
            hidden = reading.operand(call.args[0]) + (_index(reading, cut) if cut else "")
            is_flat = ast.unparse(targets).endswith((".view(-1)", ".reshape(-1)", ".flatten()"))
            before = f"new__targets = {reading.operand(targets)}{'.flatten()' * (not is_flat)}\n"
            before += f"new__wanted = new__targets != {ignored}"
            reading.replace(targets, "new__targets[new__wanted]")
            code = f"{reading.text(call.func)}({hidden}.flatten(0, -2)[new__wanted])"
            return reading.instead(scores, code, [call, *([cut.slice] if cut else [])], before)
    return None


def _layer_call(reading: Inlining, node: ast.expr, layer: SourceLine) -> ast.Call | None:
    match call := reading.value(node):
        case ast.Call(_, [_], []) if call in walk(layer.statement):
            return call
    return None


def _index(reading: Inlining, node: ast.Subscript) -> str:
    return f"[{reading.text(node.slice)}]"


def _without_layout(reading: Inlining, node: ast.expr) -> ast.expr:
    match reading.call(node):
        case TensorCall(name, inner) if name in _LAYOUT:
            return _without_layout(reading, inner)
    return node


def _ignored(reading: Inlining, loss: ast.Call) -> str | None:
    """Code for the target that it ignores. None if another run may ask it for each position's loss."""
    options = {each.arg: each.value for each in loss.keywords}
    if not reading.line.file.imported(loss.func).startswith("torch."):
        return None if options or loss.args[2:] else f"{reading.text(loss.func)}.{_IGNORED}"
    is_fixed = (
        isinstance(options.get("reduction", ast.Constant("mean")), ast.Constant) and None not in options
    )
    if called(loss) not in ("cross_entropy", "nll_loss") or not is_fixed:
        return None
    return reading.text(options[_IGNORED]) if _IGNORED in options else "-100"
