"""What held the memory at the moment when it ran out."""

from collections import Counter, UserDict
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch

from truestep.capture.facts.batches import batch_in
from truestep.capture.facts.origins import Origins
from truestep.capture.facts.weights import plain_options
from truestep.capture.memory import tensors
from truestep.capture.memory.census import Census
from truestep.capture.memory.layers import StepGraph, repeated_block
from truestep.capture.memory.objects import variables_of
from truestep.capture.memory.usage import gpu_capacity, gpu_usage, host_free
from truestep.capture.stacks.frames import module_of
from truestep.capture.stacks.module_names import modules_in
from truestep.capture.stacks.places import Places
from truestep.capture.stacks.user_code import encodable
from truestep.trace.saved.memory import Lasting, Phase, Shortage, UpdateRecord
from truestep.trace.timeline import Frame

_MOST_ITEMS = 64  # of a container in a frame, in which a step's tensors are looked for
# cuBLAS keeps a workspace for the thread of each pass: 32 MiB from this capability on, and 8 MiB before.
_LARGE_WORKSPACES, _WORKSPACES = 9, {True: 66 << 20, False: 18 << 20}
_MODULE_CALL = "_call_impl"


class Scene:
    """The frames in which an allocation has failed, innermost first. It holds what they hold."""

    def __init__(self, frames: Sequence[tuple[FrameType, int]], places: Places, origins: Origins) -> None:
        self._places, self._origins = places, origins
        self._lines = [each for each in frames if places.code.name_of(each[0].f_code.co_filename)]
        self._frames = [frame for frame, _ in frames]
        self._variables = {frame: variables_of(frame) for frame in self._frames}
        self._calls = [frame for frame in self._frames if frame.f_code.co_name == _MODULE_CALL]
        self._phase = self._find_phase()

    def shortage(self, device: torch.device, wanted: int, since: int) -> Shortage:
        """The step began when autograd had made `since` nodes."""
        places, origins = self._places, self._origins
        optimizers, modules = list(origins.alive(torch.optim.Optimizer)), list(origins.alive(torch.nn.Module))
        running = [self._variables[frame]["self"] for frame in self._calls]
        modules += (each for model in running[-1:] for _, each in modules_in(model))
        lasting = list(tensors.lasting_of(modules, optimizers))
        known = tensors.on_device((tensor for _, tensor in lasting), device)
        graph = self._graph(since, device, known)
        census = Census(places.code, device, known=graph.buffers)
        census.set_aside(lasting)
        census.take([frame for frame, _ in self._lines])
        roles = Counter[Lasting]()
        for role, size in census.lasting.values():
            roles[role] += size
        models = _models(modules, running, graph)
        weights = [
            each for model in models for _, m in modules_in(model) for each in tensors.own_parameters(m)
        ]
        trained = weights + [each for optimizer in optimizers for each in tensors.parameters_of(optimizer)]
        block = repeated_block(models)
        found = Shortage(
            device=str(device),
            wanted=wanted,
            frames=tuple(places.frame(frame.f_code, line) for frame, line in reversed(self._lines)),
            phase="forward" if self._phase == "elsewhere" and graph.has_nodes else self._phase,
            callers=self._callers(),
            module=_path_of(running),
            lasting=dict(roles),
            trained=sum(tensors.on_device((each for each in trained if each.requires_grad), device).values()),
            activations=sum(graph.buffers.values()),
            largest=max(graph.buffers.values(), default=0),
            holdings=census.holdings(),
            batch=batch_in(running[-1], self._variables[self._calls[-1]]) if running else 0,
            is_half=_is_half(weights, graph),
            has_graph=graph.has_nodes or (bool(running) and torch.is_grad_enabled()),
            evaluating=bool(models) and not any(vars(each).get("training") for each in models),
            layers=graph.layers(models, type(block)),
            block_type=type(block).__name__ if block is not None else "",
            block_made=self._made(block),
            updates=[self._update(each, device) for each in optimizers],
        )
        _add_totals(found, device, roles.total() + found.activations + census.total("device"))
        return found

    def _find_phase(self) -> Phase:
        for frame in self._frames:
            if frame.f_code.co_name == "_engine_run_backward":
                return "backward"
        if self._calls:  # Lightning runs both passes inside the optimizer's step
            return "forward"
        inner = self._frames[: self._frames.index(self._lines[0][0]) + 1] if self._lines else self._frames
        subjects = (self._variables[frame].get("self") for frame in inner)
        updates = any(issubclass(type(each), torch.optim.Optimizer) for each in subjects)
        return "optimizer" if updates and module_of(self._frames[0]) != "torch.nn.functional" else "elsewhere"

    def _callers(self) -> int:
        users = [frame for frame, _ in self._lines]
        outer = self._frames[self._frames.index(self._calls[-1]) :] if self._calls else self._frames
        own = [at for at, frame in enumerate(outer) if frame in users]
        between = outer[: own[-1]] if own else []
        is_direct = all(frame in users or module_of(frame).startswith("torch.") for frame in between)
        return len(own) * is_direct

    def _graph(self, since: int, device: torch.device, known: Iterable[int]) -> StepGraph:
        if self._phase == "optimizer":
            return StepGraph((), since, device, known)
        if self._phase == "backward":
            frames = [frame for frame in self._frames if module_of(frame).startswith("torch.autograd")]
            return StepGraph(self._tensors_in(frames), 0, device, known)
        graph = StepGraph(self._tensors_in(self._frames), since, device, known)
        # What the model's own frames hold belongs to this call, with or without a graph.
        graph.add(
            self._tensors_in(self._frames[: self._frames.index(self._calls[-1]) + 1] if self._calls else [])
        )
        return graph

    def _tensors_in(self, frames: Iterable[FrameType]) -> Iterator[torch.Tensor]:
        return (each for frame in frames for each in _tensors_among(self._variables[frame].values(), 2))

    def _made(self, made: object) -> Frame | None:
        stack = self._origins.stack_of(made)
        return next(iter(self._places.stacks[stack].frames[::-1]), None) if stack >= 0 else None

    def _update(self, optimizer: Any, device: torch.device) -> UpdateRecord:
        trained = (each for each in tensors.parameters_of(optimizer) if each.requires_grad)
        sizes = tensors.on_device(trained, device).values()
        return UpdateRecord(
            type=type(optimizer).__name__,
            package=type(optimizer).__module__,
            options=next(map(plain_options, vars(optimizer).get("param_groups", ())), {}),
            made=self._made(optimizer),
            parameters=sum(sizes),
            largest=max(sizes, default=0),
            state=sum(tensors.on_device(tensors.state_of(optimizer), device).values()),
        )


def _tensors_among(values: Iterable[Any], depth: int) -> Iterator[torch.Tensor]:
    for value in values:
        kind = type(value)
        if tensors.is_tensor(value):
            yield value
        elif depth and issubclass(kind, dict | UserDict):
            fields = dict.values(value if issubclass(kind, dict) else value.data)
            yield from _tensors_among(list(fields)[:_MOST_ITEMS], depth - 1)
        elif depth and kind in (list, tuple):
            yield from _tensors_among(value[-_MOST_ITEMS:], depth - 1)


def _models(modules: Sequence[Any], running: Sequence[Any], graph: StepGraph) -> list[Any]:
    """The outermost modules that have a part in this step."""
    inner = {
        id(each) for module in modules for each in dict(vars(module).get("_modules", {}).items()).values()
    }
    roots = {id(each): each for each in modules if id(each) not in inner}.values()

    def takes_part(model: Any) -> bool:
        parts = [each for _, each in modules_in(model)]
        used = (graph.uses[id(each)] for part in parts for each in tensors.own_parameters(part))
        return any(part is each for each in running[-1:] for part in parts) or any(used)

    return list(filter(takes_part, roots))


def _path_of(running: Sequence[Any]) -> str:
    if not running:
        return ""
    model = type(running[-1]).__name__
    path = next((path for path, each in modules_in(running[-1]) if each is running[0]), "")
    return encodable(path if path[:1].isidentifier() else f"{model}.{path}".rstrip("."))


def _is_half(weights: Sequence[torch.Tensor], graph: StepGraph) -> bool:
    is_narrow = any(each.is_floating_point() and each.element_size() < 4 for each in weights)
    return is_narrow or graph.has_halves


def _add_totals(shortage: Shortage, device: torch.device, seen: int) -> None:
    if device.type == "cuda":
        shortage.allocated, _, shortage.reserved = gpu_usage(device.index)
        shortage.capacity, total = gpu_capacity(device.index)
        shortage.foreign = total - shortage.capacity
        shortage.workspaces = _WORKSPACES[torch.cuda.get_device_capability(device)[0] >= _LARGE_WORKSPACES]
    else:
        shortage.allocated = shortage.reserved = seen
        shortage.capacity = seen + host_free()
