"""Hooks on models, backward passes, optimizers and profilers. Nothing is attached to the user's objects."""

import contextlib
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch

from truestep.capture import lookups
from truestep.capture.batches import Batches
from truestep.capture.beats import Beats, Subject
from truestep.capture.patches import Patches
from truestep.capture.places import Places
from truestep.capture.steps import Steps
from truestep.trace.recording import Beat

_STEPS_TO_SEE_DEVICE = 8


class Hooks:
    def __init__(
        self,
        patches: Patches,
        places: Places,
        batches: Batches,
        beats: Beats,
        steps: Steps,
        guard: Callable[..., Any],
        adopt: Callable[[bool], None],
    ) -> None:
        """`guard(function, *args)` makes the call if the recording is on and this is the loop's thread.

        `adopt(trains)` may make this thread the loop's.
        """
        self._patches = patches
        self._places = places
        self._batches = batches
        self._beats = beats
        self._steps = steps
        self._cruise = steps.cruise
        self._guard = guard
        self._adopt = adopt
        self._before_work: Callable[[], None] = lambda: None
        # Whether code that calls a module is itself inside one, by the id of the code.
        self._nested: dict[int, bool] = {}
        self._alive: list[CodeType] = []
        self._held = (
            (torch.nn.Module, lookups.MODULE_ATTRIBUTE, lookups.module_calls(steps.cruise, self._on_module)),
            (
                torch.optim.Optimizer,
                lookups.OPTIMIZER_ATTRIBUTE,
                lookups.optimizer_steps(steps.cruise, self._on_optimizer),
            ),
        )

    def install(self, on_profiler: Callable[[bool], None], on_work: Callable[[], None]) -> None:
        self._before_work = on_work
        for held in self._held:
            self._patches.patch(*held)
        backward = lookups.announced(torch.Tensor.backward, self._cruise, self._on_backward)
        self._patches.patch(torch.Tensor, "backward", backward)
        self._watch_profilers(on_profiler)

    def step_aside(self, compiling: bool) -> None:
        """Show the compiler modules and optimizers as they are without truestep."""
        for kind, name, value in self._held if self._patches.in_place else ():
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

        self._patches.patch(module, "_callback_from_stance", watched_stance)

    def _watch_profilers(self, on_profiler: Callable[[bool], None]) -> None:
        """Two profilers at once can crash the process, so ours must stop before the script's starts."""

        def watched(original: Any, running: bool) -> Any:
            def switch(*args: Any, **kwargs: Any) -> Any:
                on_profiler(running)
                return original(*args, **kwargs)

            return switch

        module = torch.autograd.profiler
        for name, running in (
            ("_prepare_profiler", True),
            ("_enable_profiler", True),
            ("_disable_profiler", False),
        ):
            self._patches.patch(module, name, watched(getattr(module, name), running))

    def _on_module(self, module: Any, frame: FrameType) -> None:
        nested = self._nested.get(id(frame.f_code))
        if nested is None:
            self._alive.append(frame.f_code)
            nested = self._nested[id(frame.f_code)] = _is_inside_module(frame)
        if not nested:
            quiet = not (torch.is_grad_enabled() and vars(module).get("training", True))
            self._on_work("model", frame, id(module), quiet, module)

    def _on_backward(self, tensor: torch.Tensor, frame: FrameType) -> None:
        self._on_work("backward", frame, 0, False, tensor)

    def _on_optimizer(self, optimizer: object, frame: FrameType) -> None:
        self._on_work("optimizer", frame, id(optimizer), False, None)

    def _on_work(self, kind: Beat, frame: FrameType, worker: int, quiet: bool, holder: object) -> None:
        # The offset also tells an optimizer's step from that of its base class, which it may call.
        subject, cruise = (worker, frame.f_lasti), self._cruise
        step = cruise.step
        if step and (cruise.count(step) if subject == cruise.call else quiet == cruise.evaluating):
            step.worked = True
        elif not (self._batches.fetching or self._steps.compiling or _is_capturing_a_graph()):
            self._adopt(kind != "model")
            self._guard(self._work, kind, frame, subject, quiet, holder)

    def _work(self, kind: Beat, frame: FrameType, subject: Subject, quiet: bool, holder: object) -> None:
        self._before_work()
        self._beats.work(kind, self._places.stack_at(frame), subject, quiet)
        passes = self._steps.passes
        if passes and passes[-1].loop.steps < _STEPS_TO_SEE_DEVICE:
            record = passes[-1].loop.record
            record.unseen_device = record.unseen_device or _unseen_device(holder)


def _unseen_device(holder: object) -> str | None:
    """The kind of device that a tensor or a module is on, if the profiler has no records for it."""
    if isinstance(holder, torch.nn.Module):
        with contextlib.suppress(Exception):
            holder = next(torch.nn.Module.parameters(holder), None)
    if type(holder) not in (torch.Tensor, torch.nn.Parameter):
        return None
    kind: str = holder.device.type  # type: ignore[attr-defined]
    return None if kind in ("cpu", "cuda") else kind


def _is_capturing_a_graph() -> bool:
    """A model that torch.export or torch.jit.trace calls is not running a step."""
    return torch.compiler.is_compiling() or torch._C._is_tracing()


def _is_inside_module(frame: FrameType | None) -> bool:
    while frame is not None:
        if frame.f_code.co_name == "_call_impl":
            return True
        frame = frame.f_back
    return False
