"""Which tensors each operator of a window read, changed and made, from the profiler's own events.

Nothing runs between torch and its kernels for this. A dispatch mode would see more, but under one
several operators choose other formulas, and results change.
"""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._C._profiler import RecordScope, _EventType, _TensorMetadata

from truestep.trace.saved.memory import MemoryChange
from truestep.trace.saved.window_facts import NESTED, ActionRecord, BlockRecord, TensorRecord, WindowFacts

WHOLE_WINDOW = "truestep#window"
# Autograd's own nodes only call operators. A custom function may run any code, so it is one action.
_NODE = re.compile(rf"{WHOLE_WINDOW}|autograd::engine::|torch::autograd::[A-Z]\w+$|\w+Backward\d+$")
_OPERATOR, _MEMORY = _EventType.TorchOp, _EventType.Allocation
# They are in place, but change no element.
_RELABELLING = re.compile(r"aten::(detach|(un)?squeeze|t|transpose|as_strided|requires_grad|_coalesced)_$")
# They update their running statistics, though their schemas do not say so.
_STATISTICS = {f"aten::{name}batch_norm": (3, 4) for name in ("", "native_", "cudnn_", "miopen_")}
_IS_TRAINING = 5  # the position of that argument of theirs


class FlowReader:
    def __init__(self, facts: WindowFacts) -> None:
        self._facts = facts
        self._blocks: dict[int, int] = {}  # by address. Devices and the host share one space of those.
        # By the address of the tensor and its block. The profiler keeps the first from being used again.
        self._tensors: dict[tuple[int, int], int] = {}
        self.changes = defaultdict[torch.device, list[MemoryChange]](list)
        self.reserved = Counter[torch.device]()  # the most

    def read(self, events: Iterable[Any]) -> None:
        for event in sorted(_opened(events), key=lambda event: event.start_time_ns):
            if event.tag == _MEMORY:
                self._note_memory(event.extra_fields)
            elif not event.name.startswith("truestep#"):
                self._note_action(event)

    def block_of(self, tensor: torch.Tensor) -> int:
        """For a tensor that is still alive. -1 if no operator used its memory."""
        address = tensor.untyped_storage().data_ptr() if torch._C._has_storage(tensor) else 0
        return self._blocks.get(address or tensor._cdata, -1)

    def allocated(self) -> dict[int, int]:
        """By address, the blocks that were allocated in the window and not freed."""
        return {at: block for at, block in self._blocks.items() if self._facts.blocks[block].bytes}

    def numbers(self) -> dict[int, int]:
        """Of the tensors that operators were given, by their `_cdata`."""
        return {address: number for (address, _), number in self._tensors.items()}

    def mark_weights(self, numbers: dict[int, int]) -> None:
        """`numbers` is by each weight's `_cdata`, which stays when its `.data` is replaced."""
        for (address, _), tensor in self._tensors.items():
            self._facts.tensors[tensor].weight = numbers.get(address, -1)

    def _note_memory(self, fields: Any) -> None:
        blocks, size, device = self._facts.blocks, fields.alloc_size, fields.device
        changes, action, total = self.changes[device], len(self._facts.actions) - 1, fields.total_allocated
        # Also where it is allocated again: the freeing of an older block, or on another thread, is not seen.
        if (block := self._blocks.pop(fields.ptr, None)) is not None:
            blocks[block].freed = action + 1
        if block is not None and blocks[block].bytes:
            changes.append(MemoryChange(block, -blocks[block].bytes, action, max(total - max(size, 0), 0)))
        elif size < 0:
            changes.append(MemoryChange(-1, size, action, total))
        if size > 0:
            changes.append(MemoryChange(len(blocks), size, action, total))
            self.reserved[device] = max(self.reserved[device], fields.total_reserved)
            self._blocks[fields.ptr] = len(blocks)
            blocks.append(BlockRecord(size))

    def _note_action(self, outermost: Any) -> None:
        action, blocks = ActionRecord(outermost.correlation_id, [], [], []), self._facts.blocks
        self._facts.actions.append(action)
        first, seen, ahead = len(blocks), set[int](), [outermost]
        while ahead:
            event = ahead.pop()
            if (tag := event.tag) == _MEMORY:
                self._note_memory(event.extra_fields)
            elif tag == _OPERATOR:
                name, inputs = event.name, event.extra_fields.inputs
                action.sparse |= "sparse" in name
                changed = _changed(name, inputs)
                for position, metadata in _tensors_in(inputs):
                    if (block := self._block(metadata)) is None or (block >= first and blocks[block].bytes):
                        continue
                    action.sparse |= not blocks[block].plain
                    if event is outermost:
                        action.given.append((position, self._tensor(metadata, block)))
                    elif block not in seen:
                        action.given.append((NESTED, self._tensor(metadata, block)))
                    seen.add(block)
                    if position in changed and (event is outermost or blocks[block].plain):
                        action.written.append(self._tensor(metadata, block))
                ahead += reversed(event.children)
        action.written = list(dict.fromkeys(action.written))
        action.made = [at for at in range(first, len(blocks)) if blocks[at].bytes and blocks[at].freed < 0]

    def _block(self, metadata: Any) -> int | None:
        """None for a tensor with no elements."""
        address = plain = metadata.storage_data_ptr
        if not address:
            if 0 in metadata.sizes:
                return None
            address = metadata.impl_ptr
        if (block := self._blocks.get(address)) is None:
            block = self._blocks[address] = len(self._facts.blocks)
            self._facts.blocks.append(BlockRecord(plain=bool(plain)))
        return block

    def _tensor(self, metadata: Any, block: int) -> int:
        key, tensors = (metadata.impl_ptr, block), self._facts.tensors
        if key not in self._tensors:
            self._tensors[key], dtype = len(tensors), str(metadata.dtype).removeprefix("torch.")
            shape, strides = tuple(metadata.sizes), tuple(metadata.strides)
            tensors.append(TensorRecord(block, shape, strides, dtype, metadata.device.type))
        return self._tensors[key]


def _opened(events: Iterable[Any]) -> Iterator[Any]:
    """Operators and allocations, from inside labels and autograd's nodes too."""
    for event in events:
        tag = event.tag
        if tag == _OPERATOR and (_is_node(event.name) or event.extra_fields.scope == RecordScope.USER_SCOPE):
            yield from _opened(event.children)
        elif tag in (_OPERATOR, _MEMORY):
            yield event


@functools.lru_cache(maxsize=4096)
def _is_node(name: str) -> bool:
    return _NODE.match(name) is not None


def _tensors_in(inputs: list[Any]) -> Iterator[tuple[int, Any]]:
    for position, given in enumerate(inputs):
        if type(given) is _TensorMetadata:
            yield position, given
        elif type(given) is list:
            yield from ((position, each) for each in given if type(each) is _TensorMetadata)


def _changed(name: str, inputs: list[Any]) -> Iterable[int]:
    if name in _STATISTICS:
        return _STATISTICS[name] if inputs[_IS_TRAINING:] and inputs[_IS_TRAINING] else ()
    return _mutable(name, len(inputs))


@functools.lru_cache(maxsize=4096)
def _mutable(name: str, count: int) -> Iterable[int]:
    """The arguments that any form of an operator with this many may change."""
    if name.startswith("c10d::"):  # their schemas do not say
        return range(count)
    if _RELABELLING.match(name) or name == "aten::record_stream":
        return ()
    schemas = torch._C._jit_get_schemas_for_operator(name) if "::" in name else []
    return {
        position
        for schema in schemas
        if len(schema.arguments) == count
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    }
