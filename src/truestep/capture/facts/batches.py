"""What a step's model is given. Only shapes are read, and no tensor is kept."""

import contextlib
import sys
from collections import UserDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from math import prod
from types import FrameType
from typing import Any, NamedTuple

import torch

from truestep.capture.stacks.frames import frames_from, module_of
from truestep.trace.saved.facts import IN_A_ROW, Intake

_IDS = (torch.int64, torch.int32)
_SEQUENCE_LAYERS = (torch.nn.RNNBase, torch.nn.MultiheadAttention)


class _Arguments(NamedTuple):
    """Those of one call."""

    shape: tuple[int, ...] = ()  # of the first tensor with two dimensions or more, or else of the first
    is_ids: bool = False
    disputed: bool = False
    more_ids: bool = False
    has_column: bool = False
    widths: tuple[int, ...] = ()

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape[1:] or (self.shape and self.is_ids) else len(self.shape)

    @property
    def ids(self) -> int:
        return prod(self.shape) if self.is_ids and len(self.shape) == 2 else 0


@dataclass(slots=True)
class StepInput:
    """What a step's model is given. A call with gradients comes before one without."""

    call: object = None
    model_id: int = 0
    stack: int = -1
    has_grad: bool = False
    passes: list[_Arguments] = field(default_factory=list)  # of that call, after each backward pass
    went_back: bool = False  # a backward pass has begun since the last of them
    unclear: bool = False
    more_ids: bool = False
    callers: list[str] = field(default_factory=list)

    def model(self, call: object, model_id: int, stack: int, frame: FrameType) -> bool:
        """`frame` is making the call. Returns whether it is now the one that counts."""
        has_grad = torch.is_grad_enabled()
        if self.call and has_grad == self.has_grad:
            first = self.passes[0]
            if call == self.call:
                if self.went_back:
                    self.passes.append(_arguments(frame))
                else:  # each call may be another sample, or the next moment of the same ones
                    self.unclear = self.more_ids = True
                self.went_back = False
                return False
            if first.shape[1:]:
                if first.ids or model_id == self.model_id:
                    other = _arguments(frame)
                    self.more_ids |= other.is_ids
                    self.unclear |= (
                        model_id == self.model_id or bool(other.ids)
                    ) and other.rows != first.rows
                return False
        elif self.has_grad:
            return False
        given = _arguments(frame)
        if self.call and (self.has_grad, len(self.passes[0].shape)) >= (has_grad, len(given.shape)):
            return False
        self.call, self.model_id, self.stack, self.has_grad = call, model_id, stack, has_grad
        self.passes, self.went_back, self.unclear, self.more_ids = [given], False, False, False
        return True

    def describe(self, model: object, callers: Iterable[FrameType]) -> None:
        """Note what is the same in every step."""
        self.unclear = len(self.passes[0].shape) + self.passes[0].is_ids > 2 and _takes_time_first(model)
        self.callers = list(dict.fromkeys(map(module_of, callers)))

    def add_to(self, intake: Intake, accumulates: bool) -> None:
        """With `accumulates`, a pass that the step repeats is on another batch each time."""
        given, shape = self.passes[0], self.passes[0].shape
        passes = self.passes if accumulates else [given]
        if intake.stack < 0:
            intake.stack, intake.callers = self.stack, self.callers
        intake.steps += 1
        intake.passes += len(passes)
        intake.rows += sum(each.rows for each in passes)
        intake.ids += sum(each.ids for each in passes)
        intake.unclear |= self.unclear or not shape or len(passes) < len(self.passes)
        intake.disputed |= given.disputed
        intake.more_ids |= self.more_ids or given.more_ids or len(passes) < len(self.passes)
        intake.columns += given.has_column
        widths = zip(intake.widths, given.widths, strict=False)
        if intake.steps <= IN_A_ROW and shape[:1] == intake.shape[:1]:
            intake.lengthened += any(old + 1 == new for old, new in widths)
        intake.first_shape = intake.first_shape or shape
        intake.reshaped |= bool(shape and intake.shape) and shape != intake.shape
        intake.varies |= intake.first_shape not in (shape, intake.shape)
        intake.shape, intake.widths = shape, given.widths


def batch_in(model: object, given: Mapping[str, Any]) -> int:
    """From the variables of a module's call. 0 where the first dimension may not count samples."""
    found = _described(given)
    is_unclear = found.disputed or (len(found.shape) + found.is_ids > 2 and _takes_time_first(model))
    return 0 if is_unclear else found.rows


def call_from(frame: FrameType) -> Mapping[str, Any]:
    """The variables of the call that a frame is making."""
    callee = next((each for each in frames_from(sys._getframe()) if each.f_back is frame), None)
    return callee.f_locals if callee else {}


def _arguments(frame: FrameType) -> _Arguments:
    return _described(call_from(frame))


def _described(given: Mapping[str, Any]) -> _Arguments:
    with contextlib.suppress(Exception), torch._C.DisableTorchFunction():  # a nested tensor has no shape
        tensors = [each for each in _tensors((*given["args"], *given["kwargs"].values())) if each.ndim]
        tensors = [each for each in tensors if each.ndim > 1] or tensors
        ids = [each for each in tensors if each.ndim == 2 and each.dtype in _IDS and not each.is_sparse]
        shape = tuple(map(int, tensors[0].shape))
        return _Arguments(
            shape,
            is_ids=tensors[0].dtype in _IDS,
            disputed=any(each.size(0) not in (1, shape[0]) for each in tensors if not each.is_nested),
            more_ids=any(each.shape != shape and 1 not in each.shape for each in ids),
            has_column=any(each.size(1) == each.stride(0) == 1 and not each.storage_offset() for each in ids),
            widths=tuple(int(width) for each in ids for width in (each.size(1), each.stride(0))),
        )
    return _Arguments()


def _tensors(values: Any) -> Iterator[torch.Tensor]:
    """Not those in a list, which may hold one for each sample as well as one for each field."""
    for value in values:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            yield value
        elif issubclass(kind, dict | UserDict):
            fields = dict.values(value if issubclass(kind, dict) else value.data)
            yield from (each for each in fields if issubclass(type(each), torch.Tensor))


def add_fetches(intake: Intake, fetched: dict[int, float]) -> None:
    """Those of one step: the samples from each loader."""
    intake.fetching_steps += 1
    intake.fetched += sum(fetched.values())
    intake.zipped += len(fetched) > 1


def _takes_time_first(model: object) -> bool:
    with contextlib.suppress(Exception):
        parts = torch.nn.Module.modules(model) if isinstance(model, torch.nn.Module) else ()
        return any(isinstance(each, _SEQUENCE_LAYERS) and not each.batch_first for each in parts)
    return False
