"""Watching memory changes neither what the script holds nor what its own tools show."""

import sys
import weakref

import pytest
import torch

from tests.memory.programs import IMPORTS, empty_gpu, plain_peak
from tests.memory.test_growth import DEVICES, run
from tests.running import record
from truestep.capture.memory import trail
from truestep.capture.memory.objects import variables_of
from truestep.report.as_json import to_dict


@pytest.mark.parametrize("device", DEVICES)
def test_no_tensor_outlives_its_last_use(tmp_path, device):
    body = """
        import weakref
        late, history = [], []
        def train():
            for step in range(40):
                x = draw(10_000)  # more than a window may hold
                out = model(x)
                learn(out)
                history.append(out.detach()[:250].clone())
                references = weakref.ref(x), weakref.ref(out)
                optimizer.step()
                del x, out
                late.extend(step for each in references if each() is not None)
        train()
    """
    recorded, _, found = run(tmp_path, body, device)
    assert found and recorded.report.loops[0].windows and recorded.variables["late"] == []


def test_reading_a_frames_variables_leaves_no_copy_but_spares_the_programs_own():
    tensor = torch.ones(1)
    reference = weakref.ref(tensor)
    assert variables_of(sys._getframe())["tensor"] is tensor
    del tensor
    assert reference() is None

    def with_locals(size):
        options = locals()
        variables_of(sys._getframe())
        return options["size"]

    assert with_locals(3) == 3


def test_a_census_runs_none_of_the_scripts_code(tmp_path):
    body = """
        import torch.utils.checkpoint
        calls, kept = [], []
        class Touchy(list):
            def __iter__(self): calls.append("iter")
            def __len__(self): calls.append("len")
            def __getattr__(self, name): calls.append(name)
            def __sizeof__(self): calls.append("sizeof")
        touchy = Touchy([draw()])
        def block(x):
            calls.append("block")
            return model(x)
        for step in range(20):
            kept.append(torch.utils.checkpoint.checkpoint(block, draw(), use_reentrant=False))
    """
    recorded, _, found = run(tmp_path, body)
    assert found and recorded.variables["calls"] == ["block"] * 20


@pytest.mark.cuda
@pytest.mark.null_gpu
def test_the_scripts_peak_counter_and_history_keep_working(tmp_path):
    body = """
        torch.empty(300_000_000, dtype=torch.uint8, device=device)
        torch.cuda.memory._record_memory_history(context=None, stacks="python")
        for step in range(30):
            learn(model(draw()))
            if step == 20:
                early = torch.cuda.max_memory_allocated()
                torch.cuda.reset_peak_memory_stats()
        events = torch.cuda.memory._snapshot()["device_traces"][0]
        allocations = sum(each["action"] == "alloc" for each in events)
        torch.cuda.memory._record_memory_history(None)
        late = torch.cuda.max_memory_allocated()
    """
    recorded, report, _ = run(tmp_path, body, "cuda")
    seen = recorded.variables
    assert seen["early"] > 300e6 > seen["late"] and seen["allocations"] > 30 * 10
    assert report["loops"][0]["memory"]["peak_mb"] == pytest.approx(seen["late"] / 1e6, rel=0.02)


@pytest.mark.cuda
@pytest.mark.null_gpu
def test_large_inputs_are_not_held_for_their_values(tmp_path):
    body = """
        model = nn.Linear(1000, 2).cuda()
        for step in range(20):
            model(torch.ones(1000, 1000, device="cuda")).sum().backward()
    """
    empty_gpu()
    recorded = record(tmp_path, body, IMPORTS)
    watched = torch.cuda.max_memory_allocated()
    recorded.variables.clear()
    assert recorded.report.loops[0].windows and watched < 1.01 * plain_peak(recorded.script.path)


def test_the_host_running_out_gets_a_post_mortem_too(tmp_path):
    body = """
        class Spread(nn.Module):
            def forward(self, x): return x.new_empty(len(x), 10**14)  # asks
        model = nn.Sequential(nn.Linear(8, 8), Spread())
        try:
            model(torch.ones(4, 8))
        except RuntimeError as error:
            raise SystemExit("no luck") from error
    """
    recorded = record(tmp_path, body, IMPORTS, raises=SystemExit)
    (found,) = to_dict(recorded.report)["findings"]
    assert (found["id"], found["where"], found["loop"]) == (
        "out-of-memory",
        recorded.script.where("asks"),
        None,
    )
    assert (found["memory"]["device"], found["memory"]["wanted_mb"]) == ("cpu", 4 * 4e14 / 1e6)
    assert not any(each["fits"] for each in found["memory"]["changes"]) and "No change" in found["advice"]


def test_another_error_gets_none(tmp_path):
    recorded = record(tmp_path, "raise RuntimeError('out of memory cards')", IMPORTS, raises=RuntimeError)
    assert recorded.report.budget.ending == "raised" and not recorded.report.findings


def test_a_slow_reading_is_no_part_of_a_step(tmp_path, fake_clock, monkeypatch):
    monkeypatch.setattr(trail, "resident", lambda: fake_clock.sleep(0.02) or 0)
    body = "for step in range(12):\n    learn(x, y)\n    time.sleep(0.01)\n"
    (loop,) = record(tmp_path, body, windowed=False).report.loops
    assert loop.record.memory.readings[5:] and loop.step_ms == pytest.approx(10, abs=0.5)
