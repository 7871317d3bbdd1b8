import gzip
import json
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.compare.made_up import SOURCE, save, wander
from truestep.cli import main
from truestep.compare.runs import load_runs


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    """Gives the exit code, what was printed, and the JSON."""

    def call(*args):
        result = tmp_path / "result.json"
        monkeypatch.setattr(sys, "argv", ["truestep", "compare", "--json", str(result), *map(str, args)])
        with pytest.raises(SystemExit) as stop:
            main()
        said = capsys.readouterr()
        return (
            stop.value.code,
            said.out + said.err,
            json.loads(result.read_text()) if result.exists() else None,
        )

    return call


def steady(folder, ms, seed=0, **options):
    return save(folder, wander(ms, 60, 0.02, seed), **options)


def test_two_runs_give_the_ratio_and_an_interval_labelled_as_within_them(tmp_path, compare):
    code, text, result = compare(steady(tmp_path / "a", 10), steady(tmp_path / "b", 4, seed=1))
    (loop,) = result["loops"]
    assert (code, result["format"], result["gate"]) == (0, 1, None)
    assert (loop["before_ms"], loop["after_ms"]) == pytest.approx((10, 4), rel=0.02)
    assert loop["ratio"] == pytest.approx(loop["after_ms"] / loop["before_ms"], rel=1e-4)
    assert loop["interval"][0] < loop["ratio"] < loop["interval"][1]
    assert loop["interval_basis"] == "within-runs"
    assert loop["lines"][0]["text"] == "loss = criterion(model(x), y)"
    assert "2.5x faster" in text
    assert "within the runs" in text


def test_folders_of_repeats_give_an_interval_between_runs(tmp_path, compare):
    for seed, ms in enumerate([9.5, 10, 10.5]):
        steady(tmp_path / "a" / str(seed), ms, seed)
        steady(tmp_path / "b" / str(seed), ms * 1.5, seed + 10)
    (tmp_path / "a" / "notes.txt").write_text("not a run")
    code, text, result = compare("--fail-if-slower", "10%", tmp_path / "a", tmp_path / "b")
    assert (code, result["gate"]["outcome"]) == (1, "failed")
    assert (result["loops"][0]["runs"], result["loops"][0]["interval_basis"]) == ([3, 3], "between-runs")
    assert "Failed: --fail-if-slower 10%" in text
    assert compare("--fail-if-slower", "80", tmp_path / "a", tmp_path / "b")[0] == 0
    assert compare("--fail-if-slower", "0", tmp_path / "b", tmp_path / "a")[0] == 0
    assert compare(tmp_path / "a", tmp_path / "b")[0] == 0


def test_a_gate_on_single_runs_says_what_they_cannot_show(tmp_path, compare):
    code, text, _ = compare("--fail-if-slower", "5", steady(tmp_path / "a", 10), steady(tmp_path / "b", 11.5))
    assert code == 0
    assert "One run a side can show a slowdown of over 25%, but cannot tell" in " ".join(text.split())


def test_a_run_against_itself_passes_with_a_warning(tmp_path, compare):
    run = steady(tmp_path / "a", 10)
    code, text, result = compare("--fail-if-slower", "0", run, run / "run.json")
    assert (code, result["loops"][0]["ratio"]) == (0, 1)
    assert "no clear change" in text
    assert "The same run is on both sides." in result["warnings"]


def test_the_ranks_of_a_job_are_one_run(tmp_path):
    for job in ("first", "second"):
        for rank in range(3):
            steady(tmp_path / job / f"rank-{rank}", 10, rank)
    assert [run.ranks for run in load_runs(tmp_path / "first")] == [3]
    assert [(run.path.name, run.ranks) for run in load_runs(tmp_path)] == [("first", 3), ("second", 3)]


def test_traces_of_ranks_are_one_run_whatever_their_names(tmp_path, traces):
    for rank, name in enumerate(["host_17.pt.trace.json.gz", "host_18.pt.trace.json.gz"]):
        shutil.copy(traces / "v100-dlrm-8-ranks" / f"rank-{rank}.json.gz", tmp_path / name)
    assert [run.ranks for run in load_runs(tmp_path)] == [2]


def test_folders_of_ranks_traces_are_repeats_of_a_job(tmp_path, traces):
    for job in ("first", "second"):
        (tmp_path / job).mkdir()
        for rank in range(2):
            shutil.copy(traces / "v100-dlrm-8-ranks" / f"rank-{rank}.json.gz", tmp_path / job)
    assert [(run.path.name, run.ranks) for run in load_runs(tmp_path)] == [("first", 2), ("second", 2)]


def test_traces_in_a_folder_or_a_zip_are_repeats(tmp_path, traces):
    trace = gzip.decompress((traces / "mi250-toy-train.json.gz").read_bytes())
    (tmp_path / "folder").mkdir()
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for name in ("one.json", "two.json"):
            (tmp_path / "folder" / name).write_bytes(trace)
            archive.writestr(name, trace)
    assert [len(load_runs(tmp_path / name)) for name in ("folder", "all.zip")] == [2, 2]


def test_recorded_traces_show_that_workers_took_the_input_away(traces, compare):
    _, _, result = compare(*(traces / f"v100-resnet50-workers{count}.json.gz" for count in (0, 4)))
    (loop,) = result["loops"]
    assert loop["interval"][1] < 1
    assert "DataLoader" in loop["lines"][0]["text"]
    assert loop["shares"]["input"]["after_ms"] < 0.1 * loop["shares"]["input"]["before_ms"]


def test_a_run_and_a_trace_are_not_comparable(tmp_path, traces, compare):
    _, _, result = compare(steady(tmp_path / "a", 10), traces / "mi250-toy-train.json.gz")
    assert (result["loops"][0]["interval"], result["loops"][0]["lines"]) == (None, [])
    assert any("profiler's overhead" in warning for warning in result["warnings"])
    assert any("device: CPU before" in warning for warning in result["warnings"])


def test_bad_input_is_one_line_and_never_a_pass(tmp_path, compare):
    good = steady(tmp_path / "good", 10)
    (tmp_path / "empty").mkdir()
    steady(tmp_path / "repeats" / "1", 10)
    damaged = steady(tmp_path / "repeats" / "2", 10)
    (damaged / "run.json").write_bytes(b"")
    for args, cause in [
        (["5", good, tmp_path / "missing"], "does not exist"),
        (["5", tmp_path / "empty", good], "empty holds no"),
        (["5", good, save(tmp_path / "idle", [])], "idle has no loop to compare"),
        (["5", good, tmp_path / "repeats"], "run.json is damaged"),
        *(([limit, good, good], "takes a percentage") for limit in ("nan", "-1", "inf", "five")),
    ]:
        code, text, result = compare("--fail-if-slower", *args)
        assert (code, result, text.count("\n")) == (2, None, 1)
        assert cause in text


def test_escapes_in_names_and_source_stay_text_and_lines_fit(tmp_path, compare, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    odd = {"source": SOURCE.replace("criterion", "\x1b[2J"), "title": "\x1b]0;a\x07.py"}
    _, text, _ = compare(
        "--fail-if-slower", "1", steady(tmp_path / "a", 1, **odd), steady(tmp_path / "b", 2, **odd)
    )
    assert "\x1b" not in text
    assert r"\x1b]0;a" in text
    assert max(map(len, text.splitlines())) <= 60


def test_it_works_without_torch(tmp_path):
    program = "import sys; sys.modules['torch'] = None; from truestep.cli import main; main()"
    runs = [steady(tmp_path / "a", 10), steady(tmp_path / "b", 20)]
    command = [sys.executable, "-c", program, "compare", "--fail-if-slower", "5", *runs]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    assert "2.0x slower" in done.stdout
