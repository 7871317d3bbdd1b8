"""Edits written from the source alone give the same results, and are withheld where they might not."""

from textwrap import dedent

import pytest
import torch

from tests.findings.harm import tried, variables_of
from truestep.analysis.code.same_input import is_always_given_the_same
from truestep.findings.fixes.caching import _switched_on
from truestep.findings.fixes.cleaning import never_emptying
from truestep.findings.fixes.fewer_rows import picked_first, with_targets_only
from truestep.findings.fixes.keeping import as_a_ring, read_once
from truestep.findings.fixes.mapping import mapped_over_rows
from truestep.findings.fixes.penalties import over_all_elements
from truestep.findings.fixes.remembering import remembered
from truestep.findings.fixes.trimming import trimmed_at_call
from truestep.findings.fixes.unbinding import unbound_once
from truestep.source import Source

START = """\
import torch
import torch.nn.functional as F
torch.manual_seed(0)
head, x, y = torch.nn.Linear(4, 9), torch.randn(3, 5, 4), torch.randint(3, (3, 5))
"""


class Program:
    def __init__(self, body, start=START):
        self.text = start + dedent(body)
        self.source = Source({"train.py": self.text.split("\n")})

    def at(self, words):
        return next(self.source.mentions(words))

    def assert_same(self, fix):
        torch.testing.assert_close(
            *(variables_of(each)["out"] for each in (tried(self.text, fix), self.text))
        )


@pytest.mark.parametrize(
    ("body", "is_edited"),
    [
        ("out = head(x)[:, -1]", True),
        ("out = head(x)\nout = out[:, -1, :] / 2", True),
        ("scores = head(x)\nends = torch.tensor([1, 4, 2])\nout = scores[torch.arange(3), ends]", True),
        ("scores = head(x)\nout = scores[:, -1]\nprint(scores.shape)", False),
        ("scores = head(x)\nx = x * 2\nout = scores[:, -1]", False),
        ("def show(): print(scores)\nscores = head(x)\nout = scores[:, -1]", False),
        ("for n in range(2):\n    if n: print(scores)\n    scores = head(x)\n    out = scores[:, -1]", False),
    ],
)
def test_positions_are_picked_before_the_layer_unless_others_are_read(body, is_edited):
    program = Program(body)
    fix = picked_first(program.at("head(x)"), [*program.source.mentions("out = ")][-1])
    assert bool(fix) == is_edited
    if fix:
        program.assert_same(fix)


@pytest.mark.parametrize(
    "loss",
    [
        "out = F.cross_entropy(scores.view(-1, scores.size(-1)), y.view(-1), ignore_index=0)",
        "out = F.cross_entropy(scores.transpose(1, 2), y, ignore_index=1, reduction='sum')",
        "early = scores[:, :-1].contiguous()\nout = criterion(early.view(-1, 9), y[:, 1:].reshape(-1))",
    ],
)
def test_the_head_is_given_only_positions_with_a_target(loss):
    program = Program(f"criterion = torch.nn.CrossEntropyLoss(ignore_index=2)\nscores = head(x)\n{loss}")
    program.assert_same(with_targets_only(program.at("head(x)"), program.at("out = ")))


@pytest.mark.parametrize(
    "body",
    [
        "out = torch.stack([head(row).mean(0) for row in x], dim=1)",
        "out = torch.cat([head(row) * label[0] for row, label in zip(x, y)])",
        "out = sum(head(x[:, t, :]) for t in range(4))",
        "out = []\nfor t in range(5):\n    h = head(x[:, t])\n    out.append(h * y[:, t, None])",
        "out = 0\nfor row in x:\n    out += head(row).sum()\nfor row in y:\n    print(row)",
        "out = torch.zeros(3)\nfor n in range(len(x)):\n    out[n] = head(x[n]).sum()",
    ],
)
def test_a_loop_over_rows_becomes_one_call(body):
    program = Program(body)
    program.assert_same(mapped_over_rows(program.at("for ")))


@pytest.mark.parametrize(
    "body",
    [
        "out = [head(row) for row in x if row.sum() > 0]",
        "out = [head(x[n]) * n for n in range(3)]",
        "for row in x:\n    h = head(row)\n    out.append(h)\nprint(h)",
        "for row in x:\n    out.append(head(row))\nprint(row)",
    ],
)
def test_a_loop_that_chooses_counts_or_leaves_variables_stays(body):
    assert mapped_over_rows(Program(body).at("for ")) is None


@pytest.mark.parametrize(
    ("body", "adds_up"),
    [
        ("out = sum(p.abs().sum() + 0.5 * torch.sum(p**2) for p in head.parameters())", True),
        ("out = 0\nfor p in head.parameters():\n    out = out + torch.norm(p, 1) / 3", True),
        ("out = sum([p.norm() ** 2 for p in head.parameters()])", True),
        ("out = sum(p.norm() for p in head.parameters())", False),
        ("out = sum(p.abs().mean() for p in head.parameters())", False),
        ("out = sum(p.sum() ** 2 for p in head.parameters())", False),
    ],
)
def test_a_penalty_is_taken_over_all_weights_at_once_only_if_it_adds_up(body, adds_up):
    program = Program(body)
    fix = over_all_elements(program.at("for "))
    assert bool(fix) == adds_up
    if fix:
        program.assert_same(fix)


UNCOUNTED = [
    "x.data.zero_()",
    "for each in [x]: each.data.copy_(each + 1)",
    "for each in [x]: each.data = each + 1",
    "x = x if step else torch.from_numpy(array); array += 1",
    "x = x if step else torch.as_tensor(array[:2]); array[0] = step",
    "torch.jit.trace(head, x)",
]


@pytest.mark.parametrize(
    "change", ["pass", "x[0] += 1", "x = x + 1", "y.zero_()", "head.bias.data.zero_()", *UNCOUNTED]
)
def test_a_result_is_remembered_only_until_it_or_its_input_changes(change):
    program = Program(f"""
        out = []
        for step in range(3):
            y = x.exp()
            out.append(y.clone())
            {change}
        """)
    line = program.at("exp")
    fix = remembered(program.source, line, {line.statement}, ())
    assert bool(fix) != (change in UNCOUNTED)
    if fix:
        program.assert_same(fix)
        assert tried(program.text, fix).count("remembered(work, x)") == 1


def test_a_models_cache_is_switched_on_only_for_a_loop_that_hands_it_on():
    call = "out = model(fed, past_key_values=past, use_cache=False)\n"
    assert _switched_on(Program(call).at("use_cache")) is None
    assert "use_cache=True" in _switched_on(Program(call + "past = out.past_key_values").at("use_cache")).code


def test_a_tensor_is_taken_apart_before_its_loop_unless_the_loop_changes_it():
    body = "out = 0\nfor t in range(5):\n    out = out * x[:, t, :2] + y[:, t, None]\n"
    program = Program(body)
    program.assert_same(fix := unbound_once([program.at("out * ")]))
    assert "x.unbind(1)" in fix.code and "y.unbind(1)" in fix.code
    assert "x.unbind" not in unbound_once([Program(body + "    x[:, 4] = 0").at("out * ")]).code


MEMORY = """
import random
from collections import deque
random.seed(0)
memory, out = deque(maxlen=7), []
for step in range(30):
    memory.append(step)
    out += random.sample(memory, min(len(memory), 3)) + [memory[-1], *list(memory)]
"""


def test_a_ring_gives_what_the_deque_gave_unless_that_has_other_uses():
    program = Program(MEMORY)
    program.assert_same(as_a_ring(program.source, program.at("sample")))
    program = Program(MEMORY + "memory.popleft()")
    assert as_a_ring(program.source, program.at("sample")) is None


READING = """
import numpy as np, os
class Rows:
    def __getitem__(self, at):
        row = np.load(PATH)[at]
        {change}
        return row
np.save(PATH, np.eye(3))
out = [Rows()[0].copy(), Rows()[0].copy()]
np.save(PATH, np.ones((3, 3)))
os.utime(PATH, (0, 0))
out.append(Rows()[0])
"""


@pytest.mark.parametrize("change", ["row = row * 2", "row *= 2", "row[0] = 5", "row = self.augment(row)"])
def test_a_file_is_read_again_only_when_it_changes_unless_its_rows_may_be_written_to(tmp_path, change):
    start = f"PATH = {str(tmp_path / 'rows.npy')!r}\n"
    program = Program(READING.format(change=change) + "Rows.augment = None", start)
    fix = read_once(program.source, program.at("np.load"), "numpy.load")
    assert bool(fix) == (change == "row = row * 2")
    if fix:
        program.assert_same(fix)


GRAPH = """
class Net(torch.nn.Module):
    def __init__(self):
        self.conv = GCNConv(4, 4)
    def forward(self, data):
        x, edges = data.x, data.edge_index
        {inside}
        return self.conv(x, edges)
def check(net, graph):
    net.eval()
    return net(graph)
data = load()
model = Net().to("cpu")
data = data.to("cpu")
for epoch in range(9):
    model(data).sum().backward()
    {after}
"""


@pytest.mark.parametrize(
    ("inside", "after", "is_same"),
    [
        ("pass", "check(model, data)", True),
        ("pass", "check(model, held_out)", False),
        ("pass", "data = resampled(data)", False),
        ("pass", "data.edge_index = drawn()", False),
        ("pass", "explain(model)", False),
        ("if self.training: edges = thinned(edges)", "pass", False),
    ],
)
def test_a_layer_may_keep_its_graph_only_if_no_call_has_another(inside, after, is_same):
    program = Program(GRAPH.format(inside=inside, after=after))
    made = program.at("GCNConv")
    layer = made.file, made.statement.targets[0]
    assert is_always_given_the_same(program.source, program.at("model = "), layer) == is_same


@pytest.mark.parametrize("inside", ["pass", "x = x * scale"])
def test_a_layer_that_keeps_features_needs_the_same_ones_too(inside):
    program = Program(GRAPH.format(inside=inside, after="pass"))
    made = program.at("GCNConv")
    layer = made.file, made.statement.targets[0]
    assert is_always_given_the_same(program.source, program.at("model = "), layer, 0) == (inside == "pass")


def test_padding_is_cut_off_at_the_call_unless_each_positions_result_is_read():
    body = """
    def model(input_ids, attention_mask):
        widths.append(input_ids.size(1))
        return (input_ids * attention_mask).sum(1)
    widths = []
    out = model(y, attention_mask=torch.arange(5) < torch.tensor([[1], [3], [2]]))
    """
    program = Program(body)
    program.assert_same(fix := trimmed_at_call(program.at("out = "), "BertForSequenceClassification"))
    assert variables_of(tried(program.text, fix))["widths"] == [3]
    program = Program(dedent(body) + "kept.append(out.logits)")
    assert trimmed_at_call(program.at("out = "), "BertForTokenClassification") is None


@pytest.mark.parametrize("guard", ["", "if torch.cuda.is_available():\n        ", "if advance():\n        "])
def test_emptying_the_cache_goes_with_a_condition_that_does_nothing_else(guard):
    program = Program(
        f"for step in range(3):\n    learn()\n    {guard}torch.cuda.empty_cache()\n", "import torch\n"
    )
    after = tried(program.text, never_emptying([program.at("empty_cache")]))
    assert after.split("learn()")[1].split() == ["if", "advance():", "pass"] * ("advance" in guard)
