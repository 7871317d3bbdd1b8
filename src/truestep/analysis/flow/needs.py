"""Results of which only a part is used, or none, and the work that could be left out with the rest."""

import re
from functools import lru_cache
from math import prod
from typing import Literal, NamedTuple

from truestep.analysis.flow.actions import Action, Argument, Content, upstream
from truestep.analysis.flow.gates import open_part
from truestep.analysis.flow.graph import DataFlow
from truestep.analysis.flow.linking import READ_OUT
from truestep.analysis.flow.sizes import (
    CONVOLUTION,
    elements_of,
    ignored_share,
    is_weight,
    results_of,
    stored,
    weight_of,
)
from truestep.analysis.operator_sets import PRODUCTS
from truestep.analysis.stacks import Stacks
from truestep.analysis.sums import summed

Cause = Literal["picked", "entries", "diagonal", "ignored", "gated", "masked", "channels"]

_PAIRWISE = ("aten::cdist", "aten::cosine_similarity")
_ELEMENTWISE = re.compile(
    r"aten::(to|_to_copy|type_as|contiguous|clone|reshape|flatten|stack|cat|mul|div|neg|exp|pow|square|clamp"
    r"|(leaky_)?relu|gelu|silu|elu|mish|softplus|tanh|sigmoid|dropout)_?$"
)
_OFFSETS = ("aten::add", "aten::add_", "aten::sub")
_ROW_WISE = re.compile(r"aten::((log_)?softmax|(layer|rms)_norm)$")
_PICKS = ("aten::index", "aten::index_select", "aten::gather", "aten::take_along_dim")
_CUTS = ("aten::slice", "aten::narrow", "aten::select")
_DIAGONALS = ("aten::diag", "aten::trace", "aten::diagonal", "aten::linalg_diagonal")
_WEIGHS = re.compile(r"aten::(mul_?|where|einsum|bmm|matmul)$")


class NeededPart(NamedTuple):
    part: float
    by: Action  # that drops the rest
    cause: Cause
    is_rows: bool  # whole vectors are used or dropped, so the layers before could drop them too


def is_costly(action: Action) -> bool:
    return action.name in PRODUCTS or bool(CONVOLUTION.match(action.name)) or action.name in _PAIRWISE


@lru_cache(maxsize=4096)
def _may_shrink(name: str) -> bool:
    """Whether an operator of this name can be run for only a part of its result."""
    is_listed = name in PRODUCTS or name in _PAIRWISE or name in _OFFSETS
    return is_listed or any(each.match(name) for each in (CONVOLUTION, _ROW_WISE, _ELEMENTWISE))


def unread(flow: DataFlow, stacks: Stacks) -> set[Action]:
    """Branches off needed layers, whose results were freed unread. A whole pass is no branch."""
    kept = (each for each in flow.actions if any(_is_kept(each, content) for content in each.gives))
    # What a model reads for its own branches does not show that the program wants any of its results.
    read = (each for each in flow.actions if each.name in READ_OUT and not stacks.of(each.stack).module)
    wanted = upstream([*kept, *read]) | flow.training
    needed = wanted | flow.escaping | upstream(each for each in flow.actions if each.sealed)
    after_layers: set[Action] = set()
    for action in flow.actions:
        is_layer = action in wanted and is_costly(action)
        if is_layer or any(each in after_layers and each.step == action.step for each in action.sources):
            after_layers.add(action)
    own = (each for each in flow.actions if each.gives and not (each.backward or each.in_fetch))
    return {each for each in own if each in after_layers and each not in needed}


def _is_along_rows(action: Action) -> bool:
    """For a norm, or a softmax. The second argument of one is a shape, and of the other a dimension."""
    over, last = next(iter(action.inputs.values[1:]), None), len(action.arguments[0].shape) - 1
    return len(over) == 1 if isinstance(over, tuple) else over in (-1, last)


def _spread(reader: Action, argument: Argument) -> float | None:
    """How many times more of an argument may be needed than of the result. None if all of it may."""
    if is_costly(reader):
        return 1.0 if weight_of(reader) else None
    if reader.name in ("aten::stack", "aten::cat"):  # what is used may all lie in one kind of piece
        kinds = summed((_maker(each), each.elements) for each in reader.arguments)
        return sum(kinds.values()) / max(kinds[_maker(argument)], 1)
    return 1.0 if results_of(reader)[0].elements <= argument.elements else None


def _maker(argument: Argument) -> str | None:
    return argument.content.source.name if argument.content.source else None


def _is_kept(action: Action, content: Content) -> bool:
    """A layer's running statistics serve only that layer."""
    if content.weight:
        return "batch_norm" not in action.name
    return not content.ended


class Needs:
    """`filled` is the part of each batch that is not padding, which another finding is about."""

    def __init__(self, flow: DataFlow, filled: float) -> None:
        self._flow, self._filled = flow, filled
        self.of: dict[Action, NeededPart] = {}
        for action in reversed(flow.actions):
            if not (action.backward or action.sealed) and action.gives and (need := self._need(action)):
                self.of[action] = need

    def _need(self, action: Action) -> NeededPart | None:
        if not _may_shrink(name := action.name) or len(results := results_of(action)) != 1:
            return None
        if not (need := self._of_result(results[0], bool(_ROW_WISE.match(name)))):
            return None
        if CONVOLUTION.match(name):
            if need.by.name in _CUTS and need.by.inputs.values[1:2] == (1,) and action in need.by.sources:
                return need._replace(cause="channels", is_rows=False)
            return need if need.cause == "gated" else None
        if _ROW_WISE.match(name) and action.arguments:
            return need if need.is_rows and _is_along_rows(action) else None
        # The sum of two activations is a residual stream, of which every layer before has a part.
        if name in _OFFSETS and sum(bool(a.shape) and not is_weight(a) for a in action.arguments) != 1:
            return None
        return need

    def _of_result(self, whole: Argument, by_rows: bool) -> NeededPart | None:
        """`by_rows` says that one element of a row needs all of it."""
        content = whole.content
        if not (whole.shape and whole.elements and content.ended) or content.weight:
            return None
        size = elements_of(content)
        readers = [each for each in content.readers if not each.backward]
        uses: dict[object, NeededPart] = {}
        for reader in (each for each in readers if each.gives or each.name in READ_OUT or each.sealed):
            given = [each for each in reader.arguments if each.content is content]
            for argument in given:
                use = self._use(reader, argument, whole, readers, by_rows)
                # Readers that take the same rows of one tensor need them once.
                uses[argument.number, use.by if use.part < 1 else None] = use._replace(
                    part=min(use.part * argument.elements, stored(argument)) / size
                )
            if not given:
                return None
        if not uses or (part := sum(each.part for each in uses.values())) >= 1:
            return None
        main = max(uses.values(), key=lambda each: each.part)
        return main._replace(part=part, is_rows=all(each.is_rows for each in uses.values()))

    def _use(
        self, reader: Action, argument: Argument, whole: Argument, readers: list[Action], by_rows: bool
    ) -> NeededPart:
        """Of the view that a reader is given, the part that it needs."""
        is_rows = argument.shape[-1:] == whole.shape[-1:] and argument.tensor.strides[-1:] == (1,)
        if (need := self._dropped_by(reader, argument)) and (need.is_rows or not by_rows):
            return need._replace(is_rows=need.is_rows and is_rows)
        onward = self.of.get(reader)
        needs_rows = by_rows or is_costly(reader)
        if onward and (onward.is_rows or not needs_rows) and (spread := _spread(reader, argument)):
            return onward._replace(part=onward.part * spread, is_rows=onward.is_rows and is_rows)
        views = [each for each in readers if not each.gives and each.index < reader.index]
        is_diagonal = any(each.name in _DIAGONALS for each in views)
        cuts = (each for each in reversed(views) if each.arguments[0].elements > argument.elements)
        return NeededPart(1.0, next(cuts, reader), "diagonal" if is_diagonal else "picked", is_rows)

    def _dropped_by(self, reader: Action, argument: Argument) -> NeededPart | None:
        name, result = reader.name, next(iter(results_of(reader)), None)
        if argument.position == 0:
            if ignored := ignored_share(reader, self._flow.facts.values.given):
                return NeededPart(min((1 - ignored) / self._filled, 1.0), reader, "ignored", True)
            if name in _DIAGONALS and len(argument.shape) == 2:
                return NeededPart(1 / max(argument.shape), reader, "diagonal", False)
            if name in _PICKS and result and result.elements < argument.elements:
                is_rows = len(result.shape) > 1 and result.shape[-1:] == argument.shape[-1:]
                is_stacked = _maker(argument) == "aten::stack"
                cause: Cause = "gated" if is_stacked else "picked" if is_rows else "entries"
                return NeededPart(result.elements / argument.elements, reader, cause, is_rows)
        if _WEIGHS.match(name):
            rows = prod(argument.shape[:-1])
            gates = (each for each in reader.arguments if each.shape and each.elements <= rows)
            if part := next(filter(None, (open_part(each.content) for each in gates)), None):
                return NeededPart(part, reader, "gated", True)
        return None
