"""Under `truestep run` a training script sees and does what it would under plain Python."""

import json
import signal
import subprocess
import sys

import pytest

from tests.running import Script, record, truestep
from truestep.capture.facts.reading import ReadingNotes

pytestmark = pytest.mark.slow

LOOP = """
for x, y in DataLoader(table(40)):
    learn(x, y)
"""

# Importing torch takes seconds, so each script checks many things, printing what it sees.
SCRIPTS = {
    "results": """
        import copy, io, pickle, random, numpy
        random.seed(1); numpy.random.seed(1)
        dropout = nn.Dropout(0.3)
        for epoch in range(2):
            for x, y in DataLoader(table(300), batch_size=2, shuffle=True, num_workers=epoch):
                learn(dropout(x), y)
                copy.deepcopy(model)
        print(model(x).sum().item().hex(), torch.rand(1).item(), random.random(), numpy.random.rand())
        print(len(pickle.dumps(optimizer.state_dict())), sorted(vars(model)), sorted(vars(optimizer)))
        torch.save(model, io.BytesIO())
        iterator = iter(DataLoader(table(4)))
        print(type(iterator).__name__, len(iterator), sorted(vars(iterator)))
        """,
    "signals": """
        import os, signal, threading
        print([signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGURG, signal.SIGALRM, signal.SIGPROF)])
        seen = []
        print(signal.signal(signal.SIGTERM, lambda *_: seen.append("term")))
        def late(number, frame):
            raise TimeoutError
        signal.signal(signal.SIGALRM, late)
        learn(x, y)
        for attempt in range(40):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.011)
                while True:
                    for x, y in DataLoader(table(9)):
                        learn(x, y)
            except TimeoutError:
                seen.append("alarm")
                torch.set_grad_enabled(True)  # the optimizer may have been cut short as it put this back
        os.kill(os.getpid(), signal.SIGTERM)
        signal.signal(signal.SIGALRM, lambda *_: seen.append("woken"))
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        signal.pause()
        print(seen)
        signal.signal(signal.SIGURG, lambda *_: seen.append("urgent"))
        time.sleep(0.1)
        print(seen[-1], threading.active_count())
        """,
    "processes": """
        import atexit, multiprocessing, os, sys
        def square(n):
            return n * n
        if __name__ == "__main__":
            atexit.register(print, "at exit")
            os.chdir("/")
            for step, (x, y) in enumerate(DataLoader(table(12))):
                learn(x, y)
                if step == 3:  # inside a detailed window
                    sys.stdout.flush()
                    if os.fork() == 0:
                        print("child", sys.gettrace(), flush=True)
                        sys.exit(4)
                    print(os.waitstatus_to_exitcode(os.wait()[1]))
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.map(square, [2, 3]), sys.argv[1:], repr(sys.stdin.read()))
            sys.exit(3)
        """,
    "an error in a dataset": """
        import traceback
        class Broken(Dataset):
            def __len__(self): return 20
            def __getitem__(self, index): return torch.ones(8) * (1 // (index - 3))
        def epoch():
            for x in DataLoader(Broken()):
                learn(x, y[:1])
        try:
            epoch()
        except ZeroDivisionError:
            if __import__("sys").version_info >= (3, 11):
                print(traceback.format_exc())
        epoch()
        """,
    "its own profiler": """
        from torch.profiler import profile, schedule
        def show(profiler):
            print(sum(event.count for event in profiler.key_averages() if event.key == "aten::linear"))
            profiler.export_chrome_trace("own.json")
        with profile(schedule=schedule(wait=3, warmup=1, active=2, repeat=3), on_trace_ready=show) as own:
            for x, y in DataLoader(table(40)):
                learn(x, y)
                own.step()
        """,
    "a tracer of its own": """
        import sys
        lines = []
        def tracer(frame, event, arg):
            if frame.f_code.co_name == "learn":
                lines.append(event)
                return tracer
        sys.settrace(tracer)
        for x, y in DataLoader(table(40)):
            learn(x, y)
        print(len(lines), sys.gettrace() is tracer)
        """,
    "a loop on a thread": """
        import threading
        def train():
            for step in range(5):  # it ends inside a detailed window
                learn(x, y)
            print("trained")
        threading.Thread(target=train).start()
        """,
}


@pytest.mark.parametrize(
    "name", [name if name == "results" else pytest.param(name, marks=pytest.mark.slow) for name in SCRIPTS]
)
def test_the_script_behaves_the_same_and_is_recorded(tmp_path, name):
    Script.write(tmp_path, SCRIPTS[name])
    arguments = ["train.py", "--steps", "-m", "two words"]
    plain = subprocess.run(
        [sys.executable, *arguments], cwd=tmp_path, input="typed", capture_output=True, text=True
    )
    ours = truestep("run", "--json", "report.json", *arguments, cwd=tmp_path, input="typed")

    assert plain.stdout
    assert (ours.stdout, ours.returncode) == (plain.stdout, plain.returncode)
    if name != "its own profiler":  # whose log lines hold times
        assert ours.stderr.startswith(plain.stderr)
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["loops"][0]["steps"] >= 2
    assert ours.stderr.count("truestep: train.py") == 1
    assert "stopped early" not in ours.stderr


def test_torch_is_not_imported_before_the_script_does(tmp_path):
    Script.write(
        tmp_path,
        """
        import os, sys
        print("torch" in sys.modules, "numpy" in sys.modules)
        """,
        preamble="",
    )
    done = truestep("run", "train.py", cwd=tmp_path)
    assert done.stdout == "False False\n"
    assert "did not import torch" in done.stderr


def test_coverage_still_measures_every_line(tmp_path):
    script = Script.write(tmp_path, LOOP + "print('done')\n")
    run = [sys.executable, "-m", "coverage", "run", "--include=train.py", "-m", "truestep", "run", "train.py"]
    done = subprocess.run(run, cwd=tmp_path, capture_output=True, text=True, check=True)
    subprocess.run([sys.executable, "-m", "coverage", "json", "-q"], cwd=tmp_path, check=True)
    assert json.loads((tmp_path / "coverage.json").read_text())["files"]["train.py"]["missing_lines"] == []
    assert f"train.py:{script.line('in DataLoader')}" in done.stderr


def test_a_debugger_started_inside_a_window_keeps_working(tmp_path):
    body = """
        for step, (x, y) in enumerate(DataLoader(table(40))):
            if step == 3:
                breakpoint()
            learn(x, y)
        """
    Script.write(tmp_path, body)
    done = truestep(
        "run", "train.py", cwd=tmp_path, input="p 'at', step\nnext\nnext\nnext\np 'at', step\nc\n"
    )
    assert done.returncode == 0
    assert "('at', 3)" in done.stdout
    assert "('at', 4)" in done.stdout


@pytest.mark.parametrize("note", ["fetch_begins", "fetch_ended"])
def test_an_alarm_while_a_fetch_is_noted_reaches_the_script(tmp_path, monkeypatch, note):
    alarms = [signal.SIGALRM]
    monkeypatch.setattr(ReadingNotes, note, lambda *_: alarms and signal.raise_signal(alarms.pop()))
    body = """
        import signal
        def late(number, frame):
            raise TimeoutError
        before, timeouts = signal.signal(signal.SIGALRM, late), 0
        try:
            for x, y in DataLoader(table(30)):
                learn(x, y)
        except TimeoutError:
            timeouts += 1
        signal.signal(signal.SIGALRM, before)
    """
    assert record(tmp_path, body).variables["timeouts"] == 1
