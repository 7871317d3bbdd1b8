"""Runs stop at the same step, and a first look tells how much of the run it saw."""

from types import SimpleNamespace

import pytest

from tests.running import record
from truestep.capture.process import trial_limits
from truestep.capture.process.trial_limits import LoopName, Stop, TrialLimits
from truestep.capture.stacks.user_code import UserCode
from truestep.trace.saved.folder import read_run
from truestep.trace.saved.recording import LoopRecord
from truestep.trace.timeline import Frame
from truestep.tune.workload import Workload

EPOCHS = """
    def test():
        with torch.no_grad():
            for x, y in DataLoader(table(12), 4):
                model(x)
    for epoch in range(1, 41):
        for x, y in DataLoader(table(200), 4):
            learn(x, y)
        test()
"""


@pytest.fixture
def stopped(tmp_path, monkeypatch):
    """The first look's clock is the number of updates."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    updates = []
    hook = register_optimizer_step_post_hook(lambda *_: updates.append(1))
    monkeypatch.setattr(trial_limits, "time", type("Clock", (), {"monotonic": lambda: 1 + len(updates)}))

    def run(body, stop=None, look=None):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        updates.clear()
        limits = TrialLimits(stop, look)
        limits.code = UserCode(str(folder), foreign=[__file__, record.__code__.co_filename])
        recorded = record(folder, body, limits=limits, windowed=False)
        return limits, len(updates), recorded

    yield run
    hook.remove()


@pytest.mark.parametrize("steps", [7, 50, 333])
def test_a_stop_is_exact_however_quick_the_steps(stopped, steps):
    assert stopped(EPOCHS, Stop(LoopName("train.py", "<module>", "train"), steps))[1] == steps


def test_two_loops_of_one_function_are_told_apart(stopped):
    body = "for _ in range(30):\n    learn(x, y)\nfor x, y in DataLoader(table(200), 4):\n    learn(x, y)"
    first, second = (LoopName("train.py", "<module>", "train", place) for place in (0, 1))
    _, updates, recorded = stopped(body, Stop(second, 20))
    loops = Workload.of(read_run(recorded.script.path.parent / "run").recording).loops
    assert (updates, loops[first].steps, loops[second].steps) == (50, 30, 20)


def test_a_sample_may_come_while_a_new_loop_is_being_named():
    class Loop:
        is_real, steps = True, 3
        record = LoopRecord(frame=Frame("a.py", 1, "f"), counted_by="loader", kind="eval")

    class Sampled(Loop):
        record = LoopRecord(frame=Frame("a.py", 9, "g"), counted_by="loader", kind="eval")

        @property
        def is_real(self):
            while pending:
                limits.reached(pending.pop())
            return True

    pending, limits = [], TrialLimits(Stop(LoopName("a.py", "f", "eval"), 9), None)
    limits.reached(SimpleNamespace(settled=True, loop=Sampled()))
    pending.append(new := SimpleNamespace(settled=True, loop=Loop()))
    assert not limits.reached(new) and not pending


def test_a_stop_may_be_in_evaluation(stopped):
    assert stopped(EPOCHS, Stop(LoopName("train.py", "test", "eval"), 5))[1] == 100


@pytest.mark.parametrize(
    ("body", "steps"),
    [
        (EPOCHS, 2000),
        ("count = 5000\nfor step in range(10, count + 10):\n    learn(x, y)", 5000),
        ("step = 0\nwhile step < 4000:\n    learn(x, y)\n    step += 1", 4000),
        (
            "step, most = 0, 3000\nwhile True:\n    learn(x, y)\n    step += 1\n    if most <= step: break",
            3000,
        ),
        ("def run(n):\n    for step in range(n): learn(x, y)\nfor seed in range(3):\n    run(900)", 2700),
        ("import itertools\nfor step in itertools.count():\n    learn(x, y)", None),
    ],
)
def test_a_look_knows_its_share_of_the_run_and_another_run_stops_where_it_did(stopped, body, steps):
    look, updates, _ = stopped(body, look=60)
    assert 60 <= updates < 1000
    assert look.done == (steps and pytest.approx(updates / steps, 0.06))
    assert stopped(body, look.stop)[1] == updates


def test_a_look_runs_on_to_an_end_that_is_near(stopped):
    look, updates, _ = stopped(EPOCHS, look=2500)
    assert (look.stop, updates) == (None, 2000)
