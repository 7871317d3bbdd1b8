"""The weights of a window's models, and the optimizers that hold them. No operator runs for this."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch

from truestep.capture.facts.flow import FlowReader
from truestep.capture.facts.origins import Origins
from truestep.capture.stacks.module_names import ModuleName
from truestep.trace.saved.window_facts import OptimizerRecord, WeightRecord, WindowFacts

_MOST_GROUPS = 16  # of an optimizer: some programs give each parameter its own


class Weights:
    def __init__(self, facts: WindowFacts, flow: FlowReader, origins: Origins) -> None:
        self._facts, self._flow, self._origins = facts, flow, origins
        self._numbers: dict[int, int] = {}
        self.tensors: list[torch.Tensor] = []  # one for each of `facts.weights`

    def read(self, modules: Iterable[tuple[ModuleName, Any]], optimizers: Iterable[Any]) -> None:
        for name, module in modules:
            self._add_module(name, module)
        for optimizer in optimizers:
            self._add_optimizer(optimizer)
        self._flow.mark_weights(self._numbers)

    def _add_module(self, name: ModuleName, module: Any) -> None:
        if not name.path:  # a wrapper comes before what it wraps
            self._facts.models[name.model] = self._origins.stack_of(module)
        own = vars(module)
        for table in ("_parameters", "_buffers"):
            for key, tensor in own.get(table, {}).items():
                if weight := self._record_of(tensor):
                    if not weight.holders:
                        weight.module, weight.model, weight.module_type = name
                        weight.name, weight.is_buffer = key, table == "_buffers"
                        weight.made = self._origins.stack_of(module)
                        weight.training = bool(own.get("training", True))
                    weight.holders += 1

    def _add_optimizer(self, optimizer: Any) -> None:
        groups, kind, number = (
            vars(optimizer).get("param_groups", []),
            type(optimizer),
            len(self._facts.optimizers),
        )
        options = list(map(plain_options, groups[:_MOST_GROUPS]))
        made = self._origins.stack_of(optimizer)
        self._facts.optimizers.append(
            OptimizerRecord(type=kind.__name__, package=kind.__module__, groups=options, made=made)
        )
        for group in groups:
            rates = (group.get("lr", 1), group.get("initial_lr", 0))
            has_rate = any(type(rate) not in (int, float) or rate for rate in rates)
            for weight in filter(None, map(self._record_of, group.get("params", ()))):
                weight.has_rate |= has_rate
                if number not in weight.optimizers:
                    weight.optimizers.append(number)

    def _record_of(self, tensor: object) -> WeightRecord | None:
        if not issubclass(type(tensor), torch.Tensor):
            return None
        assert isinstance(tensor, torch.Tensor)
        if tensor._cdata not in self._numbers:
            self._numbers[tensor._cdata] = len(self.tensors)
            self.tensors.append(tensor)
            self._facts.weights.append(self._described(tensor))
        return self._facts.weights[self._numbers[tensor._cdata]]

    def _described(self, tensor: torch.Tensor) -> WeightRecord:
        dtype = str(tensor.dtype).removeprefix("torch.")
        weight = WeightRecord(dtype=dtype, device=tensor.device.type, requires_grad=tensor.requires_grad)
        with contextlib.suppress(RuntimeError):  # a wrapper has no memory, and a sparse tensor no strides
            weight.shape, weight.block = tuple(tensor.shape), self._flow.block_of(tensor)
            if tensor.is_leaf and tensor.grad is not None:
                weight.gradient = self._flow.block_of(tensor.grad)
            weight.strides = tensor.stride()
        return weight


def plain_options(group: dict[Any, Any]) -> dict[str, Any]:
    """Of a text, only whether it is empty: programs keep names and paths in groups too."""
    return {
        key: bool(value) if type(value) is str else value
        for key, value in group.items()
        if type(key) is str and (value is None or type(value) in (bool, int, float, str))
    }
