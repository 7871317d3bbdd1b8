"""A post-mortem on the CPU is taken from the traceback, after the error has ended every loop."""

import json

import pytest

from tests.running import Script, truestep

BODY = """
    class Last(nn.Module):
        def forward(self, x):
            return x + torch.empty(2**55)  # asks
    model = nn.Sequential(nn.Linear(8, 1000), nn.Tanh(), nn.Tanh(), nn.Tanh(), Last())
    for x, y in DataLoader(table(1000), 250):
        model(x).sum().backward()
"""


@pytest.mark.slow
def test_the_failed_steps_graph_counts_as_activations(tmp_path):
    script = Script.write(tmp_path, BODY)
    done = truestep("run", "--json", "report.json", "train.py", cwd=tmp_path)
    found = json.loads((tmp_path / "report.json").read_text())["findings"][0]
    assert done.returncode == 1 and (found["id"], found["where"]) == ("out-of-memory", script.where("asks"))
    assert found["memory"]["parts"]["activations"] == pytest.approx(3.0, rel=0.01)
