"""Validation with no loader, among training steps so short that they are booked in stretches."""

from textwrap import indent

import pytest

from tests.running import record
from truestep.capture.steps.timing import StepTimer
from truestep.trace.saved.folder import read_run

LOOP = """
metric = nn.L1Loss()
for step, (x, y) in enumerate(DataLoader(table(900))):  # train
    nn.functional.mse_loss(model(x), y).backward()
    {before}
    optimizer.step()
    {after}
    if {when}:
        with torch.no_grad():
            for _ in range(10):  # test
                model(x)
"""


@pytest.mark.parametrize(
    ("before", "after", "when", "passes"),
    [
        ("", "", "step % 150 == 149", 6),
        ("metric(y, y)", "", "step % 150 == 149", 6),
        ("", "metric(y, y)", "step % 150 == 149", 6),
        ("", "time.sleep(0.02 * (step in (498, 698)))", "step % 20 == 19", 45),
        ("", "", "step % 150 == 148 or step == 899", 7),
    ],
    ids=["plain", "a metric before the update", "one after it", "slow steps", "twice in a row at the end"],
)
def test_every_step_of_it_is_counted(tmp_path, before, after, when, passes):
    run = record(tmp_path, LOOP.format(before=before, after=after, when=when))
    assert run.counts() == {run.script.where("train"): 900, run.script.where("test"): 10 * passes}


TARGETS = """
target, batches = nn.Sequential(nn.Linear(8, 1)), [(x, y)] * 900
@torch.no_grad()
def predict(x, net=target):
    return net(x)
for step, (x, y) in enumerate({source}):  # train
    {before}
    nn.functional.mse_loss(model(x), y).backward()
    {after}
    if step % 150 == 149:
        for _ in range(10):  # test
            predict(x, model)
"""


@pytest.mark.parametrize("source", ["batches", "DataLoader(table(900))"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("predict(x)", "optimizer.step()"),
        ("", "predict(x), optimizer.step()"),
        ("", "optimizer.step(), predict(x)"),
    ],
    ids=["first", "before the update", "last"],
)
def test_a_target_is_no_reason_to_book_each_step(tmp_path, monkeypatch, source, before, after):
    booked, next_step = [], StepTimer.next_step
    monkeypatch.setattr(StepTimer, "next_step", lambda *given: booked.append(next_step(*given)))
    body = TARGETS.format(source=source, before=before, after=after)
    run = record(tmp_path, body, windowed=False)
    assert run.counts() == {run.script.where("train"): 900, run.script.where("test"): 60}
    assert len(booked) < 450


@pytest.mark.cuda
def test_a_short_pass_is_timed_at_the_pace_of_the_device(tmp_path):
    body = """
        class Slow(nn.Module):
            def forward(self, x):
                torch.cuda._sleep(int(3 * 1.7e6))
        slow, rows = Slow(), torch.ones(4, device="cuda")
        for step, (x, y) in enumerate(DataLoader(table(1000))):
            learn(x, y)
            if step % 50 == 49:
                with torch.no_grad():
                    for _ in range(12):  # test
                        slow(rows)
                rows.sum().item()
        """
    loops = read_run(record(tmp_path, body).folder).recording.loops
    (rows,) = (loop.rows for loop in loops if loop.kind == "eval")
    assert min(row.step / row.measured for row in rows if row.timed) > 2e6


@pytest.mark.parametrize("inner", [2, 7, 30])
@pytest.mark.parametrize("nested", [False, True], ids=["in turn", "nested"])
def test_loops_that_take_many_turns_keep_exact_counts(tmp_path, inner, nested):
    checking = f"with torch.no_grad():\n    for _ in range({inner}):  # checks\n        model(x)\n"
    if nested:
        body = "for step in range(400):  # learns\n    learn(x, y)\n    if step % 10 == 9:\n"
        body += indent(checking, " " * 8)
    else:
        learning = "for _ in range(10):  # learns\n    learn(x, y)\n"
        body = "for turn in range(40):\n" + indent(checking + learning, " " * 4)
    recorded = record(tmp_path, body)
    where = recorded.script.where
    assert recorded.counts() == {where("learns"): 400, where("checks"): 40 * inner}


SHARED = """
    loss_of = nn.MSELoss()
    def run(count, trains, every=1):
        loss = 0
        for step in range(count):
            time.sleep(0.002)
            loss = loss + loss_of(model(x), y)
            if trains and step % every == every - 1:
                loss.backward()
                optimizer.step()
                loss = 0
    for epoch in range(4):
        run({})
        run({})
"""


def test_training_code_that_runs_with_no_backward_pass_is_an_evaluation(tmp_path):
    loops = record(tmp_path, SHARED.format("12, True", "5, False")).report.loops
    # It is told by its second round, so the very first stays in a training step.
    assert {loop.kind: loop.timing.all_steps for loop in loops} == {"train": 48, "eval": 19}


@pytest.mark.parametrize(
    "uses", [("6, True", "4, True"), ("6, True, 2", "4, True, 2"), ("6, True", "8, True, 4")]
)
def test_training_code_that_trains_from_two_places_is_no_evaluation(tmp_path, uses):
    assert [loop.kind for loop in record(tmp_path, SHARED.format(*uses)).report.loops] == ["train"]


@pytest.mark.parametrize("every", [1, 2, 5])
def test_a_call_with_no_gradients_among_further_updates_is_no_evaluation(tmp_path, every):
    body = f"""
        actor = nn.Linear(4, 1)
        acting = torch.optim.SGD(actor.parameters(), lr=0.01)
        for step in range(40):  # learns
            learn(x, y)
            if step % {every} == 0:
                for _ in range(2):
                    actor(torch.ones(4)).sum().backward()
                    acting.step()
                    with torch.no_grad():
                        actor(torch.ones(4))
        """
    recorded = record(tmp_path, body)
    assert recorded.counts() == {recorded.script.where("learns"): 40}


@pytest.mark.parametrize(
    "work",
    [
        "learn(x, y)",
        "learn(x, y)\n" + 16 * " " + "learn(-x, y)",
        "model(x).sum().backward()",
        "with torch.no_grad(): model(x)",
    ],
)
def test_a_loop_that_is_entered_from_two_lines_loses_no_step(tmp_path, work):
    body = f"""
        def run(count):
            for step in range(count):  # runs
                {work}
        for epoch in range(3):
            run(6)
            run(4)
        """
    recorded = record(tmp_path, body, windowed=False)
    assert recorded.counts() == {recorded.script.where("runs"): 30}
