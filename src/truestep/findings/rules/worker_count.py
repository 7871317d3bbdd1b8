"""A loader with too few workers, or with workers that cost more than they save."""

import math
from collections.abc import Iterator
from dataclasses import replace

from truestep.analysis.code.datasets import may_be_copied
from truestep.analysis.code.loaders import made_each_epoch
from truestep.analysis.profile import LoopProfile
from truestep.analysis.replay.replay import Change
from truestep.analysis.sums import summed
from truestep.analysis.views.fetch_operators import fetch_operators
from truestep.analysis.views.fetching import Fetching, input_leaving
from truestep.findings import places
from truestep.findings.fixes.editing import sketch
from truestep.findings.fixes.loaders import COPIES, set_workers
from truestep.findings.model import Explained, Finding, Fix
from truestep.findings.phrases import cost, idle
from truestep.findings.rules.oversized_input import oversized_input
from truestep.findings.rules.slow_dataset_line import slow_dataset_line, slow_reading
from truestep.findings.rules.worker_restart import restarts_each_epoch
from truestep.text import duration
from truestep.trace.timeline import Frame

# At the usual pace: about what a batch's way from a worker to the loop costs, where a run cannot show it.
_HANDOVER_MS = 1.0
_SHARING_MS = 0.3  # about what setting shared memory up for a batch costs, however small it is
_MOST_WORKERS = 16  # beyond that, memory and storage set limits that no run shows
# Workers take memory and start slowly, so they must be worth more than a small change is.
_LEAST_GAIN = 0.10
_MARGIN = 1.25  # how far one estimate of a batch's time must exceed another to count
_NEAR_BEST = 0.03  # of the step: further workers that gain less are not worth their memory
_NEAR_CURE = 0.5  # of what workers gain: a quicker dataset that gains less is not the main cure
_FEWEST_ROWS = 20  # with fewer, the quickest tenth of the steps is one step
_LEAST_LEFT = 0.75  # of the step's other work: steps also differ for reasons of their own


def needless_workers(loop: LoopProfile, explained: Explained) -> Iterator[Finding]:
    fetching = loop.fetching
    if not (fetching and fetching.workers and fetching.work_ms) or fetching.frame in explained:
        return
    # A worker's collation also moves the batch into shared memory, which the loop's own would not.
    collating = sum(piece.ms for piece in fetching.pieces if piece.kind == "collate" and not piece.own)
    alone = fetching.work_ms - collating + max(collating - _SHARING_MS * fetching.pace, 0.0) / 2
    if fetching.ms - alone < _LEAST_GAIN * loop.step_ms or fetching.ms < _MARGIN * alone:
        return
    why = (
        f"A batch takes only {duration(alone)} to make, but getting it from one of the {fetching.workers} "
        f"workers takes {cost(loop, fetching.ms)}."
    ).replace("one of the 1 workers", "the worker")
    left, undisturbed = alone / fetching.ms, _undisturbed(fetching)
    change = Change(lambda charge: left if charge.share == "input" else undisturbed)
    found = _finding(fetching, fetching.made("loader"), why, 0, change)
    yield replace(found, covers=frozenset(filter(None, [fetching.frame])))


def _undisturbed(fetching: Fetching) -> float:
    """What is left of the step's other work once no worker takes its core. The quicker steps show that."""
    rests = sorted((row.step - row.fetch) / row.measured for _, row in fetching.loop.timing.rows)
    if fetching.loop.on_device or fetching.workers < fetching.loop.cores or len(rests) < _FEWEST_ROWS:
        return 1.0
    return max(rests[len(rests) // 10] / max(rests[len(rests) // 2], 1.0), _LEAST_LEFT)


def too_few_workers(loop: LoopProfile, explained: Explained) -> Iterator[Finding]:
    fetching = loop.fetching
    if fetching is None:
        yield from _from_trace(loop)
        return
    facts = fetching.facts
    # Each worker would replay all of an iterable dataset, and none can use the loop's CUDA context.
    if facts.on_device or (facts.iterable and not fetching.workers):
        return
    # Neither keeping the workers nor a Loader that batches little of the work ends the wait.
    is_left = restarts_each_epoch(fetching) if fetching.workers else _loader_leaves_most(fetching)
    if fetching.frame in explained and not is_left and not any(slow_reading(loop, explained)):
        return
    if loop.ledger.total("input", "device") or fetching.is_ours:
        return
    cores, step_ms = loop.cores, loop.step_ms
    most = _MOST_WORKERS if fetching.sleeps else min(cores, _MOST_WORKERS)
    # A lone worker must stop making the next batch to hand this one over, and often gains nothing.
    counts = range(max(fetching.workers + 1, 2), most + 1)
    waits = {count: _wait_ms(fetching, count, cores) for count in counts}
    if not waits or (fetching.ms - min(waits.values())) * loop.weight < _LEAST_GAIN * step_ms:
        return
    count = min(count for count, ms in waits.items() if ms < min(waits.values()) + _NEAR_BEST * step_ms)
    now = (
        f"with {fetching.workers} worker{'s' * (fetching.workers > 1)}"
        if fetching.workers
        else "which it makes itself"
    )
    times = summed((piece.name, piece.ms) for piece in fetching.pieces if piece.kind == "transform")
    mostly = "".join(f", mostly in `{name}`" for name, ms in times.items() if ms > fetching.work_ms / 2)
    room = "That is mostly waiting, which needs no core." if fetching.sleeps else f"There are {cores} cores."
    why = (
        f"The loop waits {cost(loop, fetching.ms)} for batches, {now}. Each takes "
        f"{duration(fetching.work_ms)} to make{mostly}. {room}{idle(loop)}"
    )
    # The wait belongs to the dataset's own line, where one does most of the work.
    main = (line.frame for line in fetching.lines[:1] if line.work_ms > fetching.work_ms / 2)
    frame = next(main, fetching.made("loader"))
    change = fetching.taking(waits[count])
    gain, found = loop.gains.of(change), _finding(fetching, frame, why, count, change)
    # The same cure must come first on any machine. Waiting has none but more workers.
    if not fetching.sleeps and _NEAR_CURE * gain <= _best_cure(loop) <= gain:
        why = why.replace(room, f"On {cores} idle cores, workers could hide about {gain:.0%} of the step.")
        found = replace(found, why=why, gain_unknown=True)
    yield found


def _best_cure(loop: LoopProfile) -> float:
    """The gain of making the samples for less, by the most specific rule that knows a way."""
    for rule in (oversized_input, slow_dataset_line, slow_reading):
        if gains := [loop.gains.of(each.change) for each in rule(loop, Explained()) if each.change]:
            return max(gains)
    return 0.0


def _finding(fetching: Fetching, frame: Frame | None, why: str, count: int, change: Change) -> Finding:
    steady = may_be_copied(fetching)
    doubt = "" if steady or (count and fetching.workers) else COPIES
    fix = set_workers(fetching, count, bool(count and steady and not made_each_epoch(fetching)), doubt)
    return Finding("worker-count", frame, why, fix, change, bool(doubt), alternative=count > 0)


def _loader_leaves_most(fetching: Fetching) -> bool:
    staying = (piece.ms for piece in fetching.pieces if piece.name in fetching.facts.per_sample_transforms)
    return sum(staying) > fetching.work_ms / 2


def _wait_ms(fetching: Fetching, count: int, cores: int) -> float:
    """How long a step would spend in fetches with so many workers."""
    loop, record = fetching.loop, fetching.loop.record
    work, rest = fetching.work_ms, fetching.rest_ms
    handover = (
        fetching.ms - fetching.waited_ms
        if fetching.workers
        else _HANDOVER_MS * fetching.pace + fetching.ms_in("collate")
    )
    # The operators of a loop on the CPU already keep its threads' cores busy.
    threads = min(record.settings.threads if record.settings else 1, cores)
    operators = loop.ledger.total("compute", "operator")
    load = rest + handover + operators * (threads - 1) + (0.0 if fetching.sleeps else work)
    # Workers cannot run ahead into the next epoch.
    first = work * (1 - 1 / count) / (fetching.loader.batches or math.inf)
    return max(rest + handover, work / count + first, load / cores) - rest


def _from_trace(loop: LoopProfile) -> Iterator[Finding]:
    fetches = fetch_operators(loop)
    if fetches is None or fetches.only_gathers or fetches.launches >= 1:
        return
    each, place = fetches.ms / fetches.batches, places.taking_batches(loop)
    if fetches.in_workers:
        why = f"The loop waits {cost(loop, fetches.ms)} for its loader's workers.{idle(loop)}"
        fix = Fix(
            "If there are cores to spare, raise `num_workers`; if not, make the samples cheaper. A trace "
            "shows neither the cores nor the workers' code: `truestep run` on the script does."
        )
        yield Finding("worker-count", None, why, fix, place=place)
    elif each > 5 * _HANDOVER_MS:
        rest = max(loop.step_ms - fetches.ms, loop.ledger.busy_ms or 0.0, 1e-6)
        count = min(math.ceil(_MARGIN * fetches.ms / rest) + 1, _MOST_WORKERS)
        left = max(1 / count - rest / fetches.ms, _HANDOVER_MS / each)
        why = (
            "The loader has no workers, so the loop makes each batch itself. That takes "
            f"{cost(loop, fetches.ms)}.{idle(loop)}"
        )
        fix = sketch(
            f"Make batches while the model runs. The gain assumes {count} free cores, which a trace does not "
            f"show.{COPIES} An IterableDataset must share its samples out among them.",
            f"loader = DataLoader(dataset, batch_size, num_workers={count})",
        )
        # On the CPU, workers would take cores from the model.
        change = input_leaving(left) if loop.on_device else None
        yield Finding("worker-count", None, why, fix, change, place=place)
