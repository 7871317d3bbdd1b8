"""Whether `truestep tune` cures the slow scripts, and how near its figure is to the gain under plain Python.

    python benchmarks/tune_scripts.py [--loops FOLDER] [--repeats N] [--budget SECONDS] [--keep DIR] [NAME...]

It tunes three examples, the scripts in findings/, and each FOLDER of slow loops, such as slow_loops/. Then a
script, its patched copy and its mended twin take turns. Percentages are of a step saved.
A script is `cured` if the patch saves at least half of what the twin does. One named healthy_* has no twin,
and its patch, if it gets one, must save at least half of what tune said.
A NAME may be a pattern, such as 'healthy_*'. The number of cures is judged only if no NAME is given.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from statistics import median

from _tuning import add_options, in_turns, say_failure, timed, tune
from findings import SCRIPTS, Failed, mended, python

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
LEAST_SPEEDUP = {"small_batches": 2.5, "starved_gpu": 2.0, "moved_wait": 1.0}
LEAST_CURED = 15
MOST_ERROR = 0.10
WARM_UP = 3  # steps, as the scripts in findings/ leave out
HEADING = f"{'script':<27}{'took':>6}{'tune':>6}{'plain':>7}{'times':>7}{'twin':>6}  {'verdict':<13}kept"


@dataclass
class Script:
    path: Path
    step: Callable[[Path, str], float]  # the time of a step, given the folder and the script's name
    twins_step: Callable[[Path, str], float]


def stopwatch_step(folder, name, suffix=""):
    return timed(folder, [f"{name}{suffix}.py"]).step_seconds(WARM_UP)


def printed_step(folder, name, fixed=""):
    return float(python(folder, f"{name}.py", FIXED=fixed).split()[-1])


def mended_step(folder, name):
    (folder / f"{name}_mended.py").write_text(mended((folder / f"{name}.py").read_text()))
    return printed_step(folder, f"{name}_mended")


def scripts(loops):
    for name in LEAST_SPEEDUP:
        yield Script(EXAMPLES / f"{name}.py", stopwatch_step, partial(stopwatch_step, suffix="_mended"))
    for path in sorted(SCRIPTS.glob("*.py")):
        if path.stem != "common":
            yield Script(path, printed_step, mended_step)
    for folder in loops:
        for path in sorted(folder.glob("[!_]*.py")):
            yield Script(path, printed_step, partial(printed_step, fixed="1"))


def is_healthy(name):
    return name.startswith("healthy_")


def savings(script, tuned, repeats):
    """The shares of a step that the patch and the twin save."""
    name = script.path.stem
    forms = [partial(script.step, folder, name) for folder in (tuned.unpatched, tuned.patched)]
    twin = [] if is_healthy(name) else [partial(script.twins_step, tuned.unpatched, name)]
    before, *others = in_turns(repeats, *forms, *twin)
    return [median(1 - new / old for old, new in zip(before, after, strict=True)) for after in others]


def verdict_on(name, said, saves, twin_saves=None):
    """Capitals mark a missed target."""
    if saves < said / 2 and is_healthy(name):
        return "UNCONFIRMED"
    if abs(said - saves) > MOST_ERROR:
        return "OFF"
    if is_healthy(name):
        return "confirmed"
    if saves >= max(twin_saves / 2, 1 - 1 / LEAST_SPEEDUP.get(name, 1)):
        return "cured"
    return "MISSED" if name in LEAST_SPEEDUP else "helped" if saves > 0 else "SLOWER"


def check(script, scratch, options):
    name, folder = script.path.stem, script.path.resolve().parent
    try:
        tuned = tune(folder, scratch / folder.name / name, [script.path.name], options.budget, FIXED="")
        measured = savings(script, tuned, options.repeats) if tuned.kept else []
    except Failed as failure:
        say_failure(name, "FAILED", failure)
        return "FAILED"
    if measured:
        said, (saves, *twin) = 1 - 1 / tuned.speedup, measured
        figures = f"{said:>6.0%}{saves:>7.0%}{1 / (1 - saves):>7.2f}" + "".join(f"{t:>6.0%}" for t in twin)
        verdict = verdict_on(name, said, *measured)
    else:
        figures, verdict = "", "MISSED" if name in LEAST_SPEEDUP else "unchanged"
    print(f"{name:<27}{tuned.seconds:>4.0f} s{figures:<28}{verdict:<13}{', '.join(tuned.kept)}", flush=True)
    return verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--loops", type=Path, action="append", default=[], metavar="FOLDER")
    add_options(parser)
    options = parser.parse_args()
    if empty := [str(folder) for folder in options.loops if not any(folder.glob("[!_]*.py"))]:
        parser.error(f"no scripts in {', '.join(empty)}")
    known = sorted(scripts(options.loops), key=lambda script: is_healthy(script.path.stem))
    named = {name: [s for s in known if fnmatch(s.path.stem, name)] for name in options.names or ["*"]}
    if unknown := [name for name in named if not named[name]]:
        parser.error(f"no such script: {', '.join(unknown)}")
    print(HEADING, flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve()
        verdicts = [(s.path.stem, check(s, folder, options)) for chosen in named.values() for s in chosen]
    slow = [verdict for name, verdict in verdicts if name not in LEAST_SPEEDUP and not is_healthy(name)]
    missed = [name for name, verdict in verdicts if verdict.isupper()]
    print(f"{slow.count('cured')} of {len(slow)} slow scripts cured; missed: {', '.join(missed) or 'none'}")
    return bool(missed) or (not options.names and slow.count("cured") < LEAST_CURED)


if __name__ == "__main__":
    sys.exit(main())
