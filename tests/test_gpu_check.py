"""scripts/gpu_check.sh keeps to its limits, and leaves one summary and one archive."""

import json
import os
import runpy
import subprocess
import sys
import tarfile
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.running import ROOT

pytestmark = pytest.mark.slow

gpu_check = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts" / "gpu_check.py")))
# The child holds the pipe open for as long as it lives.
LEAVES_A_CHILD = """
import subprocess, sys, time
subprocess.Popen(["sleep", "600"], stdout=open(sys.argv[1], "w"))
print("started")
time.sleep(float(sys.argv[2]))
"""


def script(*arguments):
    command = [ROOT / "scripts" / "gpu_check.sh", *arguments]
    variables = os.environ | {"PYTHON": sys.executable}
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    ("limit", "left", "takes", "verdict"),
    [(2, 600, 600, "TIMED OUT"), (600, 2, 600, "TIMED OUT"), (600, 600, 0, "ok")],
    ids=["its own limit", "the budget", "in time"],
)
def test_no_process_outlives_its_check(tmp_path, limit, left, takes, verdict):
    os.mkfifo(tmp_path / "pipe")
    with subprocess.Popen(["timeout", "30", "cat", tmp_path / "pipe"]) as reader:
        check = gpu_check.Check("slow", limit, ["-c", LEAVES_A_CHILD, str(tmp_path / "pipe"), str(takes)])
        result = gpu_check.run(check, tmp_path, time.monotonic() + left)
    assert (result.verdict, result.last_line, reader.returncode) == (verdict, "started", 0)


def test_a_failure_is_summed_up_by_its_last_line(tmp_path):
    result = gpu_check.run(gpu_check.Check("wrong", 60, ["-c", "1 / 0"]), tmp_path, time.monotonic() + 60)
    assert (result.verdict, result.last_line) == ("FAILED", "ZeroDivisionError: division by zero")


@pytest.mark.parametrize(
    ("results", "on_a_card", "in_a_rehearsal"),
    [
        (["identical", "unchecked"], "ok", "FAILED"),
        (["unchecked", None], "FAILED", "ok"),
        (["different"], "FAILED", "FAILED"),
        ([], "FAILED", "FAILED"),
    ],
)
def test_tune_is_judged_by_the_results_of_its_trials(tmp_path, results, on_a_card, in_a_rehearsal):
    trials = [{"results": each, "kept": each == "identical"} for each in results]
    (tmp_path / "tune.json").write_text(json.dumps({"trials": trials}))
    for rehearsal, verdict in [(False, on_a_card), (True, in_a_rehearsal)]:
        check = replace(gpu_check.tune(tmp_path, rehearsal), arguments=["-c", "pass"])
        result = gpu_check.run(check, tmp_path, time.monotonic() + 60)
        assert result.verdict == verdict
        assert f"of {len(results)} edits kept" in result.last_line


def test_the_tests_that_it_names_are_collected_without_the_optional_packages(tmp_path):
    optional = [
        "accelerate",
        "gymnasium",
        "hypothesis",
        "lightning",
        "nbformat",
        "playwright",
        "scipy",
        "sklearn",
        "transformers",
    ]
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({optional}))\n")
    variables = gpu_check.environment()
    variables["PYTHONPATH"] += os.pathsep + str(tmp_path)
    command = [sys.executable, "-m", "pytest", "-q", "--collect-only", "-p", "no:cacheprovider", "-m", "cuda"]
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "needs hypothesis" in done.stdout
    assert all(f"tests/test_cases.py::{test}\n" in done.stdout for test in gpu_check.CASES.values())


def test_a_folder_in_use_is_left_alone(tmp_path):
    (tmp_path / "summary.txt").write_text("mine")
    done = script(tmp_path)
    assert (done.returncode, (tmp_path / "summary.txt").read_text()) == (2, "mine")
    assert "is not empty" in done.stderr


def test_without_a_gpu_it_says_so(tmp_path):
    done = script(tmp_path)
    assert (done.returncode, done.stdout) == (2, "Cannot check this machine: torch sees no CUDA GPU\n")


@pytest.mark.cuda
@pytest.mark.null_gpu
def test_a_rehearsal_that_runs_out_of_time_says_both(tmp_path):
    done = script(tmp_path, "--seconds", "15")
    machine, rehearsal, *results, total = done.stdout.splitlines()
    assert done.returncode == 1
    assert machine.startswith("Null GPU") and "REHEARSAL on the null GPU" in rehearsal
    results = [line for line in results if not line.startswith(" ")]
    assert [line.split()[0] for line in results[:7]] == [*gpu_check.CASES, "tune"]
    assert "NOT RUN" in results[-1] and f"of {len(results)} checks passed" in total

    assert sorted(path.name for path in tmp_path.iterdir()) == ["gpu-check.tar.gz", "summary.txt"]
    assert (tmp_path / "summary.txt").read_text() == done.stdout
    with tarfile.open(tmp_path / "gpu-check.tar.gz") as archive:
        assert {"gpu-check/summary.txt", "gpu-check/logs/moved-wait.txt"} <= set(archive.getnames())
