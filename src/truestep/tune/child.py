"""The process of one run of the script. Its order is in the folder where it saves what it records."""

import contextlib
import gc
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import msgspec
from msgspec import Struct

from truestep.capture.hooks.patches import Patches
from truestep.capture.process.children import watch_groups, watch_launches
from truestep.capture.process.recorder import Recorder
from truestep.capture.process.script import Target
from truestep.capture.process.trial_limits import Stop, TrialLimits
from truestep.capture.results.hooks import observe, seed_alike
from truestep.capture.results.plan import Watch
from truestep.collecting import seldom_collecting
from truestep.own_imports import Apart
from truestep.runner.recorded_script import plan_for, run_recorded

ORDER, RECEIPT = "order.json", "receipt.json"
_LARGE_IMPORTS = ("torch", "torch._dynamo")
_exit = os._exit


class Order(Struct, kw_only=True):
    command: list[bytes]  # an argument need not be valid text
    module: bool
    stop: Stop | None = None
    look: float | None = None
    windowed: bool = False
    watch: Watch | None = None


class Receipt(Struct, kw_only=True):
    """What the saved run does not say."""

    stop: Stop | None = None  # None if the script ended by itself
    done: float | None = None
    has_ranks: bool = False


class _NoRanks:
    """Ends the run as soon as it would have several ranks."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def on_group(self, _rank: int, size: int) -> None:
        if size > 1:
            self.spawned()

    def spawning(self, function: Callable[..., Any]) -> NoReturn:
        self.spawned()

    def relaunching(self, command: Sequence[str]) -> NoReturn:
        self.spawned()

    def spawned(self) -> NoReturn:
        _leave(self._folder, Receipt(has_ranks=True))


@contextlib.contextmanager
def _collecting_once() -> Iterator[None]:
    """That takes a fifth off imports, and leaves no collection owing to a step."""
    with seldom_collecting():
        yield
    gc.collect()


def _leave(folder: Path, receipt: Receipt) -> NoReturn:
    """At once: the shelter ends whatever the script has left running."""
    (folder / RECEIPT).write_bytes(msgspec.json.encode(receipt))
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    _exit(0)


def main(path: str) -> NoReturn:
    folder = Path(path)
    order = msgspec.json.decode((folder / ORDER).read_bytes(), type=Order)
    name, *args = map(os.fsdecode, order.command)
    target, limits, patches = Target(name, args, order.module), TrialLimits(order.stop, order.look), Patches()
    recorder = Recorder(plan_for(target, None, None, order.windowed), folder, limits=limits)
    recorder.session.follows_memory = False
    limits.code = recorder.session.places.code
    watch_launches(patches, no_ranks := _NoRanks(folder))
    watch_groups(patches, no_ranks.on_group)
    patches.after_import(dict.fromkeys(_LARGE_IMPORTS, lambda _module: None), _collecting_once)
    seed_alike(patches)
    save = observe(order.watch, patches) if order.watch else None

    def end(_hurried: bool) -> None:
        if save:
            with Apart():
                save()
        was_stopped = recorder.session.times_stopped
        _leave(folder, Receipt(stop=limits.stop, done=limits.done) if was_stopped else Receipt(done=1.0))

    def exit_at_once(plain: Callable[[int], NoReturn], status: int) -> NoReturn:
        """Scripts end so to be rid of workers that hang."""
        if os.getpid() == recorder.session.pid:
            recorder.session.leave_loops()
            recorder.note_ending(SystemExit(status))
            recorder.end(hurried=True)
        plain(status)

    patches.wrap(os, "_exit", exit_at_once)
    recorder.on_end = end
    run_recorded(target, recorder)
