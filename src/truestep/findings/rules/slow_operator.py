"""Operators on the CPU that run far below its rate, for a reason that the recording shows."""

from collections.abc import Iterator
from dataclasses import replace

from truestep.analysis.code.number_types import asks_for, switches_off_onednn
from truestep.analysis.flow.actions import Action
from truestep.analysis.flow.graph import DataFlow
from truestep.analysis.flow.packed import packed_layers
from truestep.analysis.flow.slow_paths import PLAIN_KERNEL, TINY, VECTORS, SlowPaths, indexed_rows
from truestep.analysis.profile import LoopProfile
from truestep.analysis.stacks import short_module
from truestep.analysis.sums import largest, summed
from truestep.findings import places
from truestep.findings.fixes import kernels
from truestep.findings.model import Explained, Finding, Fix
from truestep.findings.phrases import cost

_LEAST_GAIN = 0.1  # the expected times are rough
_LEAST_FROM_INDEXING = 0.25  # it is the usual way to write a lookup, and matters only where it dominates


def slow_operator(loop: LoopProfile, explained: Explained) -> Iterator[Finding]:
    if (flow := loop.flow) and not (loop.on_device or loop.record.unseen_device):
        found = (*_findings(loop, flow), *_packed(loop, flow), *_indexing(loop, flow))
        yield from (each for each in found if each.frame not in explained)


def _findings(loop: LoopProfile, flow: DataFlow) -> Iterator[Finding]:
    paths = SlowPaths(flow, loop.peak)
    for reason, left in paths.by_reason().items():
        if reason == TINY:
            role = largest(summed((tiny.role, each.time) for each in left if (tiny := paths.tiny_in(each))))
            why = f"this CPU is slow on subnormal numbers, and there are some in its {role}"
            yield _finding(loop, flow, left, why, kernels.flush_subnormals(loop))
        elif reason == VECTORS:
            why = "it multiplies one matrix by each vector of a batch in turn"
            frame = places.busiest(loop, ((each.site.stack, each.time) for each in left))
            yield _finding(loop, flow, left, why, kernels.one_product(loop.source.at(frame)))
        elif reason != PLAIN_KERNEL:
            why = f"this CPU has no quick way to multiply in {reason}"
            found = _finding(loop, flow, left, why, kernels.to_float32(reason))
            yield replace(found, frame=asks_for(loop.source, reason) or found.frame, changes_results=True)
        elif frame := switches_off_onednn(loop.source):
            why = "with oneDNN switched off, it runs torch's plain kernel"
            yield replace(_finding(loop, flow, left, why, kernels.tuned_kernels()), frame=frame)


def _packed(loop: LoopProfile, flow: DataFlow) -> Iterator[Finding]:
    if layers := list(packed_layers(flow)):
        left = {action: part for each in layers for action, part in each.left.items()}
        fix = kernels.unpacked(any(each.is_two_way for each in layers))
        why = (
            f"This recurrent layer takes {cost(loop, flow.ms(left))} on a packed sequence, for which the CPU "
            "has a far slower path than for a padded batch."
        )
        yield replace(_finding(loop, flow, left, "", fix), why=why, changes_results=True)


def _indexing(loop: LoopProfile, flow: DataFlow) -> Iterator[Finding]:
    if left := dict(indexed_rows(flow)):
        why = "indexing by a tensor moves each element on its own"
        yield replace(_finding(loop, flow, left, why, kernels.whole_rows()), least=_LEAST_FROM_INDEXING)


def _finding(loop: LoopProfile, flow: DataFlow, left: dict[Action, float], reason: str, fix: Fix) -> Finding:
    module = loop.stacks.module_with_most(summed((each.stack, each.time) for each in left))
    name = largest(summed((each.site.op or each.name, each.time) for each in left)).removeprefix("aten::")
    times = sum(each.time for each in left) / max(sum(each.time * part for each, part in left.items()), 1)
    inside = f" in `{short_module(module)}`" if module else ""
    why = (
        f"The {name}{inside} takes {cost(loop, flow.ms(left))}, about {times:.0f} times what its arithmetic "
        f"needs: {reason}."
    )
    frame = places.busiest(loop, ((each.site.stack, each.time) for each in left))
    covers = loop.stacks.lines(each.site.stack for each in left)
    return Finding("slow-operator", frame, why, fix, flow.change(left), covers=covers, least=_LEAST_GAIN)
