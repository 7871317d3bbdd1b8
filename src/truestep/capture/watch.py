"""Everything that watches torch, put together once the script has imported it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from truestep.capture.batches import Batches
from truestep.capture.beats import Beats
from truestep.capture.compiler import Compiler, hide_from_dynamo
from truestep.capture.device import DeviceClock
from truestep.capture.hooks import Hooks
from truestep.capture.lines import LineTracer
from truestep.capture.loader_hooks import LoaderHooks
from truestep.capture.patches import Patches
from truestep.capture.places import Places
from truestep.capture.profiler import Profiler
from truestep.capture.steps import Steps
from truestep.capture.trainers import trainer_hooks
from truestep.capture.windows import Windows
from truestep.trace.saved import WINDOWS, WORKERS


class Watch:
    def __init__(
        self,
        places: Places,
        folder: Path,
        most_steps: int | None,
        windowed: bool,
        guard: Callable[..., Any],
        warn: Callable[[str], None],
        paused: Callable[[], None],
        on_disk_error: Callable[[OSError], None],
        adopt: Callable[[bool], None],
    ) -> None:
        self.version = str(torch.__version__)
        self.device = DeviceClock(torch.cuda)
        self._guard = guard
        self._profiler = Profiler(folder / WINDOWS, warn, on_disk_error, windowed)
        self.windows = Windows(self._profiler, LineTracer(places), self.device, warn, most_steps)
        self.steps = Steps(places, self.device, self.windows, paused)
        beats = Beats(places, self.steps)
        self.batches = Batches(places, self.steps, beats, self.windows, guard)
        self.patches = Patches()
        self.loaders = LoaderHooks(self.patches, places.code, self.batches, self.steps.cruise, guard)
        self.loaders.install(folder / WORKERS)
        self._hooks = Hooks(self.patches, places, self.batches, beats, self.steps, guard, adopt)
        self._hooks.install(self._give_way)
        self._compiler = Compiler(places, self.steps, guard, self._hooks.step_aside)
        trainers = trainer_hooks(self.patches, self.loaders, lambda: guard(self.batches.end_training))
        self.patches.after_import({"torch._dynamo": self._watch_dynamo, **trainers})

    def _watch_dynamo(self, module: Any) -> None:
        hide_from_dynamo(self.patches.patch)
        self._compiler.install(self.patches.patch)
        self._hooks.watch_compiled_calls(module.eval_frame)

    def _give_way(self, running: bool) -> None:
        if self._profiler.note_foreign(running) and running:
            self._guard(self.steps.close_window)
            self._profiler.spoil()
