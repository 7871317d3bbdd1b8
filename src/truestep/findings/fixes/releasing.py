"""Letting go of what a loop keeps."""

from truestep.analysis.code.keeping import Keeping, is_differentiated
from truestep.analysis.memory.growth import Growth
from truestep.analysis.profile import LoopProfile
from truestep.findings.fixes.editing import fix
from truestep.findings.fixes.rewriting import Rewrite
from truestep.findings.model import Fix
from truestep.trace.saved.memory import ITEM


def release(loop: LoopProfile, growth: Growth, keeping: Keeping | None) -> Fix:
    keeper = growth.keeper
    if keeper is None:
        return Fix(
            "Look for what holds on to it: a hook, a logger or a library's cache, or a reference cycle."
        )
    if not growth.holds_graphs:
        moved = " What must stay can wait on the host, by `.cpu()`." * growth.on_gpu
        return Fix(
            f"Keep only what is needed later, such as a number or the last few, or write it to disk.{moved}"
        )
    if is_differentiated(loop.source, keeper):
        return Fix(
            "It seems to be differentiated later. Run the backward pass in each step, so that gradients "
            "add up and graphs do not. If only its value is needed, keep that, by `.detach()`."
        )
    advice = "Keep the value without its graph, by `.detach()`, or `.item()` for a number."
    if not (keeping and keeping.value and keeping.line.statement):
        return Fix(advice)
    rewrite = Rewrite(keeping.line)
    insert = rewrite.replace(keeping.value, f"{rewrite.operand(keeping.value)}.detach()").insert()
    is_tensor = (keeper.item_type if keeper.items else keeper.type) == "Tensor"
    return fix(advice, insert, sure=is_tensor and ITEM not in keeper.path) if is_tensor else Fix(advice)
