"""Every edit that a rule offers on the example and benchmark scripts applies, runs, and keeps its promise.

The edits are read from the JSON and made as docs/json.md says, without the product's help.
"""

import re
import shutil

import pytest
import torch

from tests.edits.observe import observe, report_of
from tests.running import ROOT, Script

pytestmark = pytest.mark.slow

EXAMPLES = sorted(path for path in (ROOT / "examples").glob("*.py") if "mended" not in path.stem)
BENCHMARKS = sorted(path for path in (ROOT / "benchmarks" / "findings").glob("*.py") if path.stem != "common")
# So that the test cannot pass by finding nothing. Other findings come and go with the machine.
EXPECTED = {
    "anomaly_mode": "anomaly-mode",
    "augmentation": "per-sample-transform",
    "between_epochs": "periodic-stall",
    "broadcast_distances": "unfused-operators",
    "growing_cat": "slowing-down",
    "large_kernel": "large-kernel-conv",
    "last_position": "dropped-work",
    "list_of_arrays": "slow-conversion",
    "loop_over_samples": "small-tensor-loop",
    "matrix_by_vectors": "slow-operator",
    "moved_wait": "large-kernel-conv",
    "needless_workers": "worker-count",
    "own_dataset": "per-sample-loading",
    "own_transforms": "per-sample-transform",
    "reloaded_file": "oversized-input",
    "restarted_workers": "worker-restart",
    "starved_gpu": "per-sample-transform",
    "table_loader": "per-sample-loading",
}


def with_edits(folder, path):
    """A busy machine can hide a finding, so the recording alone is tried again. No check of an edit is."""
    shutil.copytree(path.parent, folder, dirs_exist_ok=True)
    for _ in range(3):
        report = report_of(folder / path.name, seconds=3)
        # Nearly every script is offered settings, and their own tests run those edits.
        findings = [each for each in report["findings"] if each["edits"] and each["kind"] != "setting"]
        if EXPECTED.get(path.stem) in (None, *(finding["id"] for finding in findings)):
            return findings
    pytest.fail(f"No edits for {EXPECTED[path.stem]} in {report['findings']}")


def results(folder, path, edits=(), most_calls=10_000):
    shutil.copytree(path.parent, folder, dirs_exist_ok=True)
    for edit in sorted(edits, key=lambda edit: -edit["line"]):
        lines = (folder / edit["path"]).read_text(encoding="utf-8").split("\n")
        old, start = edit["old"].split("\n"), edit["line"] - 1
        assert lines[start : start + len(old)] == old
        lines[start : start + len(old)] = edit["new"].split("\n")
        (folder / edit["path"]).write_text("\n".join(lines), encoding="utf-8")
    return observe(folder / path.name, most_calls)


def assert_same(before, after):
    """The same up to rounding. Where other random numbers were drawn, inputs from the same distribution."""
    assert after["forms"] == before["forms"]
    if torch.equal(after["generator"], before["generator"]):
        shared = {name: after["variables"][name] for name in before["variables"]}
        for name, value in (after | {"variables": shared}).items():
            if name != "forms":
                torch.testing.assert_close(value, before[name], rtol=1e-3, atol=1e-3)
        return
    one, other = before["inputs"], after["inputs"]
    error = (one.var(0) / len(one) + other.var(0) / len(other)).sqrt()
    assert ((one.mean(0) - other.mean(0)).abs() <= 4 * error + 1e-3).all(), (one.mean(0), other.mean(0))
    torch.testing.assert_close(other.std(0), one.std(0), rtol=0.1, atol=1e-3)


@pytest.mark.parametrize("path", EXAMPLES + BENCHMARKS, ids=lambda path: path.stem)
def test_each_edit_runs_and_keeps_the_results_that_it_promises(tmp_path, path):
    findings = with_edits(tmp_path, path)
    before = findings and results(tmp_path / "unedited", path)
    for number, finding in enumerate(findings):
        after = results(tmp_path / f"{number}-{finding['id']}", path, finding["edits"])
        if finding["id"] == "dropped-work":  # a layer is given fewer rows
            torch.testing.assert_close(after["weights"], before["weights"])
        elif not finding["changes_results"]:
            # The variables of a loop that the edit has replaced go with it.
            words = {
                side: set(re.findall(r"\w+", " ".join(e[side] for e in finding["edits"])))
                for side in ("old", "new")
            }
            gone = words["old"] - words["new"] - after["variables"].keys()
            left = {name: value for name, value in before["variables"].items() if name not in gone}
            assert_same(before | {"variables": left}, after)


@pytest.mark.cuda
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_each_edit_for_a_gpu_runs(tmp_path, monkeypatch, path):
    """The null GPU computes no values, so there are none to compare."""
    monkeypatch.setenv("NULL_GPU_READS_ZERO", "1")
    for number, finding in enumerate(with_edits(tmp_path, path)):
        assert results(tmp_path / f"{number}-{finding['id']}", path, finding["edits"], most_calls=5)["forms"]


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("growing_cat", "torch.cat([history, scores])", "torch.cat([scores, history])"),
        ("own_transforms", "self.rotate(self.images[index])", "self.images[index]"),
    ],
)
def test_the_check_sees_an_edit_that_changes_results(tmp_path, name, old, new):
    path = ROOT / "benchmarks" / "findings" / f"{name}.py"
    number = Script(path).line(old)
    line = path.read_text(encoding="utf-8").split("\n")[number - 1]
    edit = {"path": path.name, "line": number, "old": line, "new": line.replace(old, new)}
    before, after = results(tmp_path / "before", path), results(tmp_path / "after", path, [edit])
    with pytest.raises(AssertionError):
        assert_same(before, after)
