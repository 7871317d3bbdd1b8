"""What a trial's process calls before the script starts. Neither imports torch ahead of the script."""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

from truestep.capture.hooks.patches import Patches
from truestep.capture.results.plan import SEEN, Watch
from truestep.capture.results.seeds import FixedSeeds, OverruledSeeds
from truestep.capture.results.seen import Seen


def seed_alike(patches: Patches) -> None:
    """Have every run draw the same random numbers, where the script leaves that to chance."""
    FixedSeeds(patches)


def observe(watch: Watch, patches: Patches) -> Callable[[], None]:
    """Returns what saves the observations, once the script has ended or been stopped.

    Call it before the recorder starts, whose hooks must lie over these.
    """
    seen, observers = Seen(), []
    seeds = OverruledSeeds(patches) if watch.aligned else None

    def begin(_torch: Any) -> None:
        from truestep.capture.results.observer import Observer

        observers.append(Observer(watch, patches, seen, seeds.end if seeds else lambda: None))

    def save() -> None:
        for observer in observers:
            observer.finish()
        Path(watch.folder, SEEN).write_bytes(pickle.dumps(seen))

    def watch_loader(module: Any) -> None:
        for observer in observers:
            observer.batches.watch_loaders(module.Loader)

    # Of those that wait for one import, the first to ask acts first.
    patches.after_import({"torch": begin, "truestep.loader": watch_loader})
    return save
