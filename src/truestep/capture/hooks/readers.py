"""Watching the functions that read files and shrink pictures, for the length of a window or a traced batch.

The tracer shows the calls of those that are written in Python, so they stay as they are for pickle, warnings
and compilers. One in C has a stand-in, which sees no call under a name that the program has bound itself.
"""

import contextlib
import copyreg
import functools
import inspect
import os
import pkgutil
import sys
import threading
from collections.abc import Callable, Mapping
from time import perf_counter_ns
from types import BuiltinFunctionType, FrameType, FunctionType
from typing import Any

from truestep.capture.facts.reading import ReadingNotes
from truestep.capture.hooks.patches import Patches
from truestep.capture.process.signals import uninterrupted
from truestep.capture.stacks.own_frames import hide_our_frames
from truestep.capture.windows.line_tracer import Ended, LineTracer
from truestep.trace.saved.reading import ReadingLog, ShrinkKind

# Each function is "module:path", with the kind of record that its calls go into, or what else they are.
_IN_ANY_CODE = {
    "PIL.ImageFile:ImageFile.__init__": "open",
    "PIL.ImageFile:ImageFile.load": "decode",
    "PIL.Image:Image.resize": "resize",
    "PIL.Image:Image.crop": "crop",
    "cv2:imread": "picture",
    "cv2:imdecode": "picture",
    "cv2:resize": "resize",
    "torchvision.io.image:decode_image": "picture",
    "torchvision.io.image:decode_jpeg": "picture",
    "torchvision.io.image:decode_png": "picture",
    "torch:load": "data",
    "numpy:load": "data",
    "numpy:loadtxt": "data",
    "numpy:genfromtxt": "data",
    "numpy:fromfile": "data",
    "numpy.lib.npyio:NpzFile.__getitem__": "data",
    "h5py:Dataset.__getitem__": "data",
    "h5py:Dataset.__array__": "data",
    "pandas:read_csv": "data",
    "pandas:read_parquet": "data",
    "pandas:read_pickle": "data",
    "json:load": "data",
    "pickle:load": "data",
    "scipy.io:loadmat": "data",
    "scipy.io.wavfile:read": "data",
    "soundfile:read": "data",
    "torchaudio:load": "data",
    "librosa:load": "data",
    "torch.utils.data._utils.fetch:_MapDatasetFetcher.fetch": "fetch",
    "torch.utils.data._utils.fetch:_IterableDatasetFetcher.fetch": "fetch",
}
# A model may call these too.
_IN_FETCHES = {
    "torch.nn.functional:interpolate": "resize",
    "torchvision.transforms.functional:resize": "resize",
    "torchvision.transforms.functional:resized_crop": "part",
    "torchvision.transforms.functional:crop": "crop",
    "torchvision.transforms.transforms:Compose.__call__": "compose",
    "torchvision.transforms.v2:Compose.forward": "compose",
    "torchvision.transforms.v2:Transform._call_kernel": "kernel",
}
_KERNELS: Mapping[str, ShrinkKind] = {
    "resize": "resize",
    "resized_crop": "part",
    "crop": "crop",
    "center_crop": "crop",
}

_After = Callable[[Any, int], None]  # takes a call's result, and its nanoseconds
_Begin = Callable[[Any, Any, FrameType], Ended]  # takes its arguments, its keywords and its caller


class ReaderHooks:
    """In place from its creation until `stop`."""

    def __init__(self, tracer: LineTracer) -> None:
        self._notes, self._tracer, self._patches = ReadingNotes(tracer.places), tracer, Patches()
        self._caller: tuple[int, int] | None = os.getpid(), threading.get_ident()
        self._inside: set[str] = set()  # a call within another of its sort is a part of that
        self._replaced: dict[int, _StandIn] = {}  # by the id of the function in C
        for target, action in (_IN_ANY_CODE | _IN_FETCHES).items():
            with contextlib.suppress(Exception):  # it is not imported, or not as we know it
                self._watch(target, action)
        copyreg.dispatch_table.setdefault(BuiltinFunctionType, self._reduced)

    def stop(self) -> ReadingLog:
        self._caller = None
        self._tracer.watched.clear()
        self._patches.remove()
        if copyreg.dispatch_table.get(BuiltinFunctionType) == self._reduced:
            del copyreg.dispatch_table[BuiltinFunctionType]
        return self._notes.log

    def _reduced(self, function: Any) -> Any:
        """pickle refuses a function whose name leads to something else."""
        return self._replaced.get(id(function), function).__reduce__()

    def _watch(self, target: str, action: str) -> None:
        module, _, path = target.partition(":")
        *holders, name = path.split(".")
        # A module's `__getattr__` may import, so only what is there already counts.
        owner = functools.reduce(lambda each, part: vars(each)[part], holders, sys.modules[module])
        begin, function = functools.partial(self._begin, target, action), vars(owner)[name]
        if action == "fetch":  # its end must be seen even where tracing stops before that
            self._patches.patch(owner, name, _around(function, begin))
        elif isinstance(function, BuiltinFunctionType):
            self._replaced[id(function)] = _StandIn(function, target, begin)
            self._patches.patch(owner, name, self._replaced[id(function)])
        elif isinstance(function := inspect.unwrap(function), FunctionType):
            self._tracer.watched[id(function.__code__)] = functools.partial(_from_frame, begin)

    @uninterrupted
    def _begin(self, target: str, action: str, args: Any, kwargs: Any, frame: FrameType) -> Ended:
        sort = "shrink" if action in ("resize", "part", "crop", "kernel") else action
        is_ours = self._caller == (os.getpid(), threading.get_ident())
        if not is_ours or sort in self._inside or (target in _IN_FETCHES and not self._notes.in_fetch):
            return lambda _: None
        self._inside.add(sort)
        after = None
        with contextlib.suppress(Exception):
            after = self._before(action, target.replace(":", "."), args, kwargs, frame)

        @uninterrupted
        def ended(result: object) -> None:
            self._inside.discard(sort)
            if after:
                with contextlib.suppress(Exception):
                    after(result, perf_counter_ns() - began)

        began = perf_counter_ns()
        return ended

    def _before(self, action: Any, name: str, args: Any, kwargs: Any, frame: FrameType) -> _After | None:
        notes = self._notes
        if action == "fetch":
            notes.fetch_begins()
            return lambda batch, _: notes.fetch_ended(args[1], batch)
        if action == "open":
            notes.opened(args[0], frame)
        elif action == "compose":
            notes.transforms_begin()
        elif action == "decode":
            return self._decode(args[0], frame)
        elif action in ("picture", "data"):
            if not (kwargs.get("mmap") or kwargs.get("mmap_mode")):
                source = args[0] if args else None
                return lambda result, ns: notes.read(action, name, source, result, frame, ns)
        else:
            kind, old = (_KERNELS[args[1].__name__], args[2]) if action == "kernel" else (action, args[0])
            # Pillow can resize a box, which is given in pixels.
            if name.startswith("PIL.") and kwargs.get("box"):
                kind = "crop"
            notes.shrink_begins()
            return lambda result, ns: notes.shrunk(kind, name, old, result, frame, ns)
        return None

    def _decode(self, picture: Any, frame: FrameType) -> _After | None:
        """Pillow calls this before each use of a picture. Only the first call finds tiles to decode."""
        path, read = picture.filename or picture.fp, self._notes.read
        if not picture.tile:
            return None
        return lambda _, ns: read("picture", "PIL.Image.open", path, picture, frame, ns)


def _from_frame(begin: _Begin, frame: FrameType) -> Ended:
    names, code = frame.f_locals, frame.f_code
    return begin(
        [names.get(name) for name in code.co_varnames[: code.co_argcount]], names, frame.f_back or frame
    )


def _around(function: Any, begin: _Begin) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def noted_call(*args: Any, **kwargs: Any) -> Any:
        ended, result = begin(args, kwargs, sys._getframe(1)), None
        try:
            return (result := function(*args, **kwargs))
        except BaseException as error:
            hide_our_frames(error)
            raise
        finally:
            ended(result)

    return noted_call


class _StandIn:
    """Like a function in C, it does not become a method in a class, and is pickled by its name."""

    def __init__(self, function: Any, target: str, begin: _Begin) -> None:
        self._call, self._target = _around(function, begin), target
        functools.update_wrapper(self, function, updated=())

    @property
    def __call__(self) -> Callable[..., Any]:
        return self._call

    def __reduce__(self) -> Any:
        return pkgutil.resolve_name, (self._target,)
