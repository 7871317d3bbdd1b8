"""A loader that is started again and again: for each short epoch, or for each batch."""

from collections.abc import Iterator
from math import inf

from truestep.analysis.code.datasets import may_be_copied
from truestep.analysis.code.loaders import made_each_epoch, reopened
from truestep.analysis.ledger import Charge
from truestep.analysis.profile import LoopProfile
from truestep.analysis.replay.replay import Change
from truestep.analysis.views.fetching import Fetching
from truestep.findings.fixes.loaders import keeping_workers, one_iterator
from truestep.findings.model import Explained, Finding
from truestep.findings.phrases import cost
from truestep.text import duration
from truestep.trace.saved.facts import IN_A_ROW

_NEARLY_ALL = 0.9  # of the first steps: the very first may begin after its fetch


def worker_restart(loop: LoopProfile, _: Explained) -> Iterator[Finding]:
    if fetching := loop.fetching:
        if opening := _opening(fetching):
            yield _for_each_batch(fetching, opening)
        elif restarts_each_epoch(fetching):
            yield _for_each_epoch(fetching, _restart_ms(fetching))


def restarts_each_epoch(fetching: Fetching) -> bool:
    """At a cost that is worth naming."""
    return _restart_ms(fetching) > fetching.ms / 4 and not _opening(fetching)


def _restart_ms(fetching: Fetching) -> float:
    """What keeping the workers would save a step. An epoch's first batch must be waited for either way."""
    record, timing = fetching.loop.record, fetching.loop.timing
    if not fetching.workers or fetching.loader.persistent or record.epochs < 2:
        return 0.0
    starts = record.epochs / (timing.all_steps)
    usual = (timing.fetch_ms - timing.restart_ms) / max(1 - starts, 0.5)
    return max(timing.restart_ms - starts * max(fetching.work_ms, usual), 0.0)


def _for_each_epoch(fetching: Fetching, ms: float) -> Finding:
    record, timing = fetching.loop.record, fetching.loop.timing
    length = (timing.all_steps) / record.epochs
    why = (
        f"The loader starts and stops {fetching.workers} worker{'s' * (fetching.workers > 1)} for each epoch "
        f"of {length:,.0f} batches. That takes {duration(ms * length)} an epoch, or "
        f"{cost(fetching.loop, ms)}."
    )
    change = fetching.taking(fetching.ms - ms, stalls=True)
    changes = made_each_epoch(fetching) or not may_be_copied(fetching)
    frame, covers = fetching.made("loader"), frozenset(filter(None, [fetching.frame]))
    return Finding("worker-restart", frame, why, keeping_workers(fetching), change, changes, covers=covers)


def _opening(fetching: Fetching) -> str | None:
    """What makes a new iterator for each batch, if most steps did."""
    loop = fetching.loop
    if 2 * loop.timing.restart_ms < loop.timing.fetch_ms:
        return None
    if written := reopened(loop.source.at(loop.stacks.frame(fetching.stack))):
        return f"`{written}`"
    return "A new iterator" if _opens_in_each_step(fetching) else None


def _opens_in_each_step(fetching: Fetching) -> bool:
    """One and the same loader, which had more batches to give."""
    record, loader = fetching.loop.record, fetching.loader
    if record.counted_by == "loader" or loader.remade or record.loaders[1:]:
        return False
    rows = record.rows[:IN_A_ROW]
    opening = sum(row.restart > 0 for row in rows)
    fetches = max((len(each.fetches) / len(each.steps) for each in record.windows), default=inf)
    return opening >= _NEARLY_ALL * sum(row.count for row in rows) and fetches < (loader.batches or 0)


def _for_each_batch(fetching: Fetching, opening: str) -> Finding:
    loop, statement = fetching.loop, fetching.loop.statements.of(fetching.stack)
    assert statement
    if fetching.workers:
        needed = max(fetching.work_ms / fetching.workers - fetching.rest_ms, 0.0)
    else:
        needed = sum(piece.ms for piece in fetching.pieces if piece.kind != "loader")
    left = min(needed / fetching.ms, 1.0)

    def factor(charge: Charge) -> float:
        # Dropping the iterator stops its workers, on the same line but outside the fetch.
        return left if charge.share == "input" else float(charge.site.stack not in statement.stacks)

    restarts = "starts its workers" if fetching.workers else "works out a whole epoch's order"
    why = (
        f"{opening} {restarts} again for every batch, which takes "
        f"{cost(loop, fetching.ms - needed + statement.ms)}."
    )
    fix, change = one_iterator(loop, statement.line), Change(factor, stalls=loop.on_device)
    return Finding("worker-restart", fetching.frame, why, fix, change, changes_results=True)
