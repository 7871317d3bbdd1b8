"""Edits reach files as people save them, and the patch makes the same bytes."""

import shutil
import subprocess

import pytest

from truestep.findings.model import Edit
from truestep.tune.model import Dropped
from truestep.tune.versions import Version

TEXT = '# ours\nimport torch\n# café\nstep = "slow"\nlast = 1\n'
EDITS = [
    (2, "import torch", "import torch\nimport truestep"),
    (4, 'step = "slow"\nlast = 1', 'step = "fast"'),
]
EDITED = '# ours\nimport torch\nimport truestep\n# café\nstep = "fast"\n'
FORMS = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "mark": lambda text: text.encode("utf-8-sig"),
    "no last newline": lambda text: text.rstrip().encode(),
    "latin-1": lambda text: text.replace("ours", "coding: latin-1").encode("latin-1"),
}
APPLY = {"patch": ["patch", "-p1"], "git": ["git", "apply"]}


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


def edited(name, edits=EDITS, script=None):
    return Version.on_disk(script).holding([name]).with_edits([Edit(name, *each, "") for each in edits])


def apply(tool, version):
    if not shutil.which(tool):
        pytest.skip(f"needs {tool}")
    subprocess.run(APPLY[tool], input=version.patch, cwd=version.root, check=True, capture_output=True)


@pytest.mark.parametrize("tool", APPLY)
@pytest.mark.parametrize("form", FORMS)
def test_a_file_keeps_its_form(tmp_path, form, tool):
    path = tmp_path / "project" / "train.py"
    path.write_bytes(FORMS[form](TEXT))
    version = edited("train.py")
    assert path.read_bytes() == FORMS[form](TEXT)
    apply(tool, version)
    assert path.read_bytes() == version.files[path]
    assert path.read_bytes() == FORMS[form](EDITED)


@pytest.mark.parametrize("tool", APPLY)
@pytest.mark.parametrize("name", ["my code/train it.py", "données/é.py", 'a"b\\c.py'])
def test_any_name_is_patched_beneath_a_repositorys_top(tmp_path, name, tool):
    if shutil.which("git"):
        subprocess.run(["git", "init", "-q", tmp_path], check=True)
    path = tmp_path / "project" / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(TEXT)
    apply(tool, edited(name))
    assert path.read_text() == EDITED


def test_a_link_is_patched_where_it_leads(tmp_path):
    (real := tmp_path / "project" / "real.py").write_text(TEXT)
    (tmp_path / "project" / "train.py").symlink_to(real)
    apply("patch", edited("train.py"))
    assert real.read_text() == EDITED


def test_a_patch_reaches_only_the_starting_folder_or_else_the_scripts(tmp_path):
    (outside := tmp_path / "library.py").write_text(TEXT)
    with pytest.raises(Dropped, match="run tune in a folder that holds it"):
        edited(str(outside), script="train.py")
    apply("patch", edited(str(outside), script=str(outside)))
    assert outside.read_text() == EDITED


def test_a_file_that_has_changed_is_not_edited_and_a_later_change_is_noticed(tmp_path):
    (path := tmp_path / "project" / "train.py").write_text(TEXT)
    version = edited("train.py")
    assert version.changed_on_disk() == []
    path.write_text("\n" + TEXT)
    assert version.changed_on_disk() == ["train.py"]
    with pytest.raises(Dropped, match="not as it was"):
        edited("train.py")


def test_lines_are_named_as_the_user_has_them(tmp_path):
    (tmp_path / "project" / "train.py").write_text("import a\nfor x in y:\n    one()\n    two()\nend()\n")
    edits = [
        (1, "import a", "import a\nimport b"),
        (3, "    one()\n    two()", "    with b:\n        one()\n        too()"),
    ]
    version = edited("train.py", edits)
    assert [version.unedited_line("train.py", line) for line in (1, 3, 5, 6, 7)] == [1, 2, 3, 4, 5]
    assert version.unedited_line("other.py", 7) == 7
    assert Version.on_disk(None).holding(["train.py"]).patch == b""
