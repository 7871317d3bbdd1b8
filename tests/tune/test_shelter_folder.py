"""The shelter's own folder: where it lies, who sees it, and that removing it reaches nothing else."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.tune.sheltering import WAYS, output_of, sheltered, state, write
from truestep.tune.shelter.inside import janitor, overlay

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture
def short(monkeypatch):
    """A folder whose name is short enough to hold the shelter's. It is the user's TMPDIR."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setattr(tempfile, "tempdir", None)
        yield Path(folder)


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_data_that_a_job_keeps_in_its_tmpdir(way, short):
    write(short, {"data/a.txt": "a"})
    before = state(short / "data")
    program = """
        import os, pathlib, shutil, socket
        folder = pathlib.Path(os.environ["TMPDIR"])
        print([each.read_text() for each in folder.rglob("a.txt")])
        (folder / "data/a.txt").write_text("new"); shutil.rmtree(folder / "data")
        socket.socket(socket.AF_UNIX).bind(f"{folder}/socket")
        """
    with sheltered(way) as shelter:
        assert shelter.scratch.is_relative_to(short)
        assert output_of(shelter, program) == "['a']\n"
    assert state(short / "data") == before and os.listdir(short) == ["data"]


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_a_walk_does_not_come_to_the_private_copies(way, short):
    program = """
        import os, sys
        open(sys.argv[1] + "/new", "w").close()
        def fail(error): raise error
        print(all(at.count("/") < 6 for at, _, _ in os.walk(sys.argv[1], onerror=fail)))
        """
    with sheltered(way) as shelter:
        assert output_of(shelter, program, short) == "True\n"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["project/tmp", "a b"])
def test_it_keeps_out_of_the_project_and_of_names_that_a_shell_would_split(short, name, monkeypatch):
    write(short, {"project/tmp/file": "", "a b/file": "", "a": "the user's"})
    monkeypatch.chdir(short / "project")
    monkeypatch.setenv("TMPDIR", str(short / name))
    assert tempfile.gettempdir() == str(short / name)
    before = state(short)
    with sheltered(None) as shelter:
        output_of(shelter, f"import os; os.system('rm -f {short}/project/tmp/file')")
    assert state(short) == before


def test_removing_follows_no_link(tmp_path):
    write(tmp_path, {"theirs/file": "", "ours/file": ""})
    for link in (tmp_path / "link", tmp_path / "ours/link"):
        link.symlink_to(tmp_path / "theirs")
    before = state(tmp_path / "theirs")
    for name in ("link", "ours"):
        janitor.remove(str(tmp_path / name))
    assert state(tmp_path / "theirs") == before and not (tmp_path / "ours").exists()


@pytest.mark.slow
def test_removing_enters_no_mount(tmp_path):
    (tmp_path / "ours/data").mkdir(parents=True)
    line = 'mount -t tmpfs none ours/data && touch ours/data/file && echo mounted && "$0" -I -S -c "$1"'
    program = f"import runpy; runpy.run_path({janitor.__file__!r})['remove']('ours')"
    command = ["env", "unshare", "-Urm", "sh", "-c", f"{line} && ls ours/data", sys.executable, program]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    if not said:
        pytest.skip("cannot mount")
    assert said == "mounted\nfile\n"


def test_an_overlay_is_given_up_where_a_file_cannot_be_made_read_only(tmp_path, monkeypatch):
    def call(name, *_):
        if name == "syscall":  # as a container's filter answers a call that it does not know
            raise PermissionError(1, "Operation not permitted")

    for name in ("private", "real"):
        (tmp_path / name).mkdir()
    os.mkfifo(tmp_path / "real/pipe")
    monkeypatch.setattr(overlay, "call", call)
    view = overlay._View(str(tmp_path / "private"), True, set())
    os.makedirs(f"{view.root}{tmp_path}/real")
    with pytest.raises(RuntimeError, match="pipe cannot be made read-only"):
        view._rebuild(str(tmp_path / "real"))
