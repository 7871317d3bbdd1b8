"""However a run ends, no process and no file of it is left."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tune.sheltering import choosing, eventually, output_of, processes_in, sheltered, state, write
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


def test_shared_memory_of_a_killed_worker_goes_and_that_of_others_stays(way, project):
    program = """
        import ctypes, os, sys, time
        made, tell = os.pipe()
        if not (worker := os.fork()):
            for name in (f"torch_{os.getpid()}_1_0", sys.argv[1]):
                ctypes.CDLL(None).creat(f"/dev/shm/{name}".encode(), 0o600)
            os.write(tell, b"1"); time.sleep(600)
        os.read(made, 1); print(worker)
        """
    others = Path(f"/dev/shm/torch_{os.getpid()}_1_0")
    with sheltered(way) as shelter:
        try:
            worker = int(output_of(shelter, program, others.name))
            assert not Path(f"/dev/shm/torch_{worker}_1_0").exists()
            assert others.exists() == (way == LANDLOCK)
        finally:
            others.unlink(missing_ok=True)


def test_a_run_goes_on_to_its_end_while_the_caller_is_suspended(way, project):
    """So Ctrl-Z cannot lengthen a step that is being timed."""
    with sheltered(way):
        line = "echo started; sleep 0.2; echo ended"
    program = f"""{choosing(way)}from truestep.tune.shelter import Shelter; from pathlib import Path
with Shelter() as shelter: print(shelter.run(["sh", "-c", {line!r}], {{}}, Path("output"), 60))"""
    (output := project / "output").touch()
    with subprocess.Popen(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, start_new_session=True
    ) as caller:
        try:
            assert eventually(output.read_text)
            os.killpg(caller.pid, signal.SIGSTOP)
            assert eventually(lambda: "ended" in output.read_text())
            os.killpg(caller.pid, signal.SIGCONT)
            assert caller.communicate(timeout=60)[0] == b"0\n"
        finally:
            caller.kill()


# A terminal signals the group. Any other signal that ends the caller is to the shelter as SIGKILL is.
@pytest.mark.parametrize(
    ("ending", "send"), [(signal.SIGINT, os.killpg), (signal.SIGHUP, os.killpg), (signal.SIGKILL, os.kill)]
)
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
