"""A loader with too few workers, or with workers that cost more than they save."""

import math
from collections import defaultdict
from collections.abc import Iterator

from truestep.findings.detail.phrases import cost, duration, sketch, with_code
from truestep.findings.evidence import Evidence
from truestep.findings.input.construction import WORKER_OPTIONS, construction_of, made_by_trainer
from truestep.findings.input.fetching import Fetching, cores_of, fetching_of, input_cut
from truestep.findings.input.state import COPIES, is_steady
from truestep.findings.input.traced import traced_fetches
from truestep.findings.proposal import Cut, Proposal
from truestep.findings.rules.per_sample_transform import idle
from truestep.findings.rules.worker_restart import restarts_each_epoch
from truestep.trace.timeline import Frame

# About what a batch's way from a worker to the loop costs, where a run without workers cannot show it.
_HANDOVER_MS = 1.0
_SHARING_MS = 0.3  # about what setting shared memory up for a batch costs, however small it is
_MOST_WORKERS = 16
# Workers take memory and start slowly, so they must be worth more than a small change is.
_LEAST_GAIN = 0.10


def needless_workers(evidence: Evidence) -> Iterator[Proposal]:
    fetching = fetching_of(evidence)
    if not (fetching and fetching.workers and fetching.work_ms) or fetching.frame in evidence.named:
        return
    # A worker's collation also moves the batch into shared memory, which the loop's own would not.
    collating = sum(piece.ms for piece in fetching.pieces if piece.kind == "collate" and not piece.own)
    alone = fetching.work_ms - collating + max(collating - _SHARING_MS, 0.0) / 2
    if fetching.ms - alone < _LEAST_GAIN * evidence.ledger.step_ms or fetching.ms < 1.25 * alone:
        return
    why = (
        f"A batch takes only {duration(alone)} to make, but getting it from one of the {fetching.workers} "
        f"workers takes {cost(evidence, fetching.ms)}."
    ).replace("one of the 1 workers", "the worker")
    left, undisturbed = alone / fetching.ms, _undisturbed(fetching)
    cut = Cut(lambda charge: left if charge.share == "input" else undisturbed)
    yield _with_workers(fetching, fetching.frame, why, 0, cut)


def _undisturbed(fetching: Fetching) -> float:
    """What is left of the step's other work once no worker takes its core. The quicker steps show that."""
    rests = sorted((row.step - row.fetch) / row.measured for _, row in fetching.account.timing.rows)
    if fetching.evidence.on_device or fetching.workers < cores_of(fetching.evidence) or len(rests) < 20:
        return 1.0
    # Steps also differ for reasons of their own.
    return max(rests[len(rests) // 10] / max(rests[len(rests) // 2], 1.0), 0.75)


def too_few_workers(evidence: Evidence) -> Iterator[Proposal]:
    fetching = fetching_of(evidence)
    if fetching is None:
        yield from _from_trace(evidence)
        return
    facts = fetching.facts
    # Each worker would replay all of an iterable dataset, and none can use the loop's CUDA context.
    if facts.on_device or (facts.iterable and not fetching.workers):
        return
    # Neither keeping the workers nor a Loader that batches little of the work ends the wait.
    is_left = restarts_each_epoch(fetching) if fetching.workers else _loader_leaves_most(fetching)
    if fetching.frame in evidence.named and not is_left:
        return
    if (
        any(c.share == "input" and c.basis == "device" for c in evidence.ledger.charges)
        or fetching.feed.loader == "Loader"
    ):
        return
    cores, step_ms = cores_of(evidence), evidence.ledger.step_ms
    most = _MOST_WORKERS if fetching.sleeps else min(cores, _MOST_WORKERS)
    # A lone worker must stop making the next batch to hand this one over, and often gains nothing.
    counts = range(max(fetching.workers + 1, 2), most + 1)
    waits = {count: _wait_ms(fetching, count, cores) for count in counts}
    if not waits or (fetching.ms - min(waits.values())) * fetching.account.weight < _LEAST_GAIN * step_ms:
        return
    count = min(count for count, ms in waits.items() if ms < min(waits.values()) + 0.03 * step_ms)
    now = (
        f"with {fetching.workers} worker{'s' * (fetching.workers > 1)}"
        if fetching.workers
        else "which it makes itself"
    )
    times = defaultdict[str, float](float)
    for piece in fetching.pieces:
        times[piece.name] += piece.ms * (piece.kind == "transform")
    mostly = "".join(f", mostly in `{name}`" for name, ms in times.items() if ms > fetching.work_ms / 2)
    room = "That is mostly waiting, which needs no core." if fetching.sleeps else f"There are {cores} cores."
    why = (
        f"The loop waits {cost(evidence, fetching.ms)} for batches, {now}. Each takes "
        f"{duration(fetching.work_ms)} to make{mostly}. {room}{idle(evidence)}"
    )
    # The wait belongs to the dataset's own line, where one does most of the work.
    main = (line.frame for line in fetching.all_lines()[:1] if line.work_ms > fetching.work_ms / 2)
    frame = next(main, fetching.frame)
    yield _with_workers(fetching, frame, why, count, fetching.cut_to(waits[count]))


def _with_workers(fetching: Fetching, frame: Frame | None, why: str, count: int, cut: Cut) -> Proposal:
    made = construction_of(fetching)
    advice = "Have workers prepare batches while the model runs" if count else "Do without workers"
    steady = is_steady(fetching)
    keep = bool(count and steady and not made.in_loop)
    doubt = "" if steady or (count and fetching.workers) else COPIES
    if made_by_trainer(fetching):
        options = f"dataloader_num_workers={count}, dataloader_persistent_workers={keep}"
        fix = sketch(f"{advice}: the Trainer makes this loader.{doubt}", f"TrainingArguments(..., {options})")
    else:
        changes = {"num_workers": str(count)} | ({"persistent_workers": "True"} if keep else {})
        # Options that are unpacked into the call cannot be left out, only set.
        off = {"num_workers": "0", "persistent_workers": "False", "prefetch_factor": "None"}
        none = dict.fromkeys(WORKER_OPTIONS) | (off if "**" in made.options or not made.found else {})
        code = made.code(**(changes if count else none))
        fix = made.fix(f"{advice}: make this loader {made.place}.{doubt}", code)
    return Proposal(
        "worker-count", frame, why, fix, cut, bool(doubt), goes_at=[made.frame], alternative=count > 0
    )


def _loader_leaves_most(fetching: Fetching) -> bool:
    staying = (piece.ms for piece in fetching.pieces if piece.name in fetching.facts.per_sample_transforms)
    return sum(staying) > fetching.work_ms / 2


def _wait_ms(fetching: Fetching, count: int, cores: int) -> float:
    """How long a step would spend in fetches with so many workers."""
    evidence, record = fetching.evidence, fetching.account.record
    work, rest = fetching.work_ms, fetching.rest_ms
    handover = (
        fetching.ms - fetching.waited_ms
        if fetching.workers
        else _HANDOVER_MS + sum(p.ms for p in fetching.pieces if p.kind == "collate")
    )
    # The operators of a loop on the CPU already keep its threads' cores busy.
    threads = min(record.settings.threads if record.settings else 1, cores)
    operators = sum(
        ms for c, ms in evidence.ledger.charges.items() if c.basis == "operator" and c.share == "compute"
    )
    load = rest + handover + operators * (threads - 1) + (0.0 if fetching.sleeps else work)
    # Workers cannot run ahead into the next epoch.
    first = work * (1 - 1 / count) / (fetching.feed.batches or math.inf)
    return max(rest + handover, work / count + first, load / cores) - rest


def _from_trace(evidence: Evidence) -> Iterator[Proposal]:
    fetches = traced_fetches(evidence)
    if fetches is None or fetches.only_gathers or fetches.launches >= 1:
        return
    each = fetches.ms / fetches.batches
    if fetches.in_workers:
        why = f"The loop waits {cost(evidence, fetches.ms)} for its loader's workers.{idle(evidence)}"
        fix = (
            "If there are cores to spare, raise `num_workers`; if not, make the samples cheaper. A "
            "trace shows "
            "neither the cores nor the workers' code: `truestep run` on the script does."
        )
        yield Proposal("worker-count", None, why, fix, None)
    elif each > 5 * _HANDOVER_MS:
        rest = max(evidence.ledger.step_ms - fetches.ms, evidence.ledger.busy_ms or 0.0, 1e-6)
        count = min(math.ceil(1.25 * fetches.ms / rest) + 1, _MOST_WORKERS)
        left = max(1 / count - rest / fetches.ms, _HANDOVER_MS / each)
        why = (
            "The loader has no workers, so the loop makes each batch itself. That takes "
            f"{cost(evidence, fetches.ms)}.{idle(evidence)}"
        )
        fix = with_code(
            f"Make batches while the model runs. The gain assumes {count} free cores, which a trace does not "
            f"show.{COPIES} An IterableDataset must share its samples out among them.",
            f"loader = DataLoader(dataset, batch_size, num_workers={count})",
        )
        # On the CPU, workers would take cores from the model.
        yield Proposal("worker-count", None, why, fix, input_cut(left) if evidence.on_device else None)
