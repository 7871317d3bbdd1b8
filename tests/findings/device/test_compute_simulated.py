"""What the rules on computing make of a GPU, on saved runs of SIMULATED loops."""

from functools import partial

import pytest

from tests.findings.device.helpers import code_of, found, only, rerun_gain, simulated
from tests.simulated import where

SOURCE = """
    for images in batches:
        loss = model(images)
        loss.backward()
        total += loss.item()
"""


def convnet(p, benchmark, grows, searches=True):
    side = 64 + p.step * grows
    search_ms = 6 if benchmark and searches and (grows or not p.step) else 0
    for _ in range(3):
        p.conv(
            2,
            2,
            [32, 16, side, side],
            [16, 16, 3, 3],
            backward_ms=4,
            benchmark=benchmark,
            search_ms=search_ms,
        )
    p.backward(3)
    p.item(4)


def test_searching_again_for_each_new_shape_is_named_with_its_gain(tmp_path):
    step = partial(convnet, benchmark=True, grows=True)
    report = simulated(tmp_path, SOURCE, step)
    finding = only(report, "cudnn-benchmark")
    assert report.findings[0] is finding
    assert finding.saves == pytest.approx(rerun_gain(step, partial(step, benchmark=False)), abs=0.02)
    assert code_of(finding) == "import torch\ntorch.backends.cudnn.benchmark = False"
    assert not found(report, "avoidable-sync")


def test_fixed_shapes_without_the_search_get_advice_but_no_gain(tmp_path):
    finding = only(
        simulated(tmp_path, SOURCE, partial(convnet, benchmark=False, grows=False)), "cudnn-benchmark"
    )
    assert (finding.where, finding.saves) == (where(2), None)
    assert code_of(finding) == "import torch\ntorch.backends.cudnn.benchmark = True"


@pytest.mark.parametrize(
    ("benchmark", "grows", "searches"), [(True, False, True), (False, True, True), (True, True, False)]
)
def test_a_setting_that_suits_the_shapes_is_left_alone(tmp_path, benchmark, grows, searches):
    step = partial(convnet, benchmark=benchmark, grows=grows, searches=searches)
    assert not found(simulated(tmp_path, SOURCE, step), "cudnn-benchmark")


def tensor(dtype):
    return [[[4096, 4096]], [dtype], [""]]


@pytest.mark.parametrize(
    ("operator", "saves"), [("aten::mm", None), ("aten::mul", pytest.approx(0.55, abs=0.05))]
)
def test_float64_has_a_gain_only_where_it_does_not_depend_on_the_chip(tmp_path, operator, saves):
    def step(p):
        p.op(2, operator, 10, inputs=tensor("double"))
        p.item(4)

    assert only(simulated(tmp_path, SOURCE, step, kind="eval"), "float64").saves == saves


@pytest.mark.parametrize("paced", [True, False])
def test_a_large_kernel_has_a_gain_only_where_the_run_shows_the_pace_of_the_memory(tmp_path, paced):
    def step(p):
        p.conv(2, 100, [8, 1, 256, 256], [30, 1, 101, 101])
        p.op(2, "aten::relu", 0.2, inputs=tensor("float") if paced else None)
        p.item(4)

    finding = only(simulated(tmp_path, SOURCE, step, 20, kind="eval"), "large-kernel-conv")
    assert finding.saves > 0.8 if paced else finding.saves is None


def test_a_large_kernel_that_is_already_quick_is_left_alone(tmp_path):
    def step(p):
        p.conv(2, 3, [8, 1, 256, 256], [30, 1, 101, 101])
        p.op(2, "aten::relu", 0.2, inputs=tensor("float"))
        p.item(4)

    assert not found(simulated(tmp_path, SOURCE, step, kind="eval"), "large-kernel-conv")
