"""Letting go of what a loop keeps."""

from truestep.analysis.code.bounds import Bounds
from truestep.analysis.code.keeping import Keeping, is_shared, keeps_hooks
from truestep.analysis.memory.growth import Growth
from truestep.analysis.profile import LoopProfile
from truestep.findings.fixes.editing import fix
from truestep.findings.fixes.rewriting import Rewrite
from truestep.findings.model import Fix
from truestep.trace.saved.memory import GRADIENT, ITEM


def release(loop: LoopProfile, growth: Growth, keeping: Keeping | None, bounds: Bounds | None) -> Fix:
    keeper = growth.keeper
    if keeper is None:
        return Fix(
            "Look for what holds on to it: a hook, a logger or a library's cache, or a reference cycle."
        )
    if keeps_hooks(keeper):
        return Fix(
            "Register the hook once, before the loop, or call `remove()` on its handle after each use."
        )
    if keeper.path[-1] == GRADIENT:
        return Fix(
            "A gradient that has a graph keeps all that made it. Take it by `torch.autograd.grad`, or set "
            "`.grad` to `None` after each step."
        )
    if not growth.holds_graphs:
        moved = " What must stay can wait on the host, by `.cpu()`." * growth.on_gpu
        return Fix(
            f"Keep only what is needed later, such as a number or the last few, or write it to disk.{moved}"
        )
    if bounds and bounds.is_differentiated:
        if keeping and not keeping.value:
            return Fix(
                "It carries its graph from each step into the next. Unless gradients must go back through "
                "all earlier steps, `.detach()` it before it is used again."
            )
        return Fix(
            "It seems to be differentiated later. Run the backward pass in each step, so that gradients "
            "add up and graphs do not. If only its value is needed, keep that, by `.detach()`."
        )
    advice = "Keep the value without its graph, by `.detach()`, or `.item()` for a number."
    if not (keeping and keeping.value and keeping.line.statement):
        return Fix(advice)
    if (keeper.item_type if keeper.items else keeper.type) != "Tensor":
        return Fix(advice)
    rewrite = Rewrite(keeping.line)
    insert = rewrite.replace(keeping.value, f"{rewrite.operand(keeping.value)}.detach()").insert()
    is_one_place = ITEM not in keeper.path or keeping.name.endswith("]")
    return fix(advice, insert, sure=is_one_place and not is_shared(loop.source, keeping))
