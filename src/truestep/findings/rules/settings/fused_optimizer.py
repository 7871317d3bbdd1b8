"""An optimizer that passes over each parameter many times, where torch has one that passes once."""

from collections.abc import Iterator

from truestep.analysis import names
from truestep.analysis.flow.graph import DataFlow
from truestep.analysis.intervals import covering
from truestep.analysis.profile import LoopProfile
from truestep.analysis.sums import grouped
from truestep.analysis.views.operations import Operation, Operations
from truestep.findings.fixes.optimizers import fuse
from truestep.findings.model import Finding
from truestep.findings.phrases import cost
from truestep.findings.rules.settings.offering import Touched, setting, total
from truestep.text import listed
from truestep.trace.saved.window_facts import OptimizerRecord

# By whether there is a device.
_FUSABLE = {False: ("Adam", "AdamW", "SGD", "Adagrad"), True: ("Adam", "AdamW", "SGD")}
_NOTABLE = 0.07  # of the step: fusing can take away most of it, where other settings take a part
_FLOATS = ("float16", "bfloat16", "float32", "float64")


def fused_optimizer(loop: LoopProfile, least: float = _NOTABLE) -> Iterator[Finding]:
    if not (operations := loop.operations):
        return
    updates = {kind: own for kind in _FUSABLE[loop.on_device] if (own := unfused_updates(operations, kind))}
    records = {}
    if flow := loop.flow:
        records = {
            at: each
            for at, each in stepped_optimizers(flow).items()
            if each.type in updates and _may_fuse(each)
        }
        updates = {each.type: updates[each.type] for each in records.values()}
    touched = touched_by_updates(loop, updates)
    if total(touched) < least * loop.step_ms:
        return
    why = (
        f"The update by {listed(f'`{kind}`' for kind in updates)} takes {cost(loop, total(touched))}, in "
        "several passes over each parameter. Fused, it makes one."
    )
    sparse = any("sparse" in op.name for own in updates.values() for each in own for op in each.ops())
    odd = sparse or bool(flow and any(_has_odd_parameters(flow, number) for number in records))
    frame, fix = fuse(loop, next(iter(updates)), list(records.values()), odd)
    yield setting(loop, "fused-optimizer", touched, why, fix, frame)


def unfused_updates(operations: Operations, kind: str) -> list[Operation]:
    """The updates of one class of optimizer. A closure runs forward and backward inside the same label."""
    label = f"{names.OPTIMIZER_STEP}{kind}.step"
    steps = covering((op.start, op.end) for op in operations.window.timeline.ops if op.name == label)
    inside = ((span.start, each) for each in operations.all if (span := steps.at(each.operator.op.start)))
    found = []
    for own in grouped(inside).values():
        found += own[max((at + 1 for at, each in enumerate(own) if each.backward), default=0) :]
    ran = {each.name for each in found}
    if any(name.startswith("aten::_fused_") or names.is_compiled(name) for name in ran):
        return []
    # With no momentum, SGD is one addition already.
    return found if any("mul" in name for name in ran) else []


def stepped_optimizers(flow: DataFlow) -> dict[int, OptimizerRecord]:
    """With others of their kind, which may step less often. An SGD must be seen to update all it holds."""
    weights = (content.weight for action in flow.updates for content in action.gives)
    holding = {number for weight in weights if weight for number in weight.optimizers}
    kinds = {flow.facts.optimizers[number].type for number in holding} - {"SGD"}
    return {at: each for at, each in enumerate(flow.facts.optimizers) if at in holding or each.type in kinds}


def _may_fuse(optimizer: OptimizerRecord) -> bool:
    taken = any(group.get("fused") or group.get("differentiable") for group in optimizer.groups)
    return optimizer.package.startswith("torch.optim.") and not taken


def _has_odd_parameters(flow: DataFlow, number: int) -> bool:
    """Any that are complex. For SGD also any that were not updated: it starts their momenta all at once."""
    held = [each for each in flow.facts.weights if number in each.optimizers and each.requires_grad]
    updated = {id(content.weight) for action in flow.updates for content in action.gives}
    late = flow.facts.optimizers[number].type == "SGD" and not updated.issuperset(map(id, held))
    return late or any(each.dtype not in _FLOATS for each in held)


def touched_by_updates(loop: LoopProfile, updates: dict[str, list[Operation]]) -> Touched:
    """Their operators, and the Python between those."""
    sites = {each.site for own in updates.values() for each in own}
    stacks = {site.stack for site in sites if site.stack >= 0}
    return [
        (charge.site, ms)
        for charge, ms in loop.ledger.charges.items()
        if not charge.backward and charge.share in ("compute", "host")
        if charge.site in sites or (charge.site.op is None and charge.site.stack in stacks)
    ]
