"""Edits whose gain only a trial can tell, and which a report would be guessing to advise. `tune` tries them.

Each is a setting with edits. Of several with one id and line, the first that wins ends the rest.
"""

from collections.abc import Iterator

from truestep.analysis.profile import LoopProfile
from truestep.findings.model import Finding
from truestep.findings.options.inputs import input_options
from truestep.findings.options.models import model_options


def options(loop: LoopProfile) -> Iterator[Finding]:
    yield from input_options(loop)
    yield from model_options(loop)
