import textwrap

import pytest
import torch

from tests.findings.device.helpers import found, only
from tests.findings.harm import edited, variables_of

SCRIPT = """
import copy
heads = nn.ModuleList(nn.Linear(8, 8) for _ in range(8))
twin = copy.deepcopy(heads).requires_grad_(False)
for each in twin.parameters():
    each.grad = each.zero_().clone()
rate, optimizers = 0.01, [torch.optim.SGD(each.parameters(), lr=0.1) for each in (twin, heads)]
values = [each.data for each in heads.parameters()]
def score(row):
    return (row.exp() + 1).log().sum()
for rows in torch.randn(200, 12, 8):
    learn(x, y)
    torch._foreach_mul_(values, 0.99)
{code}
"""
AVERAGES = {
    "copy_": """
        for mine, theirs in zip(twin.parameters(), heads.parameters()):
            mine.data.copy_(rate * theirs.data + (1.0 - rate) * mine.data)  # slow""",
    "a state_dict, in two statements": """
        live = heads.state_dict()
        for name, value in twin.state_dict().items():
            if value.is_floating_point():
                value *= 1 - rate
                value += rate * live[name].detach()  # slow""",
}
# Each has words of its fix.
SLOW = {
    "a penalty": (
        "weight_decay",
        "sum(each.square().sum() for each in heads.parameters()).backward()  # slow",
    ),
    "samples": ("vmap", "torch.stack([heads[0](row).relu() for row in rows]).sum().backward()  # slow"),
    "a helper and a total": ("vmap", "total = 0\nfor row in rows:\n    total = total + score(row)  # slow"),
    "four long rounds": ("vmap", "for row in rows[:4]:\n    nn.Sequential(*heads)(row)  # slow"),
    "rows in place": ("whole", "for at in range(12):\n    rows[at] = rows[at].exp() * 2 + 1  # slow"),
}
CALLED = {
    "map": (
        "weight_decay",
        "sum(map(lambda each: each.square().sum(), heads.parameters())).backward()  # slow",
    ),
    "apply": (
        "foreach",
        """
        def shrink(layer):
            layer is heads or (layer.weight.data.mul_(0.9).clamp_(-1, 1), layer.bias.data.mul_(0.9))  # slow
        heads.apply(shrink)""",
    ),
    "a key": ("vmap", "max(rows, key=lambda row: (row.exp() + 1).log().sum().item())  # slow"),
    "hooks": (
        "Remove the hooks",
        """
        def tame(gradient):
            return (gradient / (gradient.norm() + 1) * 0.1).clamp(-1, 1)  # slow
        [each.register_hook(tame) for each in heads.parameters() if not each._backward_hooks]
        nn.Sequential(*heads)(rows).sum().backward()""",
    ),
}
NEAR_MISSES = {
    "a fold through Python": """
        from functools import reduce
        reduce(lambda at, _: (rows[at] * 2).argmax().item(), range(12), 0)""",
    "a recurrence in one tensor": "for at in range(1, 12):\n    rows[at] = rows[at] + 0.9 * rows[at - 1]",
    "a recurrence through Python": "at = 0\nfor _ in range(12):\n    at = (rows[at] * 2).argmax().item()",
    "a recurrence through a list": """
        seen = [0.0]
        for row in rows:
            seen.append((row - seen[-1]).abs().mean().item())""",
    "a function that keeps a list": """
        seen = [0.0]
        list(map(lambda row: seen.append((row - seen[-1]).abs().mean().item()), rows))""",
    "one tensor, again and again": "for _ in range(100):\n    rows.fill_(1)",
    "four scales": "for at in (1, 2, 4, 8):\n    heads[0](rows[::at]).exp()",
    "four parts of a batch": "for part in rows.chunk(4):\n    heads[0](part).sum().backward()",
    "experts": "parts = [head(rows[: at + 1]) for at, head in enumerate(heads)]",
    "large tensors": "for part in torch.empty(8, 300_000):\n    part.fill_(1).exp().sum()",
}


def run(saved, code):
    return saved(SCRIPT.format(code=textwrap.indent(textwrap.dedent(code).strip(), "    ")))


def checked(recorded, most=0.9):
    finding = only(recorded.report, "small-tensor-loop")
    assert finding.where == recorded.script.where("slow") and 0.1 < finding.saves < most
    assert not found(recorded.report, "slow-conversion") and not finding.changes_results
    return finding


@pytest.mark.parametrize("name", AVERAGES)
def test_an_average_of_weights_is_edited_into_one_call(saved, name):
    recorded = run(saved, AVERAGES[name])
    source = recorded.script.path.read_text(encoding="utf-8")
    changed = edited(source, checked(recorded))
    assert "_foreach_lerp_" in changed and ".append(" in changed
    torch.testing.assert_close(*(variables_of(each)["twin"].state_dict() for each in (source, changed)))


@pytest.mark.parametrize("name", SLOW)
def test_rounds_that_stand_alone_are_found_however_they_are_written(saved, name):
    words, code = SLOW[name]
    assert words in checked(run(saved, code)).fix.text


@pytest.mark.parametrize("name", CALLED)
def test_rounds_may_be_calls_of_one_function(saved, name):
    words, code = CALLED[name]
    assert words in checked(run(saved, code)).fix.text


def test_a_model_that_shares_a_line_with_a_comprehension_is_no_part_of_it(saved):
    recorded = saved("""
        net = nn.Sequential(*[nn.Linear(8, 8) for _ in range(6)])
        weights = list(net.parameters())
        update = torch.optim.SGD(weights, lr=1e-4, fused=True)
        def predict(x):
            return net(x)
        for rows in torch.randn(80, 4, 8):
            loss = predict(rows).sum() + sum(each.abs().sum() for each in weights)  # slow
            loss.backward()
            update.step()
        """)
    assert "predict" not in {each.function for each in checked(recorded, 0.7).covers}


def test_torchs_average_is_given_its_option(saved):
    recorded = saved("""
        live = nn.Sequential(*[nn.Linear(8, 8) for _ in range(6)])
        average = torch.optim.swa_utils.AveragedModel(live, avg_fn=lambda old, new, _: 0.9 * old + 0.1 * new)
        for step in range(100):
            learn(x, y)
            average.update_parameters(live)
        """)
    assert "multi_avg_fn" in only(recorded.report, "small-tensor-loop").fix.text


SWITCHED = """
net = nn.Sequential(*[nn.Linear(8, 8) for _ in range(3)]).to("{device}")
update, rows = torch.optim.Adam(net.parameters(), foreach=False), torch.randn(4, 8, device="{device}")
for step in range(60):
    net(rows).sum().backward()
    update.step()  # slow
"""


@pytest.mark.cuda
def test_on_a_gpu_foreach_is_switched_on_again(saved):
    recorded = saved(SWITCHED.format(device="cuda"))
    source = recorded.script.path.read_text(encoding="utf-8")
    assert edited(source, checked(recorded)) == source.replace("foreach=False", "foreach=True")


def test_on_the_cpu_that_option_is_no_fault(saved):
    assert not found(saved(SWITCHED.format(device="cpu")).report, "small-tensor-loop")


def test_joining_rounds_with_batch_norm_changes_results(saved):
    code = "for part in rows.chunk(6):\n    torch.batch_norm(part, *[None] * 4, True, 0, 1, False).exp()"
    assert only(run(saved, code).report, "small-tensor-loop").changes_results


@pytest.mark.cuda
def test_on_a_gpu_the_loop_is_the_cause_of_its_launches(saved):
    recorded = saved("""
        layer, rows = nn.Linear(8, 8).cuda(), torch.randn(12, 8, device="cuda")
        for step in range(40):
            parts = [layer(row).relu().sum() for row in rows]  # slow
            torch.stack(parts).sum().backward()
        """)
    assert checked(recorded, 1.0) is recorded.report.findings[0]


@pytest.mark.cuda
def test_a_loop_that_waits_for_the_gpu_is_left_to_the_rules_on_waits(saved):
    report = saved("""
        layer, rows = nn.Linear(8, 8).cuda(), list(torch.randn(24, 8, device="cuda"))
        for step in range(40):
            layer(rows[0]).sum().backward()
            sizes = [each.exp().sum().item() for each in rows]
        """).report
    assert report.loops[0].flow and report.loops[0].ledger.waits and not found(report, "small-tensor-loop")


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_other_loops_are_left_alone(saved, name):
    assert not found(run(saved, NEAR_MISSES[name]).report, "small-tensor-loop")


@pytest.mark.parametrize("effect", ["pass", "heads.last = row", "row = row + noise.normal()"])
def test_a_loop_is_mapped_only_if_its_rounds_neither_store_nor_draw(saved, effect):
    script = SCRIPT.replace(
        "def score(row):", f"noise = np.random.default_rng(0)\ndef score(row):\n    {effect}"
    )
    code = textwrap.indent(SLOW["a helper and a total"][1], "    ")
    report = saved("import numpy as np" + script.format(code=code)).report
    assert bool(only(report, "small-tensor-loop").fix.to_try) == (effect == "pass")
