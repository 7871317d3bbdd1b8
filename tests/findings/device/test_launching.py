"""What `launch-bound` proposes runs, and is not proposed to a loop that has it."""

import pytest

from tests.findings.device.helpers import code_of, only
from tests.running import record

pytestmark = pytest.mark.cuda

START = """\
import torch
from torch import nn
class Masked(nn.Linear):
    mask = None
    def forward(self, x):
        if self.mask is None:
            self.mask = torch.ones_like(x)
        return (super().forward(x) * self.mask).tanh()
module, rows = Masked(8, 8).cuda(), torch.ones(64, 8, device="cuda")
"""
# A CUDA graph would fail on the mask that is kept, and on the gradients that accumulate.
LOOP = """
for step in range(30):
    module(rows).sum().backward()
    for _ in range(100):
        rows.add_(1)
"""
GRAPH = """
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    rows.add_(1)
"""


def fix_for(folder, body):
    folder.mkdir()
    return only(record(folder, body, START).report, "launch-bound")


def test_the_sketch_runs_where_a_graph_would_not_and_is_given_once(tmp_path, monkeypatch):
    monkeypatch.setattr("torch._inductor.config.compile_threads", 1)
    code = code_of(fix_for(tmp_path / "before", LOOP))
    after = fix_for(tmp_path / "after", code + LOOP)
    assert "compiled code already" in after.fix
    assert not code_of(after)


def test_a_loop_that_replays_a_graph_is_not_told_to_make_one(tmp_path):
    fix = fix_for(tmp_path / "run", GRAPH + LOOP + "    graph.replay()\n").fix
    assert "CUDA graphs already" in fix
    assert "compile" not in fix


def test_a_loop_with_a_gradient_penalty_is_not_told_to_compile(tmp_path):
    penalty = """\
    given = rows.clone().requires_grad_()
    torch.autograd.grad(module(given).sum(), given, create_graph=True)[0].square().sum().backward()
"""
    found = fix_for(tmp_path / "run", LOOP + penalty)
    assert "differentiates a gradient" in found.fix
    assert not code_of(found)
