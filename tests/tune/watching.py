"""Observed runs of a script, in the process that `tune` uses, but forked from one that has imported torch."""

import gc
import multiprocessing
import os
import tempfile
from pathlib import Path

import msgspec

from truestep.capture.process.trial_limits import Stop
from truestep.trace.saved.folder import read_run
from truestep.tune import child
from truestep.tune.checks import Observed
from truestep.tune.model import RunFailed

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["torch", "torch._dynamo", "torchvision", "truestep.report.as_json"])


class Watched(Observed):
    """It counts its runs."""

    def __init__(self, script: Path, folder: Path, stop: Stop | None = None, **environment: str) -> None:
        super().__init__(self.run, tempfile.mkdtemp(dir=folder))
        self.script, self.stop, self.environment, self.watches = script, stop, environment, []

    def run(self, watch):
        self.watches.append(watch)
        folder = Path(tempfile.mkdtemp(dir=watch.folder))
        order = child.Order(
            command=[os.fsencode(self.script.name)], module=False, stop=self.stop, watch=watch
        )
        (folder / child.ORDER).write_bytes(msgspec.json.encode(order))
        process = PROCESSES.Process(
            target=_as_script, args=(self.script, folder, os.environ | self.environment)
        )
        process.start()
        process.join(120)
        process.kill()
        recording = read_run(folder).recording if (folder / child.RECEIPT).exists() else None
        if not recording or recording.outcome.ending not in ("finished", "limit"):
            raise RunFailed("crashed", output=(folder / "output").read_text())
        assert not any("stopped early" in each for each in recording.warnings), recording.warnings


def _as_script(script, folder, environment):
    os.environ.update(environment)
    os.chdir(script.parent)
    output = os.open(folder / "output", os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1), os.dup2(output, 2)
    multiprocessing.set_start_method(None, force=True)  # the usual one, for a loader's workers
    gc.freeze()  # collecting among torch's imports would add a second
    child.main(str(folder))
