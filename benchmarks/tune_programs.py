"""How much faster the patches of `truestep tune` make other people's programs, under plain Python.

    python benchmarks/tune_programs.py [--repeats N] [--budget SECONDS] [--keep DIR] FOLDER [NAME...]

FOLDER/programs.ini has a section for each program. Only `command` must be given.

    [digits]
    command = main.py --seed 1  # what follows `python`
    folder = vision/digits      # where it starts. All of FOLDER/vision is copied.
    path = . /opt/extra         # put before PYTHONPATH
    step = torch.multinomial    # a function that each step calls once; by default, any optimizer's step
    warm_up = 50                # steps that count as start-up: best an epoch and a few more
    steps = 94                  # that are then timed, best whole epochs, before the program is stopped
    length = 658                # of the whole run, in steps. It goes with `steps`.
    soon = --epochs 1           # with these added, both forms are also run once to their end

A patched program is broken if it fails, or makes another number of steps than the unpatched one.
The column `step` is the gain after start-up. `whole` is that of the whole run: the start-up of the first run,
which finds nothing compiled, and the other steps at the measured rate. OMP_NUM_THREADS is 1 unless it is set.
"""

import argparse
import configparser
import os
import shlex
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

from _tuning import add_options, in_turns, say_failure, timed, tune
from findings import Failed

LEAST_MEAN = 1.5
SLOWER = 0.97  # two runs of one program differ by less on an idle machine
HEADING = f"{'program':<27}{'took':>6}{'tune':>7}{'step':>7}{'whole':>7}{'ms':>8}  {'verdict':<11}kept"


@dataclass
class Program:
    name: str
    command: list[str]
    folder: Path
    path: list[str]
    step: str
    warm_up: int
    steps: int  # 0 for all
    length: int
    soon: list[str]

    @property
    def variables(self):
        return {"PYTHONPATH": os.pathsep.join(filter(None, [*self.path, os.environ.get("PYTHONPATH")]))}

    def run(self, folder, *arguments, **variables):
        most = self.warm_up + self.steps if self.steps and not arguments else 0
        return timed(folder, [*self.command, *arguments], self.step, most, **self.variables, **variables)


@dataclass
class Gain:
    verdict: str  # capitals mark a missed target
    step: float = 1.0
    whole: float = 1.0
    before_ms: float = 0.0


def read(file):
    sections = configparser.ConfigParser(inline_comment_prefixes="#", interpolation=None)
    sections.read_string(file.read_text())
    for name in sections.sections():
        given = sections[name]
        if unknown := set(given) - set(Program.__annotations__):
            raise ValueError(f"{name} has the unknown key {min(unknown)}")
        if "command" not in given or ("steps" in given) != ("length" in given):
            raise ValueError(f"{name} needs `command`, and both `steps` and `length` or neither")
        yield Program(
            name,
            folder=Path(given.get("folder", ".")),
            step=given.get("step", "optimizer"),
            warm_up=max(given.getint("warm_up", 3), 1),
            **{key: given.getint(key, 0) for key in ("steps", "length")},
            **{key: shlex.split(given.get(key, "")) for key in ("command", "path", "soon")},
        )


def same_end(unpatched, patched):
    if len(patched.ticks) != len(unpatched.ticks):
        raise Failed(f"it made {len(patched.ticks)} steps, and {len(unpatched.ticks)} without the patch")


def measure(program, tuned, repeats):
    with tempfile.TemporaryDirectory() as cache:
        run = partial(program.run, TORCHINDUCTOR_CACHE_DIR=cache)
        before, after = in_turns(repeats, partial(run, tuned.unpatched), partial(run, tuned.patched))
        same_end(before[0], after[0])
        if program.soon:
            same_end(run(tuned.unpatched, *program.soon), run(tuned.patched, *program.soon))
    old, new = ([each.step_seconds(program.warm_up) for each in runs] for runs in (before, after))
    step = median(slow / fast for slow, fast in zip(old, new, strict=True))

    def whole_seconds(first, step_seconds):
        start_up = first.seconds - (first.ticks[-1] - first.ticks[program.warm_up - 1])
        return start_up + ((program.length or len(first.ticks)) - program.warm_up) * step_seconds

    whole = whole_seconds(before[0], median(old)) / whole_seconds(after[0], median(old) / step)
    return Gain("SLOWER" if min(step, whole) < SLOWER else "ok", step, whole, median(old) * 1000)


def check(program, scratch, options):
    top, *below = program.folder.parts or ["."]
    tree, work, failed = options.folder / top, scratch / program.name, "FAILED"
    try:
        tuned = tune(tree, work, program.command, options.budget, Path(*below), **program.variables)
        failed = "BROKEN"
        gain = measure(program, tuned, options.repeats) if tuned.kept else Gain("unchanged")
    except Failed as failure:
        say_failure(program.name, failed, failure)
        return Gain(failed)
    figures = f"{tuned.speedup:>7.2f}{gain.step:>7.2f}{gain.whole:>7.2f}{gain.before_ms:>8.1f}"
    start = f"{program.name:<27}{tuned.seconds:>4.0f} s{figures if tuned.kept else '':<31}"
    print(f"{start}{gain.verdict:<11}{', '.join(tuned.kept)}", flush=True)
    return gain


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("names", nargs="*", metavar="NAME")
    add_options(parser)
    options = parser.parse_args()
    try:
        known = {program.name: program for program in read(options.folder / "programs.ini")}
    except (OSError, ValueError, configparser.Error) as error:
        parser.error(str(error))
    if not known or set(options.names) - set(known):
        parser.error(f"the programs are: {', '.join(known) or 'none'}")
    print(HEADING, flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve()
        gains = {name: check(known[name], folder, options) for name in options.names or known}
    step = geometric_mean(gain.step for gain in gains.values())
    whole = geometric_mean(gain.whole for gain in gains.values())
    missed = [name for name, gain in gains.items() if gain.verdict.isupper()]
    print(f"Geometric mean: {step:.2f} times in steps, and {whole:.2f} in the whole run.", end=" ")
    print(f"Slower, broken or failed: {', '.join(missed) or 'none'}")
    return step < LEAST_MEAN or bool(missed)


if __name__ == "__main__":
    sys.exit(main())
