"""Hooks on models, backward passes and optimizers. Nothing is attached to the user's objects."""

import contextlib
import sys
from collections.abc import Callable
from time import perf_counter_ns
from types import CodeType, FrameType
from typing import Any

import torch

from truestep.capture.facts.batches import StepInput
from truestep.capture.facts.origins import Origins
from truestep.capture.hooks import descriptors
from truestep.capture.hooks.patches import Patches
from truestep.capture.stacks.frames import frames_from, module_of
from truestep.capture.steps.architectures import Architectures
from truestep.capture.steps.fast_path import EXACT_STEPS
from truestep.capture.steps.from_batches import StepsFromBatches
from truestep.capture.steps.from_events import Subject
from truestep.capture.steps.state import Epoch
from truestep.trace.saved.facts import GENERATES
from truestep.trace.saved.recording import StepEvent

_STEPS_TO_SEE_DEVICE = 8  # a loop shows early where its work runs, and looking walks the model
# A step's first few model calls tell which models it runs. A recurrent or recursive one makes thousands
# more, so after each that is looked at, calls are skipped for many times as long as that took.
_CALLS_TO_KNOW = 4
_SKIP, _LONGEST_SKIP = 100, 20_000_000
# Between looks at what a model is given, after a loop's first steps and while that keeps its shape.
_LOOK_EVERY = 100_000_000  # a look costs about 20 µs
_STEPS_TO_SEE_MODEL = 3  # its layers and its callers, which take longer to look at
# In place of a call's offset. A prompt's first token is a step too, though another call makes it.
_ANY_TOKEN = -2


class TrainingHooks:
    def __init__(
        self,
        patches: Patches,
        batches: StepsFromBatches,
        guard: Callable[..., Any],
        adopt: Callable[[bool], None],
        origins: Origins,
    ) -> None:
        """`guard(function, *args)` makes the call if the recording is on and this is the loop's thread.

        `adopt(trains)` may make this thread the loop's.
        """
        self._patches = patches
        self._batches = batches
        self._steps = steps = batches.steps
        self._fast_path = steps.fast_path
        self._guard = guard
        self._adopt = adopt
        self._origins = origins
        self._architectures = Architectures()
        self._may_have_compiled, self._sees_compiled = "torch._dynamo" in sys.modules, False
        self._last: Subject | None = None  # of the last event that was looked at
        # Whether code that calls a module is itself inside one, by the id of the code.
        self._nested: dict[int, bool] = {}
        self._decoders: set[int] = set()  # the ids of library code that calls a model for each token
        self._alive: list[CodeType] = []
        self._next_look = self._decoder = 0
        # Of each CUDA graph, by its id: whether a backward pass or an optimizer was captured in it.
        self._graph_trains: dict[int, bool] = {}
        in_modules, in_layers = descriptors.module_calls(steps.fast_path, self._on_module, self._on_creation)
        in_optimizers = descriptors.optimizer_steps(steps.fast_path, self._on_optimizer, self._on_creation)
        self._descriptors = (
            (torch.nn.Module, descriptors.MODULE_ATTRIBUTE, in_modules),
            *((layer, descriptors.MODULE_ATTRIBUTE, in_layers) for layer in descriptors.LAYERS),
            (torch.optim.Optimizer, descriptors.OPTIMIZER_ATTRIBUTE, in_optimizers),
        )
        for each in self._descriptors:
            patches.patch(*each)
        backward = descriptors.announced(torch.Tensor.backward, steps.fast_path, self._on_backward)
        patches.patch(torch.Tensor, "backward", backward)

    def step_aside(self, compiling: bool) -> None:
        """Show the compiler modules and optimizers as they are without truestep."""
        for kind, name, value in self._descriptors if self._patches.in_place else ():
            if not compiling:
                setattr(kind, name, value)
            elif name in vars(kind):
                delattr(kind, name)

    def watch_compiled_calls(self, module: Any) -> None:
        """A compiled function calls no module that Python can see, so it counts as one itself."""
        original = module._callback_from_stance

        def watched_stance(callback: Any) -> Any:
            if callback:
                self._on_module(callback, sys._getframe(2))
            return original(callback)

        def watch(_context: object = None) -> None:
            if self._patches.in_place and not self._sees_compiled:
                self._sees_compiled = True
                self._patches.patch(module, "_callback_from_stance", watched_stance)

        # Every optimizer goes through it too, so it is left alone until something is to be compiled.
        if self._may_have_compiled:
            watch()
        else:
            descriptors.notice(self._patches, module.OptimizeContext, "__init__", watch)

    def on_capture(self, graph: object) -> None:
        self._graph_trains[id(graph)] = False

    def on_replay(self, graph: object, frame: FrameType) -> None:
        """Replaying a graph stands for what was captured in it. torch's own replays are part of a call."""
        if not (self._is_nested(frame) or module_of(frame).startswith("torch.")):
            trains = self._graph_trains.get(id(graph), False)
            self._on_work(
                "backward" if trains else "model", frame, (id(graph), frame.f_lasti), not trains, graph
            )

    def _is_nested(self, frame: FrameType) -> bool:
        key = id(frame.f_code)
        if key not in self._nested:
            self._alive.append(frame.f_code)
            self._nested[key] = "_call_impl" in (each.f_code.co_name for each in frames_from(frame))
            if module_of(frame).startswith(GENERATES):
                self._decoders.add(key)
        return self._nested[key]

    def _on_creation(self, made: object, frame: FrameType) -> None:
        if self._origins.room > 0 and self._fast_path.step is None:
            self._guard(self._origins.note, made, frame)

    def _on_module(self, module: Any, frame: FrameType) -> None:
        key = id(frame.f_code)
        if not (self._nested[key] if key in self._nested else self._is_nested(frame)):
            evaluating = not (torch.is_grad_enabled() and vars(module).get("training", True))
            offset = frame.f_lasti
            if key in self._decoders:
                if key != self._decoder:  # another prompt, perhaps of another loop
                    self._guard(self._fast_path.end)
                offset, self._decoder = _ANY_TOKEN, key
            self._on_work("model", frame, (id(module), offset), evaluating, module)

    def _on_backward(self, tensor: torch.Tensor, frame: FrameType) -> None:
        self._on_work("backward", frame, (0, frame.f_lasti), False, tensor)

    def _on_optimizer(self, optimizer: object, frame: FrameType) -> None:
        if self._fast_path.counts_calls:  # this is a better mark of a step
            self._fast_path.skip_until = 0
        # The offset also tells an optimizer's step from that of its base class, which it may call.
        self._on_work("optimizer", frame, (id(optimizer), frame.f_lasti), False, optimizer)

    def _on_work(
        self, kind: StepEvent, frame: FrameType, subject: Subject, evaluating: bool, holder: object
    ) -> None:
        fast_path = self._fast_path
        step = fast_path.step
        if step and (
            fast_path.count(step)
            if subject == fast_path.call
            else evaluating == fast_path.evaluating and perf_counter_ns() < fast_path.skip_until
        ):
            step.worked = True
        elif not (
            self._batches.fetching
            or self._batches.planning
            or self._steps.compiling
            or _is_capturing_a_graph()
            # No window can open or close in a backward pass, so what its hooks call begins no step.
            or torch._C._current_graph_task_id() != -1
        ):
            self._adopt(kind != "model")
            self._guard(self._work, kind, frame, subject, evaluating, holder)

    def _work(
        self, kind: StepEvent, frame: FrameType, subject: Subject, evaluating: bool, holder: object
    ) -> None:
        if captures := self._steps.device.captures:
            self._graph_trains |= dict.fromkeys(captures if kind != "model" else (), True)
            if not (self._steps.epochs and self._steps.epochs[-1].loader):
                return  # nothing is run
        stretch = self._fast_path.step if evaluating and not self._fast_path.evaluating else None
        if stretch and self._batches.events.passes(self._steps.places.stack_at(frame), subject):
            stretch.worked = True
            return
        self._steps.close_full_window()
        self._steps.device.note_stream()
        began, epochs = perf_counter_ns(), self._steps.epochs
        self._fast_path.end()
        call = (id(frame.f_code), subject[1])
        if kind == "optimizer" and epochs:  # first, since it may end the step
            self._architectures.note(epochs[-1].step.architectures, call, holder)
        stack = self._steps.places.stack_at(frame)
        is_routine = self._batches.events.work(kind, stack, subject, evaluating)
        if kind == "backward":
            self._steps.memory.backward_begins()
        elif kind == "model":
            self._steps.memory.model_begins(holder, frame)
        elif not epochs or epochs[-1].loop.steps < _STEPS_TO_SEE_DEVICE:
            self._origins.stepped[id(holder)] = holder
        is_known, self._last = subject == self._last, subject
        if epochs:
            loop, step = epochs[-1].loop, epochs[-1].step
            if loop.steps < _STEPS_TO_SEE_DEVICE:
                loop.record.unseen_device = loop.record.unseen_device or _unseen_device(holder)
            if isinstance(holder, torch.cuda.CUDAGraph):
                loop.record.replays = True
            elif kind != "optimizer" and stack not in self._batches.events.after_prompt:
                loop.calls_backward |= kind == "backward"
                is_due = loop.steps < EXACT_STEPS or began > self._next_look or loop.record.intake.reshaped
                if step.given or (not step.calls and (is_due or step.is_spot_check)):
                    self._next_look = began + _LOOK_EVERY
                    self._look(epochs[-1], kind, frame, (stack, id(frame.f_code), subject), holder)
            step.calls += kind == "model"
            if kind == "model" and step.calls == 1:
                loop.calls_layers |= isinstance(holder, descriptors.LAYERS)
            if kind == "model" and step.calls <= _CALLS_TO_KNOW:
                self._architectures.note(step.architectures, call, holder)
            is_known = step.calls > (1 if is_known else _CALLS_TO_KNOW)
        if is_routine and is_known:
            self._fast_path.skip_calls(min(_SKIP * (perf_counter_ns() - began), _LONGEST_SKIP))

    def _look(
        self, epoch: Epoch, kind: StepEvent, frame: FrameType, call: tuple[int, int, Subject], holder: object
    ) -> None:
        given = epoch.step.given = epoch.step.given or StepInput()
        if kind == "backward":
            given.went_back = True
        elif (
            given.call
            and not given.has_grad
            and torch.is_grad_enabled()
            and epoch.loop.record.counted_by == "model"
        ):
            return  # an update has begun, and is not yet known to be another loop
        elif given.model(call, id(holder), call[0], frame) and (
            not epoch.settled or epoch.loop.record.intake.steps < _STEPS_TO_SEE_MODEL
        ):
            users = self._steps.places.user_frames(frame)
            given.describe(holder, frames_from(frame, users[0] if users else None))


def _unseen_device(holder: object) -> str | None:
    """The kind of device that a tensor or a module is on, if the profiler has no records for it."""
    if isinstance(holder, torch.nn.Module):
        with contextlib.suppress(Exception):
            holder = next(torch.nn.Module.parameters(holder), None)
    if type(holder) not in (torch.Tensor, torch.nn.Parameter):
        return None
    with torch._C.DisableTorchFunction():
        kind: str = holder.device.type  # type: ignore[attr-defined]
    return None if kind in ("cpu", "cuda") else kind


def _is_capturing_a_graph() -> bool:
    """A model that torch.export or torch.jit.trace calls is not running a step."""
    return torch.compiler.is_compiling() or torch._C._is_tracing()
