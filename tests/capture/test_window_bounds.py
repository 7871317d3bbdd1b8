"""A window holds a bounded number of events, whatever a step holds, and belongs to one process."""

import gzip
import json

import pytest
import torch

from tests.reports import report_from_path
from tests.running import Script, record, run_json
from truestep.capture.windows import profiler, size
from truestep.capture.windows import schedule as windows
from truestep.trace.saved.folder import read_run

pytestmark = pytest.mark.slow

MOST = 6000

# Steps of several times `MOST` events, each made in another way.
HUGE = {
    "an unrolled cell": """
        cell = nn.RNNCell(8, 8)
        def step():
            h = None
            for t in range(500):
                h = cell(x, h)
            h.sum().backward()
            optimizer.step()
        """,
    "a recurrent layer": """
        gru = nn.GRU(8, 8)
        def step():
            gru(torch.ones(400, 1, 8))[0].sum().backward()
            optimizer.step()
        """,
    "one call into C, with no graph": """
        def step():
            learn(x, y)
            torch.ones(10000, 2).unbind()
        """,
    "LBFGS": """
        lbfgs = torch.optim.LBFGS(model.parameters(), 1e-4, 120, tolerance_grad=-1, tolerance_change=-1)
        def closure():
            lbfgs.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            return loss
        def step():
            lbfgs.step(closure)
        """,
    "elements, with no graph": """
        def step():
            learn(x, y)
            for i in range(4000):
                y[0] = x[0, 0] * 2 + 1
        """,
    "a library's own loop": """
        rows = table(12000)
        def step():
            learn(x, y)
            list(map(rows.__getitem__, range(12000)))
        """,
}
LOOP = """
        def train():
            for batch in DataLoader(range(7)):  # train
                step()
        """
ON_A_THREAD = "import threading; thread = threading.Thread(target=train); thread.start(); thread.join()"


@pytest.fixture
def sessions(monkeypatch):
    """The events in each of the profiler's sessions, kept or not."""
    monkeypatch.setattr(windows, "MOST_EVENTS", MOST)
    counts, stop = [], profiler.Profiler.stop

    def counted(self, keep, count=False):
        saved = stop(self, keep, count=True)
        counts.append(self.events)
        return saved

    monkeypatch.setattr(profiler.Profiler, "stop", counted)
    return counts


@pytest.mark.parametrize("start", ["train()", ON_A_THREAD], ids=["sampled", "on a thread"])
@pytest.mark.parametrize("name", HUGE)
@pytest.mark.retry("a window's size is estimated from the time that it has been open")
def test_a_huge_step_gets_no_window_and_the_report_says_why(tmp_path, sessions, name, start):
    run = record(tmp_path, HUGE[name] + LOOP + start)
    # The size is looked at once in about a thousand lines.
    assert max(sessions, default=0) < 3 * MOST
    (loop,) = run.report.loops
    assert loop.steps + loop.warmup_steps >= 6  # another thread is followed from its first backward pass
    assert run.loop("train").verdict == "unknown"
    assert any("thousands of operators" in warning for warning in run.report.warnings)


def test_large_steps_get_a_window_of_fewer_steps(tmp_path, sessions):
    body = HUGE["an unrolled cell"].replace("500", "30") + LOOP + "train()"
    run = record(tmp_path, body)
    (window, *_) = read_run(run.folder).recording.loops[0].windows
    assert len(window.steps) <= 2
    assert gzip.decompress((run.folder / "windows" / window.file).read_bytes()).count(b'"cpu_op"') < MOST
    assert run.loop("train").verdict != "unknown"


def test_a_step_of_much_python_and_few_operators_keeps_its_window(tmp_path, sessions):
    body = """
        def step():
            learn(x, y)
            for i in range(15000):
                sorted(range(40))
        """
    run = record(tmp_path, body + LOOP + "train()")
    assert run.loop("train").verdict == "host"


def test_a_step_that_keeps_much_memory_keeps_its_window(tmp_path, sessions):
    body = """
        kept = []
        for batch in DataLoader(range(14)):  # train
            learn(x, y)
            kept.append(torch.zeros(1 << 20))
            time.sleep(0.02)
        """
    assert record(tmp_path, body).loop("train").windows


def test_children_that_start_in_a_window_are_not_profiled(tmp_path):
    body = """
        import os
        def profiled(*_):
            return torch.autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled
        for step in range(8):  # train
            learn(x, y)
            if profiled():
                if os.fork() == 0:
                    print("child", profiled(), flush=True)
                    os._exit(0)
                os.wait()
                for seen in DataLoader(range(1), num_workers=1, collate_fn=profiled):
                    print("worker", seen, flush=True)
        """
    _, done = run_json(Script.write(tmp_path, body))
    assert set(done.stdout.splitlines()) == {"child False", "worker False"}


def test_without_windows_the_profiler_is_never_started(tmp_path):
    body = """
        torch.autograd.profiler._enable_profiler = torch.autograd.profiler._prepare_profiler = print
        for x, y in DataLoader(table(40)):
            learn(x, y)
            time.sleep(0.01)  # slow
        """
    script = Script.write(tmp_path, body)
    report, done = run_json(script, "--no-windows", "--out", "run")
    assert done.stdout == ""
    assert "no step was recorded in detail" in " ".join(done.stderr.split())
    assert not (tmp_path / "run" / "windows").exists()
    (loop,) = report["loops"]
    assert (loop["steps"] + loop["warmup_steps"], loop["verdict"]) == (40, "unknown")
    assert loop["sites"][0]["where"] == script.where("slow")


def test_a_step_that_only_seems_large_gets_a_window_of_several_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "MOST_EVENTS", MOST)
    monkeypatch.setattr(size.WindowSize, "from_python", property(lambda self: 0.6 * MOST * self._scale))
    (loop,) = record(tmp_path, "for _ in range(24):\n    learn(x, y)\n").report.loops
    assert len(loop.record.windows[0].steps) == 1 and len(loop.flow.window.steps) > 1


def test_slow_steps_get_a_window_of_two(tmp_path, monkeypatch):
    for name in ("SECOND", "_LONG_ENOUGH", "_LONGEST_WAIT"):
        monkeypatch.setattr(windows, name, 1)
    (loop,) = record(tmp_path, "for _ in range(6):\n    learn(x, y)\n").report.loops
    assert len(loop.flow.window.steps) == 2


def test_steps_that_nearly_fill_a_window_get_one_more_with_two(tmp_path, monkeypatch, sessions):
    monkeypatch.setattr(size.WindowSize, "events", property(lambda self: 0.6 * MOST))
    body = HUGE["an unrolled cell"].replace("500", "45") + LOOP.replace("range(7)", "range(9)") + "train()"
    loop = record(tmp_path, body).loop("train")
    assert [len(window.steps) for window in loop.record.windows] == [1, 2]
    assert MOST / 2 < sessions[0] <= max(sessions) < 2 * MOST


@pytest.mark.parametrize("kept", [MOST * 100, MOST * 400], ids=["nearly a window's", "more"])
def test_steps_that_keep_memory_get_a_window_of_several(tmp_path, sessions, kept):
    body = f"""
        kept = []
        for step in range(12):  # train
            learn(x, y)
            kept.append(torch.empty({kept}))
            time.sleep(0.025)
        """
    assert len(record(tmp_path, body).loop("train").flow.window.steps) > 1


@pytest.mark.parametrize(
    ("steps", "when", "least"),
    [
        ("range(12)", "step % 2", 2),
        ("range(12)", "step % 3 == 2", 2),
        ("range(12)", "True", 1),
        ("DataLoader(range(12))", "step % 2 == 0", 2),
        ("DataLoader(range(12))", "True", 1),
    ],
)
@pytest.mark.retry("a pause before the evaluation makes it seem to come in the middle of the step")
def test_a_loop_that_an_evaluation_breaks_into_gets_a_window(tmp_path, steps, when, least):
    body = f"""
        checks, large = DataLoader(table(3)), torch.ones(384, 384)
        for step in {steps}:  # train
            large @ large @ large
            learn(x, y)
            if {when}:
                with torch.no_grad():
                    for rows, _ in checks:  # test
                        model(rows)  # inner
        """
    run = record(tmp_path, body)
    flow = run.loop("train").flow
    assert len(flow.window.steps) >= least and flow.updates
    assert run.script.line("# inner") not in {line.line for line in run.loop("train").lines}
    assert run.counts()[run.script.where("train")] == 12 and run.loop("test").flow


def test_epochs_of_two_batches_get_a_window_of_both(tmp_path):
    body = "for epoch in range(5):\n    for x, y in DataLoader(table(2)):\n        learn(x, y)\n"
    (loop,) = record(tmp_path, body).report.loops
    assert len(loop.flow.window.steps) == 2


def test_a_torch_with_no_kineto_is_still_timed(tmp_path, monkeypatch):
    monkeypatch.setattr(torch._C._autograd, "kineto_available", lambda: False)
    report = record(tmp_path, "for _ in range(24):\n    learn(x, y)\n").report
    assert report.loops[0].timing.all_steps == 24 and not report.loops[0].windows
    assert any("lacks its profiler" in warning for warning in report.warnings)


def test_the_update_in_which_a_window_closes_is_whole_though_an_old_torch_gives_it_no_length(tmp_path):
    folder = record(tmp_path, "for _ in range(8):\n    learn(x, y)\n").folder
    for path in (folder / "windows").glob("*.json.gz"):
        trace = json.loads(gzip.decompress(path.read_bytes()))
        updates = (each for each in trace["traceEvents"] if each["name"].startswith("Optimizer.step"))
        max(updates, key=lambda each: each["ts"])["dur"] = 0.0
        path.write_bytes(gzip.compress(json.dumps(trace).encode()))
    flow = report_from_path(folder).loops[0].flow
    assert flow.updates and all(flow.window.in_optimizer.at(each.op.start) for each in flow.updates)


def test_a_full_window_of_very_quick_operators_is_dropped_unread(tmp_path, monkeypatch, sessions):
    # By this estimate, the window holds several times its limit when it first seems full.
    monkeypatch.setattr(size, "_EVENT_NS", 8_000)
    record(tmp_path, HUGE["elements, with no graph"].replace("4000", "10000") + LOOP + "train()")
    assert sessions and max(sessions) < 3 * MOST
