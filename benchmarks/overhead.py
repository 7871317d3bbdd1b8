"""What `truestep run` costs loops of very short steps, and how well it measures them.

    python benchmarks/overhead.py [--repeats N] [--seconds S] [LOOP...]

A plain and a recorded process run side by side, on the CPU and on CUDA where there is one. They take turns,
a short one each, so that both meet the same changes in the machine's speed. The loop times itself, so the
slowdown holds everything that truestep does while it runs: hooks, samples and windows.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from operator import truediv
from pathlib import Path
from shutil import which
from statistics import median

import torch

MOST_SLOWDOWN = 1.05
MOST_STEP_ERROR = 0.10
# Its steps are long and few, so their windows are much of a short run. Its usual turn is what is judged.
MOST_SLOWDOWN_OF_A_TURN = {"recursive": 1.1}
LOOPS = Path(__file__).with_suffix("")
PREFIXES = {"plain": [], "recorded": ["-m", "truestep", "run", "--json", "report.json"]}


def run_pair(folder, script, device, length):
    """Each side's losses, and the seconds that each of its turns took."""
    losses, seconds = defaultdict(list), defaultdict(list)
    # Two cores of a virtual machine differ in speed from one moment to the next, so both sides get the same.
    core = (
        ["taskset", "-c", str(min(os.sched_getaffinity(0)))] if device == "cpu" and which("taskset") else []
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with ExitStack() as running:
        sides = {}
        for name, prefix in PREFIXES.items():
            command = [*core, sys.executable, *prefix, script, device]
            sides[name] = running.enter_context(subprocess.Popen(command, cwd=folder, **pipes))
        if not all(side.stdout.readline() for side in sides.values()):
            sys.exit("the loop did not start")
        while sum(seconds["plain"]) < length:
            for name in sorted(sides, reverse=len(seconds["plain"]) % 2 == 1):
                print(file=sides[name].stdin, flush=True)
                loss, took = sides[name].stdout.readline().split()
                losses[name].append(loss)
                seconds[name].append(float(took))
    return losses, seconds


def measure(name, device, repeats, length):
    identical, plain, slowdowns, usual, ratios = True, [], [], [], []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(repeats):
            losses, seconds = run_pair(folder, LOOPS / f"{name}.py", device, length)
            identical &= losses["plain"] == losses["recorded"]
            plain.append(sum(seconds["plain"]))
            slowdowns.append(sum(seconds["recorded"]) / plain[-1])
            usual.append(median(map(truediv, seconds["recorded"], seconds["plain"])))
            loops = json.loads(Path(folder, "report.json").read_text())["loops"]
            steps = [loop["steps"] + loop["warmup_steps"] for loop in loops]
            reported = sum(loop["step_ms"] * count for loop, count in zip(loops, steps, strict=True))
            ratios.append(reported / 1000 / plain[-1])
    pace = f"{sum(steps):,} steps of {plain[-1] * 1000 / sum(steps):.3f} ms"
    print(f"{name} on {device}: {pace}, median of {repeats} pairs (least to most)")
    most = MOST_SLOWDOWN_OF_A_TURN.get(name, MOST_SLOWDOWN)
    judged = usual if name in MOST_SLOWDOWN_OF_A_TURN else slowdowns
    for label, values in (("recorded loop / plain loop", slowdowns), ("the same, of the usual turn", usual)):
        print(f"  {label:27} {spread(values)}" + (f"  target: at most {most}" if values is judged else ""))
    print(f"  step_ms / plain step        {spread(ratios)}  target: within {MOST_STEP_ERROR:.0%}")
    print(f"  loss                        {'bit-identical' if identical else 'DIFFERS'}")
    return median(judged) <= most and abs(median(ratios) - 1) <= MOST_STEP_ERROR and identical


def spread(values):
    return f"{median(values):.3f} ({min(values):.3f} to {max(values):.3f})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=30, help="how long the plain loop runs")
    parser.add_argument("loops", nargs="*", default=sorted(path.stem for path in LOOPS.glob("[!_]*.py")))
    options = parser.parse_args()
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    met = [
        measure(name, device, options.repeats, options.seconds)
        for device in devices
        for name in options.loops
    ]
    sys.exit(not all(met))
