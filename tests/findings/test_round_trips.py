"""The exact edits for tensors that are made through lists, and for counts that are made in a loop."""

import textwrap

import pytest
import torch

from tests.findings.device.helpers import code_of, found, only
from tests.findings.harm import edited, variables_of

DATA = """
import numpy as np, torch as th
scores, wide = torch.randn(20, 40), torch.randn(40, 20, dtype=torch.float64).T
ids, array = torch.randint(9, (20, 10)), np.random.default_rng(0).random((300, 200))
arrays, rows, picks = list(array), list(scores), tuple(range(59, -1, -1)) * 8
labels, guesses, result = *torch.randint(9, (2, 60)), torch.zeros(9, 9)
def convert(values): return torch.tensor(values, dtype=torch.float32)
def listed(): return wide.repeat(50, 1).tolist(), ids.tolist()
"""
EXACT = {
    "NumPy": "result = torch.tensor([[float(v) for v in r] for r in torch.from_numpy(scores.numpy())])",
    "another type and layout": "result = th.tensor([[v.item() for v in row] for row in wide])",
    "by index": "result = torch.tensor(\n"
    "    [[ids[i, j].item() for j in range(ids.size(1))] for i in range(len(ids))]\n)",
    "cut to integers": "result = torch.LongTensor([list(map(int, row)) for row in wide])",
    "a list of tensors": "result = torch.tensor([[float(v) for v in row] for row in rows])",
    "an array": "result = torch.tensor([[float(v) for v in row] for row in array[:40]])",
    "two lists of two types": "result = torch.tensor(arrays), torch.tensor(wide.repeat(50, 1).tolist())",
    "picked rows": "result = torch.stack([guesses[at] for at in picks])",
    "rows picked by a set": "table, keys = guesses.repeat(8), set(range(480))\n"
    "result = torch.stack([table[at] for at in keys])",
    "converted rows": "result = torch.stack([torch.tensor(each, dtype=torch.float32) for each in arrays])",
    "a helper whose calls were all seen": "first = convert(arrays[:200])\nresult = first, convert(arrays)",
    "between functions": "first, second = listed()\nresult = torch.tensor(first), torch.as_tensor(second)",
    "counts": "for a, b in zip(labels, guesses):  # by class\n    result[b.long(), a] += 1",
}
INEXACT = {
    "part of a row": "result = torch.tensor([[float(scores[i][j]) for j in range(8)] for i in range(20)])",
    "a filter": "result = torch.tensor([[float(v) for v in row if v < 99] for row in scores[:8]])",
    "rounded first": "result = torch.tensor([[int(v) for v in row] for row in wide], dtype=torch.float32)",
    "fewer axes": "result = torch.tensor([float(v) for v in scores.view(-1, 1)])",
    "counts of unlike lengths": "for a, b in zip(labels, guesses[:50]):\n    result[a, b] += 1",
    "counts whose last key is used": "for a, b in zip(labels, guesses):\n    result[a, b] += 1\nlast = a",
}


def script(code, steps):
    return f"{DATA}for step in range({steps}):\n{textwrap.indent(code, '    ')}\n    learn(x, y)"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Creating a tensor from a list")
@pytest.mark.parametrize("name", EXACT)
def test_the_edit_keeps_values_types_and_layout(saved, name):
    recorded = saved(script(EXACT[name], 12))
    finding, source = found(recorded.report, "slow-conversion")[0], recorded.script.path.read_text("utf-8")
    texts = (each.replace("range(12)", "range(1)") for each in (source, edited(source, finding)))
    before, after = (variables_of(text)["result"] for text in texts)
    torch.testing.assert_close(after, before, rtol=0, atol=0, check_stride=True)
    assert not finding.changes_results and "tolist" not in code_of(finding)


@pytest.mark.slow
@pytest.mark.parametrize("name", INEXACT)
def test_a_list_that_is_more_than_a_copy_gets_no_edit(saved, name):
    assert not only(saved(script(INEXACT[name], 12)).report, "slow-conversion").fix.edits


@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_the_result_is_still_a_copy_without_history(saved):
    recorded = saved(
        script(f"scores.requires_grad_()\n{EXACT['a list of tensors']}".replace("rows", "scores"), 12)
    )
    source = recorded.script.path.read_text("utf-8")
    after = variables_of(edited(source, only(recorded.report, "slow-conversion")))
    assert not after["result"].requires_grad and after["result"].data_ptr() != after["scores"].data_ptr()
