"""Telling one model from another, so that the trials of a sweep are loops of their own.

Models of the same architecture count as one: the folds of a cross-validation, or a copy made for each client.
"""

import contextlib
import weakref
from functools import partial

import torch

# A call in the code: the id of the code, and the call's offset.
Call = tuple[int, int]
# The architecture of the model or optimizer at each call. `_VARIES` where a call is given several in turn.
ArchitectureMap = dict[Call, int]

_VARIES = 0  # in place of a model's architecture, where one call has run several
# Among a step's architectures, if a call that has had a model before was given a new one.
RENEWED: Call = (0, 0)


class Architectures:
    def __init__(self) -> None:
        self._by_id: dict[int, tuple[weakref.ref[object], int | None]] = {}
        self._calls: set[Call] = set()

    def note(self, seen: ArchitectureMap, call: Call, holder: object) -> None:
        """`holder` is a model or an optimizer."""
        key = id(holder)
        if key not in self._by_id and isinstance(holder, torch.nn.Module | torch.optim.Optimizer):
            # A lazy module has no shapes yet.
            with contextlib.suppress(Exception), torch._C.DisableTorchFunction():
                self._by_id[key] = (weakref.ref(holder, partial(self._by_id.pop, key)), _hash_of(holder))
                if call in self._calls and self._by_id[key][1]:
                    seen[RENEWED] = _VARIES
        if architecture := self._by_id.get(key, (None, None))[1]:
            self._calls.add(call)
            remember(seen, {call: architecture})


def remember(known: ArchitectureMap, seen: ArchitectureMap) -> None:
    for call, architecture in seen.items():
        if known.setdefault(call, architecture) != architecture:
            known[call] = _VARIES


def differ(known: ArchitectureMap, seen: ArchitectureMap) -> bool:
    return any(each and known.get(call, each) not in (each, _VARIES) for call, each in seen.items())


def _hash_of(holder: torch.nn.Module | torch.optim.Optimizer) -> int | None:
    """None for a module with no weights, such as a loss."""
    parts: list[object] = [holder]
    if isinstance(holder, torch.nn.Module):
        parts, weights = list(torch.nn.Module.modules(holder)), list(torch.nn.Module.parameters(holder))
    else:
        weights = [weight for group in holder.param_groups for weight in group["params"]]
    kinds = tuple(type(part).__name__ for part in parts)
    return hash((kinds, *((*weight.shape, weight.dtype) for weight in weights))) if weights else None
