"""`truestep tune` from start to answer."""

import sys
import time
from pathlib import Path

from truestep.capture.process.script import Target
from truestep.report.ansi import CAUTION
from truestep.text import duration
from truestep.tune.answer import print_answer
from truestep.tune.interrupts import Interrupts
from truestep.tune.model import Tuning
from truestep.tune.outputs import check_writable, write_outputs
from truestep.tune.progress import TuneProgress, give_up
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
    (interrupts := Interrupts()).install()
    with Shelter(unprotected) as shelter:
        tuning = Tuning(str(target), shelter.protects)
        progress.say(
            f"Running {target} many times, for up to {duration(1000 * budget)}; Ctrl-C ends with the best "
            f"patch so far. {'What it writes to files is thrown away. ' * shelter.protects}{_NETWORK}"
        )
        if not shelter.protects:
            progress.say(_UNPROTECTED, CAUTION)
        original = Version.on_disk(None if target.module else target.name)
        runs = Runs(target, shelter, deadline, progress)
        try:
            Search(runs, original, tuning, budget, lower_precision, interrupts).run()
        finally:
            progress.wipe()
    patch = write_outputs(tuning, target.name, patch, json_file)
    if not _was_shown(tuning, patch):
        progress.say(f"The answer could not be printed. The patch is in {patch}.")


def _was_shown(tuning: Tuning, patch: Path) -> bool:
    """Ctrl-C also ends the `tee` that the answer is piped to."""
    if sys.stdout is None:
        return False
    try:
        print()
        print_answer(tuning, patch, sys.stdout)
    except OSError:
        give_up(sys.stdout)
        return False
    return True
