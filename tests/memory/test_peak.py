"""The peak, its parts and the largest batch, against what torch's own allocator does."""

import textwrap

import pytest
import torch

import truestep
from tests.memory.programs import ADAM, SGD, plain_peak, preamble, training
from tests.running import record
from truestep.analysis.memory.scaling import Scaling
from truestep.report.as_json import to_dict
from truestep.report.terminal import render_text

BATCHES = {"mlp": 512, "resnet": 16, "transformer": 8}


def on_null_gpu(test):
    return pytest.mark.cuda(pytest.mark.null_gpu(test))


def memory_of(recorded, loop=0):
    return to_dict(recorded.report)["loops"][loop]["memory"]


def megabytes(tensors):
    return sum(each.nbytes for each in tensors) / 1e6


@on_null_gpu
@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [SGD, ADAM], ids=["sgd", "adam"])
@pytest.mark.parametrize("model", BATCHES)
def test_the_peak_is_torchs_and_the_largest_batch_just_fits(tmp_path, gpu_of, model, optimizer):
    gpu_of(2000)
    head = preamble(model)
    recorded = record(tmp_path, training(BATCHES[model], optimizer), head)
    watched, memory = torch.cuda.max_memory_allocated(), memory_of(recorded)
    weights = megabytes(recorded.variables["model"].parameters())
    recorded.variables.clear()
    plain = plain_peak(recorded.script.path)

    assert memory["peak_mb"] == pytest.approx(plain / 1e6, rel=0.02) and watched < 1.01 * plain
    assert sum(memory["parts"].values()) == pytest.approx(memory["peak_mb"]) and not memory["unseen_mb"]
    assert memory["parts"]["parameters"] == pytest.approx(weights, rel=0.01)
    assert memory["parts"]["optimizer"] == pytest.approx(2 * weights * (optimizer == ADAM), rel=0.01)
    assert memory["reserved_mb"] >= memory["peak_mb"] and memory["growth_mb"] == 0
    largest, path = memory["largest_batch"], tmp_path / "larger.py"
    assert plain_peak(path, head + training(largest, optimizer, steps=3))
    assert not plain_peak(path, head + training(int(1.25 * largest), optimizer, steps=3))


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.null_gpu])]
)
def test_the_peak_names_its_moment_and_the_lines_and_modules_that_fill_it(tmp_path, device):
    head = preamble("transformer", device).replace("128", "64").replace("range(4)", "range(1)")
    recorded = record(tmp_path, "table = torch.ones(2_000_000, device=device)" + training(4, SGD), head)
    memory, where = memory_of(recorded), recorded.script.where
    sites = {
        (each["where"], each["module"], each["name"], each["part"]): each["mb"] for each in memory["sites"]
    }
    logits = 4 * 64 * 8000 * 4 / 1e6
    assert memory["peak_at"]["phase"] == "backward" and memory["batch"] == 4
    assert sum(memory["parts"].values()) == pytest.approx(memory["peak_mb"])
    assert sites[None, None, "table", "other"] == 8
    assert sites[where("made head"), "head", None, "parameters"] == pytest.approx(257 * 8000 * 4 / 1e6)
    assert sites[where("block"), "blocks.0.norm2", None, "activations"] < logits
    assert memory["sites"][0]["mb"] <= memory["peak_mb"] and (memory["reserved_mb"] is None) == (
        device == "cpu"
    )


def test_on_the_cpu_the_peak_is_what_the_tensors_add_up_to(tmp_path):
    body = """
        model = nn.Sequential(
            nn.Linear(100, 500), nn.Tanh(), nn.Linear(500, 500), nn.Tanh(), nn.Linear(500, 1)
        )
        optimizer = torch.optim.Adam(model.parameters())
        x = torch.ones(2000, 100)
        for step in range(8):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
    """
    recorded = record(tmp_path, body, preamble("", "cpu"))
    parts, weights = memory_of(recorded)["parts"], megabytes(recorded.variables["model"].parameters())
    assert (parts["parameters"], parts["optimizer"]) == pytest.approx((weights, 2 * weights), rel=0.01)
    # Both layers' results, and the gradients before and after the second `Tanh`.
    assert (parts["activations"], parts["other"]) == pytest.approx((4 * 4.0, 0.8), rel=0.02)


@on_null_gpu
def test_a_longer_batch_that_no_window_saw_counts_for_the_peak(tmp_path, gpu_of):
    gpu_of(2000)
    recorded = record(tmp_path, training("512 * (1 + 9 * (step == 25))", steps=30), preamble("mlp"))
    memory = memory_of(recorded)
    assert memory["peak_mb"] == pytest.approx(torch.cuda.max_memory_allocated() / 1e6)
    assert memory["unseen_mb"] > 50 and sum(memory["parts"].values()) == pytest.approx(memory["peak_mb"])
    assert "not recorded in detail" in " ".join(render_text(recorded.report).split())


@on_null_gpu
def test_a_loss_over_all_pairs_grows_with_the_square_of_the_batch(tmp_path, gpu_of):
    gpu_of(1000)
    head = preamble("mlp")
    body = training("SIZE").replace("model(x), y", "(z := model(x)) @ z.T, y")
    recorded = record(tmp_path, body.replace("SIZE", "256"), head)
    largest = memory_of(recorded)["largest_batch"]
    recorded.variables.clear()
    sizes = (largest, int(1.25 * largest))
    peaks = [plain_peak(tmp_path / "larger.py", head + body.replace("SIZE", str(each))) for each in sizes]
    assert peaks[0] and not peaks[1]


@on_null_gpu
def test_small_batch_proposes_no_more_than_fits(tmp_path, gpu_of):
    body = """
        model = nn.Sequential(nn.Conv1d(1, 64, 1), *(nn.Tanh() for _ in range(30))).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        loader = DataLoader(torch.ones(60, 1, 1), batch_size=1)
        for x in loader:
            optimizer.zero_grad()
            model(x.cuda().expand(-1, -1, 4000)).sum().backward()
            optimizer.step()
    """
    gpu_of(800)
    recorded = record(tmp_path, body, preamble(""))
    (found,) = (each for each in recorded.report.findings if each.id == "small-batch")
    assert 16 <= memory_of(recorded)["largest_batch"] < 32 and "batch_size=16" in found.fix.code


SMALL = """
    with torch.device(device):
        model = nn.Sequential(nn.Linear(64, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.Linear(1024, 8))
    def draw(size): return torch.zeros(size, 64, device=device), labels(size)
"""
AVERAGING = """\
    with torch.no_grad():
        for old, new in zip(average.parameters(), model.parameters()):
            old.copy_(0.9 * old + 0.1 * new)
"""
# What comes before the loop, and what is added to its body.
OTHER_LOOPS = {
    "moving-average": ("average = copy.deepcopy(model).cuda()", AVERAGING),
    "dataset-on-the-device": (
        "rows = torch.zeros(1_000_000, 64, device=device)\ndef draw(size): return rows[:size], labels(size)",
        "",
    ),
    "shuffled": (
        "rows = torch.zeros(640_000, 64, device=device)\n"
        "def draw(size): return rows[torch.randperm(len(rows), device=device)[:size]], labels(size)",
        "",
    ),
}


@on_null_gpu
@pytest.mark.parametrize("name", OTHER_LOOPS)
def test_what_only_has_a_multiple_of_the_batchs_size_does_not_grow_with_it(tmp_path, gpu_of, name):
    gpu_of(2000)
    before, inside = OTHER_LOOPS[name]
    head = preamble(SMALL) + before
    recorded = record(tmp_path, training(64) + inside, head)
    largest = memory_of(recorded)["largest_batch"]
    recorded.variables.clear()
    peak = plain_peak(tmp_path / "larger.py", head + training(largest, steps=3) + inside)
    assert peak > 0.7 * 2000e6


def test_rows_that_are_no_multiple_of_the_batch_grow_with_it(tmp_path):
    body = """
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for nodes in DataLoader(range(7 * 8), 7, collate_fn=lambda graphs: torch.ones(200, 64)):
            model(nodes).sum().backward()
            optimizer.step()
    """
    memory = memory_of(record(tmp_path, body, preamble(SMALL, "cpu")))
    assert memory["largest_batch"] / 7 * 200 * 1024 * 4 * 3 < memory["capacity_mb"] * 1e6


@on_null_gpu
@pytest.mark.parametrize("windowed", [True, False])
def test_a_loop_with_no_window_still_has_torchs_peak(tmp_path, gpu_of, windowed):
    gpu_of(2000)
    recorded = record(tmp_path, training(512, steps=4), preamble(SMALL), windowed=windowed)
    assert memory_of(recorded)["peak_mb"] == pytest.approx(torch.cuda.max_memory_allocated() / 1e6)


def test_a_window_that_outlives_the_model_gives_no_false_peak(tmp_path):
    body = textwrap.dedent(SMALL) + training(8, steps=4)
    recorded = record(tmp_path, f"def main():{textwrap.indent(body, '    ')}main()", preamble("", "cpu"))
    parts = memory_of(recorded)["parts"]
    assert parts is None or parts["optimizer"] == pytest.approx(2 * parts["parameters"], rel=0.01) != 0


def test_an_optimizer_that_is_older_than_the_recording_has_its_part():
    model = torch.nn.Linear(300, 300)
    optimizer = torch.optim.Adam(model.parameters())
    with truestep.profile() as recorded:
        for _ in range(10):
            model(torch.ones(4, 300)).sum().backward()
            optimizer.step()
    parts = recorded.report.to_dict()["loops"][0]["memory"]["parts"]
    assert parts["optimizer"] == pytest.approx(2 * megabytes(model.parameters()), rel=0.01)


def test_on_the_cpu_blocks_that_would_lie_on_the_heap_leave_room_for_gaps(tmp_path):
    use = record(tmp_path, training(64, SGD, steps=8), preamble(SMALL, "cpu")).report.loops[0].memory
    scaling = Scaling(use.step, 64, 0, 0)
    small, large = (scaling.largest(room, on_gpu=False) / scaling.filling(room) for room in (1e8, 1e11))
    assert small < 0.5 and large == pytest.approx(0.7, rel=0.02)
