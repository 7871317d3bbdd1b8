"""Options for how batches are made, and those that a library's trainer takes."""

from collections.abc import Iterator
from itertools import chain

from truestep.analysis.profile import LoopProfile
from truestep.findings.model import Finding
from truestep.findings.options.loading import loader_options
from truestep.findings.options.trainers import trainer_options
from truestep.findings.options.workers import worker_options


def input_options(loop: LoopProfile) -> Iterator[Finding]:
    fetching = loop.fetching
    of_loader = chain(loader_options(fetching), worker_options(fetching)) if fetching else ()
    yield from (each for each in chain(of_loader, trainer_options(loop)) if each.fix.edits)
