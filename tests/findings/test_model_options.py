"""Options for how a model computes: offered from what was recorded, with edits that keep the results."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from msgspec import structs

from tests.findings.harm import edited
from tests.findings.test_settings import GATED, PREAMBLE, assert_same_model, script
from truestep.findings.options import cpu, options
from truestep.findings.options.models import model_options
from truestep.source import Source
from truestep.trace.saved.peaks import MeasuredPeak

TRAINING = """
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(30):
        learn(model(x).square().mean())
"""
LARGE = "model, x = nn.Sequential(nn.Linear(256, 256), nn.Dropout(0.3)), torch.randn(256, 256)"
POLICY = """
    class Policy(nn.Module):
        def __init__(self):
            super().__init__()
            self.mean = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
        def act(self, x):
            chances = torch.distributions.Normal(self.mean(x), 1.0)
            return chances.log_prob(chances.sample()) + chances.entropy()
    model, x = Policy(), torch.randn(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
"""
ACTING = "for _ in range(300):\n    learn(model.act(x).mean())"


def offered(loop):
    return {each.id: each for each in model_options(loop)}


def with_record(loop, **changes):
    return replace(loop, record=structs.replace(loop.record, **changes))


def faulting(loop, pages):
    """As if each window had touched so many fresh pages, at two microseconds each."""
    windows = [structs.replace(w, page_faults=pages, system_time=2000 * pages) for w in loop.record.windows]
    return with_record(loop, windows=windows)


def with_edits_of(loop, finding):
    """The same recording, beside the source that the edits would leave."""
    ((name, file),) = loop.source.files.items()
    return replace(loop, source=Source({name: edited(file.text, finding).split("\n")}))


@pytest.fixture
def large(saved):
    return faulting(saved(script(LARGE, TRAINING), PREAMBLE).report.loops[0], 5000)


def test_options_for_the_cpu_follow_the_recording_and_are_offered_once(large):
    found = offered(large)
    for name in ("onednn-products", "dropout-masks", "page-faults"):
        assert found[name].kind == "setting" and not found[name].changes_results
        assert 0.04 < found[name].touches <= 1 and name not in offered(with_edits_of(large, found[name]))
    assert "page-faults" not in offered(faulting(large, 10))
    at_peak = with_record(large, peak=MeasuredPeak(flops_per_s={"float32": 1e9}))
    assert "onednn-products" not in offered(at_peak)
    assert not {"onednn-products", "page-faults"} & offered(with_record(large, on_device=True)).keys()


def test_small_products_count_where_shapes_vary(saved):
    loop = saved(script("device = 'cpu'", DEEP, TRAINING), PREAMBLE).report.loops[0]
    loop = with_record(loop, peak=None)
    varying = with_record(loop, intake=structs.replace(loop.record.intake, varies=True))
    assert "onednn-products" not in offered(loop) and "onednn-products" in offered(varying)


def test_an_option_that_fails_costs_only_itself(large, monkeypatch):
    before = {each.id for each in options(large)}
    monkeypatch.setattr(cpu, "_large_product", None)
    assert {each.id for each in options(large)} == before - {"onednn-products"} != before


KERNELS = """
from itertools import product
from torch.utils.checkpoint import checkpoint

def forms(rows, columns):
    plain = torch.randn(rows, 2 * columns)[:, ::2]
    return plain, plain.contiguous(), plain.t().contiguous().t(), plain[:1].expand(rows, -1)

for m, k, n in (256, 2048, 16), (4, 512, 1024), (32, 256, 256), (2, 3, 4), (0, 3, 4):
    for a, b in product(forms(m, k)[: 4 if m else 3], forms(k, n)):
        exact, bias = a.double() @ b.double(), torch.randn(2 * n)[::2]
        results = [(a @ b, exact), (torch.addmm(bias, a, b), exact + bias)]
        results += [(torch.addmm(bias[None], a, b), exact + bias)]
        results += [(torch.addmm(bias, a, b, beta=2, alpha=3), 3 * exact + 2 * bias)]
        results += [(torch.bmm(torch.stack([a, -a]), b.expand(2, -1, -1)), torch.stack([exact, -exact]))]
        results += [(torch.bmm(a.expand(0, -1, -1), b.expand(0, -1, -1)), exact.expand(0, -1, -1))]
        for result, expected in results:
            assert result.is_contiguous()
            torch.testing.assert_close(result, expected.float(), atol=2e-3, rtol=1e-4)

def slopes(dtype):
    weight = model[0].weight.detach().to(dtype).requires_grad_()
    (first,) = torch.autograd.grad(F.linear(x.to(dtype), weight).tanh().mean(), weight, create_graph=True)
    return first.float(), torch.autograd.grad(first.sum(), weight)[0].float()

with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
    torch.testing.assert_close(slopes(torch.float32), slopes(torch.float64))
    for dtype in torch.float32, torch.bfloat16, torch.bool:
        assert abs(torch.empty(200_000, dtype=dtype).bernoulli_(0.3).float().mean() - 0.3) < 0.01
ran = {each.name for each in profile.events()}
assert "aten::random_" in ran and ("mkldnn::_linear_pointwise" in ran) == torch.backends.mkl.is_available()
assert torch.equal(*(torch.empty(99).bernoulli_(generator=torch.Generator().manual_seed(1)) for _ in "ab"))
assert not torch.equal(*(torch.empty(99).bernoulli_() for _ in "ab"))
for mask, p in product([torch.empty(0), torch.empty(()), torch.empty(3, 5, 7).mT], [0, 1]):
    assert (mask.bernoulli_(p) == p).all()
rows = torch.vmap(F.dropout, randomness="different")(torch.ones(2, 99))
assert not torch.equal(*rows)
leaf = torch.ones(99, requires_grad=True)
dropped = checkpoint(F.dropout, leaf, use_reentrant=False)
assert torch.equal(*torch.autograd.grad(dropped.sum(), leaf), dropped)

def broken(batch):  # a break inside a loop leaves this to run eagerly, and what it calls to be traced
    for _ in range(2):
        batch = F.dropout(F.linear(batch @ batch, x, x[0]) @ x).tanh()
        if batch.sum().item() > 1e9:
            break
    return batch

traced = []
torch.compile(broken, backend=lambda graph, _: traced.append(graph) or graph)(x.expand(2, -1, -1))
assert not traced, traced[0].code

use_onednn_products(), use_quick_masks()  # as when the script is also imported
for wrong in lambda: x @ x[1:], lambda: x @ x.double(), lambda: torch.mm(x[0], x), lambda: x.bernoulli_(1.5):
    try:
        wrong()
    except RuntimeError as error:
        assert any(word in str(error) for word in ("shapes", "same dtype", "matrix", "[0, 1]")), error
    else:
        raise AssertionError
"""


@pytest.mark.slow
def test_the_kernels_give_what_torchs_own_do(large, tmp_path):
    """In a process of its own, since they hold for the whole of it."""
    found, (file,) = offered(large), large.source.files.values()
    text = file.text
    for name in ("onednn-products", "dropout-masks", "page-faults"):
        # Each adds lines near the top, so all can be made at the same place.
        before, after = file.text.split("\n"), edited(file.text, found[name]).split("\n")
        text = "\n".join(after[: len(after) - len(before) + 4]) + "\n" + text
    (tmp_path / "edited.py").write_text(text + KERNELS, encoding="utf-8")
    done = subprocess.run([sys.executable, "edited.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "Overriding" not in done.stderr, done.stderr


def test_a_small_policy_gets_options_for_its_python(saved, monkeypatch):
    recorded = saved(script(POLICY, ACTING), PREAMBLE)
    found = offered(loop := recorded.report.loops[0])
    assert not {"onednn-products", "dropout-masks"} & found.keys()
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    assert_same_model(recorded, found["distribution-checks"], tolerance=0)
    assert not torch.distributions.Distribution._validate_args
    (edit,) = found["compile"].fix.edits
    assert edit.new == '    @torch.compile(options={"fallback_random": True})\n    def act(self, x):'
    for threads in (1, 2):
        settings = structs.replace(loop.record.settings, threads=threads)
        assert ("one-thread" in offered(with_record(loop, settings=settings))) == (threads > 1)


def test_checks_stay_on_where_the_program_catches_their_error(saved):
    loop = """
        for _ in range(300):
            try:
                learn(model.act(x).mean())
            except ValueError:
                pass
    """
    assert "distribution-checks" not in offered(saved(script(POLICY, loop), PREAMBLE).report.loops[0])


@pytest.mark.parametrize(
    ("making", "step", "codes"),
    [
        (
            "model = Gated()\ndef cost(y):\n    return (y.exp() - y).square().mean()",
            "learn(cost(model(x)))",
            ["model.compile()", "@torch.compile"],
        ),
        ("model = Gated()", "learn(model.forward(x).mean())", ["@torch.compile"]),
        (
            "model = Gated()\ndef step():\n    learn(model(x).mean())",
            "step()",
            ["model.compile()"],
        ),
        (
            "model = Gated()\ndef cost(y):\n    return (y.exp() - y).mean() * y[0, 0].item()",
            "learn(cost(model(x)))",
            ["model.compile()"],
        ),
    ],
    ids=["a loss", "forward by name", "a step that updates", "a value that is read"],
)
def test_what_the_step_calls_is_compiled_if_it_only_computes(saved, making, step, codes):
    loop = TRAINING.replace("learn(model(x).square().mean())", step)
    finding = offered(saved(script(GATED, making, loop), PREAMBLE).report.loops[0])["compile"]
    assert [edit.code for edit in finding.fix.edits] == codes


def test_a_long_loop_is_not_compiled(saved):
    net = GATED.replace(
        "return (x", "for _ in range(60):\n                x = x.tanh()\n            return (x"
    )
    assert "compile" not in offered(saved(script(net, "model = Gated()", TRAINING), PREAMBLE).report.loops[0])


DEEP = (
    "model, x = nn.Sequential(*(nn.Linear(8, 8) for _ in range(12))).to(device), torch.ones(2, 8).to(device)"
)


def test_an_optimizer_with_no_fused_form_takes_its_parameters_together(saved):
    recorded = saved(script("device = 'cpu'", DEEP, TRAINING.replace("SGD", "RMSprop")), PREAMBLE)
    finding = offered(recorded.report.loops[0])["foreach-optimizer"]
    assert assert_same_model(recorded, finding, tolerance=0)["optimizer"].defaults["foreach"]


@pytest.mark.cuda
@pytest.mark.parametrize("after", ["", "kept = []\nkept.append(model(x))"], ids=["alone", "results are kept"])
def test_cuda_graphs_are_offered_unless_they_may_overwrite_a_result(saved, after):
    found = offered(saved(script("device = 'cuda'", DEEP, TRAINING, after), PREAMBLE).report.loops[0])
    graphs = [each.fix.code for name, each in found.items() if name == "cuda-graphs"]
    assert graphs == ['model.compile(mode="reduce-overhead")'] * (not after) and "compile" in found


POOLED = """
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.MaxPool2d(2), *{})
    x = torch.randn(16, 3, 34, 34)
"""


@pytest.mark.parametrize("last", ["[nn.Flatten()]", "[nn.Conv2d(32, 8, 3), nn.Flatten()]"])
def test_pooling_keeps_the_layout_where_its_result_is_flattened(saved, last):
    recorded = saved(script(POOLED.format(last), TRAINING), PREAMBLE)
    finding = offered(recorded.report.loops[0])["channels-last"]
    assert ("max_pool2d" in finding.fix.code) == ("Conv2d" not in last)
    if kernels := assert_same_model(recorded, finding).get("pooling_layout"):
        kernels._destroy()


def test_autocast_goes_inside_a_model_whose_loss_refuses_it(saved):
    body = """
        class Judge(nn.Sequential):
            def forward(self, x):
                return self[0](x).sigmoid()  # a chance
        model, x = Judge(nn.Linear(256, 256)), torch.randn(512, 256)
    """
    loop = TRAINING.replace("model(x).square().mean()", "F.binary_cross_entropy(model(x)[0], x[0].sigmoid())")
    recorded = saved(script(body, loop), PREAMBLE)
    finding = offered(recorded.report.loops[0])["mixed-precision"]
    assert finding.changes_results and [edit.new.strip() for edit in finding.fix.edits] == [
        '@torch.autocast("cpu", dtype=torch.bfloat16)\n    def forward(self, x):',
        "return self[0](x).sigmoid().float()  # a chance",
    ]
    assert_same_model(recorded, finding, tolerance=0.01)


def test_a_model_that_may_be_exported_is_not_compiled(saved):
    body = script(GATED, "model = Gated()", TRAINING, "def export():\n    torch.jit.trace(model, x)")
    loop = saved(body, PREAMBLE).report.loops[0]
    unexported = {name: lines[:-2] for name, lines in loop.source.lines.items()}
    assert "compile" not in offered(loop) and "compile" in offered(replace(loop, source=Source(unexported)))
