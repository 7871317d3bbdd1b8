"""The JSON report's fields on memory. MB is a million bytes."""

from collections.abc import Mapping
from typing import Any

from truestep.analysis.memory.blocks import MemoryPart
from truestep.analysis.profile import LoopProfile
from truestep.findings.memory import Leak, PostMortem
from truestep.trace.timeline import Frame

_MOST_SITES = 200  # a large model has thousands


def megabytes(size: float | None) -> float | None:
    return None if size is None else round(size / 1e6, 6)


def loop_memory(loop: LoopProfile) -> dict[str, Any] | None:
    if not (use := loop.memory):
        return None
    step = use.step
    return {
        "device": use.device,
        "peak_mb": megabytes(use.peak),
        "reserved_mb": megabytes(use.reserved),
        "capacity_mb": megabytes(use.capacity),
        "parts": use.parts and _parts(use.parts),
        "unseen_mb": megabytes(use.unseen) if step else None,
        "peak_at": step
        and {"phase": step.peak.phase, "where": _where(step.peak.frame), "module": step.peak.module},
        "growth_mb": megabytes(use.rate_on(use.on_gpu)),
        "host_growth_mb": megabytes(use.rate_on(gpu=False)),
        "batch": use.batch,
        "largest_batch": use.largest_batch,
        "sites": [
            {"where": _where(frame), "module": module, "name": name, "part": part, "mb": megabytes(size)}
            for frame, module, name, part, size in (step.sites[:_MOST_SITES] if step else ())
        ],
    }


def finding_memory(told: Leak | PostMortem) -> dict[str, Any]:
    if isinstance(told, Leak):
        return {
            "device": told.device,
            "in_workers": told.growth.in_workers,
            "growth_mb": megabytes(told.growth.rate),
            "kept_mb": megabytes(told.growth.size),
            "name": told.name,
            "kept_at": _where(told.kept),
            "made_at": _where(told.made),
            "steps_left": None if told.steps_left is None else round(told.steps_left),
        }
    shortage = told.shortage
    return {
        "device": shortage.device,
        "phase": shortage.phase,
        "module": shortage.module or None,
        "wanted_mb": megabytes(shortage.wanted or None),
        "allocated_mb": megabytes(shortage.allocated),
        "reserved_mb": megabytes(shortage.reserved),
        "capacity_mb": megabytes(shortage.capacity),
        "needed_mb": megabytes(told.need),
        "parts": _parts(told.parts),
        "variables": [{"name": each.name, "mb": megabytes(each.bytes)} for each in shortage.holdings],
        "changes": [
            {"ids": list(ids), "advice": advice, "frees_mb": megabytes(frees), "fits": fits, "batch": batch}
            for (ids, frees, fits, batch, _), advice in told.remedies
        ],
    }


def _parts(parts: Mapping[MemoryPart, float]) -> dict[str, float | None]:
    return {name: megabytes(size) for name, size in parts.items()}


def _where(frame: Frame | None) -> str | None:
    return frame.where if frame else None
