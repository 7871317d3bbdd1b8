"""Options for a loader's workers: more of them, none, or kept from epoch to epoch."""

from collections.abc import Iterator

from truestep.analysis.code.datasets import may_be_copied
from truestep.analysis.code.loaders import made_each_epoch
from truestep.analysis.views.fetching import Fetching
from truestep.findings.fixes.loaders import keeping_workers, set_workers
from truestep.findings.model import Finding, Fix
from truestep.findings.options.loading import input_share
from truestep.findings.phrases import batch_cost, cost

_MOST_WORKERS = 8  # each holds a copy of the dataset, and a trial shows nothing of memory later on
_LEAST_WORK_MS = 2.0  # for a batch, at the usual pace: twice what its way from a worker costs
_LEAST_WAIT = 0.1  # of the step: workers take memory and start slowly


def worker_options(fetching: Fetching) -> Iterator[Finding]:
    loop, workers = fetching.loop, fetching.workers
    if fetching.facts.iterable or fetching.facts.on_device or not may_be_copied(fetching):
        return
    making = batch_cost(fetching, fetching.work_ms)
    why = f"The loop waits {cost(loop, fetching.ms)} for batches. Making them takes {making}."
    waiting, keep = fetching.ms / loop.step_ms, not made_each_epoch(fetching)

    def option(name: str, fix: Fix, share: float) -> Finding:
        return Finding(name, fetching.made("loader"), why, fix, kind="setting", touches=share)

    count = _MOST_WORKERS if fetching.sleeps else min(loop.cores, _MOST_WORKERS)
    is_slow = fetching.work_ms >= _LEAST_WORK_MS * fetching.pace and waiting >= _LEAST_WAIT
    # Loader starts workers only for what stays in Python.
    has_use = (
        not fetching.is_ours
        or fetching.facts.obstacles
        or fetching.lines
        or fetching.facts.per_sample_transforms
    )
    if is_slow and has_use and count > max(workers, 1):
        yield option("worker-count", set_workers(fetching, count, keep, ""), waiting)
    # With cores to spare, the loop gains only if it waits for longer than the work would take it.
    if workers and (fetching.work_ms < fetching.ms or (workers >= loop.cores and not fetching.sleeps)):
        yield option("worker-count", set_workers(fetching, 0, False, ""), input_share(fetching))
    if workers and keep and not fetching.loader.persistent and loop.record.epochs > 1:
        yield option("worker-restart", keeping_workers(fetching), loop.timing.restart_ms / loop.step_ms)
