"""Reading a fix for harm, and making its change in a script."""

import re

from tests.findings.device.helpers import code_of
from truestep.findings import model

# Ways to tell someone to run work less often, later, earlier or not at all.
SKIPPING = re.compile(
    r"less often|now and then|not (in )?every step|\bonce\b|\bskip|\bdelete|\bremov|\btake (it|the\w*) out"
    r"|out of the (step|loop)|(before|after) the loop|ahead of training|\ba tenth\b|background thread"
    r"|another thread|only when|%\s*\d+\s*==",
    re.IGNORECASE,
)


def skips(finding):
    """Whether it proposes that, in words or in code."""
    commented_out = any(line.lstrip().startswith("#") for line in code_of(finding).splitlines())
    return bool(commented_out or SKIPPING.search(f"{finding.why} {finding.fix.text}"))


def is_sketch(finding):
    return finding.fix.sketch is not None


def edited(source, finding):
    """The script with the fix's edits made."""
    assert finding.fix.edits
    return "\n".join(model.edited(source.split("\n"), finding.fix.edits))


def tried(source, fix):
    """The script with the edits that are for a trial, or with those of a fix that has been made for one."""
    edits = fix.to_try or fix.edits
    assert edits
    return "\n".join(model.edited(source.split("\n"), edits))


def variables_of(source):
    variables = {"__name__": "script"}
    exec(source, variables)
    return variables
