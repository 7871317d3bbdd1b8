"""Whether the top fault is on the guilty line, and how near its predicted gain is to the measured one.

    python benchmarks/findings.py [--repeats N] [--keep DIR] [NAME...]

A slow script in findings/ names its fault in its docstring, and marks the line to blame with `guilty`. Its
mended twin is the same file without the lines marked `slow`, and with those marked `mended:` switched on.
Each script is recorded once for the prediction. For the measurement the twins take turns under plain Python,
and time themselves. Scripts named healthy_* have no twin, and must get no fault.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

SCRIPTS = Path(__file__).with_suffix("")
MOST_ERROR = 0.15
WORTH = 0.05
HEADING = f"{'script':<27}{'top fault':<22}{'predicted':>9}{'measured':>10}"


class Failed(SystemExit):
    """A program failed. Unless it is caught, the benchmark ends with the program's errors."""


def mended(source):
    kept = (line for line in source.splitlines() if not re.search(r"# slow\b", line))
    return "".join(line.replace("# mended: ", "") + "\n" for line in kept)


def python(folder, *arguments, **variables):
    # One thread leaves a core for workers, and keeps the times steady.
    environment = {"OMP_NUM_THREADS": "1", **os.environ, **variables}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    if done.returncode:
        raise Failed(f"{' '.join(arguments)} failed with {done.returncode}:\n{done.stderr}")
    return done.stdout


def faults(folder, name):
    python(folder, "-m", "truestep", "run", "--json", f"{name}.json", f"{name}.py")
    found = json.loads((folder / f"{name}.json").read_text())["findings"]
    return [each for each in found if each["kind"] == "fault"]


def is_right(name, found, guilty, measured, expected=None):
    top = next(iter(found), {"id": "nothing", "where": None, "saves": None})
    named = top["where"] in guilty and expected in (None, top["id"])
    near = top["saves"] is not None and abs(top["saves"] - measured) <= MOST_ERROR
    predicted = "unknown" if top["saves"] is None else f"{top['saves']:.0%}"
    verdict = "ok" if named and near else "MISSED" if named else f"WRONG ({top['where']})"
    print(f"{name:<27}{top['id']:<22}{predicted:>9}{measured:>10.0%}  {verdict}", flush=True)
    return named and near


def check_slow(folder, name, repeats):
    source = (SCRIPTS / f"{name}.py").read_text()
    guilty = [f"{name}.py:{n}" for n, line in enumerate(source.splitlines(), 1) if line.endswith("guilty")]
    found = faults(folder, name)
    (folder / f"{name}_mended.py").write_text(mended(source))
    measured = median(
        1 - float(python(folder, f"{name}_mended.py")) / float(python(folder, f"{name}.py"))
        for _ in range(repeats)
    )
    return is_right(name, found, guilty, measured, expected=source[3:].partition(":")[0])


def check_healthy(folder, name):
    found = [each["id"] for each in faults(folder, name) if each["saves"] is None or each["saves"] >= WORTH]
    print(f"{name:<27}{', '.join(found) or 'nothing':<43}{'WRONG' if found else 'ok'}", flush=True)
    return not found


if __name__ == "__main__":
    known = sorted(path.stem for path in SCRIPTS.glob("*.py") if path.stem != "common")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(known))
    parser.add_argument("--repeats", type=int, default=3, help="pairs of plain runs for each measured gain")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the twins and their reports here")
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"no such script: {', '.join(sorted(unknown))}")
    print(HEADING)
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        shutil.copytree(SCRIPTS, folder, dirs_exist_ok=True)
        met = [
            check_healthy(folder, name)
            if name.startswith("healthy_")
            else check_slow(folder, name, options.repeats)
            for name in options.names or sorted(known, key=lambda name: name.startswith("healthy_"))
        ]
    sys.exit(not all(met))
