"""What the benchmarks of `truestep tune` share: tuning a copy, patching another, and timing from outside."""

import json
import shutil
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from findings import Failed, python

STOPWATCH = Path(__file__).resolve().with_name("_stopwatch.py")


@dataclass
class Tuned:
    unpatched: Path  # the folders in which the two forms start
    patched: Path
    kept: list[str]  # the ids of the edits
    speedup: float  # as tune gives it
    seconds: float  # that tune took


@dataclass
class Timed:
    ticks: list[float]  # when each step ended
    seconds: float  # of the whole process

    def step_seconds(self, warm_up):
        if len(self.ticks) <= warm_up:
            raise Failed(f"it ended after {len(self.ticks)} steps, and {warm_up} are for warming up")
        return (self.ticks[-1] - self.ticks[warm_up - 1]) / (len(self.ticks) - warm_up)


def add_options(parser):
    parser.add_argument("--repeats", type=int, default=3, help="turns of plain runs for each measured gain")
    parser.add_argument("--budget", metavar="SECONDS", help="for each tune, in place of its default")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the copies and tune's answers here")


def tune(tree, work, command, budget, start=".", **variables):
    """Tune `command` in the folder `start` of one copy of `tree`, and apply the patch to another."""
    shutil.rmtree(work, ignore_errors=True)
    unpatched, patched = (shutil.copytree(tree, work / form) / start for form in ("unpatched", "patched"))
    answer, patch = work / "tune.json", work / "tune.patch"
    options = ["--json", str(answer), "--patch", str(patch), *(["--budget", budget] if budget else [])]
    began = time.perf_counter()
    (work / "tune.txt").write_text(
        python(unpatched, "-m", "truestep", "tune", *options, *command, **variables)
    )
    seconds = time.perf_counter() - began
    said = json.loads(answer.read_text())
    kept = [trial["id"] for trial in said["trials"] if trial["kept"]]
    if bool(kept) != bool(patch.read_bytes()):
        raise Failed(f"tune kept {len(kept)} edits, and its patch has {len(patch.read_bytes())} bytes")
    if kept:
        apply(patch, patched)
    return Tuned(unpatched, patched, kept, said["speedup"] if kept else 1.0, seconds)


def apply(patch, folder):
    for command in (["git", "apply", "--check"], ["patch", "-p1", "--batch", "--input"]):
        done = subprocess.run([*command, patch], cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise Failed(f"{command[0]} refused the patch:\n{done.stdout}{done.stderr}")


def timed(folder, command, step="optimizer", most=0, **variables):
    with tempfile.TemporaryDirectory() as scratch:
        ticks, began = Path(scratch, "ticks.json"), time.perf_counter()
        python(folder, str(STOPWATCH), str(ticks), step, str(most), *command, **variables)
        return Timed(json.loads(ticks.read_text()), time.perf_counter() - began)


def in_turns(repeats, *forms):
    """The results of each of `forms`, a list for each. The order is reversed in every other turn."""
    results = {form: [] for form in forms}
    for turn in range(repeats):
        for form in forms[:: -1 if turn % 2 else 1]:
            results[form].append(form())
    return results.values()


def say_failure(name, verdict, failure):
    last_lines = str(failure).strip().splitlines()[-5:]
    print(f"{name:<27}{verdict}", *last_lines, sep="\n    ", flush=True)
