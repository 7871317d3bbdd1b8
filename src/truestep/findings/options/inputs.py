"""Options for how batches are made."""

from collections.abc import Iterator

from truestep.analysis.profile import LoopProfile
from truestep.findings.model import Finding
from truestep.findings.options.loading import loader_options
from truestep.findings.options.workers import worker_options


def input_options(loop: LoopProfile) -> Iterator[Finding]:
    if loop.step_ms > 0 and (fetching := loop.fetching):
        yield from (each for each in (*loader_options(fetching), *worker_options(fetching)) if each.fix.edits)
