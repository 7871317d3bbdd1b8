"""Several edits as one, where each gains too little for a trial of its own to prove."""

import math
from collections.abc import Sequence
from dataclasses import replace

from truestep.findings.model import Edit, Fix
from truestep.findings.trying import is_lower_precision
from truestep.tune.model import Gain, Trial


def joined(trials: Sequence[Trial]) -> tuple[Trial, list[Trial]]:
    """One trial for all of these that go together, and which they are. The earlier have their way."""
    members, edits = list[Trial](), list[Edit]()
    for trial in trials:
        is_variant = any((each.finding.id, each.where) == (trial.finding.id, trial.where) for each in members)
        if not is_variant and (merged := _merged(edits, trial.finding.fix.edits)):
            members, edits = [*members, trial], merged
    leader = max(members, key=lambda each: is_lower_precision(each.finding))
    finding = replace(leader.finding, fix=Fix("", edits))
    return Trial(finding, leader.where, [name for each in members for name in each.loops]), members


def share_out(whole: Trial, members: Sequence[Trial]) -> None:
    """Each gets the outcome, and a part of the gain by its own estimate."""
    weights = [math.log(each.gain.ratio) if each.gain else 0.0 for each in members]
    for member, weight in zip(members, weights, strict=True):
        member.kept, part = whole.kept, weight / sum(weights)
        member.reason = (
            f"with {len(members) - 1} more of small gain, {whole.reason}"
            if whole.reason and members[1:]
            else whole.reason
        )
        if whole.verdict.reason and not members[1:]:
            member.verdict = whole.verdict
        if whole.kept and whole.gain:
            ratio, factor = whole.gain.ratio**part, (whole.gain.high / whole.gain.ratio) ** math.sqrt(part)
            member.gain = Gain.within(ratio, factor)
            member.start_up, member.compiling = part * whole.start_up, part * whole.compiling


def _merged(edits: Sequence[Edit], more: Sequence[Edit]) -> list[Edit] | None:
    """Two may share a line if both only add after it, as with imports."""
    merged = list(edits)
    for new in more:
        for old in [each for each in merged if _overlap(each, new)]:
            if old[:3] != new[:3] or not all(each.new.startswith(f"{each.old}\n") for each in (old, new)):
                return None
            have = old.new.split("\n")
            added = (
                line
                for line in new.new.removeprefix(f"{new.old}\n").split("\n")
                if not (is_import(line) and line in have)
            )
            merged.remove(old)
            new = old._replace(new="\n".join([*have, *added]))
        merged.append(new)
    return merged


def _overlap(one: Edit, other: Edit) -> bool:
    last = min(each.line + each.old.count("\n") for each in (one, other))
    return one.path == other.path and max(one.line, other.line) <= last


def is_import(line: str) -> bool:
    return line.startswith(("import ", "from "))
