"""Graphs that are built for nothing, kept, or grown from step to step."""

import pytest

from tests.findings.device.helpers import found, only
from tests.findings.gradients.helpers import START, assert_same_weights, assert_silent, with_edits
from tests.reports import report_from_run
from truestep.trace.saved.folder import read_run

BESIDE = """
other, net, kept = mlp(*[8] * 30), mlp(8, 8), []
optimizer = sgd(net)
for step, x in enumerate(batches(4, 8, count=40)):
    target = x
    {}  # cause
    optimizer.zero_grad()
    F.mse_loss(net(x), target).backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    "line",
    ["target = other(x).detach()", "kept.append(other(x).sum().item())", "kept.append(other(x).sum())"],
    ids=["detached", "read", "kept"],
)
def test_a_graph_beside_training_is_not_built(saved, line):
    recorded = saved(BESIDE.format(line), START)
    finding = only(recorded.report, "needless-graph")
    assert finding.where == recorded.script.where("cause") and 0.1 < finding.saves < 0.5
    assert finding.fix.code == f"with torch.no_grad():\n    {line}"
    assert_same_weights(recorded, finding)


def test_a_result_that_a_later_step_may_put_in_the_loss_gets_no_edit(saved):
    body = BESIDE.format("guess = other(x)\n    if step > 30: target = guess")
    finding = only(saved(body, START).report, "needless-graph")
    assert not finding.fix.edits and "unless" in finding.fix.advice


def test_graphs_that_are_kept_for_a_rare_backward_pass_are_left_alone(saved):
    body = BESIDE.format("kept.append(other(x).sum())") + "    if step == 38: sum(kept).backward()"
    assert_silent(saved(body, START))


SECOND = """
net = nn.Sequential(*[m for _ in range(3) for m in (nn.Linear(8, 8), nn.SiLU())])
weights, kept = list(net.parameters()), []
for step, x in enumerate(batches(4, 8, count=40)):
    net.zero_grad()
    loss = net(x.requires_grad_()).square().mean()
    {}  # cause
"""


@pytest.mark.parametrize(
    "line",
    [
        "loss.backward(inputs=weights, create_graph=True)",
        "torch.autograd.grad(loss, x, None, True, True)[0].sign()",
        "kept.append(torch.autograd.grad(loss, weights, create_graph=step >= 0)[0].norm().item())",
    ],
    ids=["backward", "of the input", "logged"],
)
def test_a_graph_of_gradients_that_is_never_differentiated_is_found(saved, line):
    recorded = saved(SECOND.format(line), START)
    finding = only(recorded.report, "needless-graph")
    assert finding.where == recorded.script.where("cause") and 0.1 < finding.saves < 0.45
    assert "create_graph" in finding.fix.advice and not finding.fix.edits


@pytest.mark.parametrize(
    "line",
    [
        "torch.autograd.grad(loss, x, create_graph=True)[0].norm().backward()",
        "torch.autograd.grad(torch.autograd.grad(loss, x, create_graph=True), x, x)",
        "kept += torch.autograd.grad(loss, x, create_graph=True)",
    ],
    ids=["penalty", "product with the Hessian", "kept"],
)
def test_a_graph_of_gradients_that_is_used_or_kept_is_left_alone(saved, line):
    report = saved(SECOND.format(line), START).report
    assert report.loops and not found(report, "needless-graph")


KEEPS = """
net, total = mlp(16, 1024, 1), 0
for x in batches(1024, 16, count=40):
    {}  # cause
"""


@pytest.mark.parametrize("keeps", [True, False])
def test_an_evaluation_that_keeps_its_graphs_is_told_so(saved, keeps):
    recorded = saved(KEEPS.format("total += net(x).sum()" + ".item()" * (not keeps)), START)
    finding = only(recorded.report, "grad-in-evaluation")
    assert finding.where == recorded.script.where("cause") and not found(recorded.report, "slowing-down")
    assert ("MB more of activations with every step" in finding.why) == keeps
    assert (finding.saves > 0.3) == keeps
    assert not getattr(with_edits(recorded, finding)["total"], "requires_grad", False)


def test_steps_that_slow_down_on_one_size_of_input_pay_for_kept_graphs(saved):
    body = """
    net, kept = mlp(*[128] * 4).eval(), []
    for step, x in enumerate(batches(256, 128, count=24)):
        kept.append(net(x).sum())
        if step % 2:
            torch.stack(kept)
    """
    run = read_run(saved(body, START).folder)
    for row in run.recording.loops[0].rows[12:]:
        row.step, row.host = 10 * row.step, 10 * row.host
    assert only(report_from_run(run), "grad-in-evaluation").saves > 0.7


def test_a_loop_that_trains_and_evaluates_by_turns_keeps_its_gradients_to_train(saved):
    body = """
    net, losses = mlp(8, 8, 8), []
    optimizer = sgd(net)
    def run(training):
        net.train(training)
        for x in batches(4, 8, count=12):
            loss = net(x).sum()  # cause
            if training:
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            losses.append(loss)
    run(True)
    run(False)
    """
    recorded = saved(body, START)
    finding = only(recorded.report, "grad-in-evaluation")
    assert finding.where == recorded.script.where("cause")
    assert finding.fix.edits and "(torch.is_grad_enabled() and bool(training))" in finding.fix.code


GROWS = """
{}
for x in batches(64, 64, count=20):
    {}  # carries
    net.zero_grad()
    {}  # walks
    for p in net.parameters():
        p.data.add_(p.grad, alpha=-0.001)
"""
RETAINS = "state.mean().backward(retain_graph=True)"


@pytest.mark.parametrize(
    ("start", "carries", "walks", "line", "code"),
    [
        (
            "net, state = nn.RNNCell(64, 128), None",
            "state = net(x, state)",
            RETAINS,
            "walks",
            "state.detach()",
        ),
        ("net, state = mlp(64, 256), 0", "state = state + net(x).sum()", RETAINS, "walks", "state.detach()"),
        (
            "net, pair = nn.LSTMCell(64, 64), None",
            "pair = net(x, pair)",
            "pair[0].mean().backward(retain_graph=True)",
            "walks",
            "for each in pair",
        ),
        (
            "net, state = nn.ParameterList([torch.randn(64, 64, 64)]), 0",
            "state = net[0] - state",
            "state.sum().backward()",
            "carries",
            "state.detach()",
        ),
    ],
    ids=["a hidden state", "a total", "two states", "a graph that saves nothing"],
)
def test_a_graph_that_grows_is_cut(saved, start, carries, walks, line, code):
    recorded = saved(GROWS.format(start, carries, walks), START)
    (finding,) = found(recorded.report, "growing-graph") + found(recorded.report, "slowing-down")
    assert finding.where == recorded.script.where(line) and code in finding.fix.code
    assert finding.changes_results and 0.5 < finding.saves < 0.95
    assert bool(finding.fix.edits) == ("pair" not in code)
    if finding.fix.edits:
        assert with_edits(recorded, finding)["state"].grad_fn is None


@pytest.mark.parametrize(
    ("start", "carries", "walks"),
    [
        ("net, state = nn.RNNCell(64, 64), torch.zeros(64, 64)", "state = net(x, state.detach())", RETAINS),
        ("net = mlp(64, 64)\nmade = net(torch.randn(64, 64))", "state = made * x", RETAINS),
        ("net, seen = mlp(64, 4), []", "seen.append(x)", "sum(net(each).sum() for each in seen).backward()"),
    ],
    ids=["detached", "made once", "a longer one each time"],
)
def test_a_graph_that_takes_in_no_earlier_steps_is_not_cut(saved, start, carries, walks):
    report = saved(GROWS.format(start, carries, walks), START).report
    assert report.loops[0].flow and not found(report, "growing-graph")
    assert not any("with its graph" in each.why for each in report.findings)
