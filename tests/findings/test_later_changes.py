"""What a program may do after the steps that a trial sees, as its source shows it."""

import pytest

from tests.findings.test_rewritten_formulas import Program
from truestep.analysis.code.changes import may_change
from truestep.analysis.code.compilable import may_keep_tensors
from truestep.analysis.code.layouts import is_written_to, shape_views
from truestep.trace.timeline import Frame

DATASET = """
from settings import config
class Rows:
    size: int = 3
    def __init__(self, paths):
        self.labels = []
        for path in paths:
            self.labels.append(path)
    def __getitem__(self, at):
        return self.transform(self.labels[at]) * scale * config["size"]
scale, rows = 1, Rows([])
rows.transform = first
loader = DataLoader(rows)
"""
CHANGES = [
    "rows.transform = second",
    "setattr(rows, 'transform', second)",
    "scale = 2",
    "config['size'] = 2",
    "def grow():\n    global scale\n    scale += 1",
    "def train(config):\n    for epoch in range(9): config.update(size=epoch)",
    "def spoil(): rows.labels.data.mul_(2)",
    "def main():\n    size = 1\n    collate = lambda batch: batch[:size]\n    for size in (2, 3): pass",
]
HARMLESS = [
    "for images, labels in loader: pass",
    "def show(): return [size for size in range(3)]",
    "def test():\n    labels = []\n    for each in loader: labels.append(each)",
    "def start(layer): torch.nn.init.zeros_(layer)",
    "config.epoch = 3",
]


@pytest.mark.parametrize("later", CHANGES + HARMLESS)
def test_a_change_to_what_samples_depend_on_counts_once_the_loader_exists(later):
    program, names = (
        Program(DATASET + later),
        {"labels", "transform", "scale", "config", "size", "nn", "torch"},
    )
    since = Frame("train.py", program.at("DataLoader").number, "<module>")
    assert may_change(program.source, since, names, names) == (later in CHANGES)


@pytest.mark.parametrize(
    ("code", "is_written"),
    [
        ("flat = x.view(-1)\nflat[:3] = 0", True),
        ("flat = x.view(-1)\nflat *= 2", True),
        ("flat = x.view(-1)\npart = flat[:3]\npart.data.zero_()", True),
        ("torch.nn.init.normal_(x.view(3, -1))", True),
        ("torch.add(y, 1, out=x.view(-1))", True),
        ("x = x.view(3, -1)\nx = head(x)\nx += 1", False),
        ("flat = x.view(-1)\ny[0] = flat[0]", False),
    ],
)
def test_a_write_through_a_view_is_followed_through_variables(code, is_written):
    line = Program(code).at(".view(")
    assert is_written_to(line.file, *shape_views(line)) == is_written


@pytest.mark.parametrize(
    ("code", "keeps"),
    [
        ("out = torch.cat([head(row) for row in x])", True),
        ("results['last'] = head(x)", True),
        ("out = torch.cat([head(row).cpu() for row in x])", False),
        ("out = [row.to('cuda') for row in head(x)[:0].tolist()]", False),
    ],
)
def test_a_models_results_may_be_kept_without_append(code, keeps):
    assert may_keep_tensors(Program(f"head.eval()\n{code}").source) == keeps
