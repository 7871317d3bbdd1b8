"""The text in a report is the text that ran, whatever happens to the file."""

import json
import subprocess
import sys

import pytest

from tests.running import Script, record, truestep

ENGINE = """\
import time
def work():
    time.sleep(0.05)  # first
"""
PREAMBLE = """\
import importlib, importlib.util, os, pathlib, runpy
path = pathlib.Path("engine.py")
def edit(): path.write_text("import os\\nimport sys\\n" + path.read_text().replace("first", "second"))
"""
BY_PATH = """
spec = importlib.util.spec_from_file_location("engine", path.absolute())
engine = importlib.util.module_from_spec(spec)
spec.loader.exec_module(engine)
"""


def sampled(folder, body):
    """The text of each line that was sampled, and the warnings."""
    Script.write(folder, body, PREAMBLE)
    done = truestep("run", "--out", "run", "train.py", cwd=folder)
    assert done.returncode == 0, done.stderr
    run = json.loads((folder / "run" / "run.json").read_text())
    frames = {(file, line) for stack in run["stacks"] for file, line, _ in stack[0]}
    lines = {
        f"{file}:{line}": "".join(run["sources"][file][line - 1 : line]).strip() for file, line in frames
    }
    return lines, " ".join(run["warnings"])


@pytest.fixture(autouse=True)
def engine(tmp_path):
    (tmp_path / "engine.py").write_text(ENGINE)


@pytest.mark.parametrize(
    "start",
    [
        "import engine; edit()",
        "import engine; path.unlink()",
        "import engine; pathlib.Path('new').write_text('('); os.replace('new', path)",
        "import py_compile; py_compile.compile('engine.py'); import engine; edit()",
        BY_PATH + "edit()",
    ],
    ids=["edited", "deleted", "replaced", "from bytecode", "loaded by path"],
)
def test_a_module_is_shown_as_it_was_loaded(tmp_path, start):
    lines, warnings = sampled(tmp_path, f"{start}\nengine.work()")
    assert lines["engine.py:3"] == "time.sleep(0.05)  # first"
    assert "engine.py changed" in warnings


def test_the_script_itself_is_shown_as_it_was_loaded(tmp_path):
    lines, _ = sampled(tmp_path, "os.remove(__file__)\nimport time; time.sleep(0.05)")
    assert lines["train.py:5"] == "import time; time.sleep(0.05)"


def test_each_version_of_a_reloaded_module_has_its_own_text(tmp_path):
    body = "import engine; old = engine.work; edit(); importlib.reload(engine)\nold(); engine.work()"
    lines, warnings = sampled(tmp_path, body)
    sleeps = {where.rpartition(":")[2]: text for where, text in lines.items() if "sleep" in text}
    assert sleeps == {"3": "time.sleep(0.05)  # first", "5": "time.sleep(0.05)  # second"}
    assert "loaded again" in warnings


def test_a_reload_of_the_same_text_is_no_change(tmp_path):
    lines, warnings = sampled(tmp_path, "import engine; path.touch(); importlib.reload(engine).work()")
    assert (lines["engine.py:3"], warnings) == ("time.sleep(0.05)  # first", "")


def test_text_that_was_never_seen_is_not_made_up(tmp_path):
    body = "code = compile(path.read_text(), str(path.absolute()), 'exec'); edit(); exec(code); work()"
    lines, warnings = sampled(tmp_path, body)
    assert (lines["engine.py:3"], "text cannot be shown" in warnings) == ("", True)


def test_a_module_edited_before_a_profile_block_is_not_shown_wrongly(tmp_path):
    body = "import engine; edit(); import truestep\nwith truestep.profile() as run: engine.work()"
    script = Script.write(tmp_path, body + "\nprint(run.report)", PREAMBLE)
    done = subprocess.run([sys.executable, script.path], cwd=tmp_path, capture_output=True, text=True)
    assert "engine.py changed" in done.stdout


@pytest.mark.parametrize(
    "source",
    [
        b"\xef\xbb\xbf# \xc3\xa9\nimport time\ntime.sleep(0.05)  # \xc3\xa9\n",
        b"# coding: latin-1\r\nimport time\r\ntime.sleep(0.05)  # \xe9",
        b"\x0c\nimport time  # \x0c\xe2\x80\xa8\ntime.sleep(0.05)  # \xc3\xa9\n",
        b"#\rimport time\rtime.sleep(0.05)  # \xc3\xa9\r",
    ],
    ids=["byte-order mark", "latin-1 and CRLF", "form feeds", "CR"],
)
def test_lines_are_read_and_numbered_as_python_does(tmp_path, source):
    (tmp_path / "engine.py").write_bytes(source)
    assert sampled(tmp_path, "import engine")[0]["engine.py:3"] == "time.sleep(0.05)  # é"


LOOP = """\
import time
def train(loader, learn):
    for x, y in loader:
        time.sleep(0.02)
        learn(x, y)
"""


@pytest.mark.parametrize(
    "load",
    [BY_PATH + "train = engine.train", "exec(compile(path.read_text(), str(path), 'exec'))"],
    ids=["its text kept", "its text lost"],
)
def test_a_loop_in_an_edited_file_gets_its_step_time_and_verdict(tmp_path, load):
    pytest.importorskip("torch")
    (tmp_path / "engine.py").write_text(LOOP)
    body = f"import importlib.util, pathlib\npath = pathlib.Path(r'{tmp_path}', 'engine.py')\n{load}\n"
    body += "path.write_text('import os\\nimport sys\\n' + path.read_text())\n"
    (loop,) = record(tmp_path, body + "train(DataLoader(table(100), 4), learn)").report.loops
    assert (loop.verdict, loop.sites[0].where) == ("host", "engine.py:4")
    assert 20 <= loop.step_ms < 40
