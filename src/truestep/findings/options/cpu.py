"""Options for what makes a CPU slow in particular: its libraries' kernels, the allocator, and threads."""

from collections.abc import Iterator
from functools import partial
from math import prod

from truestep.analysis.code.models import first_used
from truestep.analysis.profile import LoopProfile
from truestep.analysis.views.operations import Operations
from truestep.findings.fixes import preambles
from truestep.findings.fixes.kernels import flush_subnormals
from truestep.findings.model import Finding
from truestep.findings.options.isolating import each_apart
from truestep.findings.rules.settings.offering import process_setting
from truestep.trace.kineto.inputs import NO_INPUTS, inputs_of
from truestep.trace.timeline import Op

_NOTABLE = 0.04  # of the step: a trial cannot tell a gain in less
_PRODUCTS_NOTABLE = 0.1  # of the step: the other library takes away half at best
_NEAR_PEAK = 0.7  # of the rate that the CPU was seen to reach: no other library would do much better
_MASK_NS, _ELEMENT_NS = 25_000, 2  # what the quicker generator takes for a mask, and for each element
_MOST_FAULT_NS = 10_000  # for one page, even in a virtual machine: more time in the kernel has another cause
_PAGES_TO_RECORD = 0.5  # for each operator: the profiler itself touches about so many
# With no window, a step that takes so many milliseconds fills much memory, and the share is a guess.
_LONG_STEP_MS, _UNSEEN = 100, 0.15
_SHARED_NS = 200_000  # an operator that takes longer gains from a second thread
_MOST_SHARED = 0.1  # of the step: with more in such operators, one thread would lose
_FACTORS = {"aten::mm": slice(0, 2), "aten::bmm": slice(0, 2), "aten::addmm": slice(1, 3)}


def cpu_options(loop: LoopProfile) -> Iterator[Finding]:
    if loop.on_device or loop.record.on_device or loop.record.unseen_device:
        return
    yield from each_apart(loop, _page_faults)
    if operations := loop.flow.operations if loop.flow else loop.operations:
        options = (_products, _masks, _subnormals, _threads)
        yield from each_apart(loop, *(partial(each, operations=operations) for each in options))


def _share(loop: LoopProfile, operations: Operations, ops: list[Op]) -> float:
    """Of the step. Recording slows Python more than operators, so their part of the window may be too low."""
    time = sum(op.end - op.start for op in ops)
    recorded = sum(step.end - step.start for step in operations.window.measured)
    return time / max(min(recorded, loop.step_ms * 1e6 * operations.steps), 1)


def _dense_ops(loop: LoopProfile, operations: Operations) -> Iterator[Op]:
    """Nested ones too. A sparse product has the name of a dense one, and kernels of its own."""
    sparse = {each.op for each in loop.flow.facts.actions if each.sparse} if loop.flow else set()
    for each in operations.all:
        if sparse.isdisjoint(op.id for op in each.ops()):
            yield from each.ops()


def _large_product(op: Op, any_size: bool) -> int:
    """Its multiply-adds, or 0 unless oneDNN would be given it."""
    if op.name not in _FACTORS or not (inputs := inputs_of(op)):
        return 0
    match inputs.shapes[_FACTORS[op.name]], inputs.dtypes[0]:
        case ((*batch, m, k), (*_, n)), "float":
            is_large = min(m, k, n) >= preambles.LEAST_SIDE and m * k * n >= preambles.LEAST_PRODUCT
            return prod(batch) * m * k * n * (is_large or any_size)
    return 0


def _products(loop: LoopProfile, operations: Operations) -> Iterator[Finding]:
    """Where shapes vary, as they do in decoding, a window may have met only the small ones."""
    work = partial(_large_product, any_size=loop.record.intake.varies)
    ops = list(filter(work, _dense_ops(loop, operations)))
    share = _share(loop, operations, ops)
    if share < _PRODUCTS_NOTABLE or first_used(loop.source, [preambles.ONEDNN_PRODUCT]):
        return
    rate = 2e9 * sum(map(work, ops)) / sum(op.end - op.start for op in ops)
    peak = loop.peak.flops_per_s.get("float32") if loop.peak else None
    if not peak or rate < _NEAR_PEAK * peak:
        why = "Matrix products take {}, in a library that is not the fastest on every CPU."
        yield process_setting(loop, "onednn-products", share, why, preambles.multiply_with_onednn(loop))


def _masks(loop: LoopProfile, operations: Operations) -> Iterator[Finding]:
    every = (
        (op, inputs_of(op) or NO_INPUTS) for op in _dense_ops(loop, operations) if "bernoulli_" in op.name
    )
    drawn = [(op, prod(inputs.shapes[0])) for op, inputs in every if inputs.dtypes[1:2] == ("Scalar",)]
    share = _share(loop, operations, [op for op, _ in drawn])
    is_slow = sum(op.end - op.start - _MASK_NS - _ELEMENT_NS * elements for op, elements in drawn) > 0
    if share >= _NOTABLE and is_slow and not any(loop.source.mentions(preambles.MASK_KERNEL)):
        why = "Drawing random masks takes {}, which is longer than another generator would."
        yield process_setting(loop, "dropout-masks", share, why, preambles.draw_quick_masks(loop))


def _page_faults(loop: LoopProfile) -> Iterator[Finding]:
    windows = [each for each in loop.record.windows if each.steps]
    faults = sum(each.page_faults for each in windows)
    own = max(faults - _PAGES_TO_RECORD * sum(len(each.timeline.ops) for each in loop.windows), 0)
    in_kernel = own * min(sum(each.system_time for each in windows) / (faults or 1), _MOST_FAULT_NS)
    recorded = sum(each.steps[-1].end - each.steps[0].start for each in windows)
    share = in_kernel / recorded if recorded else _UNSEEN * (loop.step_ms >= _LONG_STEP_MS)
    if share >= _NOTABLE and not first_used(loop.source, [preambles.ALLOCATOR]):
        why = "Memory that a step frees goes back to the system, and touching it anew may take {}."
        yield process_setting(loop, "page-faults", share, why, preambles.keep_freed_memory(loop))


def _subnormals(loop: LoopProfile, operations: Operations) -> Iterator[Finding]:
    if (flow := loop.flow) and not first_used(loop.source, ["set_flush_denormal"]):
        blocks = {each.block for each in flow.facts.values.tiny}
        reading = [each.op for each in flow.measured if any(c.block in blocks for c in each.reads)]
        if (share := _share(loop, operations, reading)) >= _NOTABLE:
            why = "This CPU is slow on subnormal numbers, and operators that are given some take {}."
            yield process_setting(loop, "subnormals", share, why, flush_subnormals(loop))


def _threads(loop: LoopProfile, operations: Operations) -> Iterator[Finding]:
    settings = loop.record.settings
    if not settings or settings.threads < 2 or first_used(loop.source, ["set_num_threads"]):
        return
    long = [each.operator.op for each in operations.all if each.time > _SHARED_NS]
    if _share(loop, operations, long) < _MOST_SHARED and (share := loop.share["compute"]) >= _NOTABLE:
        why = "Small operators take {}, and waking other threads for one can cost more than it saves."
        yield process_setting(loop, "one-thread", share, why, preambles.use_one_thread(loop))
