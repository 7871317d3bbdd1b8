"""Options for `truestep.Loader`: in place of DataLoader, with a cache, or with batches on the GPU."""

from collections.abc import Iterator

from truestep.analysis.code.datasets import may_be_copied
from truestep.analysis.code.loaders import made_each_epoch, upload_target
from truestep.analysis.views.fetching import Fetching, total_ms
from truestep.findings.fixes.batching import cache_bytes, handover_of
from truestep.findings.fixes.loaders import LoaderCall, one_word, without_workers
from truestep.findings.model import Explained, Finding, Fix
from truestep.findings.phrases import batch_cost, cost

_MOST_CACHED = 500e6  # bytes: any machine that trains has that much to spare
_LONGEST_FILLING = 30_000  # milliseconds: every trial fills the cache anew
_WITH_CACHES = 1.5  # times its own time: the most that a cause is said to cost, by spoiling the CPU's caches
_LATER = 0.5  # of the likely gain, which only orders them: for a variant that is worth a trial if others fail


def loader_options(fetching: Fetching) -> Iterator[Finding]:
    loop, facts = fetching.loop, fetching.facts
    staying = set(facts.per_sample_transforms)
    pieces = [
        p for p in fetching.pieces if p.name not in staying and (facts.default_collate or p.kind != "collate")
    ]
    share = input_share(fetching) * (total_ms(pieces) / fetching.work_ms if fetching.work_ms else 1.0)
    transforms = any(piece.kind == "transform" for piece in pieces)
    why = f"Samples are made one at a time, for {batch_cost(fetching, total_ms(pieces))}."

    def option(fix: Fix, likely: float) -> Finding:
        name = "per-sample-transform" if transforms else "per-sample-loading"
        return Finding(name, fetching.made("loader"), why, fix, kind="setting", touches=share, saves=likely)

    if fetching.is_ours:
        yield from _on_device(fetching)
        return
    if cached := _cached(fetching):
        yield option(cached, share)
    if not (fix := one_word(loop)).edits:
        return
    # No prediction for this loader is higher, so the smallest edit is tried before the larger ones.
    yield option(fix, min(share * _WITH_CACHES, 1.0))
    # Where all is batched, it starts no worker anyway.
    is_batched = facts.source_is_fast and facts.default_collate and not staying
    if fetching.workers and not is_batched and may_be_copied(fetching):
        advice, call = "Use `truestep.Loader`, and no workers.", LoaderCall(fetching, anywhere=True)
        yield option(call.changed(advice, without_workers(call), function="truestep.Loader"), _LATER * share)


def input_share(fetching: Fetching) -> float:
    """Of the step. Workers also take cores from a model that runs on the CPU."""
    loop = fetching.loop
    beside = fetching.work_ms / loop.cores if fetching.workers and not loop.on_device else 0.0
    return min((fetching.ms + beside) / loop.step_ms, 1.0)


def _cached(fetching: Fetching) -> Fix | None:
    """Where samples are seen never to change, and to be few and small."""
    handover, batches = handover_of(fetching, Explained()), fetching.loader.batches or 0
    if not handover or "cache" not in handover.options or handover.changes_results:
        return None
    fits = 0 < cache_bytes(fetching) <= _MOST_CACHED
    return handover.fix if fits and batches * fetching.work_ms <= _LONGEST_FILLING else None


def _on_device(fetching: Fetching) -> Iterator[Finding]:
    loop, call = fetching.loop, LoaderCall(fetching)
    if not (loop.on_device and call.made) or "device" in call.options or fetching.facts.on_device:
        return
    if (device := upload_target(loop, call.line)) and not made_each_epoch(fetching):
        why = f"Batches are made on the host, for {cost(loop, fetching.ms)}, and then uploaded."
        fix = call.changed("Have the loader make them on the GPU.", {"device": device})
        idle = max(1 - (loop.device_busy or 0.0), input_share(fetching))
        yield Finding("pinned-uploads", fetching.made("loader"), why, fix, kind="setting", touches=idle)
