"""A script that writes everywhere, under `truestep tune`."""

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
from tests.tune.sheltering import choosing, eventually, processes_in, sheltered, state, write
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


@pytest.mark.parametrize(
    ("way", "ending"), [(LANDLOCK, None), (USER_OVERLAY, signal.SIGINT), (LANDLOCK, signal.SIGKILL)]
)
def test_tune_leaves_both_folders_as_they_were(tmp_path, folders, way, ending):
    project, other = folders
    with sheltered(way):
        before = state(*folders)
    main = choosing(way) + "from truestep.cli import main; main()"
    options = [
        "--budget",
        "60" if ending else "13",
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
