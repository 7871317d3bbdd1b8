"""`truestep tune` from start to answer."""

import signal
import sys
import time
from pathlib import Path

from truestep.capture.process.script import Target
from truestep.report.ansi import CAUTION
from truestep.text import duration
from truestep.tune.answer import print_answer
from truestep.tune.model import Tuning
from truestep.tune.outputs import check_writable, write_outputs
from truestep.tune.progress import TuneProgress
from truestep.tune.runs import Runs
from truestep.tune.search import Search
from truestep.tune.shelter import Shelter
from truestep.tune.versions import Version

_NETWORK = "Common experiment trackers are silenced, but other effects over the network are not prevented."
_UNPROTECTED = "Your files are not protected: each run may write to them."


def tune_script(
    target: Target,
    budget: float,
    lower_precision: bool,
    unprotected: bool,
    patch: Path | None,
    json_file: Path | None,
) -> None:
    for path in filter(None, (patch, json_file)):
        check_writable(path)
    progress, deadline = TuneProgress(sys.stderr, budget), time.monotonic() + budget
    # A scheduler's time limit ends the trials as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with Shelter(unprotected) as shelter:
        tuning = Tuning(str(target), shelter.protects)
        progress.say(
            f"Running {target} many times, for up to {duration(1000 * budget)}; Ctrl-C ends with the best "
            f"patch so far. {'What it writes to files is thrown away. ' * shelter.protects}{_NETWORK}"
        )
        if not shelter.protects:
            progress.say(_UNPROTECTED, CAUTION)
        original = Version.on_disk(None if target.module else target.name)
        try:
            Search(Runs(target, shelter, deadline, progress), original, tuning, budget, lower_precision).run()
        finally:
            # What is left takes a moment, and a second Ctrl-C must not cost the patch.
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)
            progress.wipe()
    patch = write_outputs(tuning, target.name, patch, json_file)
    print()
    print_answer(tuning, patch, sys.stdout)
