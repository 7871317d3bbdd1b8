"""A step by module and by operator, from live recordings."""

from itertools import pairwise
from statistics import median

import pytest
import torch

from tests.running import PREAMBLE, record
from truestep.capture.stacks.module_names import ModelNames, ModuleName, ModuleNames
from truestep.report.as_json import to_dict
from truestep.report.terminal import render_text

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]

# Each defines `model`, its layer `guilty` at the path given, and `loss_of()`.
RESNET = """
import torchvision
model = torchvision.models.resnet18(num_classes=10).to(device)
guilty = model.layer2[1].bn1
images, labels = torch.randn(2, 3, 32, 32, device=device), torch.zeros(2, dtype=torch.long, device=device)
def loss_of(): return nn.CrossEntropyLoss()(model(images), labels)
"""
BERT = """
from transformers import BertConfig, BertForSequenceClassification
sizes = dict(hidden_size=64, num_hidden_layers=3, num_attention_heads=2, intermediate_size=128)
model = BertForSequenceClassification(BertConfig(vocab_size=100, **sizes)).to(device)
guilty = model.bert.encoder.layer[1].intermediate.dense
ids = torch.ones(4, 16, dtype=torch.long, device=device)
labels = torch.zeros(4, dtype=torch.long, device=device)
def loss_of(): return model(input_ids=ids, labels=labels).loss
"""
# The planted cost is an operator on the CPU, and a kernel on a GPU.
PLANTED = """
from functools import partial
big = torch.randn(1100, 1100)
work = partial(torch.cuda._sleep, int(40 * 1.7e6)) if device == "cuda" else partial(torch.mm, big, big)
spent = []
def slow(*_):
    began = time.perf_counter(); work(); device == "cpu" or torch.cuda.synchronize()
    spent.append(time.perf_counter() - began)
guilty.register_forward_hook(slow)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
starts = []
for step in range(24):
    starts.append(time.perf_counter())
    loss = loss_of()
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
"""


def paths(loop):
    return {(cost.holder.model, cost.holder.path): cost.holder.type for cost in loop.modules.all}


def assert_parts_hold_their_children(part):
    for _, each in part.walk():
        assert sum(child.true_ms for child in each.children) <= each.true_ms * (1 + 1e-6), each.name


@pytest.mark.slow
@pytest.mark.retry("it holds the report against a stopwatch")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("model", "path"),
    [(RESNET, "layer2.1.bn1"), (BERT, "bert.encoder.layer.1.intermediate.dense")],
    ids=["resnet", "bert"],
)
def test_a_planted_cost_is_named_first_and_the_rows_add_up(tmp_path, device, model, path):
    pytest.importorskip("transformers" if model is BERT else "torchvision")
    recorded = record(tmp_path, f"device = {device!r}\n{model}{PLANTED}")
    loop = to_dict(recorded.report)["loops"][0]
    rows = [*loop["modules"], *loop["outside_modules"]]
    assert sum(row["true_ms"] for row in rows) == pytest.approx(loop["step_ms"], rel=0.002)
    assert sum(row["flops"] or 0 for row in rows) == pytest.approx(loop["flops"], rel=0.002)
    assert {"optimizer", "gradient clipping", "loss"} <= {row["name"] for row in loop["outside_modules"]}

    first, starts, spent = loop["modules"][0], recorded.variables["starts"], recorded.variables["spent"]
    share = median(took / (end - start) for took, (start, end) in zip(spent, pairwise(starts), strict=False))
    assert (first["path"], first["type"]) == (path, type(recorded.variables["guilty"]).__name__)
    assert first["true_ms"] / loop["step_ms"] == pytest.approx(share, abs=0.08)

    text = render_text(recorded.report)
    assert len(text.splitlines()) <= 48 and path in text.partition("by module")[2]
    assert_parts_hold_their_children(recorded.report.loops[0].flame)


@pytest.mark.retry("on a busy machine one pause can take all the time of so small a layer")
@pytest.mark.parametrize("device", DEVICES)
def test_backward_and_operators_go_to_the_module_that_made_them(tmp_path, device):
    body = f"""
        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.mix = nn.Linear(64, 64)
            def forward(self, x):
                return x + self.mix(x)  # inner
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers, self.frozen = nn.ModuleList(Block() for _ in range(4)), nn.Linear(8, 64)
            def forward(self, x):
                x = self.frozen(x)
                for layer in self.layers:
                    x = layer(x)
                return nn.Tanh()(x)
        net, x = Net().to("{device}"), torch.randn(32, 8, device="{device}")
        net.frozen.requires_grad_(False)
        optimizer = torch.optim.SGD(net.layers.parameters(), lr=0.01)
        for _ in range(400):
            net(x).sum().backward()
            optimizer.step()
    """
    recorded = record(tmp_path, body)
    loop, data = recorded.report.loops[0], to_dict(recorded.report)["loops"][0]
    modules = {each["path"]: each for each in data["modules"]}
    blocks = {f"layers.{n}{part}" for n in range(4) for part in ("", ".mix")}
    assert set(modules) == {"", "frozen", "Tanh", *blocks}
    assert modules["frozen"]["backward_ms"] == 0 < modules["layers.2.mix"]["backward_ms"]
    product = 2 * 32 * 64 * 64
    assert [modules[f"layers.{n}.mix"]["flops"] for n in (0, 1)] == [2 * product, 3 * product]
    assert [each["op"] for each in modules["layers.1"]["operators"]] == ["aten::add"]

    (site,) = (each for each in data["sites"] if each["where"] == recorded.script.where("inner"))
    (linear,) = (each for each in site["operators"] if each["op"] == "aten::linear")
    assert (linear["shapes"], linear["calls"]) == ([[32, 64], [64, 64], [64]], 4)
    assert linear["dtypes"] == ["float32"] * 3 and bool(linear["kernels"]) == (device == "cuda")
    assert {each["module"] for each in site["modules"]} == blocks
    assert sum(each["true_ms"] for each in site["operators"]) <= site["true_ms"] * 1.001

    assert {cost.holder.name: cost.count for cost in loop.modules.by_type}["Linear"] == 5
    assert sum(part.true_ms for part in loop.modules.tree) == pytest.approx(loop.step_ms)
    assert loop.flame.true_ms == pytest.approx(loop.step_ms)
    assert_parts_hold_their_children(loop.flame)


def test_models_are_told_apart_and_an_agent_that_is_never_called_is_one(tmp_path):
    body = """
        class Agent(nn.Module):
            def __init__(self):
                super().__init__()
                self.actor, self.critic = nn.Sequential(nn.Linear(8, 1)), nn.Sequential(nn.Linear(8, 1))
            def judge(self, x):
                return self.actor(x) + self.critic(x)
        agent, twin = Agent(), nn.Sequential(nn.Linear(8, 1))
        for _ in range(20):
            (agent.judge(x) + model(x) + twin(x)).sum().backward()
            optimizer.step()
    """
    loop = record(tmp_path, body).report.loops[0]
    linear = {key for key, kind in paths(loop).items() if kind == "Linear"}
    assert linear == {
        *(("Agent", "actor.0"), ("Agent", "critic.0")),
        *(("Sequential", "0"), ("Sequential", "2"), ("Sequential#2", "0")),
    }
    assert len({cost.holder.name for cost in loop.modules.all}) == len(loop.modules.all)


def test_a_model_that_counts_the_steps_holds_its_layers_and_a_transform_is_no_model(tmp_path):
    body = """
        class Data(Dataset):
            prepare = nn.Softsign()
            def __len__(self): return 80
            def __getitem__(self, index): return self.prepare(torch.ones(8))
        with torch.no_grad():
            for batch in DataLoader(Data(), batch_size=4):
                model(batch)
            for _ in range(30):
                model(x)
    """
    loops = record(tmp_path, body).report.loops
    layers = {"": "Sequential", "0": "Linear", "1": "ReLU", "2": "Linear"}
    assert [paths(loop) for loop in loops] == [{("Sequential", at): kind for at, kind in layers.items()}] * 2


def test_watching_leaves_the_fused_path_of_an_encoder_on_and_its_results_alone(tmp_path):
    body = """
        encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
        tokens = torch.randn(2, 5, 16)
        with torch.no_grad():
            results = [encoder(tokens) for _ in range(30)]
    """
    recorded = record(tmp_path, body)
    (cost,) = recorded.report.loops[0].modules.all
    assert [each.op for each in cost.operators] == ["aten::_transformer_encoder_layer_fwd"]
    plain = {}
    exec(PREAMBLE + recorded.script.path.read_text().removeprefix(PREAMBLE), plain)
    assert all(each.equal(plain["results"][0]) for each in recorded.variables["results"])


def test_repeated_blocks_are_folded_but_for_one_that_stands_out(saved):
    body = """
        class Block(nn.Module):
            def __init__(self, seconds):
                super().__init__()
                self.attn, self.seconds = nn.Linear(8, 8), seconds
            def forward(self, x):
                time.sleep(self.seconds)
                return self.attn(x)
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.Sequential(*(Block(0.02 if n == 3 else 0.002) for n in range(6)))
            def forward(self, x):
                return self.layers(x)  # calls
        net = Net()
        for _ in range(12):
            net(x).sum().backward()
            optimizer.step()
    """
    report = saved(body).report
    rows = {part.name: part for _, part in report.loops[0].modules.tree[0].walk()}
    assert (rows["layers.*"].count, rows["layers.*.attn"].count, rows["layers.3"].count) == (5, 5, 1)
    assert rows["layers.3"].true_ms == pytest.approx(20, rel=0.1)
    assert "is in `layers.3` (Block)" in " ".join(render_text(report).split())


def test_no_flops_are_given_where_the_windows_saw_much_smaller_inputs(saved):
    body = """
        wide = nn.Sequential(nn.Linear(256, 1024), nn.Linear(1024, 256))
        for length in range(4, 84):
            wide(torch.randn(8, length, 256)).sum().backward()
            optimizer.step()
    """
    data = to_dict(saved(body).report)
    (loop,) = data["loops"]
    assert [loop["flops"], loop["of_peak"], loop["modules"][0]["flops"]] == [None] * 3
    assert any("inputs change in size" in warning for warning in data["warnings"])


def test_the_booking_of_very_short_steps_is_not_taken_for_larger_inputs(saved):
    body = """
        for step in range(3000):
            learn(x[: 3 + step % 2], y[: 3 + step % 2])
    """
    data = to_dict(saved(body).report)
    assert data["loops"][0]["flops"] and not any("change in size" in warning for warning in data["warnings"])


@pytest.mark.parametrize("turn", [0, 4], ids=["missed", "seen"])
def test_a_model_that_runs_every_tenth_step_is_counted_so_or_said_to_be_missed(saved, turn):
    body = f"""
        rare = nn.Linear(1024, 1024, bias=False)
        many = torch.randn(512, 1024)
        for step, (x, y) in enumerate(DataLoader(table(240), batch_size=4)):
            learn(x, y)
            if step % 10 == {turn}:
                with torch.no_grad():
                    rare(many)
    """
    loop = to_dict(saved(body).report)["loops"][0]
    if turn:
        assert loop["flops"] == pytest.approx(2 * 512 * 1024 * 1024 / 10, rel=0.3)
    else:
        assert loop["at_least"] and loop["outside_modules"][0]["name"] == "lines that no window saw"


def test_the_operator_at_which_a_checkpoints_second_run_stops_does_no_work(tmp_path):
    body = """
        from torch.utils.checkpoint import checkpoint
        pair = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))
        x = torch.randn(32, 64, requires_grad=True)
        for _ in range(20):
            checkpoint(pair, x, use_reentrant=False).sum().backward()
    """
    # Two products forward, four backward, and the first of the two again.
    assert record(tmp_path, body).report.loops[0].arithmetic.flops == pytest.approx(7 * 2 * 32 * 64 * 64)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.retry("on a busy machine the clocks can drift, and a small operator falls to the next module")
def test_a_scripted_module_is_charged_its_backward(tmp_path):
    body = """
        inner = torch.jit.script(nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)))
        net, x = nn.Sequential(nn.Linear(64, 64), inner, nn.Linear(64, 64)), torch.randn(32, 64)
        for _ in range(4):  # TorchScript makes one graph of it only after some calls
            inner(x.clone().requires_grad_())
        for _ in range(20):
            net(x).sum().backward()
    """
    loop = to_dict(record(tmp_path, body).report)["loops"][0]
    (scripted,) = (each for each in loop["modules"] if each["path"] == "1")
    assert scripted["flops"] == 6 * 2 * 32 * 64 * 64 and scripted["backward_ms"] > 0
    assert "scripted graph" in {each["op"] for each in scripted["operators"]}


def test_a_module_that_only_holds_the_network_gives_it_its_path(tmp_path):
    body = """
        class Task(nn.Module):
            def __init__(self):
                super().__init__()
                self.net = model
            def training_step(self, x):
                return self.net(x).sum()
        task = Task()
        for _ in range(20):
            task.training_step(x).backward()
    """
    found = paths(record(tmp_path, body).report.loops[0])
    assert found == {
        ("Task", f"net{at}"): kind
        for at, kind in {"": "Sequential", ".0": "Linear", ".1": "ReLU", ".2": "Linear"}.items()
    }


def test_a_model_keeps_its_name_in_later_windows_and_hands_it_to_one_that_replaces_it():
    student, teacher, successor = (torch.nn.Linear(2, 2) for _ in range(3))
    models, stacks = ModelNames(), {student: 0, teacher: 1, successor: 0}

    def window(*called):
        names = ModuleNames(called, [], models)
        return [names.of(each, ModuleName(), stacks[each]).model for each in called]

    assert window(student) == ["Linear"]
    assert window(teacher) == ["Linear#2"]
    assert window(teacher, student) == ["Linear#2", "Linear"]
    assert window(teacher, successor) == ["Linear#2", "Linear"]
    assert window(student, successor) == ["Linear#3", "Linear"]


def test_a_shared_module_is_charged_under_each_of_its_callers(tmp_path):
    body = """
        class Towers(nn.Module):
            def __init__(self):
                super().__init__()
                shared = nn.Sequential(nn.Linear(8, 8))
                self.query, self.text = nn.Sequential(shared), nn.Sequential(shared)
            def forward(self, x):
                return self.query(x[:1]).sum() + self.text(x).sum()
        towers = Towers()
        for _ in range(20):
            towers(x).backward()
    """
    modules = to_dict(record(tmp_path, body).report)["loops"][0]["modules"]
    row = 2 * 2 * 8 * 8
    assert {m["path"]: m["flops"] for m in modules if m["flops"]} == {"query.0.0": row, "text.0.0": 4 * row}


def test_products_under_vmap_count_for_the_whole_batch(tmp_path):
    body = """
        layer = nn.Linear(32, 16)
        weights, _ = torch.func.stack_module_state([nn.Linear(32, 16) for _ in range(5)])
        x = torch.randn(8, 32)
        for _ in range(20):
            torch.vmap(lambda each: torch.func.functional_call(layer, each, (x,)))(weights).sum().backward()
    """
    assert record(tmp_path, body).report.loops[0].arithmetic.flops == pytest.approx(5 * 2 * 2 * 8 * 32 * 16)


def test_a_loss_on_one_line_with_a_checkpoint_is_not_given_the_models_time(saved):
    body = """
        from torch.utils.checkpoint import checkpoint
        body, head = (nn.Sequential(*(nn.Linear(512, 512) for _ in range(n))) for n in (4, 2))
        x = torch.randn(256, 512)
        for _ in range(100):
            loss = nn.functional.mse_loss(head(checkpoint(body, x, use_reentrant=False)), x)
            loss.backward()
    """
    loop = to_dict(saved(body).report)["loops"][0]
    (loss,) = (each for each in loop["outside_modules"] if each["name"] == "loss")
    assert loss["true_ms"] < 0.04 * loop["step_ms"] and "estimated" not in loop


@pytest.mark.parametrize("turn", [0, 2], ids=["missed", "seen"])
def test_flops_are_an_estimate_of_the_mean_where_steps_differ(saved, turn):
    body = f"""
        sizes = [256, 384, 128, 192, 320, 2560]
        heads = nn.ModuleList(nn.Linear(512, size, bias=False) for size in sizes)
        x = torch.randn(256, 512)
        for step in range(120):
            heads[(step + {turn}) % 6](x).sum().backward()
            optimizer.step()
    """
    report = saved(body).report
    loop = to_dict(report)["loops"][0]
    assert loop["estimated"] and "Work:  about" in render_text(report)
    assert loop["flops"] == pytest.approx(
        2 * 2 * 256 * 512 * 640, rel=0.3
    )  # the windows alone are off by half


def test_layers_whose_forward_is_called_directly_are_still_seen(tmp_path):
    body = """
        for _ in range(20):
            model.forward(x).sum().backward()
            model[0].forward(x).sum().backward()
            optimizer.step()
    """
    modules = to_dict(record(tmp_path, body).report)["loops"][0]["modules"]
    assert {m["path"]: m["flops"] for m in modules if m["flops"]} == {
        "0": 4 * 2 * 4 * 8 * 8,
        "2": 3 * 2 * 4 * 8,
    }
