"""The JSON report. Its fields are a public contract, described in docs/json.md."""

import math
from collections.abc import Sequence
from typing import Any

from truestep.analysis.arithmetic.amounts import UNCOUNTED, Arithmetic
from truestep.analysis.arithmetic.peaks import rate_of
from truestep.analysis.budget import Budget
from truestep.analysis.ledger import SHARES
from truestep.analysis.profile import LoopProfile, RankTime
from truestep.analysis.views.costs import Cause, SiteCost
from truestep.analysis.views.modules import ModuleCost
from truestep.analysis.views.operators import OperatorCost
from truestep.findings.model import NO_LOOP, Finding
from truestep.report.memory_json import finding_memory, loop_memory
from truestep.report.model import Report
from truestep.report.wording import takes

FORMAT = 1  # fields are only ever added, which needs no new number
_MOST_OPERATORS = 100  # of a site or a module: where shapes never repeat, each call is an entry


def to_dict(report: Report) -> dict[str, Any]:
    device = report.device
    return {
        "format": FORMAT,
        **_run(report.budget),
        "device": device
        and {"name": device.name, "kernels": int(device.kernels), "busy_ms": rounded(device.busy_ms, 4)},
        "loops": [_loop(loop) | _coverage(report, loop) for loop in report.loops],
        "findings": [_finding(finding) for finding in report.findings],
        "outside": [_cause(cause, 3) for cause in report.outside],
        "warnings": list(report.warnings),
    }


def rounded(value: float | None, digits: int) -> float | None:
    """A plain float, or None for what JSON cannot hold."""
    if value is None or not math.isfinite(value):
        return None
    return round(float(value), digits) + 0.0  # the sum turns -0.0 into 0.0


def digits_for(step_ms: float) -> int:
    """Decimals that keep six digits of a step, so that its parts still add up when it is short."""
    if not 0 < step_ms < math.inf:
        return 3
    return max(3, 5 - math.floor(math.log10(step_ms)))


def _run(budget: Budget) -> dict[str, Any]:
    return {
        "seconds": rounded(budget.seconds, 4),
        "ending": budget.ending,
        "error": budget.error and {"message": budget.error, "where": budget.error_where},
        "command": list(budget.command) or None,
        "folder": budget.folder,
        "budget": [
            {
                "kind": expense.kind,
                "loop": expense.loop,
                "seconds": rounded(expense.seconds, 4),
                "causes": [_cause(cause, 3) for cause in expense.causes],
            }
            for expense in budget.expenses
        ],
        "cycles": [
            {
                "loops": list(cycle.loops),
                "count": cycle.count,
                "seconds": [rounded(s, 6) for s in cycle.seconds],
            }
            for cycle in budget.cycles
        ],
    }


def _loop(loop: LoopProfile) -> dict[str, Any]:
    digits = digits_for(loop.step_ms)
    return {
        "where": loop.where,
        "kind": loop.kind,
        "role": loop.role,
        "seconds": rounded(loop.throughput.seconds, 4),
        "samples_per_s": _digits(loop.throughput.samples_per_s),
        "tokens_per_s": _digits(loop.throughput.tokens_per_s),
        "steps": int(loop.steps),
        "warmup_steps": int(loop.warmup_steps),
        "startup_ms": rounded(loop.startup_ms, 3),
        **({"compile_ms": rounded(loop.record.compiling / 1e6, 3)} if loop.record.compiles else {}),
        "step_ms": rounded(loop.step_ms, digits),
        "fetch_ms": rounded(loop.fetch_ms, digits),
        "window_slowdown": rounded(loop.window_slowdown, 3),
        "device_busy": rounded(loop.device_busy, 4),
        "verdict": loop.verdict,
        "share": {share: rounded(loop.share.get(share, 0.0), 4) for share in SHARES},
        **_arithmetic(loop, loop.arithmetic, loop.step_ms),
        **({"estimated": True} if loop.arithmetic.flops and loop.portions.estimated else {}),
        "peak": loop.peak
        and {
            "source": loop.peak.source,
            "flops_per_s": {kind: _digits(rate) for kind, rate in loop.peak.flops_per_s.items()},
            "bytes_per_s": _digits(loop.peak.bytes_per_s),
        },
        "sites": [_site(site, digits) | _inside(loop, site, digits) for site in loop.sites],
        "modules": [
            {"path": cost.holder.path, "model": cost.holder.model or None, "type": cost.holder.type}
            | _own_time(loop, cost, digits)
            for cost in loop.modules.all
        ],
        "outside_modules": [
            {"name": cost.holder.name} | _own_time(loop, cost, digits) for cost in loop.modules.others
        ],
        "memory": loop_memory(loop),
        "input": [
            {
                "kind": part.kind,
                "name": part.name,
                "where": part.where,
                "ms": rounded(part.ms, digits),
                "work_ms": rounded(part.work_ms, digits),
            }
            for part in loop.input
        ],
        **({"rank": loop.rank, "ranks": [_rank(each, digits) for each in loop.ranks]} if loop.ranks else {}),
    }


def _coverage(report: Report, loop: LoopProfile) -> dict[str, Any]:
    if loop not in report.coverage:
        return {}
    checked, unseen = map(list, report.coverage[loop])
    return {"coverage": {"time": takes(report, loop), "checked": checked, "unseen": unseen}}


def _rank(rank: RankTime, digits: int) -> dict[str, Any]:
    return {
        "rank": rank.rank,
        "steps": int(rank.steps),
        "step_ms": rounded(rank.step_ms, digits),
        "communication_ms": rounded(rank.communication_ms, digits),
        "waiting_ms": rounded(rank.waiting_ms, digits),
    }


def _site(site: SiteCost, digits: int) -> dict[str, Any]:
    return {
        "where": site.where,
        "op": site.op,
        **_library(site),
        "clock_ms": rounded(site.clock_ms, digits),
        "true_ms": rounded(site.true_ms, digits),
        "wait_ms": rounded(site.wait_ms, digits),
        "copy_ms": rounded(site.copy_ms, digits),
        "backward_ms": rounded(site.backward_ms, digits),
        "wait_kind": site.wait_kind,
        "waited_for": [_cause(cause, digits) for cause in site.waited_for],
    }


def _inside(loop: LoopProfile, site: SiteCost, digits: int) -> dict[str, Any]:
    costs = loop.modules.within(site) if site.where else []
    modules = [
        Cause(site.where, next((each.op for each in cost.operators), None), cost.true_ms, cost.holder.name)
        for cost in costs
        if cost.holder.model is not None
    ]
    return {
        **({"modules": [_cause(cause, digits) for cause in modules]} if modules else {}),
        "operators": _operators(loop, loop.operators.of(site.members), digits),
        "functions": [
            {"name": each.name, "true_ms": rounded(each.true_ms, digits), "callers": list(each.callers)}
            for each in loop.functions.of(site)
        ],
    }


def _own_time(loop: LoopProfile, cost: ModuleCost, digits: int) -> dict[str, Any]:
    return {
        "true_ms": rounded(cost.true_ms, digits),
        "backward_ms": rounded(cost.backward_ms, digits),
        **_arithmetic(loop, cost.arithmetic if loop.windows else UNCOUNTED, cost.true_ms),
        "operators": _operators(loop, cost.operators, digits),
    }


def _operators(loop: LoopProfile, costs: Sequence[OperatorCost], digits: int) -> list[dict[str, Any]]:
    return [
        {
            "op": cost.op,
            "shapes": None if cost.shapes is None else [list(shape) for shape in cost.shapes],
            "dtypes": None if cost.dtypes is None else [dtype or None for dtype in cost.dtypes],
            "calls": _digits(cost.calls or None),
            "true_ms": rounded(cost.true_ms, digits),
            "backward_ms": rounded(cost.backward_ms, digits),
            **_arithmetic(loop, cost.arithmetic, cost.true_ms),
            "kernels": [{"name": name, "true_ms": rounded(ms, digits)} for name, ms in cost.kernels.items()],
        }
        for cost in costs[:_MOST_OPERATORS]
    ]


def _arithmetic(loop: LoopProfile, arithmetic: Arithmetic, ms: float) -> dict[str, Any]:
    rate = rate_of(arithmetic, ms, loop.peak)
    return {
        "flops": rounded(arithmetic.flops, 0),
        "bytes": rounded(arithmetic.bytes, 0),
        **({"at_least": True} if not arithmetic.complete and (arithmetic.flops or arithmetic.bytes) else {}),
        "of_peak": rounded(rate.of_peak, 4),
        "of_bandwidth": rounded(rate.of_bandwidth, 4),
    }


def _digits(value: float | None) -> float | None:
    return None if value is None or not math.isfinite(value) else float(f"{value:.6g}")


def _cause(cause: Cause, digits: int) -> dict[str, Any]:
    return {"where": cause.where, "op": cause.op, **_library(cause), "ms": rounded(cause.ms, digits)}


def _library(place: SiteCost | Cause) -> dict[str, str | None]:
    named = {"module": place.module, "activity": place.activity} if place.module or place.activity else {}
    return named | ({"function": place.function} if place.function else {})


def _finding(finding: Finding) -> dict[str, Any]:
    return {
        "id": finding.id,
        "kind": finding.kind,
        "where": finding.where,
        "loop": None if finding.loop == NO_LOOP else finding.loop,
        "rank": finding.rank,
        "saves": rounded(finding.saves, 4),
        **({"at_most": True} if finding.at_most else {}),
        **({"touches": rounded(finding.touches, 4)} if finding.touches is not None else {}),
        "overlaps": list(finding.overlaps),
        "changes_results": bool(finding.changes_results),
        "why": finding.why,
        "fix": finding.fix.text,
        "advice": finding.fix.advice,
        "edits": [{"path": e.path, "line": e.line, "old": e.old, "new": e.new} for e in finding.fix.edits],
        "sketch": finding.fix.sketch,
        **({"memory": finding_memory(finding.memory)} if finding.memory else {}),
    }
