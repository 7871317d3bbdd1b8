"""From a recorded fault to an edit that keeps the results."""

import pytest
import torch

from tests.findings.device.helpers import only
from tests.findings.harm import tried, variables_of
from truestep.findings.options.doubts import doubted

pytestmark = pytest.mark.slow

START = """\
import copy, gc
import torch
import torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
OTHER = False
"""
PAIRS = """
layer, centres = nn.Linear(8, 64), torch.randn(90, 64)
with torch.no_grad():
    for x in torch.randn(30, 128, 8):
        a = layer(x)
        {}
"""
CURES = {
    "expanded distances": (
        "unfused-operators",
        PAIRS.format(
            "gaps = centres.unsqueeze(0).expand(128, 90, 64) - a.unsqueeze(1).expand(128, 90, 64)\n"
            "        out = torch.pow(gaps, 2).mean(2)"
        ),
    ),
    "norms": ("unfused-operators", PAIRS.format("out = torch.norm(a[:, None] - centres, dim=-1)")),
    "cosines": (
        "unfused-operators",
        PAIRS.format("out = F.cosine_similarity(a[:, None], centres[None], dim=2)"),
    ),
    "a finite filler": (
        "written-attention",
        """
        layer, mask = nn.Linear(8, 48), torch.arange(256) < torch.tensor([200, 0]).view(2, 1, 1, 1)
        for x in torch.randn(14, 2, 4, 256, 8):
            q, k, v = layer(x).chunk(3, -1)
            scores = (q @ k.mT / 4).masked_fill(mask == 0, -1e9)
            mixed = scores.softmax(-1) @ v
            layer.zero_grad()
            mixed.square().mean().backward()
        out = layer.weight.grad
        """,
    ),
    "joining in one branch": (
        "slowing-down",
        """
        layer, out = nn.Linear(8, 512).requires_grad_(False), [] if OTHER else torch.empty(0)
        for x in torch.randn(250, 64, 8):
            if OTHER:
                out.append(layer(x))
            else:
                out = torch.cat([out, layer(x)])
        """,
    ),
    "repeating in one branch": (
        "repeated-work",
        """
        layer, points = nn.Linear(8, 8), torch.randn(500, 32)
        for x in torch.randn(40, 500, 8):
            if OTHER:
                near = torch.eye(500)
            else:
                near = torch.softmax(-torch.cdist(points, points), 1)
            out = near @ layer(x)
            out.sum().backward()
        """,
    ),
    "repeating inside a model": (
        "repeated-work",
        """
        class Layer(nn.Linear):
            def forward(self, x, links):
                links = links + torch.eye(len(links))
                scale = links.sum(1).rsqrt()
                scale[scale.isinf()] = 0
                links = scale.diag() @ links @ scale.diag()
                return links @ super().forward(x)
        layer, links = Layer(8, 8), torch.rand(300, 300)
        for x in torch.randn(40, 300, 8):
            layer(x, links).sum().backward()
        out = [layer(x, links), layer(x, links.triu_()), layer(x, links.T.clone())]
        """,
    ),
    "one loop for both": (
        "grad-in-evaluation",
        """
        model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(20)))
        def run(count, optimizer=None):
            losses = []
            for x in torch.randn(count, 4, 8):
                loss = model(x).square().mean()
                if optimizer is not None:
                    loss.backward()
                    optimizer.step()
                losses.append(loss.item())
            return losses
        out = run(12, torch.optim.SGD(model.parameters(), lr=0.001))
        out += run(400)
        """,
    ),
    "a copy in each step": (
        "hot-line",
        """
        model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(8)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
        for x in torch.randn(150, 4, 8):
            model.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            last = copy.deepcopy(model)
        out = last.state_dict()
        """,
    ),
}


@pytest.mark.parametrize("name", CURES)
def test_the_edit_keeps_the_results_with_either_value_of_a_flag(saved, name):
    fault, body = CURES[name]
    recorded = saved(body, START)
    finding, source = only(recorded.report, fault), recorded.script.path.read_text(encoding="utf-8")
    for flag in {"False", "True" if "OTHER" in body else "False"}:
        scripts = (
            each.replace("OTHER = False", f"OTHER = {flag}") for each in (tried(source, finding.fix), source)
        )
        torch.testing.assert_close(*(variables_of(each)["out"] for each in scripts), rtol=1e-4, atol=1e-5)
    assert all(
        each.fix.edits == finding.fix.to_try and not each.changes_results for each in doubted([finding])
    )


def test_collections_stay_but_pass_over_what_is_older_than_the_loop(saved):
    body = """
    layer, frozen = nn.Linear(8, 8), []
    for x in torch.randn(6, 4, 8):
        layer(x).sum().backward()
        gc.collect()
        frozen.append(gc.get_freeze_count())
    frozen.append(gc.get_freeze_count())
    """
    recorded = saved(body, START)
    source = tried(
        recorded.script.path.read_text(encoding="utf-8"), only(recorded.report, "cleanup-in-loop").fix
    )
    *during, after = variables_of(source)["frozen"]
    assert all(during) and not after


def test_rows_that_a_collate_function_fills_in_are_still_seen_to_be_masked(saved):
    body = """
    def collate(rows):
        ids = torch.zeros(len(rows), 128, dtype=torch.long)
        for row, tokens in zip(ids, rows):
            row[: len(tokens)] = tokens
        return ids
    words, layer = nn.Embedding(50, 128), nn.Linear(128, 512)
    texts = [torch.randint(1, 50, (int(length),)) for length in torch.randint(5, 30, (240,))]
    for ids in torch.utils.data.DataLoader(texts, 8, collate_fn=collate):
        (layer(words(ids)) * (ids != 0)[..., None]).sum(1).square().mean().backward()
    """
    assert not only(saved(body, START).report, "padding").changes_results


@pytest.mark.parametrize("storing", ["pass", "self.penalty = x.abs().mean()"])
def test_a_function_with_other_callers_loses_its_graph_only_if_its_model_stores_none(saved, storing):
    body = f"""
    class Net(nn.Sequential):
        def forward(self, x):
            x = super().forward(x)
            {storing}
            return x
    model = Net(*(nn.Linear(8, 8) for _ in range(20)))
    def count(rows):
        for x in rows:
            best = model(x).argmax().item()
    for x in torch.randn(12, 4, 8):
        model(x).sum().backward()
    count(torch.randn(400, 4, 8))
    count([])
    """
    assert bool(only(saved(body, START).report, "grad-in-evaluation").fix.edits) == (storing == "pass")
