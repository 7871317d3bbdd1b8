"""Decide how an epoch's batches are to be made, and say why."""

import multiprocessing
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from types import FunctionType
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, default_convert

from truestep.loader.annotations import is_annotation
from truestep.loader.images import ImageColumn, ImageFiles
from truestep.loader.images.pipeline import ImagePipeline
from truestep.loader.keys import leaf_keys, maker_of, sampler_key
from truestep.loader.options import Options
from truestep.loader.sources.cache import Cache
from truestep.loader.sources.columns import Column, Dense, Loose, Unsupported
from truestep.loader.sources.originals import patched_function
from truestep.loader.sources.source import Source, source_of
from truestep.loader.sources.state import only_seeds, seeds_torch, share_state
from truestep.loader.sources.table import Table, stock_table
from truestep.loader.tracing.edits import Edits
from truestep.loader.tracing.trace import Trace, Tracer
from truestep.loader.transforms.chain import Pipeline, obstacles
from truestep.loader.transforms.lowering import takes_array_as_tensor
from truestep.loader.transforms.steps import name_of, steps_of, stock_name


@dataclass(eq=False)
class Field:
    """A column, and the steps that each of its values has yet to go through."""

    column: Column
    steps: list[Any]
    targets: bool = False
    # For a mask: the field of its image, whose steps and draws it shares.
    leader: "Field | None" = None
    # Otherwise a traced method computes more from it, so it stays where the dataset has it.
    final: bool = True

    @cached_property
    def pipeline(self) -> Pipeline | None:
        """None unless every step is batched."""
        if not isinstance(self.column, Dense):
            return None
        if self.leader:
            return self.leader.pipeline and self.leader.pipeline.for_mask(self.steps, self.column.form)
        pipeline = Pipeline(self.steps, self.column.form)
        return pipeline if pipeline.covers == len(self.steps) else None

    @cached_property
    def images(self) -> ImagePipeline | None:
        return ImagePipeline(self.column, self.steps) if isinstance(self.column, ImageColumn) else None

    @cached_property
    def obstacles(self) -> list[str | None]:
        """For each step, why it runs on each sample."""
        if self.images:
            return self.images.obstacles
        if self.pipeline:
            return [None] * len(self.steps)
        if isinstance(self.column, Dense):
            return obstacles(self.steps, self.column.form)
        found = obstacles(self.steps, None)
        return [found[0] or "is given samples of different sizes or types", *found[1:]] if found else []


@dataclass
class Part:
    """One of the datasets that hold the samples: there are several only under a ConcatDataset."""

    table: Table
    fields: list[Field]
    # For a dataset whose own __getitem__ was followed. The fields are then what that reads.
    trace: Trace | None = None
    tracer: Tracer | None = None
    fetch: Callable[[int], Any] | None = None

    @classmethod
    def traced(cls, dataset: Any, key: Any, tracer: Tracer, transform: Any) -> "Part":
        trace, as_key = tracer.trace(dataset, key, transform), maker_of(key)
        fields = [
            Field(
                read.column,
                [step.function for step in read.steps],
                final=not trace.rest and trace.program.is_final(node),
            )
            for node, read in trace.program.reads.items()
        ]
        table = Table(type(dataset).__name__, trace.layout, [Loose(range(len(dataset)))])
        return cls(table, fields, trace, tracer, lambda row: dataset[as_key(row)])

    @classmethod
    def of(cls, table: Table, transform: Any) -> "Part":
        fields = [Field(column, []) for column in table.columns]
        fields[0].steps = (steps_of(table.transform) + steps_of(transform))[table.steps_done :]
        first, steps = fields[0].column, fields[0].steps
        if isinstance(first, Dense) and first.kind == "array" and table.transform is None:
            as_tensor = takes_array_as_tensor(steps, first.form.shape)
            fields[0].column = Dense(first.data, "tensor" if as_tensor else "array")
        if table.target_transform is not None:
            fields[1] = Field(table.columns[1], steps_of(table.target_transform), targets=True)
        for at, each in enumerate(fields):
            if at and _is_mask(each.column) and steps and table.transform is None and not each.steps:
                follower = Field(each.column, steps, leader=fields[0])
                fields[at] = follower if follower.pipeline else each
        return cls(table, fields)

    @property
    def sample_bytes(self) -> int:
        pipelines = [field.pipeline for field in self.fields if field.pipeline]
        images = sum(field.images.sample_bytes for field in self.fields if field.images)
        read = images + sum(max(pipeline.before.nbytes, pipeline.after.nbytes) for pipeline in pipelines)
        return max(read, self.trace.program.sample_bytes if self.trace else 0)

    @property
    def needs_workers(self) -> bool:
        """Whether the fast path would do on one thread what may be too much for one. Labels are cheap."""
        return any(self.slow_steps()) if self.trace else any(self.fields[0].obstacles)

    @property
    def waits_for_the_loop(self) -> bool:
        """Whether its batches are made one at a time, as code of the user's may be run for them."""
        if self.trace:
            return bool(self.trace.rest or self.trace.program.in_turn)
        return any(self.slow_steps())

    @property
    def reads_unwatched(self) -> bool:
        """Whether it reads data in which an edit would go unnoticed."""
        return bool(self.trace and (self.trace.guards.blind or Edits(self.trace.program).live))

    @property
    def annotated(self) -> bool:
        """Whether it has masks or boxes that are not batched with their images."""
        columns = [each.column for each in self.fields[1:] if not each.leader]
        return any(map(_is_mask, columns)) or any(
            isinstance(column, Loose) and any(map(is_annotation, column.items[:1])) for column in columns
        )

    @property
    def own_steps(self) -> list[Any]:
        """The steps that run code of the user's."""
        slow = [
            step for each in self.fields for step, why in zip(each.steps, each.obstacles, strict=True) if why
        ]
        return [step for step in slow if stock_name(step) in (None, "Lambda") or hasattr(step, "transforms")]

    @property
    def batched_steps(self) -> int:
        causes = [why for each in self.fields for why in each.obstacles]
        causes += [why for node, why in self.trace.program.report() if node.is_step] if self.trace else []
        return causes.count(None)

    def slow_steps(self) -> Iterator[str]:
        for each in self.fields:
            for step, why in zip(each.steps, each.obstacles, strict=True):
                if why:
                    yield f"target_transform ({name_of(step)})" if each.targets else f"{name_of(step)} {why}"
        if self.trace:
            yield from (
                f"{node.name} at {node.place} {why}" for node, why in self.trace.program.report() if why
            )
            yield from [self.trace.stopped] if self.trace.stopped else []


def _is_mask(column: Column) -> bool:
    return isinstance(column, Dense) and column.kind == "mask"


@dataclass
class Plan:
    options: Options
    # What sends the epoch through torch's DataLoader. Empty on the fast path.
    obstacles: list[str] = field(default_factory=list)
    # Where the samples are, if they are all in memory.
    source: Source | None = None
    parts: list[Part] = field(default_factory=list)
    cached: bool = False
    cache_would_help: bool = False
    # The user's, where the fast path hands it the samples.
    collate_fn: Callable[[list[Any]], Any] | None = None
    key: Any = 0  # an index like the sampler's
    # Whether the loader's workers may share the per-sample work.
    shared: bool = False
    # Whether a batch must hold what a traced dataset does when it is asked for. Workers would have a copy.
    watched: bool = False

    @property
    def waits_for_the_loop(self) -> bool:
        """Whether batches are made one at a time."""
        return self.shared or any(
            part.waits_for_the_loop or (self.watched and part.reads_unwatched) for part in self.parts
        )

    @property
    def decodes(self) -> bool:
        return any(each.images for part in self.parts for each in part.fields)

    @property
    def made_on_host(self) -> bool:
        """Whether whole batches are made where the dataset has its samples, and only then moved."""
        return self.shared or self.collate_fn is not None

    @property
    def own_code(self) -> list[Any]:
        """What is called for each sample or batch, and could do anything."""
        steps = [step for part in self.parts for step in part.own_steps]
        steps += [step for part in self.parts if part.trace for step in part.trace.unknown_steps]
        return [*steps, self.collate_fn]

    @property
    def device(self) -> torch.device | None:
        device: torch.device | None = self.options.device
        return device

    def stored(self) -> dict[Field, torch.Tensor]:
        """The data of the fields that can be made on any device."""
        batched = [each for part in self.parts for each in part.fields if each.pipeline and each.final]
        return {each: each.column.data for each in batched if isinstance(each.column, Dense)}

    @cached_property
    def slow_steps(self) -> list[str]:
        return list(dict.fromkeys(step for part in self.parts for step in part.slow_steps()))


def loader_obstacles(loader: DataLoader[Any], collate_fn: Any) -> list[str]:
    """What keeps a loader with these arguments off the fast path, whichever map-style dataset it has."""
    found = []
    if isinstance(loader.dataset, IterableDataset):
        found.append(f"{type(loader.dataset).__name__} is an IterableDataset")
    if loader.batch_sampler is None:
        found.append("batch_size=None turns batching off")
    if collate_fn not in (default_collate, default_convert if loader.batch_sampler is None else None):
        found.append(f"collate_fn ({name_of(collate_fn)}) needs the samples one by one")
    return found


@dataclass
class Memory:
    """What a loader has learnt of its dataset in earlier epochs."""

    cache: Cache = field(default_factory=Cache)
    tracers: dict[int, Tracer] = field(default_factory=dict)
    key: Any = 0  # the last index that a sampler of the user's gave


def make_plan(loader: DataLoader[Any], collate_fn: Any, options: Options, memory: Memory) -> Plan:
    # A collate_fn can be given fetched samples, unless it belongs in workers that cannot follow a plan.
    hindrance = _worker_obstacle(loader)
    collates = collate_fn is not default_collate and loader.batch_sampler is not None and not hindrance
    plan = Plan(options, loader_obstacles(loader, default_collate if collates else collate_fn))
    plan.collate_fn, plan.key = collate_fn if collates else None, sampler_key(loader, memory.key)
    if isinstance(loader.dataset, IterableDataset):
        if options.cache:
            raise TypeError(
                "cache=True needs a map-style dataset: an IterableDataset has no indices to cache by"
            )
        return plan
    # Samples need not stack if the user's own code puts them together, or keeps like with like.
    may_differ = bool(plan.obstacles) or collates or loader.batch_size in (None, 1)
    try:
        source = source_of(loader.dataset)
        if options.cache:
            parts = _cached_views(plan, loader, source, memory)
            if not parts:
                source, parts = _cached_parts(plan, source, memory.cache, may_differ)
        else:
            plan.cache_would_help = not plan.obstacles
            keys = leaf_keys(loader.dataset, plan.key)
            parts = [
                _part(plan, loader, leaf, keys[at], memory.tracers.setdefault(at, Tracer()))
                for at, leaf in enumerate(source.leaves)
            ]
    except Unsupported as error:
        if options.cache:
            raise TypeError(f"cache=True cannot be used: {error}") from None
        plan.obstacles.append(str(error))
        return plan
    plan.source, plan.parts, plan.cache_would_help = source, parts, False
    _check_rows(source, [part.table for part in parts])
    if not plan.obstacles:
        plan.obstacles += _obstacles_in_parts(plan, may_differ)
    plan.watched = not loader.num_workers
    if loader.num_workers and not plan.obstacles:
        plan.shared = collates or any(part.needs_workers for part in parts)
        plan.obstacles += [*plan.slow_steps, hindrance] if plan.shared and hindrance else []
    return plan


def _worker_obstacle(loader: DataLoader[Any]) -> str | None:
    """Why the loader's workers could not make batches by a plan."""
    if not loader.num_workers:
        return None
    context = loader.multiprocessing_context
    method = context.get_start_method() if context else multiprocessing.get_start_method(allow_none=True)
    if (method or multiprocessing.get_all_start_methods()[0]) != "fork":
        why = "are not forked"  # each would trace the dataset and load the kernels again, in every epoch
    elif not only_seeds(loader.worker_init_fn):
        why = "have a worker_init_fn that does more than seed"
    else:
        return None
    choice = "with num_workers=0 the other steps would be batched"
    return f"the {loader.num_workers} workers, which {why}, share such per-sample work ({choice})"


def _part(plan: Plan, loader: DataLoader[Any], leaf: Any, key: Any, tracer: Tracer) -> Part:
    try:
        part = Part.of(stock_table(leaf), plan.options.transform)
        return _followed(plan, loader, leaf, key, tracer, part) or part
    except Unsupported as error:
        if plan.obstacles or not isinstance(getattr(type(leaf), "__getitem__", None), FunctionType):
            raise
        if key is None:
            raise Unsupported(
                f"{error}, and is given indices that are negative or of several types"
            ) from None
        if loader.num_workers and not only_seeds(loader.worker_init_fn):
            raise Unsupported(f"{error}, which worker_init_fn may prepare for") from None
    return Part.traced(leaf, key, tracer, plan.options.transform)


def _followed(
    plan: Plan, loader: DataLoader[Any], leaf: Any, key: Any, tracer: Tracer, part: Part
) -> Part | None:
    """A stock dataset, traced, if more is batched once the user's own steps of its transform are followed."""
    if plan.obstacles or key is None or part.table.transform is None or not part.own_steps:
        return None
    if loader.num_workers and not only_seeds(loader.worker_init_fn):
        return None
    try:
        traced = Part.traced(leaf, key, tracer, plan.options.transform)
    except Unsupported:
        return None
    return traced if traced.batched_steps > part.batched_steps or not any(traced.slow_steps()) else None


def _cached_views(plan: Plan, loader: DataLoader[Any], source: Source, memory: Memory) -> list[Part]:
    """Traced parts, with their files decoded, if each makes several batched views of one image."""
    parts, keys = [], leaf_keys(loader.dataset, plan.key)
    for at, leaf in enumerate(source.leaves):
        try:
            parts.append(_part(plan, loader, leaf, keys[at], memory.tracers.setdefault(at, Tracer())))
        except Unsupported:
            return []
        viewed = [id(each.column) for each in parts[-1].fields if each.steps or each.images]
        if len(viewed) < 2 or len(set(viewed)) > 1 or any(parts[-1].slow_steps()):
            return []
    for at, part in enumerate(parts):
        for place, each in enumerate(part.fields):
            if isinstance(each.column, ImageFiles):
                images, _ = memory.cache.images(
                    at, part.table.name, each.column, source.rows_of(at), [], True
                )
                part.fields[place] = Field(images, each.steps, final=each.final)
    return parts


def _cached_parts(plan: Plan, source: Source, cache: Cache, may_differ: bool) -> tuple[Source, list[Part]]:
    parts, transform, whole = [], plan.options.transform, bool(plan.obstacles or plan.collate_fn)
    for at, leaf in enumerate(source.leaves):
        table = _stock_or_none(leaf)
        if table is None:
            rows = source.rows_of(at)
            table = cache.table(at, leaf, rows, transform, may_differ, whole=whole)
            source, plan.cached = source.renumbered(at, rows), True
        elif isinstance(table.columns[0], ImageFiles):
            table, plan.cached = cache.decoded(at, table, source.rows_of(at), transform, may_differ), True
        parts.append(Part.of(table, transform))
    return source, parts


def _stock_or_none(dataset: Any) -> Table | None:
    try:
        return stock_table(dataset)
    except Unsupported:
        return None


def _check_rows(source: Source, tables: list[Table]) -> None:
    for at, table in enumerate(tables):
        if source.rows is None:
            needed = source.size
        else:
            rows = source.rows if source.owners is None else source.rows[source.owners == at]
            needed = int(rows.max(initial=-1)) + 1
        if needed > len(table):
            raise ValueError(
                f"{table.name} gives its length as at least {needed}, but holds {len(table)} samples"
            )


def _obstacles_in_parts(plan: Plan, may_differ: bool) -> list[str]:
    first, *others = plan.parts
    if others and any(part.trace and part.waits_for_the_loop for part in plan.parts):
        return plan.slow_steps
    if any(other.table.layout != first.table.layout for other in others):
        return ["the parts of the ConcatDataset nest their fields in different ways"]
    for at, (place, _) in enumerate(first.table.layout.places()):
        pipelines = [part.fields[at].pipeline for part in plan.parts if not part.trace]
        shapes = {pipeline.after.shape for pipeline in pipelines if pipeline}
        if len(shapes) > 1 and not may_differ:
            raise ValueError(
                f"the parts of the ConcatDataset are ragged: sample{place} has shapes "
                f"{' and '.join(str(list(shape)) for shape in sorted(shapes))}, which cannot share a batch"
            )
    for part in plan.parts:
        if plan.options.transform is not None and part.annotated:
            return ["transform= is given each image together with its masks or boxes"]
        own = part.own_steps
        if len(own) > 1 and share_state(own):
            return [f"{' and '.join(map(name_of, own))} share state, so samples must pass through in turn"]
        if seeds_torch(own):
            return ["a transform seeds the generator that others draw from"]
        if any(each.steps for each in part.fields) and (patched := patched_function()):
            return [f"torchvision's {patched} has been replaced"]
    return []


def check_batchable(plan: Plan) -> None:
    """Left until an epoch begins, since the dataset may be given its transform after the loader is made."""
    for part in [] if plan.collate_fn else plan.parts:
        if not part.trace and any(
            each.pipeline and each.pipeline.after.kind == "pil" for each in part.fields
        ):
            raise TypeError(
                f"the samples of {part.table.name} hold PIL images, and a batch must contain tensors: "
                "end the transform with ToTensor or ToImage"
            )
