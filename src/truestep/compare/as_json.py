"""The comparison as JSON. Its fields are a public contract, described in docs/compare.md."""

from typing import Any

from truestep.compare.memory import Footprint
from truestep.compare.model import Comparison, LoopChange
from truestep.report.as_json import digits_for, rounded
from truestep.report.memory_json import megabytes

FORMAT = 1  # fields are only ever added, which needs no new number


def to_dict(comparison: Comparison) -> dict[str, Any]:
    gate = comparison.gate
    return {
        "format": FORMAT,
        "loops": [_loop(loop) for loop in comparison.loops],
        "unmatched": [
            {
                "side": loop.side.lower(),
                "where": loop.where,
                "step_ms": rounded(loop.step_ms, digits_for(loop.step_ms)),
            }
            for loop in comparison.unmatched
        ],
        "gate": gate and {"percent": gate.percent, "outcome": gate.outcome, "reasons": gate.reasons},
        "warnings": comparison.warnings,
    }


def _ratio(value: float | None) -> float | None:
    return value and rounded(value, digits_for(value))


def _memory(before: Footprint, after: Footprint) -> dict[str, Any]:
    def sizes(old: float | None, new: float | None) -> dict[str, float | None]:
        return {"before_mb": megabytes(old), "after_mb": megabytes(new)}

    old, new = before.parts, after.parts
    return {
        "peak": sizes(before.peak, after.peak),
        "parts": {part: sizes(old[part], new[part]) for part in old} if old and new else None,
        "growth": sizes(before.growth, after.growth),
        "host_growth": sizes(before.host_growth, after.host_growth),
    }


def _loop(loop: LoopChange) -> dict[str, Any]:
    digits = digits_for(min(loop.before_ms, loop.after_ms))

    def times(before: float, after: float) -> dict[str, float | None]:
        return {"before_ms": rounded(before, digits), "after_ms": rounded(after, digits)}

    interval = loop.interval
    return {
        "before_where": loop.before_where,
        "after_where": loop.after_where,
        **times(loop.before_ms, loop.after_ms),
        "ratio": _ratio(loop.ratio),
        "interval": interval and [_ratio(interval.low), _ratio(interval.high)],
        "interval_basis": interval and interval.basis,
        "runs": list(loop.runs),
        "sample_ratio": _ratio(loop.sample_ratio),
        "achieved": rounded(loop.achieved, 4),
        "shares": {share: times(*pair) for share, pair in loop.shares.items()},
        "memory": loop.memory and _memory(*loop.memory),
        "lines": [
            {
                "before_where": line.before_where,
                "after_where": line.after_where,
                "text": line.text,
                "change": line.change,
                **times(line.before_ms, line.after_ms),
            }
            for line in loop.lines
        ],
        "findings": [
            {
                "id": each.id,
                "where": each.where,
                "status": each.status,
                "predicted": rounded(each.predicted, 4),
            }
            for each in loop.findings
        ],
    }
