"""Check truestep on a CUDA card: the five cases, a short `tune`, the other `cuda` tests, the benchmarks.

It runs from a bare checkout, offline, and needs torch, torchvision, truestep's dependencies and pytest.
FOLDER gets summary.txt, and gpu-check.tar.gz with each check's output and the cases' saved runs.
It exits with 0 if every check passed, with 1 if one did not, and with 2 if none could be run.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUDGET = 510  # seconds for all checks together, which leaves half a minute for the archive
CASES = {
    "moved-wait": "test_moved_wait[cuda-uploaded]",
    "slow-test-upload": "test_slow_test_upload[cuda]",
    "small-batches": "test_small_batches[cuda]",
    "queue-fills": "test_queue_fills[cuda]",
    "starved-gpu": "test_starved_gpu[cuda]",
    "moved-wait-resident": "test_moved_wait[cuda-resident]",
}
MACHINE = """
import platform, pytest, torch, torchvision, truestep.cli
if not torch.cuda.is_available():
    raise SystemExit("torch sees no CUDA GPU")
print(f"{torch.cuda.get_device_name()}; torch {torch.__version__}, CUDA {torch.version.cuda},",
      f"Python {platform.python_version()}, truestep {truestep.__version__}")
"""
REHEARSAL = "A REHEARSAL on the null GPU: nothing was computed, and no figure here is a real card's."


@dataclass
class Check:
    name: str
    limit: float  # seconds
    arguments: list[str]  # for Python
    variables: dict[str, str] = field(default_factory=dict)
    judge: Callable[[], tuple[bool, str]] | None = None  # after an exit with 0: whether it passed, and why


@dataclass
class Result:
    name: str
    verdict: str
    seconds: float = 0.0
    last_line: str = ""
    failed_tests: tuple[str, ...] = ()

    def __str__(self) -> str:
        line = f"{self.name:<22}{self.verdict:<11}{self.seconds:>4.0f} s  {self.last_line[:110]}".rstrip()
        return "\n    ".join([line, *self.failed_tests])


def judge_tune(answer: Path, rehearsal: bool) -> tuple[bool, str]:
    """On a card some edit's results must pass their check. The null GPU has no results to check."""
    trials = json.loads(answer.read_text(encoding="utf-8"))["trials"]
    results = {trial["results"] for trial in trials} - {None}
    passed = results == {"unchecked"} if rehearsal else bool(results - {"unchecked", "different"})
    kept = sum(trial["kept"] for trial in trials)
    return passed, f"{kept} of {len(trials)} edits kept; results: {', '.join(sorted(results)) or 'none'}"


def tune(runs: Path, rehearsal: bool) -> Check:
    answer = runs / "tune.json"
    # The example writes no files, so it may be tuned where the system cannot protect them.
    options = ["--budget=90", "--unprotected", f"--json={answer}", f"--patch={runs / 'tune.patch'}"]
    arguments = ["-m", "truestep", "tune", *options, "examples/small_batches.py"]
    return Check("tune", 110, arguments, judge=partial(judge_tune, answer, rehearsal))


def checks(runs: Path, rehearsal: bool) -> list[Check]:
    """Most needed first. The tests go in groups, so that one that hangs costs only its own group."""
    pytest = ["-m", "pytest", "-v", "-p", "no:cacheprovider", "-m", "cuda and not null_gpu"]
    cases = {name: f"tests/test_cases.py::{test}" for name, test in CASES.items()}
    groups = {"timer": "tests/test_timer.py", "loader": "tests/loader", "findings": "tests/findings"}
    others = [f"--ignore={path}" for path in groups.values()]
    others += [f"--deselect={test}" for test in cases.values()]
    zeros = {"NULL_GPU_READS_ZERO": "1"}  # in a rehearsal, indexing by a mask would read a stale count
    return [
        *(Check(name, 75, [*pytest, f"--basetemp={runs / name}", test]) for name, test in cases.items()),
        tune(runs, rehearsal),
        *(Check(f"{name}-tests", 100, [*pytest, path]) for name, path in groups.items()),
        Check("other-tests", 150, [*pytest, "tests", *others]),
        Check("starved-gpu-gain", 60, ["benchmarks/loader/starved_gpu_gain.py"], zeros),
        Check("overhead", 150, ["benchmarks/overhead.py", "--repeats=1", "--seconds=5", "table"], zeros),
        Check("loader-speed", 90, ["benchmarks/loader/speed.py", "table", "--rounds=1"], zeros),
    ]


def environment() -> dict[str, str]:
    """The checkout's truestep comes before any installed one, and pytest loads no plugins."""
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    return os.environ | {
        "PYTHONPATH": path,
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "TRUESTEP_CI": "",
    }


def run(check: Check, logs: Path, deadline: float) -> Result:
    """Run a check until its own limit or the deadline, and then end every process that it started."""
    began = time.monotonic()
    if began >= deadline:
        return Result(check.name, "NOT RUN", last_line="no time was left")
    log = logs / f"{check.name}.txt"
    with log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, *check.arguments],
            cwd=ROOT,
            env=environment() | check.variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        verdict = "FAILED" if process.wait(min(check.limit, deadline - began)) else "ok"
    except subprocess.TimeoutExpired:
        verdict = "TIMED OUT"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # one that is stuck in the driver does not die at once
            process.wait(2)
    lines = log.read_text(encoding="utf-8", errors="replace").strip().splitlines() or [""]
    failed_tests = tuple(line for line in lines if line.startswith(("FAILED tests/", "ERROR tests/")))
    last_line = lines[-1].strip("= ")
    if check.judge and verdict == "ok":
        passed, last_line = check.judge()
        verdict = "ok" if passed else "FAILED"
    return Result(check.name, verdict, time.monotonic() - began, last_line, failed_tests)


def check_all(work: Path, summary: Path, budget: float) -> int:
    def say(line: object) -> None:
        print(line, flush=True)
        with summary.open("a", encoding="utf-8") as file:
            print(line, file=file)

    began, logs, runs = time.monotonic(), work / "logs", work / "runs"
    logs.mkdir(parents=True)
    runs.mkdir()
    machine = run(Check("machine", 90, ["-c", MACHINE]), logs, began + budget)
    if machine.verdict != "ok":
        say(f"Cannot check this machine: {machine.last_line or machine.verdict.lower()}")
        return 2
    say(machine.last_line)
    if rehearsal := machine.last_line.startswith("Null GPU"):
        say(REHEARSAL)
    verdicts = []
    for check in checks(runs, rehearsal):
        result = run(check, logs, began + budget)
        verdicts.append(result.verdict)
        say(result)
    say(f"{verdicts.count('ok')} of {len(verdicts)} checks passed, in {time.monotonic() - began:.0f} s.")
    return int(set(verdicts) != {"ok"})


def pack(work: Path, summary: Path) -> None:
    with tarfile.open(work.with_suffix(".tar.gz"), "w:gz", compresslevel=1) as archive:
        # pytest's links to its latest folders would point nowhere on another machine.
        archive.add(work, work.name, filter=lambda member: None if member.issym() else member)
        archive.add(summary, f"{work.name}/{summary.name}")
    shutil.rmtree(work)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="new or empty")
    parser.add_argument("--seconds", type=float, default=BUDGET, help=f"for all checks; {BUDGET} by default")
    options = parser.parse_args()
    folder = options.folder.resolve()
    work, summary = folder / "gpu-check", folder / "summary.txt"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            parser.error(f"{options.folder} is not empty")
        summary.touch()
    except OSError as error:
        parser.error(str(error))
    # Stopped from outside, it still ends the running check and packs what it has.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return check_all(work, summary, options.seconds)
    except KeyboardInterrupt:
        return 130
    finally:
        pack(work, summary)


if __name__ == "__main__":
    sys.exit(main())
