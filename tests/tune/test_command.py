"""`truestep tune` on the command line: what it refuses, and scripts that give it nothing to do."""

import json
import os
import subprocess
import sys

import pytest

from tests.running import Script, truestep


@pytest.mark.parametrize(
    ("words", "environment", "message"),
    [
        (["missing.py"], {}, "no such file"),
        (["--budget", "0", "train.py"], {}, "--budget"),
        (["--budget", "nan", "train.py"], {}, "not nan"),
        (["--patch", "train.py", "train.py"], {}, "it is a Python file"),
        (["--json", "train.py/a.json", "train.py"], {}, "is not a folder"),
        (["--json", "a", "--patch", "./a", "train.py"], {}, "both name"),
        (["torchrun", "--nproc-per-node", "2", "train.py"], {}, "several processes"),
        (["-m", "torch.distributed.run", "train.py"], {}, "several processes"),
        (["train.py"], {"RANK": "0", "WORLD_SIZE": "2"}, "several processes"),
        (
            ["--budget", "9", "python", "train.py"],
            {},
            "python -m truestep tune --budget 9.0 --unprotected train.py",
        ),
        (["train.py"], {}, "crashed at train.py:2 (KeyError: 'lost'), unedited. Its output ended:\n\nbegun"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_nothing(tmp_path, words, environment, message):
    Script.write(tmp_path, "print('begun')\nraise KeyError('lost')", preamble="")
    done = truestep("tune", "--unprotected", *words, cwd=tmp_path, env=os.environ | environment)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


@pytest.mark.parametrize(
    ("body", "budget", "said"),
    [("pass", 60, "did not import torch"), ("import time; time.sleep(60)", 1, "The budget ran out before")],
)
def test_with_no_loop_the_patch_is_empty_and_nothing_is_made_up(tmp_path, body, budget, said):
    Script.write(tmp_path, body, preamble="")
    options = "--unprotected", "--budget", budget, "--json", "a.json", "--patch", "a.patch"
    done = truestep("tune", *options, "-m", "train", cwd=tmp_path)
    assert done.returncode == 0 and said in done.stdout
    result = json.loads((tmp_path / "a.json").read_text())
    assert [result[key] for key in ("format", "before_ms", "after_ms", "speedup", "trials")] == [
        1,
        None,
        None,
        1,
        [],
    ]
    assert (tmp_path / "a.patch").read_bytes() == b""
    assert not (tmp_path / ".truestep").exists()


def test_odd_endings_names_and_closed_streams_are_borne(tmp_path):
    Script.write(tmp_path, "import os, statistics\nassert statistics.MINE\nos._exit(0)", preamble="")
    (tmp_path / "statistics.py").write_text("MINE = True")
    (tmp_path / "truestep.py").write_text("raise KeyError")
    start = "import sys; sys.path[:] = filter(None, sys.path); from truestep.cli import main; main()"
    unread, closed = os.pipe()
    os.close(unread)
    command = [sys.executable, "-c", start, "tune", "--unprotected", "--json", "a.json", "train.py"]
    status = subprocess.call(command, cwd=tmp_path, stdout=closed, stderr=closed)
    os.close(closed)
    assert status == 0 and json.loads((tmp_path / "a.json").read_text())["ending"] == "finished"


@pytest.mark.slow
def test_a_script_that_starts_ranks_is_refused(tmp_path):
    body = "import torch\nif __name__ == '__main__':\n    torch.multiprocessing.spawn(print, nprocs=2)"
    Script.write(tmp_path, body, preamble="")
    done = truestep("tune", "--unprotected", "train.py", cwd=tmp_path)
    assert done.returncode == 2 and "train.py starts ranks in other" in done.stderr
