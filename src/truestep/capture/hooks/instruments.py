"""Everything that watches torch, put together once the script has imported it."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from truestep.capture.facts.in_window import FactFinder
from truestep.capture.facts.origins import Origins
from truestep.capture.facts.values import ValueWatcher
from truestep.capture.hooks.compiler import CompilerHooks
from truestep.capture.hooks.cuda import watch_graphs, watch_streams
from truestep.capture.hooks.loaders import LoaderHooks
from truestep.capture.hooks.rendezvous import shield_rendezvous
from truestep.capture.hooks.trainers import trainer_hooks
from truestep.capture.hooks.training import TrainingHooks
from truestep.capture.memory.post_mortem import PostMortems
from truestep.capture.steps.device_clock import DeviceClock
from truestep.capture.steps.from_batches import StepsFromBatches
from truestep.capture.steps.timing import StepTimer
from truestep.capture.windows.line_tracer import LineTracer
from truestep.capture.windows.profiler import Profiler
from truestep.capture.windows.schedule import Windows

if TYPE_CHECKING:
    from truestep.capture.session import Session


class Instruments:
    def __init__(self, session: "Session") -> None:
        self._session, patches, guard = session, session.patches, session.guard
        self.device = DeviceClock(torch.cuda)
        tracer, origins = LineTracer(session.places), Origins(session.places)
        values = ValueWatcher(session.places)
        tracer.on_given, tracer.on_return = values.look, values.look_back
        facts = FactFinder(tracer, origins, values, self.device, session.warn)
        self.profiler = Profiler(session.storage, facts, session.warn, session.recording.windowed)
        if session.recording.windowed:
            tracer.prepare()
        self.windows = Windows(self.profiler, tracer, values, self.device, session.warn, session.limits)
        self.steps = StepTimer(session.places, self.device, self.windows, session.sampler.skip)
        self.steps.memory.is_on = session.follows_memory
        self.post_mortems = PostMortems(self.steps, origins)
        tracer.on_many = partial(guard, self.steps.close_full_window)
        self.batches = StepsFromBatches(self.steps, guard, origins)
        self.loaders = LoaderHooks(patches, self.batches, session.storage, guard)
        self._training = TrainingHooks(patches, self.batches, guard, session.adopt, origins)
        patches.wrap(torch.autograd.profiler, "_prepare_profiler", partial(self._give_way, True))
        patches.wrap(torch.autograd.profiler, "_enable_profiler", partial(self._give_way, True))
        patches.wrap(torch.autograd.profiler, "_disable_profiler", partial(self._give_way, False))
        watch_streams(patches, self.device)
        watch_graphs(patches, self.device, self._training, self._end_windows)
        shield_rendezvous(patches, session.on_lazy_group)
        trainers = trainer_hooks(patches, self.loaders, lambda: guard(self.batches.end_training))
        patches.after_import({"torch._dynamo": self._watch_dynamo, **trainers})

    def _end_windows(self, reason: str) -> None:
        if self.profiler.allowed:
            self.profiler.allowed = False
            self._session.warn(reason)
            self._session.guard(self.steps.close_window)

    def _watch_dynamo(self, module: Any) -> None:
        CompilerHooks(self._session.patches, self.steps, self._session.guard, self._training.step_aside)
        self._training.watch_compiled_calls(module.eval_frame)

    def _give_way(self, running: bool, switch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Two profilers at once can crash the process, so ours must stop before the script's starts."""
        if self.profiler.note_foreign(running) and running:
            self._session.guard(self.steps.close_window)
            self.profiler.spoil()
        return switch(*args, **kwargs)
