"""Operators far below the CPU's rate.

The saved runs are from a processor that emulates float16 and has no slow path for subnormal numbers. So for
those a delay is made up, and so is a peak beside which the operator is slow.
"""

import pytest
import torch

from tests.findings.device.helpers import found, only
from tests.reports import report_from_run
from truestep.capture.facts import subnormals
from truestep.findings.options.cpu import cpu_options
from truestep.trace.saved.folder import read_run
from truestep.trace.saved.peaks import MeasuredPeak

MEASURED = {"float32": 220e9, "float16": 16e9, "bfloat16": 400e9}


def with_peak(recorded, rates=MEASURED):
    run = read_run(recorded.folder)
    for loop in run.recording.loops:
        loop.peak = MeasuredPeak(flops_per_s=rates, bytes_per_s=60e9)
    return report_from_run(run)


CONVOLUTIONS = """
    net = nn.Sequential(nn.Conv2d(8, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3))
    pictures = torch.randn(24, 4, 8, 32, 32)
    {}
    with torch.no_grad():
        for some in pictures:
            net(some).sum().item()  # runs
    torch.backends.mkldnn.enabled = True
    """


@pytest.mark.parametrize(
    ("change", "words", "gain"),
    [
        ("net, pictures = net.half(), pictures.half()  # cause", "float16", 0.97),
        ("torch.backends.mkldnn.enabled = False  # cause", "oneDNN", 0.45),
        (
            "f, w = nn.Linear(32, 99), torch.rand(99, 99); net = lambda v: w @ f(v)[..., None]  # cause",
            "each",
            0.94,
        ),
    ],
)
def test_the_reason_is_named_on_its_line(saved, change, words, gain):
    recorded = saved(CONVOLUTIONS.format(change))
    finding = only(with_peak(recorded), "slow-operator")
    assert (finding.where, finding.changes_results) == (recorded.script.where("cause"), words == "float16")
    assert words in finding.why and finding.saves == pytest.approx(gain, abs=0.15)
    if words == "float16":
        assert not found(with_peak(recorded, MEASURED | {"float16": 400e9}), "slow-operator")


def test_with_no_reason_to_be_seen_it_is_no_fault(saved):
    assert not found(with_peak(saved(CONVOLUTIONS.format("")), {"float32": 5e12}), "slow-operator")


@pytest.mark.parametrize(
    ("change", "role"),
    [
        ("net[2] = nn.Conv2d(32, 128, 5); net[2].weight.data[::8] *= 1e-38", "weights"),
        ("pictures *= 1e-40; net = net[0]", "activations"),
    ],
)
def test_subnormal_numbers_count_only_where_the_operator_is_slow(saved, monkeypatch, change, role):
    monkeypatch.setattr(subnormals, "delay_ns", lambda: 5.0)
    recorded = saved(CONVOLUTIONS.format(change))
    assert not found(with_peak(recorded, {"float32": 100e9}), "slow-operator")
    finding = only(with_peak(recorded, {"float32": 5e12}), "slow-operator")
    assert finding.where == recorded.script.where("runs") and f"in its {role}" in finding.why
    assert [edit.code.partition("  #")[0] for edit in finding.fix.edits] == ["torch.set_flush_denormal(True)"]
    offered = {each.id: each.fix for each in cpu_options(recorded.report.loops[0])}
    assert offered["subnormals"].edits == finding.fix.edits


def test_an_optimizers_state_that_has_decayed_is_found(saved, monkeypatch):
    monkeypatch.setattr(subnormals, "delay_ns", lambda: 0.1)
    recorded = saved(
        """
        weight = nn.Parameter(torch.ones(1_000_000))
        update, weight.grad = torch.optim.SGD([weight], momentum=0.999), torch.zeros(1_000_000)
        update.state[weight]["momentum_buffer"] = torch.full_like(weight, 1e-39)
        for _ in range(60):
            model(x)
            update.step()  # updates
        """
    )
    finding = only(recorded.report, "slow-operator")
    assert finding.where == recorded.script.where("updates") and "optimizer state" in finding.why


@pytest.mark.parametrize("update", ["mean.mul_(0.999)", "mean = mean * 0.999"])
def test_a_running_average_that_has_decayed_is_found(saved, monkeypatch, update):
    monkeypatch.setattr(subnormals, "delay_ns", lambda: 0.2)
    recorded = saved(
        f"""
        mean = torch.full((1_000_000,), 1e-39)
        for _ in range(60):
            model(x)
            {update}  # updates
        """
    )
    assert only(recorded.report, "slow-operator").where == recorded.script.where("updates")


def test_there_is_no_delay_once_the_program_flushes_them(monkeypatch):
    monkeypatch.setattr(subnormals, "_measured_delay_ns", lambda: 5.0)
    try:
        is_flushed = torch.set_flush_denormal(True)
        assert subnormals.delay_ns() == (0.0 if is_flushed else 5.0)
    finally:
        torch.set_flush_denormal(False)
    assert subnormals.delay_ns() == 5.0


def test_a_packed_sequence_takes_a_slow_path(saved):
    recorded = saved(
        """
        reader, lengths = nn.LSTM(8, 32), torch.tensor([6] * 15 + [4])
        for series in torch.randn(24, 6, 16, 8):
            packed = nn.utils.rnn.pack_padded_sequence(series, lengths)
            reader(packed)[1][0].mean().backward()  # runs
        """
    )
    finding = only(recorded.report, "slow-operator")
    assert finding.where == recorded.script.where("runs") and "packed" in finding.why
    assert finding.saves > 0.4 and "last output" in finding.fix.advice


@pytest.mark.parametrize(
    ("lookup", "is_slow"),
    [("table[edges]", True), ("table[edges.view(-1, 8), :]", True), ("table.T[:, edges]", False)],
)
def test_rows_are_indexed_element_by_element(saved, lookup, is_slow):
    recorded = saved(
        f"""
        table = torch.randn(500, 64)
        for edges in torch.randint(500, (24, 8000)):
            model(x)
            {lookup}.sum().item()  # runs
        """
    )
    findings = [
        (each.where, "index_select" in each.fix.advice) for each in found(recorded.report, "slow-operator")
    ]
    assert findings == [(recorded.script.where("runs"), True)] * is_slow
