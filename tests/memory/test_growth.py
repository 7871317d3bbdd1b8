"""Leaks are named on the line that keeps them, with their rate. What fills up and stays level is none."""

import textwrap

import pytest

from tests.memory.programs import IMPORTS, empty_gpu
from tests.running import record
from truestep.findings.model import edited
from truestep.report.as_json import to_dict

SETUP = """
model = nn.Sequential(nn.Linear(32, 256), nn.Tanh(), nn.Linear(256, 256)).to(device)
optimizer = torch.optim.Adam(model.parameters())
def draw(rows=250): return torch.ones(rows, 32, device=device)
def learn(out):
    optimizer.zero_grad()
    loss = out.mean()
    loss.backward()
    optimizer.step()
    return loss
"""
OUT = 250 * 256 * 4 / 1e6  # megabytes, of each layer's result
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.slow, pytest.mark.cuda, pytest.mark.null_gpu])]

LEAKS = {
    "list": (OUT, """
        history = []
        for step in range(60):
            out = model(draw())  # made
            learn(out)
            history.append(out.detach())  # keeps
    """),
    "sum of graphs": (2.125 * OUT, """
        def evaluate():
            total = 0
            for _ in range(60):
                out = model(draw())  # made
                total += out.square().mean()  # keeps
            return total
        evaluate()
    """),
    "hook": (OUT, """
        class Probe:
            def __init__(self, layer):
                self.seen = collections.defaultdict(list)
                layer.register_forward_hook(self.note)
            def note(self, layer, given, result):
                self.seen["tanh"].append(result.detach())  # keeps
        Probe(model[1])
        for step in range(60):
            learn(model(draw()))  # made
    """),
    "cache": (OUT, """
        @functools.lru_cache(maxsize=None)
        def positions(step):
            return torch.full((250, 256), step * 0.1, device=device)  # made
        for step in range(60):
            learn(model(draw()) + positions(step))  # keeps
    """),
    "running mean": (OUT, """
        class Tracked(nn.Module):
            mean = 0
            def forward(self, x):
                squares = (x + 1).square()  # made
                self.mean = 0.9 * self.mean + 0.1 * squares.mean()  # keeps
                return x
        model.append(Tracked())
        for epoch in range(3):
            for (x,) in DataLoader(TensorDataset(torch.ones(5000, 32)), 250):
                learn(model(x.to(device)))
    """),
    "concatenation": (OUT, """
        bank = torch.empty(0, 256, device=device)
        for step in range(60):
            learn(out := model(draw()))
            bank = torch.cat([bank, out.detach()])  # keeps
    """),
    "helper": (OUT, """
        def log(store, key, value):
            store[key] = {"value": value}  # keeps
        def main():
            results = {}
            for step in range(60):
                learn(out := model(draw()))  # made
                log(results, f"step {step}", out.detach())
        main()
    """),
}  # fmt: skip

HEALTHY = {
    "numbers": """
        losses = []
        for step in range(100):
            losses.append(learn(model(draw())).detach())
    """,
    "replay that has filled": """
        class Replay:
            def __init__(self): self.items, self.count = {}, 0
            def add(self, item):
                self.items[self.count % 40] = item
                self.count += 1
        replay = Replay()
        for step in range(100):
            learn(out := model(draw()))
            replay.add(out.detach())
    """,
    "deque that is filling": """
        replay = collections.deque(maxlen=500)
        for step in range(60):
            learn(out := model(draw()))
            replay.append(out.detach())
    """,
    "ring that is filling": """
        replay = []
        for step in range(60):
            learn(out := model(draw()))
            if len(replay) < 500:
                replay.append(out.detach())
            else:
                replay[step % 500] = out.detach()
    """,
    "array that is filling": """
        replay = np.zeros((500, 250, 256), np.float32)
        for step in range(60):
            learn(model(draw()))
            replay[step] = step
    """,
    "predictions": """
        loader = DataLoader(TensorDataset(torch.ones(5000, 32)), 250)
        for epoch in range(3):
            for (x,) in loader:
                learn(model(x.to(device)))
            predictions = []
            with torch.no_grad():
                for (x,) in loader:
                    predictions.append(model(x.to(device)))
    """,
    "rollout": """
        for episode in range(4):
            chances = []
            for step in range(25):
                chances.append(model(draw()).mean())
            learn(torch.stack(chances))
    """,
    "sequences of many lengths": """
        for (x,) in DataLoader(TensorDataset(torch.ones(7500, 32)), 250):
            outs = []
            for _ in range(random.randint(1, 6)):
                outs.append(model(x.to(device)).square())
            learn(torch.stack(outs))
    """,
    "samples that are gathered": """
        samples = []
        with torch.no_grad():
            for step in range(30):
                samples.append(model(draw()))
        torch.cat(samples)
    """,
    "ever longer batches": """
        for step in range(60):
            x = draw(100 + 20 * step)
            out = model(x)
            learn(out)
    """,
}


def run(folder, body, device="cpu", **options):
    if device == "cuda":
        empty_gpu()
    recorded = record(folder, textwrap.dedent(body), f"{IMPORTS}device = {device!r}{SETUP}", **options)
    report = to_dict(recorded.report)
    return recorded, report, [each for each in report["findings"] if each["id"] == "memory-growth"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", LEAKS)
def test_a_leak_is_named_on_its_line_with_its_rate(tmp_path, name, device):
    rate, body = LEAKS[name]
    recorded, report, (found,) = run(tmp_path, body, device)
    told = found["memory"]
    assert found["where"] == told["kept_at"] == recorded.script.where("keeps")
    assert told["growth_mb"] == pytest.approx(rate, rel=0.2)
    assert report["loops"][0]["memory"]["growth_mb"] == pytest.approx(rate, rel=0.2)
    assert told["made_at"] == (recorded.script.where("made") if "# made" in body else None)
    assert "memory runs out in about" in found["why"] and told["steps_left"] > 100


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_loop_has_no_leak(tmp_path, name, device):
    assert run(tmp_path, HEALTHY[name], device)[2] == []


def test_the_edit_for_a_sum_of_graphs_ends_the_leak(tmp_path):
    recorded, _, (found,) = run(tmp_path, LEAKS["sum of graphs"][1])
    (finding,) = (each for each in recorded.report.findings if each.memory)
    assert (
        "total += out.square().mean().detach()" in found["edits"][0]["new"] and not found["changes_results"]
    )
    (again := tmp_path / "again").mkdir()
    mended = "\n".join(edited(recorded.script.path.read_text().split("\n"), finding.fix.edits))
    assert not any(each.memory for each in record(again, mended, "").report.findings)


def test_graphs_that_are_differentiated_later_get_no_edit(tmp_path):
    body = LEAKS["sum of graphs"][1].replace("return total", "(total / 60).backward()")
    body = body.replace("_ in range(60)", "_ in DataLoader(range(60))")
    (found,) = run(tmp_path, body)[2]
    assert not found["edits"] and "Run the backward pass in each step" in found["advice"]


def test_a_leak_is_found_with_no_windows(tmp_path):
    recorded, report, (found,) = run(tmp_path, LEAKS["list"][1], windowed=False)
    assert (found["where"], found["memory"]["made_at"]) == (recorded.script.where("keeps"), None)
    assert report["loops"][0]["memory"]["parts"] is None


@pytest.mark.parametrize("device", DEVICES)
def test_what_no_variable_leads_to_is_named_by_the_line_that_made_it(tmp_path, monkeypatch, device):
    monkeypatch.setattr(textwrap, "hidden", [], raising=False)
    body = """
        import textwrap
        for step in range(60):
            learn(out := model(draw()))
            textwrap.hidden.append(out.detach() * 2)  # made
    """
    recorded, _, (found,) = run(tmp_path, body, device)
    assert (found["where"], found["memory"]["kept_at"]) == (recorded.script.where("made"), None)
    assert found["memory"]["growth_mb"] == pytest.approx(OUT, rel=0.2)


@pytest.mark.cuda
@pytest.mark.null_gpu
def test_a_loop_on_a_gpu_may_fill_the_host(tmp_path):
    body = LEAKS["list"][1].replace("out.detach())", "out.detach().cpu().numpy())")
    recorded, report, (found,) = run(tmp_path, body, "cuda")
    memory = report["loops"][0]["memory"]
    assert (found["where"], found["memory"]["device"]) == (recorded.script.where("keeps"), "cpu")
    assert (memory["growth_mb"], memory["host_growth_mb"]) == (0, pytest.approx(OUT, rel=0.2))


def test_a_leak_belongs_to_the_loop_that_keeps_it(tmp_path):
    body = (
        HEALTHY["predictions"].replace("            predictions = []\n", "").replace("range(3)", "range(4)")
    )
    _, report, (found,) = run(tmp_path, "predictions = []\n" + textwrap.dedent(body))
    rates = {loop["kind"]: loop["memory"]["growth_mb"] for loop in report["loops"]}
    assert report["loops"][found["loop"]]["kind"] == "eval"
    assert rates == {"train": 0, "eval": pytest.approx(OUT, rel=0.2)}


def test_what_each_epoch_keeps_is_found_between_them(tmp_path):
    body = """
        snapshots = []
        for epoch in range(12):
            for _ in DataLoader(range(8)):
                learn(model(draw()))
            snapshots.append(copy.deepcopy(model))  # keeps
    """
    recorded, _, (found,) = run(tmp_path, body)
    assert found["where"] == recorded.script.where("keeps") and "between epochs" in found["why"]


@pytest.mark.parametrize("limit", ["10**9", "2**63 - 1"])
def test_a_buffer_whose_limit_will_not_fit_is_named(tmp_path, limit):
    (found,) = run(tmp_path, HEALTHY["deque that is filling"].replace("500", limit))[2]
    assert "more items, which will not fit" in found["why"]


def test_a_datasets_cache_that_will_fit_is_no_leak(tmp_path):
    body = """
        class Clips(Dataset):
            def __init__(self): self.decoded = {}
            def __len__(self): return 120
            def __getitem__(self, index):
                if index not in self.decoded:
                    self.decoded[index] = np.ones(50_000, np.float32)
                return self.decoded[index][:32]
        for x in DataLoader(Clips(), 4):
            learn(model(x))
    """
    _, report, found = run(tmp_path, body)
    assert report["loops"][0]["memory"]["growth_mb"] > 0.5 and not found


def test_a_worker_that_keeps_its_samples_is_named(tmp_path):
    body = """
        class Clips(Dataset):
            def __init__(self): self.decoded = {}
            def __len__(self): return 240
            def __getitem__(self, index):
                self.decoded[index] = clip = np.ones(50_000, np.float32)  # keeps
                return clip[:32]
        for x in DataLoader(Clips(), 4, num_workers=1):
            learn(model(x))
    """
    recorded, _, (found,) = run(tmp_path, body)
    assert found["where"] == recorded.script.where("keeps") and found["memory"]["in_workers"]
    assert found["memory"]["growth_mb"] == pytest.approx(4 * 0.2, rel=0.2)
