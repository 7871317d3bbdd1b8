"""Multiplying with fewer digits: under autocast, or in TF32."""

import ast
from collections.abc import Sequence

from truestep.analysis.code.models import first_used
from truestep.analysis.flow.actions import Action
from truestep.analysis.profile import LoopProfile
from truestep.findings.fixes.editing import Insert, at_top, fix, sketch
from truestep.findings.fixes.rewriting import Rewrite, indented
from truestep.findings.model import Fix
from truestep.source import FunctionNode, SourceLine, called, calls_in, own_nodes
from truestep.trace.timeline import Frame

_TF32 = "torch.backends.cuda.matmul.allow_tf32 = True"
_SWITCHES = ("fp32_precision", "allow_tf32", "set_float32_matmul_precision")


def allow_tf32(loop: LoopProfile) -> Fix:
    """torch raises an error where its old and new switches disagree."""
    if name := first_used(loop.source, _SWITCHES):
        return sketch(f"Allow it where the program sets `{name}`, and by one switch only.", _TF32)
    return fix(f"Set `{_TF32}`.", at_top(loop.line, _TF32))


def autocast(loop: LoopProfile, dtype: str, forward: Sequence[Action]) -> tuple[Frame | None, Fix]:
    """`forward` is what must run under it. With none, the fix is a sketch."""
    heading = f'with torch.autocast("{"cuda" if loop.on_device else "cpu"}", dtype=torch.{dtype}):'
    advice = "Run the forward pass and any loss under `torch.autocast`."
    scales = dtype == "float16" and loop.kind == "train"
    frames = _outermost(loop, forward)
    if (lines := _block([loop.source.at(each) for each in frames])) and not scales:
        codes = [indented(line, Rewrite(line).insert().code) for line in lines]
        whole = "\n".join([heading, *codes])
        if _may_reach_numpy(loop, lines[0]):
            return frames[0], sketch(f"{advice} NumPy needs `.float()` first.", whole, at=lines[0])
        exact = fix(advice, *map(Insert, lines, [f"{heading}\n{codes[0]}", *codes[1:]]))
        shown = {code.strip(): code for code in codes[1:]}
        edits = [each._replace(code=shown.get(each.code, each.code)) for each in exact.edits]
        return frames[0], Fix(advice, edits) if edits else sketch(advice, whole, at=lines[0])
    advice += " Scale the loss with `torch.amp.GradScaler`." * scales
    advice += " A trainer has an option for it." * (loop.whole_run and not loop.line.iterates)
    return None, sketch(advice, f"{heading}\n    ...  # not backward or the update", at=loop.line)


def autocast_inside(loop: LoopProfile, products: Sequence[int]) -> tuple[Frame | None, Fix]:
    """Around each `forward` that leads to these stacks. It gives float32, so no caller sees another type."""
    decorator = f'@torch.autocast("{"cuda" if loop.on_device else "cpu"}", dtype=torch.bfloat16)'
    inside = (loop.stacks.frames(stack)[loop.depth_in(stack) :] for stack in products)
    methods = ([frame for frame in each if frame.function.split(".")[-1] == "forward"] for each in inside)
    frames = [each[0] for each in methods if each]
    inserts = []
    for file, function in dict.fromkeys((line.file, line.function) for line in map(loop.source.at, frames)):
        if function and not function.decorator_list and (result := _sole_result(function)):
            rewrite = Rewrite(file.at(result.lineno))
            rewrite.replace(result, f"{rewrite.operand(result)}.float()")
            inserts += [Insert(file.at(function.lineno), decorator, "before"), rewrite.insert()]
    return next(iter(frames), None), fix("Run the model's `forward` under `torch.autocast`.", *inserts)


def _sole_result(function: FunctionNode) -> ast.expr | None:
    """If that is no tensor, the first step shows it."""
    match [each.value for each in own_nodes(function) if isinstance(each, ast.Return)]:
        case [ast.Name() | ast.Call() | ast.BinOp() | ast.Subscript() as result]:
            return result
    return None


def _outermost(loop: LoopProfile, forward: Sequence[Action]) -> list[Frame]:
    """The lines of one function that hold all of the forward pass, and no backward pass or update."""
    if not (loop.flow and forward and loop.frame and loop.line.loop):
        return []
    stacks = {loop.stacks.frames(each.site.stack) for each in forward}
    after = [each for each in loop.flow.measured if each.backward or each in loop.flow.updates]
    barred = {frame for each in after for frame in loop.stacks.frames(each.operator.owner.clock.stack)}
    first, body = loop.stacks.frames(forward[0].site.stack), loop.body_frame(forward[0].site.stack)
    for depth in range(first.index(body) if body in first else len(first), min(map(len, stacks))):
        frames = sorted({each[depth] for each in stacks}, key=lambda frame: frame.line)
        if barred.isdisjoint(frames):
            return frames
        if frames[1:]:
            break
    return []


def _block(lines: Sequence[SourceLine]) -> list[SourceLine]:
    """The simple statements from the first of these to the last, if they follow each other in one block."""
    if not lines or len({(line.file, *line.path[:-1]) for line in lines}) > 1 or not lines[0].path[1:]:
        return []
    file, ends = lines[0].file, (lines[0].innermost, lines[-1].innermost)
    for _, body in ast.iter_fields(lines[0].path[-2]):
        if isinstance(body, list) and all(each in body for each in ends):
            found = [file.at(each.lineno) for each in body[body.index(ends[0]) : body.index(ends[1]) + 1]]
            return found if all(line.statement and "backward" not in line.calls for line in found) else []
    return []


def _may_reach_numpy(loop: LoopProfile, line: SourceLine) -> bool:
    """It has no bfloat16. What an evaluation gives may be converted anywhere."""
    calls = calls_in(line.scope) if loop.kind == "train" else (call for _, call in loop.source.calls())
    return any(called(call) in ("numpy", "asarray") for call in calls)
