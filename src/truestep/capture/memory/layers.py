"""How far a step's forward pass has come, and what it has saved, read from its graph."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from truestep.capture.memory import tensors
from truestep.capture.stacks.module_names import modules_in
from truestep.capture.stacks.user_code import encodable
from truestep.trace.saved.memory import LayerRecord

_MOST_NODES = 200_000  # about a second, once in a program's life
_MOST_LAYERS = 5000  # that are saved: the largest models have about a thousand
_MOST_AROUND = 3  # times its view: queries, keys and values are cut from one result
_CONTAINERS = (torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict)
_TABLES = (torch.nn.Embedding, torch.nn.EmbeddingBag)


class StepGraph:
    def __init__(
        self, ends: Iterable[torch.Tensor], since: int, device: torch.device, known: Iterable[int]
    ) -> None:
        """The nodes from the number `since` on. What lies at the `known` addresses is not theirs."""
        self.buffers: dict[int, int] = {}  # bytes, by address
        self.uses = Counter[int]()  # of each parameter, by its id
        self._saved = Counter[int]()  # by the id of the parameter that was last used before
        self._device, self._known, ends = device, set(known), list(ends)
        nodes = list(dict.fromkeys(node for node in map(tensors.node_of, ends) if _is_since(node, since)))
        seen = set(nodes)
        for node in nodes:
            if len(nodes) < _MOST_NODES:
                new = [each for each in dict.fromkeys(tensors.earlier_nodes(node)) if each not in seen]
                seen.update(new)
                nodes += (each for each in new if _is_since(each, since))
        self.has_nodes, self.has_halves, last = bool(nodes), False, 0
        nodes.sort(key=lambda node: node._sequence_nr())
        self.began: int = nodes[0]._sequence_nr() if nodes else since
        for node in nodes:
            for leaf in (each.variable for each in tensors.earlier_nodes(node) if hasattr(each, "variable")):
                self.uses[last := id(leaf)] += 1
            saved = list(tensors.saved_by(node))
            self.has_halves |= any(each.dtype in (torch.float16, torch.bfloat16) for each in saved)
            self._saved[last] += self.add(saved)
        self.add(each for each in ends if _is_since(tensors.node_of(each), since))

    def add(self, found: Iterable[torch.Tensor]) -> int:
        """Returns the bytes that are new. A small view may be a batch that was cut from a whole dataset."""
        added = 0
        for tensor in found:
            for address, size in tensors.on_device([tensor], self._device).items():
                is_new = address not in self._known and address not in self.buffers
                if is_new and size <= _MOST_AROUND * tensor.numel() * tensor.element_size():
                    self.buffers[address] = size
                    added += size
        return added

    def layers(self, models: Iterable[Any], block: type | None, running: Any) -> list[LayerRecord]:
        """In the order of their making. Of those that share a weight, the first have had its uses."""
        found, left = [], self.uses.copy()
        # With no graph, they are taken to run in that order, up to the end of the `running` module.
        last = [each for _, each in modules_in(running)][-1] if running is not None else None
        has_run = last is not None and not torch.is_grad_enabled() and not self.has_nodes
        for model in models:
            around = ""
            for path, module in modules_in(model):
                if not f"{path}.".startswith(f"{around}."):
                    around = path if type(module) is block else ""
                if own := [each for each in tensors.own_parameters(module) if each.requires_grad]:
                    uses = min(left[id(each)] for each in own) or max(left[id(each)] for each in own)
                    left.subtract(id(each) for each in own if left[id(each)])
                    width = sum(_width(module, each) for each in own)
                    channels = _channels(module)
                    saved = sum(self._saved.pop(id(each), 0) for each in own)
                    found.append(
                        LayerRecord(
                            encodable(path), encodable(around), width, channels, uses or int(has_run), saved
                        )
                    )
                has_run &= module is not last
        return found[:_MOST_LAYERS]


def _is_since(node: Any, since: int) -> bool:
    return node is not None and not hasattr(node, "variable") and node._sequence_nr() >= since


def _width(module: Any, weight: torch.Tensor) -> int:
    if torch.nn.parameter.is_lazy(weight) or weight.ndim != 2:
        return 0
    return weight.shape[isinstance(module, _TABLES)]


def _channels(module: Any) -> int:
    convolves = isinstance(module, torch.nn.modules.conv._ConvNd)
    return max(module.in_channels, module.out_channels) if convolves else 0


def repeated_block(models: Iterable[Any]) -> Any:
    """One of the like modules of several layers, of the kind that holds most layers, or None."""
    layers: dict[type, list[tuple[Any, int]]] = {}
    for model in models:
        for path, module in modules_in(model):
            count = sum(bool(tensors.own_parameters(each)) for _, each in modules_in(module)) if path else 0
            if count > 1:
                layers.setdefault(type(module), []).append((module, count))
    # A model may be put together from containers alone. Otherwise those only list the blocks.
    ranked = [
        (kind not in _CONTAINERS, sum(n for _, n in own), own[0][0])
        for kind, own in layers.items()
        if own[1:]
    ]
    return max(ranked, key=lambda each: each[:2], default=(False, 0, None))[2]
