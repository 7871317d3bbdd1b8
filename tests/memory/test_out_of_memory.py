"""Each lack of memory gets its post-mortem, and the first change that it offers makes the script fit."""

import json
import textwrap

import pytest
import torch

from tests.memory.programs import SGD, plain_peak, preamble, training
from tests.running import Script, record, truestep
from truestep.findings.model import edited
from truestep.report.as_json import to_dict
from truestep.report.terminal import render_text

pytestmark = [pytest.mark.cuda, pytest.mark.null_gpu]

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


@pytest.mark.slow
def test_the_error_and_the_exit_code_stay_the_scripts_own(tmp_path, gpu_of):
    gpu_of(1000)
    Script.write(tmp_path, training(65536), preamble("mlp"))
    done = truestep("run", "--json", "report.json", "--html", "report.html", "train.py", cwd=tmp_path)
    traceback, _, report = done.stderr.partition("truestep: train.py")
    assert done.returncode == 1 and "torch.OutOfMemoryError: CUDA out of memory" in traceback
    assert "truestep/" not in traceback and "out-of-memory at train.py" in report
    assert json.loads((tmp_path / "report.json").read_text())["ending"] == "raised"
    assert "out-of-memory" in (tmp_path / "report.html").read_text()
