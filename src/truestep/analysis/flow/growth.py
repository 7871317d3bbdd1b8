"""Layers that are run again and again on a sequence that grows."""

from collections.abc import Iterator
from itertools import pairwise
from math import gcd
from typing import NamedTuple

from truestep.analysis.flow.actions import Action, Argument, downstream
from truestep.analysis.flow.graph import DataFlow
from truestep.analysis.sums import grouped

# A few positions may be added at once, as in streaming. More of the length is another input.
_MOST_ADDED = 0.5


class Lengthening(NamedTuple):
    earlier: Action  # the layer's call before
    # In the largest unit that divides both.
    length: int
    added: int
    elements: int  # that were added


def grown_layers(flow: DataFlow) -> dict[Action, Lengthening]:
    """Each call of a layer on an input that is that of its last call, but longer in one dimension."""
    calls = grouped(
        ((action.site, action.stack, weight.content.block), (action, given))
        for action in flow.actions
        if action.gives and not (action.backward or action.in_fetch)
        for weight, given in _weight_and_input(action)
    )
    found: dict[Action, Lengthening] = {}
    for own in calls.values():
        pairs = [(after, _growth(before, old, new)) for (before, old), (after, new) in pairwise(own)]
        grown = {action: growth for action, growth in pairs if growth}
        # A sequence may end and the next begin, but inputs of all lengths grow half of the time.
        if 2 * len(grown) > len(pairs) and len({each.elements for each in grown.values()}) == 1:
            found |= grown
    return found


def feeds_back(grown: dict[Action, Lengthening]) -> bool:
    """Whether what a layer gave has gone into its next input."""
    action, growth = next(reversed(grown.items()))
    return action in downstream([growth.earlier], lambda each: each.index <= action.index)


def _weight_and_input(action: Action) -> Iterator[tuple[Argument, Argument]]:
    weight = next((each for each in action.arguments if each.content.weight), None)
    given = next((each for each in action.arguments if not each.content.weight and each.shape), None)
    if weight and given and weight.content.weight and not weight.content.weight.is_buffer:
        yield weight, given


def _growth(earlier: Action, old: Argument, new: Argument) -> Lengthening | None:
    if len(old.shape) != len(new.shape):
        return None
    match [(before, after) for before, after in zip(old.shape, new.shape, strict=True) if before != after]:
        case [(before, after)] if 0 < after - before <= max(_MOST_ADDED * after, 1):
            rows = gcd(before, after)  # a layer may fold the batch into its positions
            return Lengthening(earlier, after // rows, (after - before) // rows, new.elements - old.elements)
    return None
