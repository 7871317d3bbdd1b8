"""The profile of one loop of a saved run."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from statistics import median

from truestep.analysis.ledger import Ledger, Share
from truestep.analysis.names import OPTIMIZER_STEP
from truestep.analysis.profile import LoopProfile
from truestep.analysis.sums import split_by, summed
from truestep.analysis.views.series import Series
from truestep.analysis.whole_run.fetches import FetchPart, charge_workers, split
from truestep.analysis.whole_run.lines import Traced, by_line, reconcile
from truestep.analysis.whole_run.scaling import (
    HostTimes,
    scale_on_cpu,
    scale_on_device,
    scaled,
    without_windows,
)
from truestep.analysis.whole_run.stack_table import StackTable
from truestep.analysis.whole_run.timing import Timing, mean_ms, timing_of
from truestep.analysis.whole_run.windows import Merged, join, merge, weights_of
from truestep.analysis.window.analyse import Window, analyse
from truestep.analysis.window.recompute import link_recomputation
from truestep.analysis.window.unseen_device import CUDA, as_the_host_saw_it, saw_cuda, without_device_records
from truestep.errors import InputError
from truestep.source import Source
from truestep.text import duration
from truestep.trace.kineto.reader import read_trace
from truestep.trace.saved.facts import Settings
from truestep.trace.saved.folder import SavedRun
from truestep.trace.saved.recording import LoopRecord, Place, WindowRecord, WorkerRecord
from truestep.trace.saved.window_facts import WindowFacts
from truestep.trace.timeline import LineSpan, Timeline, WorkerSpan

_FEW_STEPS = 3  # with fewer, one odd step decides the mean
# Steps before and after the first window are compared given this many of each, and may differ by this much.
_ENOUGH_TO_COMPARE, _NOISE = 5, 1.07
_UNTYPICAL = 1.4  # times the mean step, either way: steps of one size stay within that on a busy machine
_BOOKING_MS = 0.5  # at most: steps near a window are booked alone, where the others may only be counted
_SOON_AFTER = 200  # steps: later ones may have slowed for reasons of their own
_MATHS = ("torch.nn.", "torch.optim.", "torch._tensor.backward", "torch.autograd.")


def profile_loop(run: SavedRun, record: LoopRecord, source: Source) -> LoopProfile | None:
    """None if the loop has no finished step."""
    timing, warnings = timing_of(record), list[str]()
    if not timing.steps:
        return None
    loaders = {loader.id for loader in record.loaders}
    workers = [worker for worker in run.workers if worker.loader_id in loaders]
    table = StackTable(run.recording.stacks, source)
    module_spans, unseen_device = _read_windows(run, record, timing, workers, table, warnings)
    weights = weights_of(
        [window.first_step or 0 for window in module_spans], timing.warmup_steps, timing.steps
    )
    windows = list(zip(module_spans, weights, strict=False))
    merged = merge(windows) if windows else None
    if not timing.timed:
        timing = _estimated(record, timing, merged)

    samples = by_line(timing.samples, run.recording.places)
    traced = merged.traced if merged else Traced()
    clock = _reconcile_by_module(traced, samples, timing, table)
    host = HostTimes(
        clock, _shares(samples, on_device=record.on_device), scaled(_in_fetches(samples), timing.fetch_ms)
    )
    if merged is None:
        ledger = without_windows(host, timing)
    else:
        ledger = (scale_on_device if merged.on_device else scale_on_cpu)(merged, host, timing)
    if unseen_device:
        without_device_records(ledger, unseen_device)
    ledger.warnings += warnings + _doubts(record, timing, merged)
    beside = _step_beside(windows, timing) if record.intake.reshaped else None
    booking = _BOOKING_MS * any(row.count > 1 for row in record.rows)
    typical = beside is None or timing.step_ms / _UNTYPICAL < beside < timing.step_ms * _UNTYPICAL + booking
    if not typical and beside:
        ledger.warnings.append(
            f"Its inputs change in size, and steps near the detailed windows took {duration(beside)}, "
            f"against a mean of {duration(timing.step_ms)}. So FLOPs are not given, and modules and "
            "operators are split as in those steps."
        )

    count = max((loader.workers for loader in record.loaders), default=0)
    fetching = summed((charge.at, ms) for charge, ms in ledger.charges.items() if charge.share == "input")
    if merged and merged.on_device:
        fetching = _all_fetches(ledger, samples, clock, timing)
    times = split(fetching, samples, waiting=count > 0)
    if workers and times:
        parts = charge_workers(
            ledger, times, workers, table, 1 / max(count, 1) + record.epochs / timing.steps
        )
    else:
        parts = [FetchPart(place, ms, ms) for place, ms in times.items()]
    timed = timing.timed and timing.step_ms
    return LoopProfile(
        ledger=ledger,
        stacks=table,
        source=source,
        windows=[window for window, _ in sorted(windows, key=lambda pair: -pair[1])],
        series=Series.of_record(record),
        kind=record.kind,
        fetch_ms=timing.fetch_ms if record.loaders and timing.timed else None,
        whole_run=True,
        record=record,
        timing=timing,
        places=run.recording.places,
        library_functions=run.recording.functions,
        samples=samples,
        fetch_parts=parts,
        module_spans=module_spans,
        visits=traced.visits,
        host_scale=host.scale,
        window_slowdown=merged.ledger.step_ms / timing.step_ms if merged and timed else None,
        typical_windows=typical,
        was_stopped=not (outcome := run.recording.outcome) or outcome.ending != "finished",
        cores=_cores(run.recording.cores, record.settings or Settings()),
        worker_memory=[worker.memory for worker in workers if worker.memory],
        weight=sum(row.step for row in record.rows) / (run.loop_time or 1),
    )


def _step_beside(windows: list[tuple[Window, float]], timing: Timing) -> float | None:
    """What the plain steps around the windows took."""
    if not (windows and timing.rows and timing.step_ms):
        return None
    return sum(timing.around(window.first_step or 0) * weight for window, weight in windows)


def _cores(cores: int, settings: Settings) -> int:
    return max(min(cores, math.ceil(settings.cpu_quota or cores)) // max(settings.local_ranks, 1), 1)


def _reconcile_by_module(
    traced: Traced, samples: dict[Place, float], timing: Timing, table: StackTable
) -> dict[int, float]:
    """Only windows know the module. So a model's time is found as a whole, and split as they split it."""
    members = split_by({stack: traced.estimate(stack) for stack in traced.time}, table.without_module)
    whole = Traced()
    for name in ("time", "overhead", "doubt", "visits"):
        for stack, value in getattr(traced, name).items():
            getattr(whole, name)[table.without_module(stack)] += value
    for stack, onward in traced.flow.items():
        for following, ms in onward.items():
            source, target = table.without_module(stack), table.without_module(following)
            if source != target:
                whole.flow[source][target] += ms
    clock: dict[int, float] = {}
    for stack, ms in reconcile(whole, samples, timing.ticks, timing.host_ms, table).items():
        clock |= scaled(members[stack], ms) or {stack: ms}
    return clock


def _read_windows(
    run: SavedRun,
    record: LoopRecord,
    timing: Timing,
    workers: list[WorkerRecord],
    table: StackTable,
    warnings: list[str],
) -> tuple[dict[Window, list[LineSpan]], str | None]:
    """Each window with its lines by module, and the kind of any device that none of them could see."""
    spans = [WorkerSpan(span.start, span.end, worker.worker) for worker in workers for span in worker.spans]
    warm = [window for window in record.windows if window.first_step >= timing.warmup_steps]

    @contextmanager
    def or_left_out(window: WindowRecord) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            warnings.append(f"The detailed window at step {window.first_step + 1} was left out: {error}.")

    timelines = []
    for window in warm or record.windows[-1:]:
        with or_left_out(window):
            path = run.window_path(window.file)
            if path is None:
                raise InputError("its trace is missing")
            timelines.append((window, join(read_trace(path), window, table.all, spans)))

    unseen_device, found = record.unseen_device, {}
    if record.on_device and timelines and not any(saw_cuda(timeline) for _, timeline in timelines):
        unseen_device = CUDA
    for window, timeline in timelines:
        with or_left_out(window):
            if unseen_device:
                as_the_host_saw_it(timeline)
            elif record.on_device and not saw_cuda(timeline):
                raise InputError("it has no record of the GPU")
            _end_last_update(timeline)
            link_recomputation(timeline.ops)
            by_module, timeline.lines = timeline.lines, table.by_line(timeline.lines)
            facts = _facts(run, window, warnings)
            found[replace(analyse(timeline), first_step=window.first_step, facts=facts)] = by_module
    return found, unseen_device


def _end_last_update(timeline: Timeline) -> None:
    """A window may close inside an optimizer's step, which torch 2.4 then gives no length."""
    last = timeline.steps[-1]
    for op in timeline.ops:
        if last.start < op.start == op.end < last.end and op.name.startswith(OPTIMIZER_STEP):
            op.end = last.end


def _facts(run: SavedRun, window: WindowRecord, warnings: list[str]) -> WindowFacts | None:
    try:
        return run.facts_of(window.file)
    except InputError as error:
        warnings.append(f"The tensors of the window at step {window.first_step + 1} were left out: {error}.")
        return None


def _estimated(record: LoopRecord, timing: Timing, merged: Merged | None) -> Timing:
    """For a loop so short that every step after the first was traced or cut off."""
    if merged is None:
        row = max(record.rows[timing.warmup_steps :], key=lambda row: (not row.compiling, mean_ms(row)))
        samples = {place: time / 1e6 / row.measured for place, time in row.samples.items()}
        step_ms, host_ms = (
            max(time - row.compiling, 0) / 1e6 / row.measured for time in (row.step, row.host)
        )
        return replace(timing, step_ms=step_ms, host_ms=host_ms, samples=samples, ticks=row.ticks)
    host_ms = sum(map(merged.traced.estimate, merged.traced.time))
    return replace(timing, step_ms=merged.ledger.step_ms if merged.on_device else host_ms, host_ms=host_ms)


def _shares(samples: dict[Place, float], on_device: bool) -> dict[int, Share]:
    shares: dict[int, Share] = {}
    for place in sorted(samples, key=samples.__getitem__):
        maths = place.entry.startswith(_MATHS) and not on_device
        shares[place.stack] = "input" if place.part else "compute" if maths else "host"
    return shares


def _in_fetches(samples: dict[Place, float]) -> dict[int, float]:
    return summed((place.stack, ms) for place, ms in samples.items() if place.part)


def _all_fetches(
    ledger: Ledger, samples: dict[Place, float], clock: dict[int, float], timing: Timing
) -> dict[int, float]:
    """The host's time in fetches by stack, whether or not the device was idle meanwhile."""
    times = _in_fetches(samples)
    # A stack inside the dataset does nothing but fetch, and its clock is the better figure.
    inside = {charge.site.stack for charge in ledger.charges if charge.share == "input"}
    outside = {place.stack for place in samples if not place.part}
    times |= {stack: clock.get(stack, 0.0) for stack in (inside | set(times)) - outside}
    return scaled(times, timing.fetch_ms)


def _doubts(record: LoopRecord, timing: Timing, merged: Merged | None) -> list[str]:
    doubts = []
    if merged is None and record.too_large:
        doubts.append(
            "Its steps run tens of thousands of operators each, more than the profiler can record without "
            "taking much memory."
        )
    if merged is None:
        doubts.append(
            "No detailed window was recorded, so its lines come from samples alone. They may be a line late, "
            "and cannot tell computing from waiting."
        )
    if not timing.warmup_steps:
        doubts.append("It ran one step only, so its time includes warm-up.")
    elif not timing.timed:
        doubts.append("It was too short for a step to be timed undisturbed, so its step time is an estimate.")
    elif timing.timed < _FEW_STEPS:
        doubts.append(f"Its step time rests on {timing.timed} undisturbed step{'s' * (timing.timed > 1)}.")
    if record.unfinished:
        doubts.append(
            f"The device had not finished its last {len(record.unfinished):,} steps; they are left out."
        )
    if any(window.coarse for window in record.windows):
        doubts.append(
            "Some lines were sampled rather than traced, so an operator may be charged a line late."
        )
    if record.on_device and record.windows:
        first = record.windows[0].first_step
        before = [mean_ms(row) for step, row in timing.rows if step < first]
        after = [mean_ms(row) for step, row in timing.rows if step > first][:_SOON_AFTER]
        if min(len(before), len(after)) >= _ENOUGH_TO_COMPARE and median(after) > _NOISE * median(before):
            doubts.append(
                f"Its steps took {median(before):.3g} ms before the first detailed window and "
                f"{median(after):.3g} ms after it. CUDA's profiling library stays attached, and may be why."
            )
    return doubts
