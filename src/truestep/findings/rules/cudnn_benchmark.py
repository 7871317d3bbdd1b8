"""cuDNN's search for the fastest convolution: repeated for ever new shapes, or never made for fixed ones."""

from collections import Counter
from collections.abc import Iterator

from truestep.analysis.ledger import Charge, Site
from truestep.analysis.profile import LoopProfile
from truestep.analysis.replay.replay import Change
from truestep.analysis.sums import summed
from truestep.analysis.views.convolutions import CONVOLUTIONS, convolution_of
from truestep.analysis.views.operations import Operation, Operations, work_by_site
from truestep.findings import places
from truestep.findings.fixes.settings import CUDNN_BENCHMARK, set_cudnn_benchmark
from truestep.findings.model import Explained, Finding
from truestep.findings.phrases import cost, site_phrase

_CUDNN = ("aten::cudnn_convolution", "aten::cudnn_convolution_transpose")
# Where the setting stands among the inputs of `aten::_convolution`. The demand for determinism follows it.
_BENCHMARK = 9
_DOMINANT = 0.5  # of the step: a search seldom finds much, so convolutions must be most of it


def cudnn_benchmark(loop: LoopProfile, _: Explained, least: float = _DOMINANT) -> Iterator[Finding]:
    if not (operations := loop.operations) or not loop.on_device or loop.ledger.incomplete:
        return
    convolutions = [
        each for each in operations.named(CONVOLUTIONS) if any(op.name in _CUDNN for op in each.ops())
    ]
    if not convolutions:
        return
    flags = found.values[_BENCHMARK:] if (found := convolutions[0].find(("aten::_convolution",))) else ()
    settings = loop.record.settings
    setting = (
        flags[0] if flags and isinstance(flags[0], bool) else settings.cudnn_benchmark if settings else None
    )
    shapes = _shapes_by_step([operations, *map(Operations, loop.windows[1:])])
    if setting and len(set(shapes)) > 1:
        yield from _searching(loop, operations, convolutions, shapes)
    elif setting is False and flags[1:2] != (True,) and len(shapes) > 1 and len(set(shapes)) == 1:
        yield from _untuned(loop, convolutions, least)


def _shapes_by_step(windows: list[Operations]) -> list[frozenset[tuple[int, ...]]]:
    found = []
    for operations in windows:
        convolutions = operations.named(CONVOLUTIONS)
        for step in operations.window.measured:
            inside = (each for each in convolutions if step.start <= each.operator.op.start < step.end)
            found.append(frozenset(shape for each in inside for shape in each.inputs.shapes[:1]))
    return [shapes for shapes in found if shapes]


def _searching(
    loop: LoopProfile,
    operations: Operations,
    convolutions: list[Operation],
    shapes: list[frozenset[tuple[int, ...]]],
) -> Iterator[Finding]:
    """A search times each candidate, so it shows as waits for the device inside the convolution."""
    window, sites = operations.window, {each.site for each in convolutions}
    waits = [wait for wait in window.waits if wait.kind in ("sync", "free") and wait.call.operator]
    waits = [wait for wait in waits if wait.call.owner.site in sites]
    last_wait = {wait.call.operator.index: wait.end for wait in waits if wait.call.operator}
    searches = [each for each in operations.all if each.operator.index in last_wait]
    searched = {
        step.start
        for step in window.measured
        for each in searches
        if step.start <= each.operator.op.start < step.end
    }
    # One search may be for a shape that comes back, such as that of an epoch's last batch.
    if len(searched) < min(2, operations.steps):
        return
    # What follows the last of them is the convolution itself.
    work, host = {}, Counter[tuple[Site, bool]]()
    for each in searches:
        found = last_wait[each.operator.index]
        work[each] = float(
            sum(task.end - task.start for task in each.tasks if task.launch and task.launch.start >= found)
        )
        host[each.key] += found - each.operator.op.start
    whole = summed((each.key, each.host_time) for each in operations.all)
    for wait in waits:
        if wait.start in window.extent:
            key = wait.call.owner.site, wait.call.owner.backward
            host[key] -= wait.waited
            whole[key] -= wait.waited
    on_device = operations.factors(work)

    def factor(charge: Charge) -> float:
        key = charge.site, charge.backward
        if charge.basis == "host":
            return 1 - min(max(host[key], 0) / max(whole[key], 1), 1.0)
        return on_device.get(key, 1.0)

    spent = loop.ledger.saved(factor)
    frame, fix = set_cudnn_benchmark(loop, "Turn it off.", on=False)
    frame = frame or loop.stacks.frame(searches[0].site.stack)
    why = (
        f"`{CUDNN_BENCHMARK}` is on, and {len(shapes)} recorded steps had {len(set(shapes))} different "
        "shapes. For each new one cuDNN tries its algorithms again, in "
        f"{site_phrase(loop, searches[0].site, frame)}: {cost(loop, spent)}."
    )
    skipped = {id(wait) for wait in waits}
    change = Change(factor, skips=lambda wait: id(wait) in skipped)
    yield Finding("cudnn-benchmark", frame, why, fix, change, place=places.running(loop, searches))


def _untuned(loop: LoopProfile, convolutions: list[Operation], least: float) -> Iterator[Finding]:
    usual = (
        each for each in convolutions if not ((found := convolution_of(each)) and found.has_large_kernel)
    )
    costs = work_by_site(loop.ledger, (each.site for each in usual))
    if sum(costs.values()) >= least * loop.step_ms > 0:
        why = (
            f"Convolutions take {cost(loop, sum(costs.values()))}, their shapes repeat, and "
            f"`{CUDNN_BENCHMARK}` is off, so cuDNN picks its algorithms without timing them. Only a run "
            "shows whether others are faster."
        )
        advice = "Turn it on before the loop, and check with `truestep compare`."
        frame, fix = set_cudnn_benchmark(loop, advice, on=True)
        frame = frame or loop.stacks.frame(next(iter(costs)).stack)
        place, touches = places.running(loop, convolutions), sum(costs.values()) / loop.step_ms
        yield Finding("cudnn-benchmark", frame, why, fix, kind="setting", place=place, touches=touches)
