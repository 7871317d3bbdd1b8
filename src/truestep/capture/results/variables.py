"""What the script's variables hold: buffers, weights that no optimizer updates, and results."""

import contextlib
import sys
from collections.abc import Iterator
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np
import torch

from truestep.capture.results.holding import HeldWeights
from truestep.capture.results.notes import Notes
from truestep.capture.results.prints import LARGEST_RESULT, leaves
from truestep.capture.results.seen import END, Fingerprint, Look

_RESULTS = torch.Tensor, np.ndarray, list, tuple, dict
_DEEPEST, _WIDEST = 2, 32  # an average of the weights lies in an object, or in a short list of them


def note_state(notes: Notes, weights: HeldWeights, update: int) -> None:
    taken: dict[int, Fingerprint | None] = {}
    for name, value in _variables(notes):
        with contextlib.suppress(Exception):  # it may be anything, such as a file that has been closed
            for path, tensor in _state(value, name, _DEEPEST):
                if not (weights.is_updated(tensor) or torch.nn.parameter.is_lazy(tensor)):
                    if id(tensor) not in taken:
                        taken[id(tensor)] = notes.take(tensor)
                    notes.put(Look("state", path.replace("_orig_mod.", ""), update), taken[id(tensor)])


def note_results(notes: Notes) -> None:
    for name, value in _variables(notes):
        with contextlib.suppress(Exception):
            for path, tensor in leaves(value) if isinstance(value, _RESULTS) else ():
                if tensor.numel() <= LARGEST_RESULT:
                    notes.note(Look("variable", name + path, END), tensor)


def _variables(notes: Notes) -> Iterator[tuple[str, Any]]:
    scopes = {code.co_name: frame.f_locals for code, frame in notes.frames.items() if code.co_name[0] != "<"}
    for scope, names in {"": vars(sys.modules["__main__"]), **scopes}.items():
        for name, value in list(names.items()):
            if not (name.startswith("_") or issubclass(type(value), type | ModuleType)):
                yield f"{scope}:{name}", value


def _state(value: Any, path: str, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    kind = type(value)  # `isinstance` would wake a lazy proxy
    if issubclass(kind, torch.nn.Module):
        yield from value.named_parameters(path)
        yield from value.named_buffers(path)
    elif issubclass(kind, torch.Tensor):
        if value.requires_grad and value.is_leaf:
            yield path, value
    elif depth and not issubclass(kind, type | ModuleType):
        parts = enumerate(value) if kind in (list, tuple) else value.items() if kind is dict else None
        if parts is None:
            parts = vars(value).items() if kind.__dictoffset__ else ()
        for name, part in list(islice(parts, _WIDEST)):
            yield from _state(part, f"{path}.{name}", depth - 1)
