"""Options for how a model computes."""

from collections.abc import Iterator
from dataclasses import replace

from truestep.analysis.code.models import catches_errors, first_used
from truestep.analysis.flow.actions import downstream
from truestep.analysis.profile import LoopProfile
from truestep.analysis.views.precisions import fast_types, products_by_type
from truestep.findings.fixes.optimizers import with_foreach_updates
from truestep.findings.fixes.preambles import VALIDATION, skip_validation
from truestep.findings.fixes.precision import autocast_inside
from truestep.findings.model import Explained, Finding
from truestep.findings.options.compiling import compile_options
from truestep.findings.options.cpu import cpu_options
from truestep.findings.options.doubts import doubted
from truestep.findings.options.isolating import each_apart
from truestep.findings.phrases import cost
from truestep.findings.rules.cudnn_benchmark import cudnn_benchmark
from truestep.findings.rules.settings.channels_last import channels_last
from truestep.findings.rules.settings.fused_optimizer import (
    fused_optimizer,
    stepped_optimizers,
    touched_by_updates,
    unfused_updates,
)
from truestep.findings.rules.settings.offering import MUCH, process_setting, setting, total
from truestep.findings.rules.settings.precision import mixed_precision
from truestep.trace.saved.peaks import TF32

_NOTABLE = 0.04  # of the step: a trial cannot tell a gain in less
# torch has no fused form of these. With a device, it takes their parameters together unasked.
_FOREACH_ONLY = ("Adadelta", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")
_FLATTENING = ("aten::flatten", "aten::view", "aten::reshape")
_CHECK = "aten::_is_all_true"


def model_options(loop: LoopProfile) -> Iterator[Finding]:
    if loop.step_ms <= 0 or loop.ledger.incomplete:
        return
    recorded = (
        _channels_last,
        _autocast_inside,
        _fused,
        _tuned,
        _foreach_updates,
        _validation,
        compile_options,
    )
    is_seen = loop.windows and not loop.record.unseen_device
    for found in each_apart(loop, cpu_options, *(recorded if is_seen else ())):
        yield from (each for each in (found, *doubted([found])) if each.fix.edits)


def _fused(loop: LoopProfile) -> Iterator[Finding]:
    """Also where it touches too little for a report, or that leaves it to a fault's advice."""
    return fused_optimizer(loop, _NOTABLE)


def _tuned(loop: LoopProfile) -> Iterator[Finding]:
    return (each for each in cudnn_benchmark(loop, Explained(), MUCH) if each.kind == "setting")


def _channels_last(loop: LoopProfile) -> Iterator[Finding]:
    """On the CPU, pooling whose result is flattened would lose in its backward pass what the layout gains."""
    flow = None if loop.on_device else loop.flow
    pools = [each for each in flow.differentiated if each.name == "aten::max_pool2d"] if flow else []
    after = {each: downstream([each], lambda a: not (a.backward or a.reads_weights)) for each in pools}
    flattened = [each for each in pools if any(a.name in _FLATTENING for a in after[each])]
    share = flow.ms(flattened) / loop.step_ms if flow else 0.0
    for each in channels_last(loop, pools=share >= _NOTABLE):
        # That is gained twice over, which puts it ahead of the report's plain conversion.
        yield replace(each, touches=min((each.touches or 0.0) + share, 1.0))


def _autocast_inside(loop: LoopProfile) -> Iterator[Finding]:
    """Where it cannot go around the forward pass and the loss, it can go around the models alone."""
    for each in mixed_precision(loop):
        if not each.fix.edits and "bfloat16" in fast_types(loop):
            products = products_by_type(loop)
            stacks = {portion.stack for dtype in ("float32", TF32) for portion in products[dtype]}
            frame, fix = autocast_inside(loop, sorted(stacks))
            yield replace(each, frame=frame, fix=fix)


def _foreach_updates(loop: LoopProfile) -> Iterator[Finding]:
    """On the CPU that spares only the Python between the operators."""
    if loop.on_device or not (flow := loop.flow):
        return
    records = [
        each
        for each in stepped_optimizers(flow).values()
        if each.type in _FOREACH_ONLY and each.package.startswith("torch.optim.")
        if not any(group.get("foreach") or group.get("differentiable") for group in each.groups)
    ]
    updates = {each.type: unfused_updates(flow.operations, each.type) for each in records}
    touched = [(site, ms) for site, ms in touched_by_updates(loop, updates) if site.op is None]
    if total(touched) >= _NOTABLE * loop.step_ms:
        why = f"The optimizer's loop over the parameters takes {cost(loop, total(touched))} in Python."
        frame, fix = with_foreach_updates(loop, records)
        yield setting(loop, "foreach-optimizer", touched, why, fix, frame)


def _validation(loop: LoopProfile) -> Iterator[Finding]:
    """Each check passed, or the script would have ended: unless it catches the error, and acts on it."""
    checking = {each.site.stack for each in loop.windows[0].operators if each.op.name == _CHECK}
    lines = (line for stack in checking for line in loop.source_lines(stack))
    if not checking or any(map(catches_errors, lines)):
        return
    inside = sum(ms for at, ms in loop.samples.items() if at.entry.startswith("torch.distributions."))
    share = inside / (sum(loop.samples.values()) or 1)
    if share >= _NOTABLE and not first_used(loop.source, [VALIDATION]):
        why = "Calls of `torch.distributions` take {}, and check every argument and sample."
        yield process_setting(loop, "distribution-checks", share, why, skip_validation(loop))
