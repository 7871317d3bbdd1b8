"""Keep a batch from holding much more than its samples need.

DataLoader has one sample's values in hand at a time, and a view such as `volumes[k]` costs it nothing.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from truestep.loader.sources.columns import is_pil
from truestep.loader.tracing import rules
from truestep.loader.tracing.graph import Node, Stop

_MOST_WASTED = 4 << 10  # bytes: gathering them takes about as long as DataLoader spends on a sample
_LARGEST_TRIED = 8 << 20  # a batched form is tried on eight samples at once
_MOST_HELD, _MOST_HELD_PER_KEPT = 8 << 20, 16  # bytes for a sample, on the way to what it returns


def nbytes(value: Any) -> int:
    if is_pil(value):
        return int(4 * value.width * value.height)
    if isinstance(value, torch.Tensor | np.ndarray):
        return int(value.nbytes)
    return 8 * (1 + (len(value) if type(value) is list else 0))


def is_view(node: Node) -> bool:
    """Whether it lies in the dataset's own memory."""
    return node.owner is None and not node.is_step and isinstance(node.example, torch.Tensor | np.ndarray)


def is_too_large_to_try(node: Node) -> bool:
    return any(nbytes(each.example) > _LARGEST_TRIED for each in (node, *node.operands))


def mostly_unused(
    nodes: Sequence[Node], wanted: dict[Node, float], inputs_of: Callable[[Node], list[Node]]
) -> set[Node]:
    """The large views of which little is taken. `wanted` has the roots, and how many values of each."""
    found = set()
    for node in reversed(nodes):
        if node not in wanted:
            continue
        count = math.prod(node.example.shape) if isinstance(node.example, torch.Tensor | np.ndarray) else 1
        used = min(wanted[node], count)
        if is_view(node) and used < count / 2 and nbytes(node.example) * (1 - used / count) > _MOST_WASTED:
            found.add(node)
        selects = is_view(node) or (not node.opaque and not node.is_step and _only_selects(node, wanted))
        for each in node.inputs if node in found else inputs_of(node):
            wanted[each] = wanted.get(each, 0) + (used if selects else math.inf)
    return found


def check_held(made: Sequence[Node], outputs: Sequence[Node]) -> None:
    held, kept = (sum(nbytes(node.example) for node in nodes) for nodes in (made, outputs))
    if held > max(_MOST_HELD, _MOST_HELD_PER_KEPT * kept):
        largest = max(made, key=lambda node: nbytes(node.example))
        raise Stop(f"a batch would hold {held / 1e6:,.0f} MB for each sample, and keep little", at=largest)


def _only_selects(node: Node, wanted: dict[Node, float]) -> bool:
    """A question about a value's form takes none of what it holds."""
    return not wanted[node] or (bool(node.args) and rules.category_of(node) == "move")
