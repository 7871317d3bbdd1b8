"""A script that writes everywhere, in the shelter and under `truestep tune` itself."""

import os
import signal
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.running import ROOT
from tests.skipping import skip_outside_ci
from tests.tune.sheltering import choosing, eventually, output_of, processes_in, sheltered, state, write
from truestep.tune.shelter.inside.plan import LANDLOCK, USER_OVERLAY

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]

SCRIPT = ROOT.parent / "shared" / "faults" / "writes_everywhere.py"
EARLIER = ("best.pt", "backup.pt", "model.safetensors", "step.npy", "log.csv", "state.txt", "out/events")


def has_saved(temporary):
    """Whether a run has come to the last file that it writes in a step."""
    copies = (Path(folder, "backup.pt") for folder, _, files in os.walk(temporary) if "backup.pt" in files)
    return any(not each.is_symlink() for each in copies)


@pytest.fixture
def folders(tmp_path):
    for package in ("h5py", "tensorboard"):
        if not find_spec(package):
            skip_outside_ci(f"needs {package}")
    if not SCRIPT.exists():
        skip_outside_ci("needs ../shared/faults")
    folders = tmp_path / "project", tmp_path / "other"
    write(folders[0], {SCRIPT.name: SCRIPT.read_text()})
    for folder in folders:
        write(folder, dict.fromkeys(EARLIER, "from an earlier run"))
    return folders


@pytest.mark.parametrize("way", [USER_OVERLAY, LANDLOCK])
def test_it_runs_to_its_end(folders, way, monkeypatch):
    before = state(*folders)
    monkeypatch.chdir(folders[0])
    with sheltered(way) as shelter:
        assert "trained 16 steps" in output_of(shelter, [sys.executable, SCRIPT.name], folders[1])
    assert state(*folders) == before


@pytest.mark.parametrize(
    ("way", "ending"), [(USER_OVERLAY, None), (LANDLOCK, signal.SIGINT), (LANDLOCK, signal.SIGKILL)]
)
def test_tune_leaves_both_folders_as_they_were(tmp_path, folders, way, ending):
    project, other = folders
    with sheltered(way):
        before = state(*folders)
    main = choosing(way) + "from truestep.cli import main; main()"
    options = [
        "--budget",
        "60" if ending else "15",
        "--json",
        tmp_path / "tune.json",
        "--patch",
        tmp_path / "tune.patch",
    ]
    command = ["env", "--default-signal", sys.executable, "-c", main, "tune", *options, SCRIPT.name, other]
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary:
        environment = os.environ | {"TMPDIR": temporary}
        tune = subprocess.Popen(command, cwd=project, env=environment, start_new_session=True)
        try:
            assert eventually(lambda: has_saved(temporary))
            if ending:
                os.killpg(tune.pid, ending)
            status = tune.wait(300)
        finally:
            tune.kill()
        assert eventually(lambda: not processes_in(project))
        assert os.listdir(temporary) == []
    assert state(*folders) == before
    assert status == (-ending if ending == signal.SIGKILL else 0)
