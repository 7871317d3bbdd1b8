"""Options for how a model computes."""

from collections.abc import Iterator

from truestep.analysis.profile import LoopProfile
from truestep.findings.model import Finding


def model_options(loop: LoopProfile) -> Iterator[Finding]:
    yield from ()
