"""Faults whose edits leave a doubt that a trial settles."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from truestep.findings.model import Finding, Fix


def doubted(findings: Iterable[Finding]) -> Iterator[Finding]:
    """Each with its `to_try` as its edits. Those are meant to keep the results, whatever its sketch does."""
    for each in findings:
        if each.fix.to_try:
            yield replace(each, fix=Fix(each.fix.advice, each.fix.to_try), changes_results=False)
