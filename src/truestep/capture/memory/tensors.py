"""The memory behind tensors and behind autograd's graphs. No operator runs, and nothing is unpacked."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from truestep.trace.saved.memory import Lasting

NODE_BYTES = 700  # on the host, for a node of a graph with its edges: measured on a chain of small layers
_SAVED = "_raw_saved_"  # those without the "raw" would run a checkpoint's function again
_saved_names = weakref.WeakKeyDictionary[type, list[str]]()


class Buffer(NamedTuple):
    address: int
    bytes: int
    device: torch.device | None  # None for an array's


def buffers_of(tensor: torch.Tensor) -> Iterator[Buffer]:
    """A subclass that dispatches has none of its own: its attributes hold the tensors that do."""
    with contextlib.suppress(RuntimeError, NotImplementedError, ValueError):
        if tensor.is_sparse:
            for part in (tensor._indices(), tensor._values()):
                yield from buffers_of(part)
        elif type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and not tensor.is_meta:
            storage = torch._C.TensorBase.untyped_storage(tensor)
            if size := storage.nbytes():
                yield Buffer(storage.data_ptr(), size, tensor.device)


def shown_by(tensor: torch.Tensor) -> int:
    """The bytes of its own elements, which for a view are fewer than its storage's."""
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return torch._C.TensorBase.numel(tensor) * torch._C.TensorBase.element_size(tensor) if is_plain else 0


def is_tensor(value: object) -> bool:
    """`isinstance` would wake a lazy proxy."""
    return issubclass(type(value), torch.Tensor)


def node_of(tensor: torch.Tensor) -> Any:
    with contextlib.suppress(RuntimeError):  # a view whose base has changed in a way that autograd forbids
        return tensor.grad_fn


def earlier_nodes(node: Any) -> list[Any]:
    return [each for each, _ in node.next_functions if each is not None]


def saved_by(node: Any) -> Iterator[torch.Tensor]:
    """Nothing once its backward has run, nor in the releases of torch that cannot show it safely."""
    if (kind := type(node)) not in _saved_names:
        _saved_names[kind] = [name for name in dir(kind) if name.startswith(_SAVED)]
    for name in _saved_names[kind]:
        with contextlib.suppress(RuntimeError):
            saved = getattr(node, name)
            values = (getattr(each, "data", None) for each in (saved if type(saved) is tuple else [saved]))
            yield from filter(is_tensor, values)  # type: ignore[misc]


def own_parameters(module: Any) -> list[torch.Tensor]:
    return list(filter(is_tensor, dict(vars(module).get("_parameters", {}).items()).values()))


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [each for group in vars(optimizer).get("param_groups", ()) for each in group.get("params", ())]


def state_of(optimizer: Any) -> list[torch.Tensor]:
    states = (each for each in list(vars(optimizer).get("state", {}).values()) if type(each) is dict)
    values = (value for state in states for value in state.values())
    return [each for v in values for each in (v if type(v) is list else [v]) if is_tensor(each)]


def lasting_of(modules: Iterable[Any], optimizers: Iterable[Any]) -> Iterator[tuple[Lasting, torch.Tensor]]:
    for optimizer in (optimizers := list(optimizers)):
        yield from (each for parameter in parameters_of(optimizer) for each in with_gradient(parameter))
    for module in modules:
        yield from (each for parameter in own_parameters(module) for each in with_gradient(parameter))
    for optimizer in optimizers:
        yield from (("optimizer", each) for each in state_of(optimizer))


def with_gradient(parameter: torch.Tensor) -> Iterator[tuple[Lasting, torch.Tensor]]:
    yield "parameters", parameter
    if parameter.is_leaf and parameter.grad is not None:
        yield "gradients", parameter.grad


def on_device(tensors: Iterable[torch.Tensor], device: torch.device) -> dict[int, int]:
    """The bytes at each address. A wrapper, such as a DTensor, stands for what it wraps."""
    inner = (each for tensor in tensors for each in (tensor, *vars(tensor).values()) if is_tensor(each))
    return {each.address: each.bytes for t in inner for each in buffers_of(t) if each.device == device}
