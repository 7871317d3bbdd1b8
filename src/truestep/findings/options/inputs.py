"""Options for how batches are made."""

from collections.abc import Iterator

from truestep.analysis.profile import LoopProfile
from truestep.findings.model import Finding
from truestep.findings.options.isolating import each_apart
from truestep.findings.options.loading import loader_options
from truestep.findings.options.workers import worker_options
from truestep.findings.rules.settings.pinned_uploads import pinned_uploads


def input_options(loop: LoopProfile) -> Iterator[Finding]:
    if loop.step_ms <= 0 or loop.ledger.incomplete:
        return
    # A report leaves this setting out where a fault's sketch has its advice.
    found = [*each_apart(loop, pinned_uploads)]
    if fetching := loop.fetching:
        found += each_apart(fetching, loader_options, worker_options)
    yield from (each for each in found if each.fix.edits)
