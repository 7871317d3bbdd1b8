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
from truestep.capture.stacks.frames import MODULE_CALL, RUNS_BACKWARD, module_of
from truestep.capture.stacks.module_names import children_of, is_loss, modules_in
from truestep.capture.stacks.places import Places
from truestep.capture.stacks.user_code import encodable
from truestep.trace.saved.memory import Lasting, Phase, Shortage, UpdateRecord
from truestep.trace.timeline import Frame

_MOST_ITEMS = 64  # of a container in a frame, in which a step's tensors are looked for
# cuBLAS keeps a workspace for the thread of each pass: 32 MiB from this capability on, and 8 MiB before.
_LARGE_WORKSPACES, _WORKSPACES = 9, {True: 66 << 20, False: 18 << 20}


class Scene:
    """The frames in which an allocation has failed, innermost first. It holds what they hold."""

    def __init__(
        self, frames: Sequence[tuple[FrameType, int]], places: Places, origins: Origins, batch: int
    ) -> None:
        """The `batch` of the first step counts unless a model is running."""
        self._places, self._origins = places, origins
        self._lines = [each for each in frames if places.code.name_of(each[0].f_code.co_filename)]
        self._frames = [frame for frame, _ in frames]
        self._variables = {frame: variables_of(frame) for frame in self._frames}
        calls = (frame for frame in self._frames if frame.f_code.co_name == MODULE_CALL)
        self._calls = [frame for frame in calls if not is_loss(self._subject(frame))]
        self._running = list(map(self._subject, self._calls))
        self._batch = batch_in(self._running[-1], self._variables[self._calls[-1]]) if self._calls else batch
        self._phase = self._find_phase()

    def shortage(self, device: torch.device, wanted: int, since: int) -> Shortage:
        """The step began when autograd had made `since` nodes."""
        places, origins = self._places, self._origins
        optimizers = self._with_named(origins.optimizers(), torch.optim.Optimizer)
        modules = self._with_named(origins.alive(torch.nn.Module), torch.nn.Module)
        running = self._running
        older = [each for each in modules if origins.stack_of(each) < 0]
        modules += (each for model in older for _, each in modules_in(model))
        lasting = list(tensors.lasting_of(modules, optimizers))
        known = tensors.on_device((tensor for _, tensor in lasting), device)
        graph = self._graph(since, device, known)
        census = Census(places.code, device, known=graph.buffers)
        census.set_aside(lasting)
        census.take([frame for frame, _ in self._lines])
        roles = Counter[Lasting]()
        for role, size in census.lasting.values():
            roles[role] += size
        stepped = [each for optimizer in optimizers for each in tensors.parameters_of(optimizer)]
        models = _models(modules, running, {*graph.uses, *map(id, stepped)})
        weights = [
            each for model in models for _, m in modules_in(model) for each in tensors.own_parameters(m)
        ]
        trained = weights + stepped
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
            batch=self._batch,
            is_half=_is_half(weights, graph),
            has_graph=graph.has_nodes or (bool(running) and torch.is_grad_enabled()),
            evaluating=bool(running) and not vars(running[-1]).get("training"),
            layers=graph.layers(models, type(block), running[0] if running else None),
            block_type=type(block).__name__ if block is not None else "",
            updates=[self._update(each, device) for each in optimizers],
        )
        _add_totals(found, device, roles.total() + found.activations + census.total("device"))
        return found

    def _with_named(self, known: Iterable[Any], kind: type) -> list[Any]:
        """Only a variable leads to a copy, or to what is older than the recording."""
        scopes = [*self._variables.values(), *(dict(frame.f_globals) for frame, _ in self._lines)]
        named = (each for scope in scopes for each in scope.values() if issubclass(type(each), kind))
        return list({id(each): each for each in (*known, *named)}.values())

    def _subject(self, frame: FrameType) -> Any:
        return self._variables[frame].get("self")

    def _methods(self, kind: type, frames: Iterable[FrameType]) -> list[FrameType]:
        return [frame for frame in frames if issubclass(type(self._subject(frame)), kind)]

    def _find_phase(self) -> Phase:
        if any(frame.f_code.co_name == RUNS_BACKWARD for frame in self._frames):
            return "backward"
        # Lightning runs both passes inside the optimizer's step.
        if self._calls or module_of(self._frames[0]) == "torch.nn.functional":
            return "forward"
        inner = self._frames[: self._frames.index(self._lines[0][0]) + 1] if self._lines else self._frames
        return "optimizer" if self._methods(torch.optim.Optimizer, inner) else "elsewhere"

    def _callers(self) -> int:
        """A model's own methods are none of them, however they were called."""
        users, inside = [frame for frame, _ in self._lines], self._methods(torch.nn.Module, self._frames)
        outer = self._frames[self._frames.index(inside[-1]) + 1 :] if inside else self._frames
        own = [at for at, frame in enumerate(outer) if frame in users]
        between = outer[: own[-1]] if own else []
        is_direct = all(frame in users or module_of(frame).startswith("torch.") for frame in between)
        return len(own) * is_direct

    def _graph(self, since: int, device: torch.device, known: Iterable[int]) -> StepGraph:
        ends = [] if self._phase == "optimizer" else list(self._tensors_in(self._frames))
        if self._phase == "backward":  # which may have begun another step
            frames = [frame for frame in self._frames if module_of(frame).startswith("torch.autograd")]
            since = min(since, StepGraph(self._tensors_in(frames), 0, device, known).began)
        graph = StepGraph(ends, since, device, known)
        # What the model's own frames hold belongs to this call, with or without a graph.
        graph.add(
            self._tensors_in(self._frames[: self._frames.index(self._calls[-1]) + 1] if self._calls else [])
        )
        # So does what has a row for each sample. A list may have gathered such over many steps.
        values = (value for frame, _ in self._lines for value in self._variables[frame].values())
        named = _tensors_among((each for each in values if type(each) is not list), 1)
        graph.add(each for each in named if not each.is_nested and each.shape[:1] == (self._batch,))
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


def _models(modules: Sequence[Any], running: Sequence[Any], used: set[int]) -> list[Any]:
    """The outermost modules that are running, or whose parameters' ids are among the `used`."""
    inner = {id(each) for module in modules for each in children_of(module).values()}
    roots = {id(each): each for each in modules if id(each) not in inner}.values()

    def takes_part(model: Any) -> bool:
        parts = [each for _, each in modules_in(model)]
        own = (id(each) for part in parts for each in tensors.own_parameters(part))
        return any(part is each for each in running[-1:] for part in parts) or not used.isdisjoint(own)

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
