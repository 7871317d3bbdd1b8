"""Getting an operator off a slow path of the CPU's."""

import ast

from truestep.analysis.profile import LoopProfile
from truestep.findings.fixes.editing import at_top, fix, or_trial, sketch
from truestep.findings.fixes.inlining import Inlining, TensorCall
from truestep.findings.model import Fix
from truestep.source import SourceLine, walk


def flush_subnormals(loop: LoopProfile) -> Fix:
    """Threads that are running already keep their own setting."""
    flush = at_top(loop.line, "torch.set_flush_denormal(True)", "before the first operator")
    return fix("Have the processor treat such numbers as zero.", flush)


def to_float32(dtype: str) -> Fix:
    if "float" in dtype:
        advice = f"On this CPU, compute in float32: {dtype} only saves memory here."
        return sketch(advice, "model, inputs = model.float(), inputs.float()  # and use no autocast")
    advice = "Multiply in float32, which is exact while every sum is below 16 million."
    return sketch(advice, "result = (a.float() @ b.float()).to(a.dtype)")


def tuned_kernels() -> Fix:
    return Fix("Leave oneDNN on: take out this line.")


def unpacked(is_two_way: bool) -> Fix:
    advice = "On the CPU, give the layer the padded batch, and mask its outputs beyond each row's length. "
    if is_two_way:
        advice += (
            "The reverse direction would read the padding: give it a layer of its own, on reversed rows."
        )
    else:
        advice += "The final states would be those after the padding, so take each row's last output."
    return sketch(
        advice,
        "outputs, _ = layer(padded)  # with batch_first=True",
        "last = outputs[torch.arange(len(lengths)), lengths - 1]",
    )


def whole_rows() -> Fix:
    return sketch(
        "Pick the rows with `index_select`, which takes no negative indices.",
        "rows = table.index_select(0, indices.flatten()).unflatten(0, indices.shape)  # for `table[indices]`",
    )


def one_product(line: SourceLine) -> Fix:
    advice = "Multiply by the matrix itself, with the vectors as the rows of another."
    shown = sketch(advice, "result = vectors @ matrix.T  # for `(matrix @ vectors[..., None])[..., 0]`")
    return or_trial(shown, _as_einsum(line))


def _as_einsum(line: SourceLine) -> Fix | None:
    """It broadcasts as `@` does, but takes what one factor lacks for more rows of the other."""
    rewrite, found = Inlining(line), []
    for node in walk(line.statement):
        match rewrite.call(node) if isinstance(node, ast.Call) else node:
            case ast.BinOp(left, ast.MatMult(), right) | TensorCall("matmul", left, [right]):
                found.append(
                    (node, f'torch.einsum("...ij,...jk->...ik", {rewrite.text(left)}, {rewrite.text(right)})')
                )
    return fix("", rewrite.replace(*found[0]).insert()) if len(found) == 1 else None
