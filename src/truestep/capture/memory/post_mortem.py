"""Noting a lack of memory as it happens, and using the note only if the program dies of it."""

import contextlib
import functools
import math
import re
import sys
import traceback
import weakref
from collections.abc import Iterable, Iterator
from time import perf_counter_ns
from types import FrameType

import torch

from truestep.capture.facts.origins import Origins
from truestep.capture.memory.shortage import Scene
from truestep.capture.memory.usage import CPU, device_at
from truestep.capture.stacks.frames import RUNS_BACKWARD, frames_from
from truestep.capture.steps.timing import StepTimer
from truestep.trace.saved.memory import Shortage

# A program may catch the error in every step. Notes may take a second, and this part of its time beyond.
_ALLOWANCE, _SHARE = 1_000_000_000, 0.02
_ON_GPU = re.compile(r"CUDA (error: )?out of memory|HIP out of memory|CU(BLAS|DNN)_STATUS_\w*ALLOC")
_ON_CPU = re.compile(r"^(\[enforce fail[^\n]*)?DefaultCPUAllocator: [^\n]*allocate (\d+) bytes")
_SIZE = re.compile(r"(?:Tried|Unable) to allocate ([\d.]+) (bytes|[KMGTPE]iB)")
_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")


class PostMortems:
    def __init__(self, steps: StepTimer, origins: Origins) -> None:
        self._steps, self._origins = steps, origins
        self._noted: Shortage | None = None
        self._began, self._spent = perf_counter_ns(), 0
        _listeners.add(self)
        _observe()

    def stop(self) -> None:
        _listeners.discard(self)

    def on_failure(self, index: int, wanted: int) -> None:
        """Before the error is raised. By the time it leaves the script, a trainer has emptied the GPU."""
        began, self._noted = perf_counter_ns(), None
        if self._spent < _ALLOWANCE + _SHARE * (began - self._began):
            frames = list(frames_from(sys._getframe(1).f_back))
            if torch._C._current_graph_task_id() != -1:  # on autograd's own thread
                threads = (list(frames_from(each)) for each in sys._current_frames().values())
                frames += next((own for own in threads if own[0].f_code.co_name == RUNS_BACKWARD), [])
            self._noted = self._shortage(((each, each.f_lineno) for each in frames), device_at(index), wanted)
            self._spent += perf_counter_ns() - began

    def of(self, ending: BaseException | None) -> Shortage | None:
        """For the exception that has left the program."""
        for error in _with_causes(ending):
            message = str(error) if isinstance(error, RuntimeError | MemoryError) else ""
            frames = list(traceback.walk_tb(error.__traceback__))[::-1]
            size = _SIZE.search(message)
            wanted = min(math.ceil(float(size[1]) * 1024 ** _UNITS.index(size[2])), 2**61) if size else 0
            if _ON_GPU.search(message.partition("\n")[0]) and torch.cuda.is_initialized():
                if self._noted and size:
                    return self._noted
                named = re.search(r"GPU (\d+) has", message)
                index = int(named[1]) if named else self._steps.device.find() or 0
                return self._shortage(frames, device_at(index), wanted)
            if (on_cpu := _ON_CPU.search(message)) or isinstance(error, MemoryError):
                return self._shortage(frames, CPU, min(int(on_cpu[2]), 2**61) if on_cpu else wanted)
        return None

    def _shortage(
        self, frames: Iterable[tuple[FrameType, int]], device: torch.device, wanted: int
    ) -> Shortage | None:
        steps, watch = self._steps, self._steps.memory
        with contextlib.suppress(Exception), torch._C.DisableTorchFunction():
            scene = Scene(list(frames), steps.places, self._origins, watch.batch)
            found = scene.shortage(device, wanted, watch.step_began)
            if watch.before_backward and device == device_at(steps.device.find()):
                found.before_backward = max(watch.before_backward + found.allocated - watch.in_use(), 0)
            return found
        return None


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    """A script may catch the error, and then exit or raise another."""
    seen = set[int]()
    while error is not None and id(error) not in seen and not isinstance(error, KeyboardInterrupt):
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


_listeners = weakref.WeakSet[PostMortems]()


@functools.cache
def _observe() -> None:
    """Once, since an observer cannot be removed, and not before the program itself has started CUDA."""

    def observer(index: int, wanted: int, *_: int) -> None:
        for listener in list(_listeners):
            with contextlib.suppress(Exception):  # it would take the place of the program's error
                listener.on_failure(index, wanted)

    def attach() -> None:
        with contextlib.suppress(AttributeError, RuntimeError):  # not with every allocator
            torch._C._cuda_attach_out_of_memory_observer(observer)  # type: ignore[attr-defined]

    torch.cuda._lazy_call(attach)  # type: ignore[no-untyped-call]
