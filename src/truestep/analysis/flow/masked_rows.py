"""The work on rows that a mask later throws away, back to where rows mix."""

from collections.abc import Callable
from math import lcm, prod
from typing import NamedTuple

from truestep.analysis.flow.actions import Action, Argument, Content
from truestep.analysis.flow.graph import DataFlow
from truestep.analysis.flow.linking import READ_OUT
from truestep.analysis.flow.needs import NeededPart
from truestep.analysis.flow.row_wise import free_axes, run_of
from truestep.analysis.flow.sizes import elements_of, is_weight, results_of, stored, unexpanded
from truestep.analysis.flow.zeros import Masks


class _Kept(NamedTuple):
    """Of a result's memory, cut into `rows` equal pieces, those that are needed."""

    parts: dict[object, float]  # by what tells them apart: two readers under one mask need the same
    rows: int
    by: Action

    @property
    def part(self) -> float:
        return sum(self.parts.values())


def masked_rows(
    flow: DataFlow, filled: float, has_fixed_numbers: Callable[[Action], bool]
) -> dict[Action, NeededPart]:
    """`filled` is as for `Needs`."""
    masks = Masks(flow, has_fixed_numbers)
    kept = _Walk(flow, masks, set()).kept
    # Where a residual stream comes from layers that mix rows, only its last block could skip any.
    streams = {
        own.by
        for action, own in kept.items()
        if any(
            each.content in masks.learned and each.content.source not in kept for each in _sum(action, own)
        )
    }
    if streams:
        kept = _Walk(flow, masks, streams).kept
    # The backward pass of a slice fills the whole result with zeros.
    kept |= {
        view: own for each, own in kept.items() for view in each.users if not (view.gives or view.backward)
    }
    return {
        action: NeededPart(min(own.part / filled, 1.0), own.by, "masked", True)
        for action, own in kept.items()
    }


def _sum(action: Action, kept: _Kept) -> list[Argument]:
    """The two terms, if it adds vectors of activations."""
    terms = [each for each in action.arguments if each.elements > kept.rows and not is_weight(each)]
    return terms if action.name in ("aten::add", "aten::add_") and len(terms) == 2 else []


class _Walk:
    def __init__(self, flow: DataFlow, masks: Masks, streams: set[Action]) -> None:
        """From the masking actions in `streams`, it stops at a sum of activations."""
        self._masks = masks
        self.kept: dict[Action, _Kept] = {}
        for action in reversed(flow.actions):
            if action.backward or action.sealed or not (action.gives and action.arguments):
                continue
            results = results_of(action)
            kept = self._of_result(results[0].content) if len(results) == 1 else None
            if kept and _is_row_wise(action, kept.rows) and not (kept.by in streams and _sum(action, kept)):
                self.kept[action] = kept

    def _of_result(self, content: Content) -> _Kept | None:
        if content.weight or content.escapes or not content.ended:
            return None
        uses: list[_Kept] = []
        for reader in content.readers:
            if not reader.backward and (reader.gives or reader.name in READ_OUT or reader.sealed):
                own = [self._use(reader, each) for each in reader.arguments if each.content is content]
                if not (own and all(own)):
                    return None
                uses += filter(None, own)
        if not uses:
            return None
        parts = {key: part for each in uses for key, part in each.parts.items()}
        kept = _Kept(parts, lcm(*(each.rows for each in uses)), max(uses, key=lambda each: each.part).by)
        return kept if kept.part < 1 else None

    def _use(self, reader: Action, argument: Argument) -> _Kept | None:
        uses: list[_Kept | None] = []
        if (onward := self.kept.get(reader)) and (axes := free_axes(reader, argument)):
            uses.append(_in_memory(argument, run_of(axes, onward.rows), onward.parts, onward.by))
        if mask := self._masks.on(reader, argument):
            parts: dict[object, float] = {(mask.root, mask.part): mask.part}
            uses.append(_in_memory(argument, _run_under(argument, mask.shape), parts, reader))
        return min(filter(None, uses), key=lambda each: (each.rows, each.part), default=None)


def _is_row_wise(action: Action, rows: int) -> bool:
    every = (free_axes(action, each) for each in action.arguments if not is_weight(each))
    return any(axes and run_of(axes, rows) is not None for axes in every)


def _run_under(argument: Argument, mask: tuple[int, ...]) -> int | None:
    """The stretch of its memory that meets only one element of a mask."""
    axes = list(zip(argument.shape, argument.tensor.strides, strict=False))
    padded = [(1, 0)] * (len(mask) - len(axes)) + axes
    pairs = zip(reversed(padded), reversed(mask), strict=False)
    return min((stride if size == own else 0 for (size, stride), own in pairs if own > 1), default=None)


def _in_memory(argument: Argument, run: int | None, parts: dict[object, float], by: Action) -> _Kept | None:
    size = elements_of(argument.content)
    if not (run and size) or size % run or stored(argument) < unexpanded(argument):
        return None
    if _may_skip_rows(argument, run, size):  # two such views may lay one mask over different rows
        parts = {(key, argument.number): part for key, part in parts.items()}
    return _Kept(parts, size // run, by)


def _may_skip_rows(argument: Argument, run: int, size: int) -> bool:
    axes = zip(argument.shape, argument.tensor.strides, strict=False)
    return prod(count for count, stride in axes if stride >= run) * run < size and argument.elements < size
