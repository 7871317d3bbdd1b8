"""The command line, as a new user meets it."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.running import ROOT, Script, run_json, truestep

SAVED = ROOT / "tests" / "saved_runs" / "format-1"
LOOP_FIELDS = {"where", "steps", "warmup_steps", "startup_ms", "step_ms", "device_busy", "verdict", "share"}

DIGITS = """
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
images = images.float().view(-1, 1, 8, 8) / 16
layers = nn.Conv2d(1, 256, 3), nn.ReLU(), nn.Conv2d(256, 64, 3), nn.Flatten(), nn.Linear(1024, 10)
model = nn.Sequential(*layers)
optimizer = torch.optim.Adam(model.parameters())
for epoch in range(4):
    for x, y in DataLoader(TensorDataset(images[:1500], labels[:1500]), 100, shuffle=True):  # train
        scores = model(x)  # model
        loss = nn.functional.cross_entropy(scores, y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    right = 0
    with torch.no_grad():
        for x, y in DataLoader(TensorDataset(images[1500:], labels[1500:]), 50):  # test
            right += (model(x).argmax(1) == y).sum().item()
print(right / len(images[1500:]))
"""


@pytest.mark.retry("the verdict rests on the shares of a real step")
@pytest.mark.slow
def test_a_model_trained_on_digits_gets_a_right_report_and_a_saved_run(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    script = Script.write(tmp_path, DIGITS, preamble="")
    report, done = run_json(script, "--out", "run", "--html", "page.html")
    assert float(done.stdout) > 0.8
    train, test = report["loops"]
    assert (report["format"], report["device"], set(train) >= LOOP_FIELDS) == (1, None, True)
    assert (train["where"], train["steps"] + train["warmup_steps"]) == (script.where("train"), 60)
    assert (test["where"], test["steps"] + test["warmup_steps"]) == (script.where("test"), 24)
    assert (train["verdict"], train["sites"][0]["where"]) == ("compute", script.where("model"))
    assert len(done.stderr.splitlines()) <= 48 + 3  # one screen, a gap, and what to do next

    assert "run/report.html" in done.stderr
    assert (tmp_path / "page.html").read_text() == (tmp_path / "run" / "report.html").read_text()
    assert (tmp_path / "run" / "window.perfetto.json.gz").exists()
    script.path.unlink()
    again = truestep("report", "--json", "again.json", "run", cwd=tmp_path)
    assert "scores = model(x)" in again.stdout
    assert json.loads((tmp_path / "again.json").read_text()) == report


@pytest.mark.slow
@pytest.mark.retry("its findings and its gain rest on real times")
def test_the_demo_finds_the_fault_and_proves_its_cure(tmp_path):
    done = truestep("demo", cwd=tmp_path, env={**os.environ, "TMPDIR": str(tmp_path)}, timeout=200)
    assert done.returncode == 0, done.stdout
    report, tuned = done.stdout.split("$ truestep ")[1:]
    # Which of the two it is depends on how the samples fall between two lines of `__getitem__`.
    assert re.search(r"per-sample-(transform|loading) at slow.py", report)
    assert "proven faster: truestep tune slow.py\n" in report
    assert float(re.search(r"(?m)^([\d.]+) times as fast", tuned)[1]) > 1.3
    assert "It makes the script import truestep." in " ".join(tuned.split())

    (folder,) = tmp_path.glob("truestep-demo-*")
    subprocess.run(re.search(r"patch -p1 < .*", tuned)[0], shell=True, cwd=folder, check=True)
    assert "truestep.Loader(" in (folder / "slow.py").read_text()
    patched = subprocess.check_output([sys.executable, "slow.py"], cwd=folder, text=True)
    scores = [int(re.search(r"epoch 4: (\d+)% right", each)[1]) for each in (report, patched)]
    assert min(scores) > 90


def test_a_module_runs_with_its_own_options(tmp_path):
    Script.write(tmp_path, "import sys; print(sys.argv[1:])", preamble="", name="tool.py")
    assert truestep("run", "-m", "tool", "--json", "-h", cwd=tmp_path).stdout == "['--json', '-h']\n"


def test_report_needs_no_torch(tmp_path):
    without_torch = "import sys; sys.modules['torch'] = None; from truestep.cli import main; main()"
    command = [sys.executable, "-c", without_torch, "report", "--html", "page.html", SAVED]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Training loop at train.py" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "absent.py"], "no such file"),
        (["run", "-m", "absent"], "no module named absent"),
        (["run", "--out", "notes.txt", "notes.txt"], "is a file"),
        (["run", "--json", "..", "notes.txt"], "is a folder"),
        (["report", "absent"], "does not exist"),
        (["report", "notes.txt"], "not JSON"),
        (["report", "--json", "notes.txt/a.json", SAVED], "cannot write"),
    ],
)
def test_bad_input_gets_one_line_and_exit_code_2(tmp_path, arguments, cause):
    (tmp_path / "notes.txt").write_text("hello")
    done = truestep(*arguments, cwd=tmp_path)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, cause in line) == (2, True), line


@pytest.mark.parametrize("arguments", [["run"], ["run", "--steps", "0", "a.py"], ["profile"]], ids=" ".join)
def test_bad_usage_gets_exit_code_2(tmp_path, arguments):
    done = truestep(*arguments, cwd=tmp_path)
    assert (done.returncode, "Usage: truestep" in done.stderr) == (2, True)


def test_an_output_never_replaces_a_script_a_trace_or_a_run(tmp_path):
    run = shutil.copytree(SAVED, tmp_path / "runs" / "one")
    trace, script = run / "windows" / "1.json.gz", Script.write(tmp_path, "").path
    kept = {path: path.read_bytes() for path in (trace, script, run / "run.json")}
    for command in (
        ["report", "--json", trace, trace],
        ["compare", "--json", trace, trace, trace],
        ["report", "--html", run / "run.json", run],
        ["run", "--json", script, trace],
    ):
        assert truestep(*command, cwd=tmp_path).returncode == 2
    assert {path: path.read_bytes() for path in kept} == kept


def test_a_folder_with_one_run_is_that_run_and_a_failed_output_spares_the_other(tmp_path):
    shutil.copytree(SAVED, tmp_path / "runs" / "one")
    (tmp_path / "file").touch()
    done = truestep("report", "--json", "file/report.json", "--html", "page.html", "runs", cwd=tmp_path)
    assert (done.returncode, "cannot write" in done.stderr) == (2, True)
    assert "train.py" in (tmp_path / "page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("file/out", "Not a directory"),
        ("/dev/full", "No space left"),
        ("n" * 300 + "/run.json", "too long"),
    ],
    ids=["through a file", "full", "too long"],
)
def test_an_output_that_cannot_be_written_costs_one_line_and_nothing_else(tmp_path, path, cause):
    (tmp_path / "file").touch()
    Script.write(tmp_path, "print('trained')", preamble="")
    for command, code, shown in (
        (["run", "--html", path, "train.py"], 0, "Saved in"),
        (["report", "--html", path, SAVED], 2, "Training loop"),
        (["compare", SAVED, SAVED], 2, "no clear change"),
    ):
        done = truestep(command[0], "--json", path, *command[1:], cwd=tmp_path)
        (line,) = (line for line in done.stderr.splitlines() if "cannot write" in line)
        assert (done.returncode, cause in line, "Traceback" in done.stderr) == (code, True, False), line
        assert shown in done.stdout + done.stderr
