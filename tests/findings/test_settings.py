"""Settings: offered where they apply and are off, with edits that run and keep their promise."""

import textwrap

import pytest
import torch

from tests.findings.device.helpers import code_of, found, only
from tests.findings.harm import edited, is_sketch, variables_of
from tests.reports import report_from_path
from truestep.report.as_json import to_dict
from truestep.report.html import render_html
from truestep.report.terminal import render_text

PREAMBLE = """\
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
torch.manual_seed(0)
def learn(loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


def script(*parts):
    return "\n".join(textwrap.dedent(part).strip("\n") for part in parts) + "\n"


def with_edits(recorded, finding):
    return variables_of(edited(recorded.script.path.read_text(encoding="utf-8"), finding))


def assert_same_model(recorded, finding, tolerance=1e-4):
    after = with_edits(recorded, finding)
    weights = (each["model"].state_dict() for each in (after, recorded.variables))
    torch.testing.assert_close(*weights, atol=tolerance, rtol=tolerance)
    return after


NET = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Conv2d(1, 16, 3), nn.Conv2d(16, 16, 3)
        def forward(self, x):
            x = self.second(self.first(x))
            return x.flatten(1)  # flat
"""
ON_PICTURES = """
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(16, 1, 24, 24)
    for _ in range(40):
        learn(model(x).square().mean())
"""
LAST = ".to(memory_format=torch.channels_last)"


@pytest.mark.parametrize(
    ("making", "code"),
    [
        ("model = Net().float()  # made", f"model = Net().float(){LAST}"),
        ("def build():\n    return Net()  # made\nmodel = build()", f"return Net(){LAST}"),
        ("model = {'net': Net}['net']()  # made", f"model = {{'net': Net}}['net'](){LAST}"),
        (
            "layers = [nn.Conv2d(1, 16, 3), nn.Conv2d(16, 16, 3)]\n"
            "model, seen = nn.Sequential(*layers), []  # made",
            f"model, seen = nn.Sequential(*layers){LAST}, []",
        ),
    ],
    ids=["a class", "in a function", "a factory", "from a list"],
)
def test_channels_last_converts_the_model_where_it_is_made(saved, making, code):
    recorded = saved(script(NET, making, ON_PICTURES), PREAMBLE)
    finding = only(recorded.report, "channels-last")
    assert (finding.where, code_of(finding)) == (recorded.script.where("made"), code)
    assert (finding.kind, finding.saves, finding.changes_results) == ("setting", None, False)
    assert 0.3 < finding.touches <= 1
    *_, weight, _ = assert_same_model(recorded, finding)["model"].parameters()
    assert not weight.is_contiguous()


@pytest.mark.parametrize(
    ("net", "making", "told"),
    [
        (NET.replace("flatten(1)", "view(len(x), -1).mul_(2)"), "", "must become `reshape`"),
        (NET, "model.volume = nn.Conv3d(1, 1, 1)", "`Conv3d` refuses"),
        (NET, "nn.init.orthogonal_(model.second.weight)", "`orthogonal_` refuses"),
    ],
    ids=["a view that is changed", "Conv3d", "a function that views weights"],
)
def test_channels_last_is_a_sketch_where_the_program_would_fail(saved, net, making, told):
    finding = only(saved(script(net, "model = Net()", making, ON_PICTURES), PREAMBLE).report, "channels-last")
    assert is_sketch(finding) and told in finding.fix.text


def test_channels_last_reshapes_where_a_view_would_fail_or_has_not_run(saved):
    net = NET.replace("x.flatten(1)", "x.view(len(x), -1)") + (
        "        def features(self, x):\n"
        "            return self.first(x).view(-1, 16 * 22 * 22).view(torch.int32)\n"
    )
    recorded = saved(script(net, "model = Net()", ON_PICTURES, "labels = x.view(-1)"), PREAMBLE)
    finding = only(recorded.report, "channels-last")
    assert [edit.code for edit in finding.fix.edits][:-1] == [
        "return x.reshape(len(x), -1)",
        "return self.first(x).reshape(-1, 16 * 22 * 22).view(torch.int32)",
    ]
    after = assert_same_model(recorded, finding)
    assert after["model"].features(after["x"]).shape == (16, 16 * 22 * 22)


def test_channels_last_waits_until_the_weights_are_drawn(saved):
    making = """
        def draw(layer):
            if isinstance(layer, nn.Conv2d):
                layer.weight.data.normal_(0, 0.02)
        if True:
            model = Net()
        model.apply(draw)
    """
    recorded = saved(script(NET, making, ON_PICTURES), PREAMBLE)
    finding = only(recorded.report, "channels-last")
    assert [edit.new for edit in finding.fix.edits] == [f"model.apply(draw)\nmodel{LAST}"]
    assert_same_model(recorded, finding)


@pytest.mark.parametrize(
    "making",
    [f"model = Net(){LAST}", "model = nn.Sequential(nn.Flatten(1, 2), nn.Conv1d(24, 256, 3))"],
    ids=["on already", "one dimension"],
)
def test_channels_last_is_not_offered_where_it_changes_nothing(saved, making):
    report = saved(script(NET, making, ON_PICTURES), PREAMBLE).report
    assert report.loops[0].flow and not found(report, "channels-last")


WIDE = "model, x = nn.Linear(512, 512), torch.randn(2, 512)"
UPDATES = "for _ in range(100):\n    learn(model(x).square().mean())"


@pytest.mark.parametrize(
    ("making", "code"),
    [
        ("optimizer = torch.optim.Adam(model.parameters())  # made", "(model.parameters(), fused=True)"),
        (
            "from torch.optim import AdamW as Rule\n"
            "optimizer = Rule(  # made\n    model.parameters(),\n    foreach=True,\n    lr=1e-4,\n)",
            "    model.parameters(),\n    lr=1e-4,\n    fused=True,\n)",
        ),
        (
            "import torch.optim as o\ndef rule(**options):\n"
            "    return o.SGD(model.parameters(), **options)  # made\n"
            "optimizer = rule(lr=0.01, momentum=0.9, weight_decay=0.1)",
            "**options, fused=True)",
        ),
    ],
    ids=["plain", "renamed, over lines", "in a function"],
)
def test_an_optimizer_is_fused_where_it_is_made(saved, making, code):
    recorded = saved(script(WIDE, making, UPDATES), PREAMBLE)
    finding = only(recorded.report, "fused-optimizer")
    assert finding.where == recorded.script.where("made") and code_of(finding).endswith(code)
    assert finding.touches == pytest.approx(optimizer_share(recorded), abs=0.05)
    assert assert_same_model(recorded, finding)["optimizer"].defaults["fused"]


def test_two_models_and_two_optimizers_on_a_line_are_each_changed(saved):
    body = """
        model, critic = nn.Conv2d(16, 64, 3), nn.Conv2d(64, 64, 3, stride=2)
        optimizer, other = torch.optim.Adam(model.parameters()), torch.optim.Adam(critic.parameters())
        for x in torch.randn(40, 4, 16, 18, 18):
            loss = critic(model(x)).square().mean()
            other.zero_grad()
            learn(loss)
            other.step()
    """
    recorded = saved(body, PREAMBLE)
    for name, change in (("channels-last", LAST), ("fused-optimizer", "fused=True")):
        (edit,) = only(recorded.report, name).fix.edits
        assert edit.new.count(change) == 2
    assert only(recorded.report, "mixed-precision").fix.edits


def optimizer_share(recorded):
    loop, number = recorded.report.loops[0], recorded.script.line("optimizer.step()")
    return sum(line.true_ms for line in loop.lines if line.line == number) / loop.step_ms


@pytest.mark.parametrize(
    "making",
    [
        "optimizer = Adam(model.parameters())\noptimizer.load_state_dict(optimizer.state_dict())",
        "optimizer = Adam(model.parameters(), **{'foreach': True})",
        "more = dict(fused=True) if x.is_cuda else {}\noptimizer = Adam(model.parameters(), **more)",
        "optimizer = getattr(torch.optim, 'Adam')(model.parameters())",
    ],
    ids=["a loaded state", "a hidden option", "an option for another machine", "chosen by name"],
)
def test_an_optimizer_is_fused_in_its_groups_where_an_argument_may_not_work(saved, making):
    recorded = saved(script("from torch.optim import Adam", WIDE, making, UPDATES), PREAMBLE)
    finding = only(recorded.report, "fused-optimizer")
    assert code_of(finding) == 'for group in optimizer.param_groups:\n    group["fused"] = True'
    assert assert_same_model(recorded, finding)["optimizer"].param_groups[0]["fused"]


@pytest.mark.parametrize(
    ("making", "told"),
    [
        ("optimizer = Adam([*model.parameters(), nn.Parameter(torch.ones(2) * 1j)])", "complex"),
        ("optimizer = [getattr(torch.optim, 'Adam')(model.parameters())][0]", "Adam(..., fused=True)"),
        ("optimizer = torch.optim.Adagrad(model.parameters())\ntorch.cuda.is_available()", "On a GPU"),
    ],
    ids=["complex", "out of sight", "another machine"],
)
def test_fusing_is_a_sketch_where_it_may_not_work(saved, making, told):
    body = script("from torch.optim import Adam", WIDE, making, UPDATES)
    finding = only(saved(body, PREAMBLE).report, "fused-optimizer")
    assert is_sketch(finding) and told in finding.fix.text


@pytest.mark.parametrize(
    "made",
    ["Adam(model.parameters(), fused=True)", "RMSprop(model.parameters())", "SGD(model.parameters(), 0.1)"],
    ids=["on already", "no fused form", "one pass already"],
)
def test_an_optimizer_with_nothing_to_fuse_is_left_alone(saved, made):
    report = saved(script(WIDE, f"optimizer = torch.optim.{made}", UPDATES), PREAMBLE).report
    assert report.loops[0].flow and not found(report, "fused-optimizer")


PRODUCTS = """
    model, x, y = (
        nn.Linear(256, 256).to(device), torch.randn(rows, 256, device=device), torch.zeros(1, device=device)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
"""
STEP = """
    for _ in range(40):
        optimizer.zero_grad()
        output = model(x)  # forward
        loss = F.mse_loss(output[0, :1],
                          y)
        loss.backward()
        optimizer.step()
"""


def products(saved, *parts, device="cpu"):
    start = f"device, rows = {device!r}, {512 if device == 'cpu' else 262144}"
    return saved(script(start, PRODUCTS, *parts), PREAMBLE)


@pytest.mark.parametrize(
    "loop",
    [
        STEP,
        "def step():\n    loss = model(x)[0].sum()  # forward\n    learn(loss)\n"
        "for _ in range(40):\n    step()",
        "model.requires_grad_(False)\nfor _ in range(40):\n    best = model(x)[0].max().item()  # forward",
    ],
    ids=["in the loop", "in a function", "no training"],
)
def test_autocast_goes_around_the_forward_pass_alone(saved, loop):
    recorded = products(saved, loop)
    finding = only(recorded.report, "mixed-precision")
    assert (finding.where, finding.changes_results) == (recorded.script.where("forward"), True)
    heading, *inside = code_of(finding).splitlines()
    assert heading == 'with torch.autocast("cpu", dtype=torch.bfloat16):'
    assert not is_sketch(finding) and all(
        line.startswith("    ") and "backward" not in line for line in inside
    )
    assert_same_model(recorded, finding, tolerance=0.01)


@pytest.mark.parametrize(
    "step",
    [
        "learn(model(x)[0].sum())",
        "loss = F.binary_cross_entropy(model(x)[0, :1].sigmoid(), y)\n    learn(loss)",
        "output = model(x)\n    learn(output[0].sum())\n    output.detach().numpy()",
    ],
    ids=["one line", "a loss that refuses", "NumPy"],
)
def test_autocast_is_a_sketch_where_it_would_fail(saved, step):
    assert is_sketch(only(products(saved, f"for _ in range(40):\n    {step}").report, "mixed-precision"))


def test_mixed_precision_needs_float32_and_a_chip_that_gains(saved):
    recorded = products(saved, STEP)
    run = recorded.folder / "run.json"
    run.write_text(run.read_text().replace('"cpu_bfloat16":true', '"cpu_bfloat16":false'))
    assert found(recorded.report, "mixed-precision")
    assert not found(report_from_path(recorded.folder), "mixed-precision")


def test_mixed_precision_is_not_offered_under_autocast(saved):
    loop = (
        "for _ in range(40):\n    with torch.autocast('cpu'):\n        loss = model(x).sum()\n    learn(loss)"
    )
    assert not found(products(saved, loop).report, "mixed-precision")


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("start", "end", "offered"),
    [
        ("", "", "edits"),
        ("torch.set_float32_matmul_precision('highest')", "", "sketch"),
        (
            "torch.backends.cuda.matmul.allow_tf32 = True",
            "torch.backends.cuda.matmul.allow_tf32 = False",
            None,
        ),
    ],
    ids=["unset", "set elsewhere", "on"],
)
def test_tf32_is_offered_on_a_card_that_has_it_off(saved, start, end, offered):
    report = products(saved, start, STEP, end, device="cuda").report
    assert report.loops[0].on_device
    findings = found(report, "tf32")
    assert ["sketch" if is_sketch(each) else "edits" for each in findings] == [offered] * bool(offered)
    assert all(each.changes_results and code_of(each).endswith("allow_tf32 = True") for each in findings)


GATED = """
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(256))
        def forward(self, x):
            return (x * self.scale).tanh() * x.sigmoid()
    x = torch.randn(512, 256)
"""
EAGER = """
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(40):
        learn(model(x).mean())
"""


@pytest.mark.parametrize(
    ("making", "code"),
    [
        ("model = Gated()  # made", "model.compile()"),
        ("model = nn.Sequential(\n    Gated(), Gated()\n).train()", "model.compile()"),
        (
            "class Job:\n    def __init__(self):\n        self.net = Gated()\nmodel = Job().net",
            "self.net.compile()",
        ),
    ],
    ids=["a class", "over lines", "an attribute"],
)
def test_a_model_is_compiled_in_place(saved, monkeypatch, making, code):
    recorded, compiled = saved(script(GATED, making, EAGER), PREAMBLE), []
    finding = only(recorded.report, "compile")
    assert code_of(finding) == code and finding.touches > 0.3
    monkeypatch.setattr(torch, "compile", lambda call: compiled.append(call.__self__) or call)
    assert compiled == [assert_same_model(recorded, finding)["model"]]


@pytest.mark.parametrize(
    "loop",
    [
        EAGER.replace("model(x)", "model(x[:2])"),
        EAGER.replace("model(x)", "torch.autograd.grad(model(x).sum(), model.scale, create_graph=True)[0]"),
    ],
    ids=["tiny operators", "a gradient's gradient"],
)
def test_compiling_is_not_offered_where_it_would_lose_or_fail(saved, loop):
    report = saved(script(GATED, "model = Gated()", loop), PREAMBLE).report
    assert report.loops[0].flow and not found(report, "compile")


SMALL = "model, seen = nn.Sequential(nn.Linear(8, 8), nn.ReLU()).requires_grad_(False), []"


@pytest.mark.parametrize(
    ("making", "step", "exact"),
    [
        ("loader = DataLoader(torch.randn(1300, 8), batch_size=32)", "model(x)", True),
        ("size = 32\nloader = DataLoader(torch.randn(1300, 8), size)", "model(x) / size", False),
        ("loader = DataLoader(torch.randn(1280, 8), 32)", "model(x)", False),
    ],
    ids=["any size has run", "the size is used", "one size has run"],
)
def test_an_evaluation_is_offered_larger_batches(saved, making, step, exact):
    recorded = saved(script(SMALL, making, f"for x in loader:\n    seen.append({step})"), PREAMBLE)
    finding = only(recorded.report, "evaluation-batch")
    assert code_of(finding).endswith("128)") and is_sketch(finding) != exact and not finding.changes_results
    if exact:
        seen = (torch.cat(each["seen"]) for each in (with_edits(recorded, finding), recorded.variables))
        torch.testing.assert_close(*seen)


@pytest.mark.parametrize(
    ("step", "changes"),
    [
        ("model(x)[:, 0].topk(3)", True),
        ("model(x).argsort(0)", True),
        ("model(x).sum(1).argmax(-1)", True),
        ("model(x).topk(3), model(x).argmax(1)", False),
    ],
    ids=["the best of a batch", "its order", "its winner", "the best classes"],
)
def test_ranking_the_samples_of_a_batch_depends_on_its_size(saved, step, changes):
    loop = f"for x in DataLoader(torch.randn(1300, 8), batch_size=32):\n    seen.append(({step}))"
    assert only(saved(script(SMALL, loop), PREAMBLE).report, "evaluation-batch").changes_results == changes


@pytest.mark.parametrize(("size", "ids"), [(2, ["small-batch"]), (512, [])])
def test_neither_a_fault_nor_a_large_batch_gets_that_setting(saved, size, ids):
    loop = f"for x in DataLoader(torch.randn({60 * size}, 8), {size}):\n    model(x)"
    report = saved(script(SMALL, loop), PREAMBLE).report
    assert [each.id for each in (*found(report, "small-batch"), *found(report, "evaluation-batch"))] == ids


@pytest.mark.parametrize(("size", "copied", "is_fault"), [(1, 2, True), (4, 2, False), (1, 6, False)])
def test_a_small_batch_yields_to_another_fault_unless_it_is_the_main_one(saved, size, copied, is_fault):
    body = f"""
        import copy
        model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(6)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for x in torch.randn(200, {size}, 8):
            learn(model(x).sum())
            best = copy.deepcopy(model[:{copied}])  # copy
    """
    recorded = saved(body, PREAMBLE)
    assert recorded.script.where("copy") in [each.where for each in recorded.report.findings if each.saves]
    assert bool(found(recorded.report, "small-batch")) == is_fault


@pytest.mark.cuda
@pytest.mark.parametrize("pinned", [False, True])
def test_uploads_that_cost_too_little_for_a_fault_are_offered_pinning(saved, pinned):
    body = f"""
        model = nn.Linear(4096, 4096).cuda().requires_grad_(False)
        wide = torch.randn(16384, 4096, device="cuda")
        loader = DataLoader(torch.zeros(1, 4096).expand(24 * 256, -1), 256, pin_memory={pinned})
        for x in loader:
            x = x.to("cuda", non_blocking={pinned})  # upload
            model(wide), model(x)
    """
    recorded = saved(body, PREAMBLE)
    findings = found(recorded.report, "pinned-uploads")
    assert [each.where for each in findings] == [recorded.script.where("upload")] * (not pinned)
    for finding in findings:
        loader, upload = (edit.new for edit in finding.fix.edits)
        assert loader.endswith("pin_memory=True)") and "non_blocking=True" in upload


def test_a_setting_is_said_once_in_every_report_and_a_trap_in_training_holds_for_evaluation(saved):
    net = NET.replace("x.flatten(1)", "x.view(len(x), -1) if self.training else x")
    evaluation = "model.eval()\nwith torch.no_grad():\n    for _ in range(400):\n        model(x)"
    report = saved(script(net, "model = Net()", ON_PICTURES, evaluation), PREAMBLE).report
    finding = only(report, "channels-last")
    assert report.loops[finding.loop].kind == "eval" and "x.reshape(len(x), -1)" in code_of(finding)
    (data,) = (each for each in to_dict(report)["findings"] if each["id"] == "channels-last")
    assert (data["saves"], data["touches"]) == (None, round(finding.touches, 4))
    assert render_text(report).count("channels-last") == 1
    assert f"could touch {finding.touches:.0%}" in render_html(report)


@pytest.mark.parametrize(
    ("name", "ids"),
    [
        ("v100-train-queue-full", ["mixed-precision", "compile"]),  # by its kernels' names alone
        ("h100-bert-launch-bound", []),  # in bfloat16, and its fault advises compiling
        ("v100-resnet50-workers4", ["mixed-precision"]),  # its fault advises pinning
    ],
)
def test_a_trace_gets_the_settings_that_it_shows(traces, name, ids):
    settings = [f for f in report_from_path(traces / f"{name}.json.gz").findings if f.kind == "setting"]
    assert [each.id for each in settings] == ids
    assert all(map(is_sketch, settings))
