"""From the runs of two sides to what changed between them."""

from itertools import product
from statistics import fmean
from typing import Literal

from truestep.analysis.ledger import SHARES, Share
from truestep.compare.conditions import Doubts
from truestep.compare.interval import Interval, quickest_ratio, ratio_interval
from truestep.compare.lines import LineMap
from truestep.compare.memory import Footprint, lacks
from truestep.compare.model import Comparison, FindingChange, LineChange, LoopChange, Unmatched
from truestep.compare.pairing import pair_loops
from truestep.compare.runs import Run
from truestep.compare.sides import RepeatedLoop, Side
from truestep.errors import InputError
from truestep.report.listing import snippet
from truestep.text import listed, printable

# A line or a share has moved from this part of the longer step up. Smaller moves are noise in any run.
MOVED = 0.02
_LONGEST_TEXT = 200  # characters of a line in the JSON; more is pasted data


def compare_runs(before_runs: list[Run], after_runs: list[Run]) -> Comparison:
    """Raises `InputError` if no loop of one side can be found in the other."""
    before, after = Side("BEFORE", before_runs), Side("AFTER", after_runs)
    lines = LineMap(before.report.sources, after.report.sources)
    pairs = pair_loops(before.first, after.first, lines)
    if not pairs:
        has = [listed([loop.name.lower() for loop in side.loops[:3]]) for side in (before, after)]
        raise InputError(printable(f"no loop can be matched: BEFORE has {has[0]}; AFTER has {has[1]}"))
    doubts = Doubts(before, after)
    loops = []
    for a, b in sorted(pairs.items()):
        loops.append(_loop_change(before.loops[a], after.loops[b], lines, "device" not in doubts.differences))
        doubts.check_loop(before.loops[a], after.loops[b], name_it=len(pairs) > 1)
    unmatched = _unmatched(before, set(pairs)) + _unmatched(after, set(pairs.values()))
    doubts.check_unmatched(unmatched)
    return Comparison(
        titles=(before.report.title, after.report.title),
        runs=(len(before_runs), len(after_runs)),
        loops=loops,
        unmatched=unmatched,
        differences=doubts.differences,
        warnings=doubts.warnings(),
    )


def _unmatched(side: Side, matched: set[int]) -> list[Unmatched]:
    return [
        Unmatched(side.name, loop.name, loop.first.where, loop.step_ms, loop.weight)
        for index, loop in enumerate(side.loops)
        if index not in matched
    ]


def _loop_change(old: RepeatedLoop, new: RepeatedLoop, lines: LineMap, same_device: bool) -> LoopChange:
    interval = ratio_interval(old.repeats, new.repeats)
    # A trace names operators and a saved run names lines: neither can be found in the other.
    same_form = old.first.whole_run == new.first.whole_run
    return LoopChange(
        name=new.name,
        before_where=old.first.where,
        after_where=new.first.where,
        before_ms=old.step_ms,
        after_ms=new.step_ms,
        interval=interval,
        quickest_ratio=quickest_ratio(old.first, new.first),
        total_ms=new.total_ms,
        runs=(len(old.repeats), len(new.repeats)),
        batch_sizes=(old.batch_size, new.batch_size),
        startup_ms=(old.mean(lambda loop: loop.startup_ms), new.mean(lambda loop: loop.startup_ms)),
        weight=max(old.weight, new.weight),
        shares={share: (_share_ms(old, share), _share_ms(new, share)) for share in SHARES},
        lines=_moved_lines(old, new, lines, interval) if same_form else [],
        findings=_finding_changes(old, new, lines) if same_form else [],
        memory=_footprints(old, new) if same_device else None,
    )


def _footprints(old: RepeatedLoop, new: RepeatedLoop) -> tuple[Footprint, Footprint] | None:
    before, after = old.footprint, new.footprint
    return (before, after) if before and after and before.on_gpu == after.on_gpu else None


def _share_ms(repeated: RepeatedLoop, share: Share) -> float:
    return repeated.mean(lambda loop: loop.share.get(share, 0.0) * loop.step_ms)


def _moved_lines(
    old: RepeatedLoop, new: RepeatedLoop, lines: LineMap, interval: Interval | None
) -> list[LineChange]:
    first, second = old.sites(), new.sites()
    ends = {(where, lines.find(where), op) for where, op in first}
    ends |= {(lines.origin(where), where, op) for where, op in second}
    least = MOVED * max(old.step_ms, new.step_ms)
    changes = []
    for here, there, op in ends:
        kind: Literal["same", "edited", "removed", "new"] = "edited" if lines.edited(here) else "same"
        if bool(here) != bool(there):
            kind = "removed" if here else "new"
        earlier = [0.0] if kind == "new" else first.get((here, op), [0.0])
        later = [0.0] if kind == "removed" else second.get((there, op), [0.0])
        if abs(fmean(later) - fmean(earlier)) >= least and _differ(earlier, later, interval):
            code = snippet((new if there else old).side.report, there or here, _LONGEST_TEXT)
            text = code or op or ("" if here or there else "time outside any operator")
            changes.append(LineChange(here, there, text, kind, fmean(earlier), fmean(later)))
    return sorted(changes, key=lambda line: (-abs(line.after_ms - line.before_ms), line.text))


def _differ(earlier: list[float], later: list[float], interval: Interval | None) -> bool:
    """Whether a line's times in the repeats of two sides are further apart than their noise."""
    if len(earlier) > 1 or len(later) > 1:
        return max(earlier) < min(later) or max(later) < min(earlier)
    # A line is no steadier than its loop. But one that halved or doubled has moved, however noisy the loop.
    error = min(1 - (interval.low / interval.high) ** 0.5, 0.5) if interval else 0.0
    return abs(later[0] - earlier[0]) >= error * max(earlier[0], later[0])


def _finding_changes(old: RepeatedLoop, new: RepeatedLoop, lines: LineMap) -> list[FindingChange]:
    before, left = list(old.findings("gone")), list(new.findings("new"))
    for exact, finding in product((True, False), before):
        there = lines.find(finding.where)
        namesakes = (other for other in left if other.id == finding.id)
        twins = [
            other for other in namesakes if (other.where == there if exact else _may_move(finding, other))
        ]
        if twins and finding.status == "gone":
            left.remove(twins[0])
            edited = finding.where and (lines.edited(finding.where) or not there)
            finding.status = "edited" if edited else "remains"
    return [each for each in before + left if _is_shown_by_growth(each, old, new)]


def _may_move(finding: FindingChange, other: FindingChange) -> bool:
    """A rule may name another of the lines at fault each time, but `hot-line` means its own line only."""
    keepers = {each.leak.name for each in (finding, other) if each.leak and each.leak.name}
    return finding.id != "hot-line" and len(keepers) < 2


def _is_shown_by_growth(finding: FindingChange, old: RepeatedLoop, new: RepeatedLoop) -> bool:
    """A leak is gone or new only if the other side has less growth, or its place is taken by another leak."""
    if not finding.leak or finding.status not in ("gone", "new"):
        return True
    own, other = (old, new) if finding.status == "gone" else (new, old)
    growth = finding.leak.growth
    is_replaced = any(each.leak and not _may_move(finding, each) for each in other.findings("new"))
    return is_replaced or lacks(other.footprint, own.footprint, growth.rate, growth.on_gpu)
