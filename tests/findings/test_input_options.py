"""What `tune` may try on a loader: Loader in its place, a cache, and workers."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import truestep
from tests.findings.harm import edited, variables_of
from tests.findings.reading import reported
from truestep.capture.facts.dataset_state import names_read
from truestep.findings.fixes import batching
from truestep.findings.model import Explained
from truestep.findings.options.inputs import input_options

LOOP = "\nfor epoch in range(2):\n    for batch in loader:\n        learn(x, y)\n"
MADE = {
    "under another name": "from torch.utils.data import DataLoader as DL\nloader = DL(table(640), 64)",
    "in a dict": "loader = {n: torch.utils.data.DataLoader(table(n), 64) for n in (64, 640)}[640]",
    "by a helper for two": "def make(n, **more): return DataLoader(table(n), **more)\n"
    "other, loader = make(8), make(640, batch_size=64)",
    "through a variable": "kind: type[DataLoader] = DataLoader\nloader = kind(*(table(640), 64))",
    "through partial": "from functools import partial\nmake = partial(DataLoader, batch_size=64)\n"
    "loader = make(table(640))",
    "through a default": "def make(kind=DataLoader):\n    return kind(table(640), 64)\nloader = make()",
}
BUSY = """
class Busy(Dataset):
    def __init__(self): self.length = 30_000
    def __len__(self): return 32
    def __getitem__(self, at): return torch.tensor([work(self.length), at])
def work(length): return sum(n * n for n in range(length + extra))
extra = 0
options = dict(batch_size=4, num_workers=0)
loader = [DataLoader(Busy(), **options) for _ in range(1)][0]
"""


def offered(recorded, cores=1):
    """Each option, with the loader that its script then has."""
    source = recorded.script.path.read_text("utf-8")
    for option in input_options(reported(recorded, cores).loops[0]):
        assert not option.changes_results
        yield option, variables_of(edited(source, option).partition("\nfor epoch")[0])["loader"]


@pytest.mark.parametrize("name", MADE)
def test_one_word_is_changed_wherever_the_class_is_named(saved, name):
    ((option, loader),) = offered(saved(MADE[name] + LOOP))
    assert type(loader) is truestep.Loader and loader.batch_size == 64
    assert [each.code.count("truestep") for each in option.fix.edits] == [1, 1]


@pytest.mark.parametrize(
    "made",
    [
        "loader = DataLoader(list(range(640)), 64)",
        "class Own(DataLoader): pass\nloader = Own(table(640), 64)",
        "loader = DataLoader(table(12), None)",
    ],
    ids=["a list", "a subclass", "no batches"],
)
def test_one_word_is_not_offered_where_it_cannot_gain(saved, made):
    assert not [each for each, loader in offered(saved(made + LOOP)) if not getattr(loader, "cache", 0)]


@pytest.mark.filterwarnings("ignore:truestep.Loader", "ignore:This DataLoader will create")
@pytest.mark.parametrize(
    ("change", "safe"),
    [("", True), ("    extra += 1", False), ("    loader.dataset.length += 1", False)],
    ids=["left alone", "a variable changes", "an attribute changes"],
)
def test_workers_are_a_promise_for_a_dataset_that_nothing_changes(saved, change, safe):
    loaders = [
        loader for each, loader in offered(saved(BUSY + LOOP + change), 4) if each.id == "worker-count"
    ]
    assert [(each.num_workers, each.persistent_workers) for each in loaders] == [(4, True)] * safe


@pytest.mark.filterwarnings("ignore:truestep.Loader")
@pytest.mark.parametrize("count", [64, 6_400_000])
def test_only_a_small_dataset_is_cached(saved, count):
    body = f"""
class Rows(Dataset):
    def __len__(self): return {count}
    def __getitem__(self, at): return torch.tensor([sum(range(at % 9, n)) for n in range(100)])
loader = DataLoader(Rows(), 4)
for step, batch in enumerate(loader):
    learn(x, y)
    if step == 15: break
"""
    options = input_options(saved(body).report.loops[0])
    assert any("cache=True" in each.fix.code for each in options) == (count == 64)


def test_a_cache_that_would_not_fit_is_a_sketch(saved, monkeypatch):
    recorded = saved(BUSY + "loader = DataLoader(Busy(), 4)" + LOOP)
    for size in 1e3, 1e9:
        monkeypatch.setattr(batching, "_batch_bytes", lambda _, size=size: size)
        fix = batching.handover_of(recorded.report.loops[0].fetching, Explained()).fix
        assert "cache=True" in fix.code and bool(fix.edits) == (size < 1e9)


class Rows(TensorDataset):
    def __getitem__(self, at):
        return self.helper(at)


def counting(at):
    counting.calls = at


@pytest.mark.parametrize(
    ("held", "is_known"),
    [
        (lambda at: torch.rand(1) * at, True),
        (lambda at, own=torch.Generator(): torch.rand(1, generator=own), False),  # noqa: B008
        (lambda at, rest=iter([1]): next(rest), False),  # noqa: B008
        (lambda at: torch.ones(1).cuda(), False),
        (torch.nn.Linear(1, 1), False),
        (counting, False),
    ],
    ids=["torch's generator", "its own", "an iterator", "a GPU", "a model", "a counter"],
)
def test_what_samples_depend_on_is_known_only_without_state(held, is_known):
    dataset = Rows(torch.ones(4))
    dataset.helper = held
    assert ("helper" in (names_read(DataLoader(dataset)) or ())) == is_known
