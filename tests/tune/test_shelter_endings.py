"""However a run ends, no process and no file of it is left."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tune.sheltering import choosing, eventually, processes_in, sheltered, state, write
from truestep.tune.shelter.inside.plan import LANDLOCK, USER_OVERLAY

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="needs Linux"),
    pytest.mark.parametrize("way", [USER_OVERLAY, LANDLOCK]),
]

# It leaves a folder that cannot be entered, a named semaphore, and a grandchild in a session of its own.
STUBBORN = """
    import multiprocessing, os, signal, sys, time
    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(each, lambda *_: print("signalled", flush=True))
    open("stubborn.py", "w").close(); os.makedirs("locked/in"); os.chmod("locked", 0)
    lock = multiprocessing.get_context("spawn").Lock()
    if not os.fork():
        os.setsid()
        os._exit(0) if os.fork() else time.sleep(600)
    os.wait()
    print("ready", lock._semlock.name, flush=True)
    time.sleep(float(sys.argv[1]))
    os._exit(0)
    """
CALLER = """
import signal, sys
from truestep.tune.shelter import Shelter
signal.signal(signal.SIGINT, signal.default_int_handler)
with Shelter() as shelter:
    output = shelter.scratch / "output"
    output.touch()
    print(output, flush=True)
    try:
        shelter.run([sys.executable, "stubborn.py", "600"], {}, output, 600)
    except KeyboardInterrupt:
        print("signalled" in output.read_text(), shelter.run(["true"], {}, output, 60))
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    write(tmp_path, {"stubborn.py": STUBBORN})
    monkeypatch.chdir(tmp_path)
    return tmp_path


def semaphore_in(output):
    return Path("/dev/shm", "sem." + output.read_text().split()[1].lstrip("/"))


def test_a_normal_end_and_a_time_limit(way, project):
    with sheltered(way) as shelter:
        output, ours = shelter.scratch / "output", processes_in(project)
        assert shelter.run([sys.executable, "stubborn.py", "0"], {}, output, 60) == 0
        assert processes_in(project) == ours and not semaphore_in(output).exists()
        assert shelter.run(["sh", "-c", "setsid sleep 600 & sleep 600"], {}, output, 0.4) is None
        assert processes_in(project) == ours
    assert not processes_in(project) and not shelter.scratch.parent.exists()


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_to_the_caller(way, project, ending, send):
    with sheltered(way):
        before = state(project)
    command = ["env", "--default-signal", sys.executable, "-c", choosing(way) + CALLER]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as caller:
        try:
            output = Path(caller.stdout.readline().strip())
            assert eventually(lambda: output.read_text().endswith("\n"))
            semaphore = semaphore_in(output)
            send(caller.pid, ending)
            said = caller.communicate(timeout=60)[0]
        finally:
            caller.kill()
    assert (caller.returncode, said) == ((0, "False 0\n") if ending == signal.SIGINT else (-ending, ""))
    assert eventually(lambda: not processes_in(project))
    assert not output.parents[1].exists() and not semaphore.exists()
    assert state(project) == before
