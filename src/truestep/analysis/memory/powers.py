"""How each block that a window allocated grows with the batch."""

from collections.abc import Iterator
from math import prod

from truestep.analysis.arithmetic.traffic import element_bytes
from truestep.analysis.flow.actions import Content
from truestep.analysis.flow.sizes import elements_of, whole_of
from truestep.analysis.memory.blocks import Blocks
from truestep.analysis.operator_sets import aten

_PAIRING = aten("mm matmul linear einsum cdist cosine_similarity")  # they may meet each sample with each
_PICKING = aten("slice narrow split chunk index index_select")  # they may take a batch from a dataset
_UNSPLIT = 1 << 20  # bytes: CUDA's allocator leaves so small a rest on a block


def powers_of(blocks: Blocks, batch: int) -> dict[int, int]:
    """By what power of the batch size each grows. In doubt, it grows."""
    squares, fixed = set(_squares(blocks, batch)), _fixed(blocks, batch)
    sizes = {content.bytes for content in squares}
    found = {}
    for block, action in blocks.makers.items():
        if content := blocks.contents.get(block):
            is_square = content in squares or (action and action.backward and content.bytes in sizes)
            found[block] = (block not in fixed) * (2 if is_square else 1)
        else:
            results = action.gives if action and blocks.phase(action) != "optimizer" else []
            found[block] = int(any(each.block not in fixed for each in results))
    return found


def _fixed(blocks: Blocks, batch: int) -> set[int]:
    """What comes of data need not be a multiple of the batch, as with a graph's nodes or packed texts."""
    found, of_data, counts = set(blocks.of_weights), set[int](), set[int]()
    for action in blocks.flow.actions:
        given = (each.content for each in action.arguments if each.shape and not each.content.weight)
        has_data = action.in_fetch or any(
            each.block in of_data or (each.source is None and each.block not in found) for each in given
        )
        for content in (each for each in action.gives if each.block not in blocks.of_weights):
            elements = elements_of(content)
            is_order = action.name == "aten::randperm" and elements != batch  # of a whole dataset
            if elements > 1 and (has_data or (action.backward and elements in counts)):
                of_data.add(content.block)
                found.discard(content.block)
                counts.add(elements)
            elif is_order or elements == 1 or elements % batch:
                found.add(content.block)
    return found


def _squares(blocks: Blocks, batch: int) -> Iterator[Content]:
    """A matrix with a row and a column for each sample, as a contrastive loss has, and its results."""
    found = set[Content]()
    for action in (each for each in blocks.flow.actions if not each.backward):
        given = [each for each in action.arguments if each.shape]
        pairs = action.name in _PAIRING and len(given) == 2 and all(len(each.shape) == 2 for each in given)
        pairs = pairs and not any(e.content.weight or e.content.block in blocks.of_weights for e in given)
        inherited = {elements_of(each.content) for each in given if each.content in found}
        for content in action.gives:
            elements = elements_of(content)
            if elements and (elements in inherited or (pairs and elements % batch**2 == 0)):
                found.add(content)
                yield content


def spare_in(content: Content | None) -> int:
    """The bytes that the allocator has handed out beyond those that were asked for."""
    if not (content and (whole := whole_of(content))):
        return 0
    spare = content.bytes - elements_of(content) * element_bytes(whole.tensor.dtype)
    return spare if 0 < spare < min(content.bytes / 2, _UNSPLIT) else 0


def older_inputs(blocks: Blocks, batch: int) -> int:
    """The bytes of those that stay on the device, and have the batch's size. A dataset is larger."""
    facts, kind = blocks.flow.facts, blocks.memory.device.partition(":")[0]
    weights = {each.block for each in facts.weights} | {each.gradient for each in facts.weights}
    largest, read, picked = dict[int, tuple[int, tuple[int, ...]]](), set[int](), set[int]()
    for action in blocks.flow.actions:
        for tensor in (each.tensor for each in action.arguments if each.tensor.device == kind):
            record = facts.blocks[tensor.block]
            if not (record.bytes or record.freed >= 0 or tensor.block in weights):
                own = prod(tensor.shape) * element_bytes(tensor.dtype), tensor.shape
                largest[tensor.block] = max(largest.get(tensor.block, own), own)
                if action.name in _PICKING:
                    picked.add(tensor.block)
                if action in blocks.to_loss or blocks.phase(action) == "forward":
                    read.add(tensor.block)
    return sum(
        size
        for block, (size, shape) in largest.items()
        if block in read and batch in shape[: 1 if block in picked else 2]  # time may come first
    )
