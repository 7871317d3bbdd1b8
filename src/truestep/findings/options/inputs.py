"""Options for how batches are made."""

from collections.abc import Iterator

from truestep.analysis.profile import LoopProfile
from truestep.findings.model import Finding


def input_options(loop: LoopProfile) -> Iterator[Finding]:
    yield from ()
