"""Make every field of some rows of one dataset: from its columns, or by its trace."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from truestep.loader.device import upload
from truestep.loader.feeds import Feed, Rng, Values
from truestep.loader.plan import Field, Part
from truestep.loader.sources.columns import Dense, Rows
from truestep.loader.tracing.edits import Edits, Unchanged
from truestep.loader.tracing.graph import Node
from truestep.loader.tracing.run import Run, Runner
from truestep.loader.tracing.stacking import Batch, samples, stacked


class Started(NamedTuple):
    fields: Callable[[], list[Values]]
    unchanged: Unchanged = lambda start, stop: True


class PartFeed(Protocol):
    def start(self, rows: Rows) -> Started:
        """As a Feed's, for all fields."""
        ...


class ColumnsFeed:
    """With `loose`, each field comes as a list of the samples' values, for a collate_fn."""

    def __init__(self, part: Part, feeds: list[Feed], loose: bool) -> None:
        self._feeds, self._fields, self._loose = feeds, part.fields, loose

    def start(self, rows: Rows) -> Started:
        pending = [feed.start(rows) for feed in self._feeds]
        if self._loose:
            pairs = zip(self._fields, pending, strict=True)
            return Started(lambda: [samples(_batch(field, values())) for field, values in pairs])
        return Started(lambda: [_collatable(values()) for values in pending])


class TraceFeed:
    """Where the method was followed only in part, it gives one field, of whole samples."""

    def __init__(self, part: Part, feeds: list[Feed], loose: bool, rng: Rng, edits: Edits | None) -> None:
        assert part.trace and part.fetch
        self._trace, self._loose, self._fetch = part.trace, loose, part.fetch
        reads = [_reader(field, feed) for field, feed in zip(part.fields, feeds, strict=True)]
        self._runner = Runner(part.trace.program, reads, rng, edits)

    def start(self, rows: Rows) -> Started:
        run = Run(self._runner, rows)
        if self._trace.rest:
            return Started(lambda: [self._finished(rows, run.outputs())], run.unchanged)
        return Started(lambda: self._fields(run.outputs()), run.unchanged)

    def _fields(self, batches: list[Batch]) -> list[Values]:
        program, seen = self._trace.program, set[int]()
        fields: list[Values] = []
        for node, batch in zip(program.outputs, batches, strict=True):
            if isinstance(batch, list) and not self._loose and type(node.example) is not list:
                batch = stacked(batch, node.example, program.forms[node]) or batch
            if isinstance(batch, Dense):
                # Editing one field must not change another.
                data = batch.data.contiguous()
                data = data.clone() if data.untyped_storage().data_ptr() in seen else data
                seen.add(data.untyped_storage().data_ptr())
                batch = Dense(data, batch.kind)
            fields.append(samples(batch, node.example) if self._loose else _collatable(batch))
        return fields

    def _finished(self, rows: Rows, batches: list[Batch]) -> list[Any]:
        program, rest, guards = self._trace.program, self._trace.rest, self._trace.guards
        assert rest
        nodes: list[Node] = [program.row, *program.outputs]
        columns = [samples(batch, node.example) for node, batch in zip(program.outputs, batches, strict=True)]
        made, holds = [], True
        for values in zip(rows.tolist(), *columns, strict=True):
            holds = holds and guards.hold()
            made.append(rest(dict(zip(nodes, values, strict=True))) if holds else self._fetch(values[0]))
        return made


def start_merged(parts: list[PartFeed], rows: Rows, owners: Rows, place: Callable[[Any], Any]) -> Started:
    """Make each row with the feed of the dataset that owns it. `place` brings their tensors to one device."""
    present = np.flatnonzero(np.bincount(owners)).tolist()
    if len(present) == 1:
        return parts[present[0]].start(rows)
    places = [np.flatnonzero(owners == owner) for owner in present]
    pending = [parts[owner].start(rows[at]) for owner, at in zip(present, places, strict=True)]
    back = np.argsort(np.concatenate(places))

    def merged(*pieces: Values) -> Values:
        pieces = tuple(map(place, pieces))
        tensors = [piece for piece in pieces if isinstance(piece, torch.Tensor)]
        if len(tensors) == len(pieces) and len({(t.shape[1:], t.dtype, t.device) for t in tensors}) == 1:
            return torch.cat(tensors).index_select(0, upload(torch.from_numpy(back), tensors[0].device))
        values = [value for piece in pieces for value in piece]
        return [values[at] for at in back.tolist()]

    def unchanged(*span: int) -> bool:
        return all(
            piece.unchanged(*at.searchsorted(span).tolist())
            for piece, at in zip(pending, places, strict=True)
        )

    return Started(lambda: list(map(merged, *(piece.fields() for piece in pending))), unchanged)


def _reader(field: Field, feed: Feed) -> Callable[[Rows], Callable[[], Batch]]:
    def start(rows: Rows) -> Callable[[], Batch]:
        pending = feed.start(rows)
        return lambda: _batch(field, pending())

    return start


def _batch(field: Field, values: Values | Dense) -> Batch:
    if not isinstance(values, torch.Tensor):
        return values
    assert field.pipeline
    return Dense(values, field.pipeline.after.kind)


def _collatable(values: Values | Dense) -> Values:
    if not isinstance(values, Dense):
        return values
    # DataLoader refuses PIL images, and collates a list place by place.
    return (
        samples(values)
        if values.kind == "pil" or (values.kind == "number" and values.data.ndim > 1)
        else values.data
    )
