"""The peak, its parts and the largest batch, against what torch's own allocator does."""

import pytest
import torch

from tests.memory.programs import ADAM, SGD, plain_peak, preamble, training
from tests.running import record
from truestep.report.as_json import to_dict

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
