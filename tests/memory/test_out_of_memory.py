"""Each lack of memory gets its post-mortem, and the first change that it offers makes the script fit."""

import json
import textwrap

import pytest
import torch

from tests.memory.programs import SGD, plain_peak, preamble, training
from tests.running import Script, record, truestep
from truestep import profile
from truestep.findings.model import edited
from truestep.report.as_json import to_dict
from truestep.report.terminal import render_text

pytestmark = [pytest.mark.slow, pytest.mark.cuda, pytest.mark.null_gpu]

WIDE = """
    with torch.device(device):
        model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(12)))
    def draw(size): return torch.empty(size, 2048, device=device), labels(size)
"""


def post_mortem(folder, body, head):
    recorded = record(folder, body, head, raises=torch.OutOfMemoryError)
    found = to_dict(recorded.report)["findings"][0]
    assert found["id"] == "out-of-memory"
    assert sum(found["memory"]["parts"].values()) == pytest.approx(found["memory"]["allocated_mb"])
    assert "1. Post-mortem" in render_text(recorded.report)
    return recorded, found


def fits_with_its_edits(recorded):
    path, edits = recorded.script.path, recorded.report.findings[0].fix.edits
    return edits and plain_peak(path, "\n".join(edited(path.read_text().split("\n"), edits)))


@pytest.mark.parametrize(
    ("model", "batch", "megabytes", "phase"),
    [
        ("mlp", 65536, 1000, "forward"),
        ("mlp", 16384, 700, "backward"),
        ("resnet", 1024, 1000, "forward"),
        ("transformer", 512, 1000, "forward"),
        ("transformer", 64, 1000, "forward"),
        ("transformer", 48, 1100, "backward"),
    ],
)
def test_a_first_step_fits_in_the_smaller_batches_that_are_offered(
    tmp_path, gpu_of, model, batch, megabytes, phase
):
    gpu_of(megabytes)
    _, found = post_mortem(tmp_path, training(batch), head := preamble(model))
    told, first = found["memory"], found["memory"]["changes"][0]
    assert told["phase"] == phase and told["wanted_mb"] + told["reserved_mb"] > told["capacity_mb"]
    assert max(told["parts"], key=told["parts"].get) == "activations"
    assert (first["ids"], first["fits"]) == (["smaller-batch"], True) and first["frees_mb"] > 0
    smaller = training(first["batch"], steps=3, passes=batch // first["batch"])
    assert (peak := plain_peak(tmp_path / "smaller.py", head + smaller))
    assert peak / 1e6 > megabytes / 6  # and it is not needlessly small


def test_an_optimizers_first_step_fits_once_it_is_fused(tmp_path, gpu_of):
    gpu_of(1000)  # the weights take 200 MB
    recorded, found = post_mortem(tmp_path, training(8), preamble(WIDE))
    first = found["memory"]["changes"][0]
    assert (found["where"], found["memory"]["phase"]) == (recorded.script.where("update"), "optimizer")
    assert first["ids"] == ["fused-optimizer"] and first["frees_mb"] == pytest.approx(200, rel=0.15)
    assert fits_with_its_edits(recorded) and not found["changes_results"]


def test_an_optimizer_whose_state_does_not_fit_needs_a_smaller_one(tmp_path, gpu_of):
    gpu_of(700)
    _, found = post_mortem(tmp_path, training(8), head := preamble(WIDE))
    assert found["memory"]["changes"][0]["ids"] == ["smaller-optimizer"] and found["changes_results"]
    assert plain_peak(
        tmp_path / "smaller.py", head + training(8, "torch.optim.Adafactor(model.parameters())", 2)
    )


def test_where_nothing_would_fit_it_says_so(tmp_path, gpu_of):
    gpu_of(150)
    _, found = post_mortem(tmp_path, training(8), preamble(WIDE))
    assert found["loop"] is None and found["memory"]["phase"] == "elsewhere"
    assert not any(each["fits"] for each in found["memory"]["changes"])


def test_an_evaluation_fits_without_gradients(tmp_path, gpu_of):
    gpu_of(1300)
    body = training(16, SGD, steps=3) + textwrap.dedent("""
        def evaluate():
            for _ in DataLoader(range(3)):
                x, y = draw(256)
                right = (model(x).argmax(1) == y).sum()
        evaluate()
    """)
    recorded, found = post_mortem(tmp_path, body, preamble("resnet"))
    assert found["memory"]["changes"][0]["ids"] == ["no-grad"] and fits_with_its_edits(recorded)


def test_a_leak_that_fills_the_gpu_is_the_first_thing_to_mend(tmp_path, gpu_of):
    gpu_of(600)
    body = """
        model.to(device)
        total = 0
        for x in DataLoader(range(100)):
            x, y = draw(1024)
            total += F.cross_entropy(model(x), y)  # keeps
    """
    recorded, found = post_mortem(tmp_path, body, preamble("mlp"))
    assert recorded.script.where("keeps") in found["memory"]["changes"][0]["advice"]
    assert found["memory"]["variables"][0]["name"] == "total" and fits_with_its_edits(recorded)


def test_a_single_sample_fits_once_the_named_block_is_checkpointed(tmp_path, gpu_of):
    gpu_of(800)
    head = (
        preamble("transformer").replace("range(4)", "range(16)").replace("8000", "100").replace("128", "4096")
    )
    _, found = post_mortem(tmp_path, training(1, SGD), head)
    first = found["memory"]["changes"][0]
    assert first["advice"] == "checkpoint each `TransformerEncoderLayer` (`blocks.0` to `blocks.15`)"
    head = head.replace("block(x)", "torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)")
    assert plain_peak(tmp_path / "less.py", "import torch.utils.checkpoint\n" + head + training(1, SGD, 2))


def test_a_script_that_catches_the_error_runs_on_with_its_memory_free(tmp_path, gpu_of):
    gpu_of(500)
    body = """
        model.to(device)
        size, before = 65536, torch.cuda.memory_allocated()
        while True:
            try:
                model(draw(size)[0]).sum().backward()
                break
            except torch.OutOfMemoryError:
                size //= 2
    """
    recorded = record(tmp_path, body, preamble("mlp"))
    size = recorded.variables.pop("size")
    recorded.variables.clear()
    assert not any(each.memory for each in recorded.report.findings)
    assert plain_peak(recorded.script.path, recorded.script.path.read_text() + f"assert size == {size}")


def test_the_error_and_the_exit_code_stay_the_scripts_own(tmp_path, gpu_of):
    gpu_of(1000)
    Script.write(tmp_path, training(65536), preamble("mlp"))
    done = truestep("run", "--json", "report.json", "--html", "report.html", "train.py", cwd=tmp_path)
    traceback, _, report = done.stderr.partition("truestep: train.py")
    assert done.returncode == 1 and "torch.OutOfMemoryError: CUDA out of memory" in traceback
    assert "truestep/" not in traceback and "out-of-memory at train.py" in report
    assert json.loads((tmp_path / "report.json").read_text())["ending"] == "raised"
    assert "out-of-memory" in (tmp_path / "report.html").read_text()


def changes_in(found):
    return [name for each in found["memory"]["changes"] for name in each["ids"]]


DEEP = """
    class Deep(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(256, 256, device=device) for _ in range(8))
        def forward(self, x):
            for layer in self.layers:
                x = layer(x).tanh()
            return x
    model = Deep()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    def draw(size): return torch.zeros(size, 256, device=device)
    def gather(size):
        results = []
        for _ in range(4):
            results.append(model(draw(size)))
        return sum(results)
"""


@pytest.mark.parametrize(
    ("results", "megabytes"),
    [
        ("model.forward(draw(SIZE))", 400),
        ("gather(SIZE)", 300),
        ("gather(SIZE)", 2000),
        ("model(draw(SIZE)) + model(draw(SIZE)) + model(draw(SIZE)) + model(draw(SIZE))", 500),
    ],
)
def test_all_the_calls_that_lead_to_one_backward_pass_keep_their_graphs(tmp_path, gpu_of, results, megabytes):
    gpu_of(megabytes)
    body = f"for step in range(2):\n    loss = ({results}).sum()\n    loss.backward()\n    optimizer.step()\n"
    _, found = post_mortem(tmp_path, body.replace("SIZE", "65536"), head := preamble(DEEP))
    assert not {"no-grad", "release"} & set(changes_in(found))
    batch = found["memory"]["changes"][0]["batch"]
    assert plain_peak(tmp_path / "smaller.py", head + body.replace("SIZE", str(batch)))


def test_a_loss_module_does_not_take_its_rows_for_the_batch(tmp_path, gpu_of):
    gpu_of(1000)
    body = training(64).replace("F.cross_entropy", "nn.CrossEntropyLoss()")
    _, found = post_mortem(tmp_path, body, preamble("transformer"))
    assert found["memory"]["module"] is None and ", not 64," in found["memory"]["changes"][0]["advice"]


def test_a_backward_pass_on_another_thread_is_one_and_its_logits_are_activations(tmp_path, gpu_of):
    body = """
        from concurrent.futures import ThreadPoolExecutor
        def main():
            x, y = draw(16384)
            logits = nn.Linear(1024, 4096, device=device)(x)
            F.cross_entropy(logits, y).backward()  # backward
        ThreadPoolExecutor().submit(main).result()
    """
    gpu_of(800)
    recorded, found = post_mortem(tmp_path, body, preamble("mlp"))
    assert (found["where"], found["memory"]["phase"]) == (recorded.script.where("backward"), "backward")
    assert "move-to-host" not in changes_in(found)


def test_an_evaluation_that_needs_smaller_batches_also_loses_its_graphs(tmp_path, gpu_of):
    gpu_of(300)
    _, found = post_mortem(tmp_path, "for _ in range(9):\n    model(draw(65536))\n", preamble(DEEP))
    assert found["memory"]["changes"][0]["ids"] == ["no-grad", "smaller-batch"]


def test_an_evaluation_allows_for_a_wide_layer_that_it_did_not_reach(tmp_path, gpu_of):
    gpu_of(400)
    head = preamble(DEEP) + "model = nn.Sequential(model, nn.Linear(256, 16384, device=device))\n"
    body = "with torch.no_grad():\n    model(draw(SIZE))\n"
    _, found = post_mortem(tmp_path, body.replace("SIZE", "131072"), head)
    batch = found["memory"]["changes"][0]["batch"]
    assert plain_peak(tmp_path / "smaller.py", head + body.replace("SIZE", str(batch)))


def test_what_fills_the_gpu_within_a_few_steps_is_named(tmp_path, gpu_of):
    gpu_of(700)
    body = "kept = []" + training(8) + "    kept.append(torch.zeros(25_000_000, device=device))\n"
    _, found = post_mortem(tmp_path, body, preamble("mlp"))
    assert found["memory"]["changes"][0]["ids"] == ["release"]
    assert "`kept`" in found["memory"]["changes"][0]["advice"]


def test_memory_that_is_free_only_in_pieces_is_called_that(tmp_path, gpu_of):
    gpu_of(500)
    body = """
        torch.empty(100_000_000, device=device)
        pieces = [torch.empty(5_000_000, device=device) for _ in range(18)][::2]
        torch.empty(50_000_000, device=device)
    """
    _, found = post_mortem(tmp_path, body, preamble(""))
    assert changes_in(found)[0] == "fragmentation" and "in pieces" in found["why"]


def test_a_block_counts_the_optimizer_that_was_made_before_it(gpu_of):
    gpu_of(1000)
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, device="cuda") for _ in range(12)))
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(torch.OutOfMemoryError), profile() as recorded:
        model(torch.zeros(8, 2048, device="cuda")).sum().backward()
        optimizer.step()
    assert changes_in(recorded.report.to_dict()["findings"][0])[0] == "fused-optimizer"


def test_a_loop_that_also_trains_loses_its_graphs_only_while_it_evaluates(tmp_path, gpu_of):
    gpu_of(500)
    body = """
        for trains, size in ((True, 8), (False, 65536)):
            model.train(trains)
            for _ in DataLoader(range(3)):
                loss = model(draw(size)).sum()
                if trains:
                    loss.backward()
                    optimizer.step()
    """
    _, found = post_mortem(tmp_path, body, preamble(DEEP))
    assert "whenever it only evaluates" in found["memory"]["changes"][0]["advice"] and not found["edits"]
