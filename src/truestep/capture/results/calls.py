"""What outermost models are given and give, and the numbers that the script reads off tensors."""

import sys
import threading
import zlib
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.utils.weak import WeakIdKeyDictionary

from truestep.capture.hooks.patches import Patches
from truestep.capture.results.holding import HeldWeights
from truestep.capture.results.notes import Notes
from truestep.capture.results.plan import is_due
from truestep.capture.results.prints import leaves
from truestep.capture.results.seen import Kind, Look
from truestep.capture.stacks.frames import module_of

# The first calls between two updates whose rows are kept. An evaluation that an edit cuts up in another way
# can be compared only in these.
_IN_ROWS = 32
_MOST_IN_STEP = 4  # calls of one model: more are likely to be an evaluation or a rollout
_LIBRARIES = ("torch.", "truestep.")  # what they read off tensors is their own affair


class CallWatcher:
    def __init__(
        self, patches: Patches, notes: Notes, weights: HeldWeights, begin: Callable[[], None]
    ) -> None:
        self._notes, self._weights, self._begin = notes, weights, begin
        self._names = WeakIdKeyDictionary()
        self._inside = self._looking = False
        self._thread: int | None = None  # the first to call a model: the order of several is left to chance
        self._sites = Counter[object]()  # between how many updates each has been met
        self._update = 0
        # Since that update: the sites that were met, and the turn at which looking at each name began.
        self._met: set[object] = set()
        self._began: dict[str, int] = {}
        self._watch_modules(patches)
        for name in ("item", "tolist", "numpy", "__float__"):
            self._watch_reads(patches, name)

    def _watch_modules(self, patches: Patches) -> None:
        def watched_module(module: Any, *args: Any, **kwargs: Any) -> Any:
            # In place of torch's method, not around it: the recorder finds the caller by its depth.
            call = module._call_impl if module._compiled_call_impl is None else module._compiled_call_impl
            if is_dynamo_compiling():
                return call(*args, **kwargs)
            is_outermost, look = self._enter(module, args or kwargs, sys._getframe(1))
            output = None
            try:
                output = call(*args, **kwargs)
                return output
            finally:
                if is_outermost or self._looking:
                    self._leave(is_outermost, look, output)

        patches.patch(torch.nn.Module, "__call__", watched_module)

    def _enter(self, module: Any, given: Any, caller: FrameType) -> tuple[bool, Look | None]:
        if self._inside or not self._is_the_scripts() or not (name := self._name_of(module)):
            return False, None
        self._begin()
        self._thread = threading.get_ident()
        look = self._look("output", name, (module.training, id(caller.f_code), caller.f_lasti))
        self._inside, self._looking = True, look is not None
        if look:
            self._notes.note_frames()
            self._notes.note(look._replace(kind="input"), [each for _, each in leaves(given)[:1]])
        return True, look

    def _leave(self, is_outermost: bool, look: Look | None, output: Any) -> None:
        if self._looking and isinstance(output, torch.Tensor):
            self._notes.note_grain(output)
        if look:
            self._notes.note(look, output, look.turn - self._began.get(look.name, 0) < _IN_ROWS)
        if is_outermost:
            self._inside = self._looking = False

    def _is_the_scripts(self) -> bool:
        if self._notes.fetching or torch._C._current_graph_task_id() != -1:
            return False
        if torch.compiler.is_compiling() or torch._C._is_tracing():
            return False
        if torch._C._functorch.peek_interpreter_stack() is not None:  # as in `vmap`, where no tensor is plain
            return False
        return self._thread in (None, threading.get_ident())

    def _name_of(self, module: torch.nn.Module) -> str:
        """By the shapes of its weights, which a wrapper shares. Empty if it has none."""
        if module not in self._names:
            weights = [each for each in module.parameters() if not torch.nn.parameter.is_lazy(each)]
            shapes = repr([tuple(each.shape) for each in weights]).encode()
            self._names[module] = (
                f"{zlib.crc32(shapes):x}" if next(module.parameters(), None) is not None else ""
            )
            for weight in weights:
                self._weights.nudge(weight)
        return str(self._names[module])

    def _look(self, kind: Kind, name: str, site: object) -> Look | None:
        """Between the updates that are due, and where a site that is seldom met, as in evaluation, is due."""
        update, turn = self._notes.seen.updates, self._notes.turn(kind, name)
        if update != self._update:
            self._update, self._met, self._began = update, set(), {}
        site = name, site, turn >= _MOST_IN_STEP
        if site not in self._met:
            self._met.add(site)
            if is_due(update) or is_due(self._sites[site]):
                self._began.setdefault(name, turn)
            self._sites[site] += 1
        if name in self._began and is_due(turn - self._began[name], _IN_ROWS):
            return Look(kind, name, update, turn)
        return None

    def _watch_reads(self, patches: Patches, name: str) -> None:
        plain = getattr(torch.Tensor, name)

        def watched_read(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if not is_dynamo_compiling():
                self._read(tensor, sys._getframe(1))
            return plain(tensor, *args, **kwargs)

        patches.patch(torch.Tensor, name, watched_read)

    def _read(self, tensor: torch.Tensor, caller: FrameType) -> None:
        if self._inside or module_of(caller).startswith(_LIBRARIES) or not self._is_the_scripts():
            return
        if not self._thread and threading.current_thread() is not threading.main_thread():
            return
        if look := self._look("read", "", (id(caller.f_code), caller.f_lasti)):
            self._notes.note_frames()
            self._notes.note(look, tensor)
