"""The values that models, embeddings and losses are given in a window, and those of masks.

No operator runs while the profiler is on. The CPU's memory is read directly, at the call, as NumPy may
refill it unseen. A tensor on a device is read once the profiler has stopped. A small one is held until then,
and a larger one is read only if the program has kept it.
"""

import contextlib
import weakref
from collections import Counter, UserDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from types import FrameType
from typing import Any, Generic, TypeVar

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from truestep.capture.facts import subnormals
from truestep.capture.facts.contents import compare, describe
from truestep.capture.facts.flow import FlowReader
from truestep.capture.facts.masks import local_masks, measure, saved_masks
from truestep.capture.facts.memory import Array, array_of, is_plain
from truestep.capture.memory.usage import gpu_usage
from truestep.capture.stacks.frames import MODULE_CALL, RUNS_BACKWARD, frames_from
from truestep.capture.stacks.places import Places
from truestep.trace.saved.values import GivenValue, MaskValue, TinyValues
from truestep.trace.saved.window_facts import WindowFacts

_MOST_VALUES, _MOST_CALLS = 48, 4  # in a step, and there from one call
_MOST_SAMPLED = 32  # layers' inputs in a step, each searched for subnormal numbers in about 20 µs
_MOST_MASKS, _MOST_MASKED = 24, 1 << 20  # in a step, and their elements, which take a millisecond or two
_MOST_ITEMS = 12  # of a list or dictionary
_MOST_READ = 16 << 20  # bytes in a step, which take about 10 ms
# Bytes. Copies are on the heap, by whose growth a window's size is judged. A larger array is read at once.
_LARGEST_COPY, _MOST_COPIED = 1 << 19, 4 << 20
_MOST_HELD, _HELD_SHARE = 32 << 20, 0.007  # of a device's memory: in bytes, and of the program's peak
_SMALLEST_BLOCK = 512  # that CUDA's allocator hands out
# What torch raises for a tensor or a frame that is not as expected, and NumPy where the program has made it
# strict. None of it may reach the program.
UNREADABLE = (AttributeError, LookupError, RuntimeError, TypeError, ValueError, ArithmeticError, Warning)
_pin = getattr(torch._C, "_WeakTensorRef")  # noqa: B009
V = TypeVar("V", GivenValue, MaskValue)


@dataclass(slots=True)
class _Seen(Generic[V]):
    value: V
    address: int  # of the tensor object
    pin: object  # keeps that address from being used again, but not the tensor's memory
    array: Array | None = None
    held: torch.Tensor | None = None
    weak: "weakref.ref[torch.Tensor] | None" = None
    version: int = 0


class ValueWatcher:
    def __init__(self, places: Places) -> None:
        self._places = places
        subnormals.delay_ns()  # not in a window
        self.clear()

    def clear(self) -> None:
        self.device_is_idle = False
        self._seen: list[_Seen[GivenValue]] = []
        self._masks: list[_Seen[MaskValue]] = []
        self._tiny: list[tuple[int, object, float]] = []  # an address, its pin and a share
        self._last: dict[tuple[int, int, str], int] = {}
        self._step, self._copied = -1, 0
        self._held: dict[int, int] = {}  # bytes, by address
        self._room: float | None = None
        self.next_step()

    def next_step(self) -> None:
        self._step += 1
        self._in_step: set[tuple[int, int]] = set()
        self._calls = Counter[tuple[int, int, str]]()
        self._read = self._masked = 0
        self._masks_in_step: set[tuple[int, int]] = set()
        self._sampled: dict[int, object] = {}  # addresses, with their pins

    def look(self, frame: FrameType) -> bool:
        """`frame` begins a module's call, a function's or a backward pass. Returns whether that took work."""
        with contextlib.suppress(*UNREADABLE), torch._C.DisableTorchFunction():
            if frame.f_code.co_name != RUNS_BACKWARD:
                return len(self._in_step) < _MOST_VALUES and self._look(frame)
            self._note_masks(saved_masks(frame.f_locals["t_outputs"]))
        return True

    def look_back(self, frame: FrameType) -> bool:
        """`frame` is the user's, and ends."""
        with contextlib.suppress(*UNREADABLE), torch._C.DisableTorchFunction():
            self._note_masks(local_masks(frame))
        return True

    def read(self, facts: WindowFacts, flow: FlowReader) -> None:
        """Once the profiler has stopped."""
        numbers = flow.numbers()
        self._fetch(facts, flow, numbers)
        facts.values.given = list(self._values())
        for seen in self._masks:
            if seen.array is not None:
                measure(seen.value, seen.array)
        facts.values.masks = [
            each.value for each in self._masks if each.value.axes and each.value.tensor >= 0
        ]
        facts.values.tiny = [
            TinyValues(block=facts.tensors[numbers[address]].block, role="activations", share=share)
            for address, _, share in self._tiny
            if address in numbers
        ]
        self._let_go(facts, flow)

    def _fetch(self, facts: WindowFacts, flow: FlowReader, numbers: dict[int, int]) -> None:
        written = {facts.tensors[each].block for action in facts.actions for each in action.written}
        for seen in self._every():
            held, seen.value.tensor = seen.weak() if seen.weak else seen.held, numbers.get(seen.address, -1)
            if held is not None and self.device_is_idle:
                is_doubtful = held.is_inference() and flow.block_of(held) in written
                seen.array = None if is_doubtful else _fetched(held, seen.version)

    def _every(self) -> list[_Seen[Any]]:
        return [*self._seen, *self._masks]

    def _values(self) -> Iterator[GivenValue]:
        for seen in self._seen:
            value = seen.value
            if seen.array is not None:
                describe(value, seen.array)
                if value.previous >= 0 and (before := self._seen[value.previous].array) is not None:
                    compare(value, seen.array, before)
            yield value

    def _look(self, frame: FrameType) -> bool:
        names, function = frame.f_locals, frame.f_code.co_name
        if function == MODULE_CALL:
            given: Iterable[tuple[Any, Any]] = (*enumerate(names["args"]), *names["kwargs"].items())
            callee, owner = type(names["self"]).__name__, id(names["self"])
        else:
            given, callee, owner = list(names.items()), function, 0
        if torch.compiler.is_compiling() or torch._C._is_tracing() or not (tensors := list(_tensors(given))):
            return False
        sampled = self._sample(tensors[0][1])
        if not (fresh := [(name, each) for name, each in tensors if each.grad_fn is None]):
            return sampled
        outermost = all(each.f_code.co_name != MODULE_CALL for each in frames_from(frame.f_back))
        fresh = [each for each in fresh if (outermost and owner) or not each[1].is_floating_point()]
        for name, tensor in fresh:
            if is_plain(tensor) and tensor.ndim:
                value = GivenValue(
                    step=self._step,
                    stack=self._places.stack_at(frame),
                    callee=callee,
                    argument=name,
                    shape=tuple(tensor.shape),
                    dtype=str(tensor.dtype).removeprefix("torch."),
                    outermost=outermost,
                )
                self._note(value, tensor, (value.stack, owner, name))
        return sampled or bool(fresh)

    def _sample(self, tensor: torch.Tensor) -> bool:
        has_room = len(self._sampled) < _MOST_SAMPLED and tensor._cdata not in self._sampled
        if not (subnormals.delay_ns() and has_room and subnormals.can_hold_tiny(tensor)):
            return False
        pin = self._sampled[tensor._cdata] = _pin(tensor)
        if share := subnormals.tiny_share(tensor):
            self._tiny.append((tensor._cdata, pin, share))
        return True

    def _note(self, value: GivenValue, tensor: torch.Tensor, call: tuple[int, int, str]) -> None:
        seen = _Seen(value, tensor._cdata, _pin(tensor), version=_version(tensor))
        if (seen.address, seen.version) in self._in_step or self._calls[call] >= _MOST_CALLS:
            return
        self._in_step.add((seen.address, seen.version))
        self._calls[call] += 1
        value.previous, self._last[call] = self._last.get(call, -1), len(self._seen)
        self._seen.append(seen)
        if self._read + tensor.nbytes > _MOST_READ:
            return
        self._read += tensor.nbytes
        if tensor.is_cuda:
            self._hold(seen, tensor)
        elif tensor.is_cpu and tensor.nbytes <= min(_LARGEST_COPY, _MOST_COPIED - self._copied):
            seen.array, self._copied = array_of(tensor).copy(), self._copied + tensor.nbytes
        elif tensor.is_cpu:
            describe(value, array_of(tensor))

    def _note_masks(self, tensors: Iterable[torch.Tensor]) -> None:
        if torch.compiler.is_compiling() or torch._C._is_tracing():
            return
        for tensor in (each for each in tensors if is_plain(each) and each.ndim):
            key, elements = (tensor._cdata, _version(tensor)), self._masked + tensor.numel()
            has_room = len(self._masks_in_step) < _MOST_MASKS and elements <= _MOST_MASKED
            if has_room and key not in self._masks_in_step:
                self._masks_in_step.add(key)
                self._masked = elements
                self._masks.append(
                    seen := _Seen(MaskValue(step=self._step), key[0], _pin(tensor), version=key[1])
                )
                if tensor.is_cpu:
                    measure(seen.value, array_of(tensor))
                elif tensor.is_cuda:
                    self._hold(seen, tensor)

    def _hold(self, seen: _Seen[V], tensor: torch.Tensor) -> None:
        if self._room is None:
            self._room = min(_HELD_SHARE * gpu_usage(tensor.device.index).peak, _MOST_HELD)
        storage = tensor.untyped_storage()
        held = self._held | {storage.data_ptr(): max(storage.nbytes(), _SMALLEST_BLOCK)}
        if sum(held.values()) <= self._room and not tensor.requires_grad:
            seen.held, self._held = tensor, held
        else:
            seen.weak = weakref.ref(tensor)

    def _let_go(self, facts: WindowFacts, flow: FlowReader) -> None:
        """Memory that only we have kept counts as freed after its last use."""
        blocks = {
            flow.block_of(seen.held): StorageWeakRef(seen.held.untyped_storage())
            for seen in self._every()
            if seen.held is not None
        }
        self.clear()
        ours = {block for block, storage in blocks.items() if storage.expired()}
        for begun, action in enumerate(facts.actions if ours else (), 1):
            for block in ours & {*action.made, *(facts.tensors[each].block for _, each in action.given)}:
                facts.blocks[block].freed = begun


def _tensors(named: Iterable[tuple[Any, Any]], depth: int = 2) -> Iterator[tuple[str, torch.Tensor]]:
    """None of the program's own methods is called."""
    for name, value in named:
        kind = type(value)
        if kind is torch.Tensor:
            yield _name(name), value
        elif depth and issubclass(kind, tuple | list | dict | UserDict):
            inner = _tensors(islice(_items(value), _MOST_ITEMS), depth - 1)
            yield from ((f"{_name(name)}.{key}", each) for key, each in inner)


def _items(holder: Any) -> Iterable[tuple[Any, Any]]:
    for kind in (tuple, list):
        if issubclass(type(holder), kind):
            return enumerate(kind.__iter__(holder))  # type: ignore[attr-defined]
    fields = holder if issubclass(type(holder), dict) else vars(holder).get("data")
    return dict.items(fields) if issubclass(type(fields), dict) else ()  # type: ignore[arg-type]


def _name(key: object) -> str:
    return str(key) if type(key) is int or (type(key) is str and key.isidentifier()) else "?"


def _version(tensor: torch.Tensor) -> int:
    """An inference tensor does not count its changes."""
    return -1 if tensor.is_inference() else tensor._version


def _fetched(tensor: torch.Tensor, version: int) -> Array | None:
    """None if it has changed since the call, or if the program has asked to be told of every wait."""
    if not is_plain(tensor) or _version(tensor) != version or torch.cuda.get_sync_debug_mode():
        return None
    with torch._C._DisableTorchDispatch():
        copy = tensor.detach().cpu()
    return array_of(copy).copy() if is_plain(copy) else None
