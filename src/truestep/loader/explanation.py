"""A plan in words."""

from collections.abc import Iterator
from itertools import compress
from typing import Any

from rich.filesize import decimal

from truestep.loader import device as devices
from truestep.loader.plan import Field, Part, Plan
from truestep.loader.sources.columns import Dense
from truestep.loader.transforms.chain import obstacles
from truestep.loader.transforms.steps import name_of, steps_of


class Explanation(str):
    """Text that a prompt or notebook shows as it would be printed."""

    def __repr__(self) -> str:
        return str(self)


def warning(plan: Plan) -> str | None:
    if plan.obstacles:
        advice = " If its samples never change, cache=True brings it on." if plan.cache_would_help else ""
        causes = "; ".join(plan.obstacles)
        return f"truestep.Loader is off its fast path and uses torch's DataLoader: {causes}.{advice}"
    if plan.slow_steps:
        causes = "; ".join(plan.slow_steps)
        return f"truestep.Loader runs these one sample at a time, and batches the rest: {causes}."
    return None


def explain(plan: Plan, residents: devices.Residents, workers: int) -> Explanation:
    """`workers` is how many processes will make the batches of a shared plan."""
    transform, batch_transform = plan.options.transform, plan.options.batch_transform
    if plan.obstacles:
        lines = ["Through torch's DataLoader, because:", *(f"  {obstacle}" for obstacle in plan.obstacles)]
        if plan.cache_would_help:
            lines.append("If the samples never change, cache=True brings them onto the fast path.")
        if plan.cached:
            lines.append("Samples come from the cache.")
        elif steps := steps_of(transform):
            lines += [
                "transform, where the samples have one size:",
                *_steps(steps, obstacles(steps, None), "  "),
            ]
        if plan.device is not None:
            lines.append(f"Each batch is copied to {plan.device}.")
    else:
        assert plan.source
        lines = [
            f"Fast path{', with per-sample steps' if plan.slow_steps else ''}: {plan.source.size:,} samples"
        ]
        kept = _kept(plan, residents)
        for part in plan.parts:
            if part.trace:
                lines += _traced(part, plan, kept)
                continue
            lines.append(part.table.name)
            for field, (place, _) in zip(part.fields, part.table.layout.places(), strict=True):
                lines.append(f"  sample{place}: {_field(field, plan, field in kept)}")
                lines += _steps(field.steps, field.obstacles, "    ")
        if plan.collate_fn:
            lines.append(f"collate_fn: {name_of(plan.collate_fn)}, on each batch's samples")
        if plan.shared and workers:
            lines.append(f"Batches are made this way in {workers} worker process{'es' * (workers > 1)}.")
        elif plan.shared:
            lines.append("Batches are made in this process, which proved quicker than waiting for workers.")
    if batch_transform is not None:
        lines.append(f"batch_transform: {name_of(batch_transform)}, on each whole batch")
    return Explanation("\n".join(lines))


def _traced(part: Part, plan: Plan, kept: list[Field]) -> Iterator[str]:
    assert part.trace
    program = part.trace.program
    yield f"{part.table.name}, by following its __getitem__"
    for read, field in zip(program.reads.values(), part.fields, strict=True):
        yield f"  {read.place} reads {_field(field, plan, field in kept)}"
        yield from _steps(field.steps, field.obstacles, "    ")
    for node, cause in program.report():
        yield f"  {node.place} {node.name}: {f'per sample, since it {cause}' if cause else 'batched'}"
    if part.trace.stopped:
        yield f"  The rest runs per sample. {part.trace.stopped}"


def _steps(steps: list[Any], causes: list[str | None], indent: str) -> Iterator[str]:
    for step, cause in zip(steps, causes, strict=True):
        yield f"{indent}{name_of(step)}: {f'per sample, since it {cause}' if cause else 'batched'}"


def _kept(plan: Plan, residents: devices.Residents) -> list[Field]:
    if plan.device is None or plan.device.type == "cpu" or plan.made_on_host:
        return []
    stored = plan.stored()
    fits = residents.choose(list(stored.values()), devices.current(plan.device), plan.options.device_memory)
    return list(compress(stored, fits))


def _bytes_held(data: Any) -> int:
    """Sliding windows overlap."""
    return int(min(data.nbytes, data.untyped_storage().nbytes()))


def _field(field: Field, plan: Plan, kept: bool) -> str:
    column, device = field.column, plan.device if field.final and not plan.made_on_host else None
    if field.images:
        return str(field.images)
    if not isinstance(column, Dense):
        return "Python objects, collated for each batch"
    text = str(column.form)
    if field.pipeline and field.steps:
        text += f" -> {field.pipeline.after}"
    text += f", {decimal(column.data.nbytes if kept else _bytes_held(column.data))} "
    if device is None or device.type == "cpu":
        return f"{text}on {column.data.device}"
    if not field.pipeline:
        return f"{text}on {column.data.device}, each batch copied to {device}"
    return f"{text}{'kept on' if kept else 'streamed to'} {device}"
