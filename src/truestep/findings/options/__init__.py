"""Edits whose gain only a trial can tell, and which a report would be guessing to advise. `tune` tries them.

Each is a setting with edits. Of several with one id and line, the first that wins ends the rest.
"""

from collections.abc import Iterator
from functools import partial

from truestep.analysis.profile import LoopProfile
from truestep.findings.model import Finding
from truestep.findings.options.inputs import input_options
from truestep.findings.options.isolating import each_apart
from truestep.findings.options.models import model_options
from truestep.findings.options.trainers import trainer_options


def options(loop: LoopProfile) -> Iterator[Finding]:
    offered = set[str]()
    for each in each_apart(loop, input_options, model_options, partial(trainer_options, offered=offered)):
        offered.add(each.id)
        yield each
