"""Methods put together at random, of operations that are followed and others, match DataLoader."""

import os
import random
import runpy
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from truestep import Loader

pytestmark = pytest.mark.usefixtures("small_batches_too")
SEEDS = int(os.environ.get("TRUESTEP_GENERATED_METHODS", 150))
COUNT = 23
# Arrays that default_collate cannot take, though there is only one right batch of them.
COLLATE_LIMITS = ("is negative", "uint64", "an integer is required")
HEADER = f"""
import random
import numpy as np, torch
from torch.nn import functional as F

class Generated(torch.utils.data.Dataset):
    def __init__(self):
        rng = np.random.default_rng(0)
        self.f64 = rng.normal(size=({COUNT} + 4, 2, 3)) * 9
        self.f32, self.u8 = self.f64.astype("f4")[:, ::-1].copy(), rng.integers(0, 256, self.f64.shape, "u1")
        self.i16 = np.asfortranarray(self.f64.astype("i2"))
        self.t32, self.t8 = torch.tensor(self.f32), torch.tensor(self.u8)
        self.t64 = torch.tensor(self.i16).long()
        self.numbers, self.floats = rng.integers(-3, 300, {COUNT}).tolist(), rng.random({COUNT}).tolist()
        self.mixed = [value if at % 11 != 5 else int(value) for at, value in enumerate(self.floats)]
        self.arrays = [row if at != 5 else row.astype("f4") for at, row in enumerate(self.f64.copy())]
        self.lists = [self.numbers[: 1 + at % 3] + [0.5] * (at == 5) for at in range({COUNT})]
        self.text, self.codes = "abcab" * 5, dict(a=1, b=300, c=-2)
        self.order, self.calls = rng.permutation({COUNT}), 0

    def __len__(self):
        return {COUNT}

    def __getitem__(self, i):
"""
TABLES = ["f64", "f32", "u8", "i16", "t32", "t64", "t8"]
INDICES = [
    "i",
    "-i - 1",
    "i // 2",
    "self.order[i]",
    "i : i + 2",
    "i, 1",
    "i, 0, 2",
    "i + 1 : i + 4, :, 0",
    "i, None",
    "i, ..., 1:",
]
INDICES += ["i, [1, 0]", "i, i % 2", "i : i + 4 : 2", "i - 2 : i + 1"]
READS = [f"self.{table}[{index}]" for table in TABLES for index in INDICES]
READS += [
    "i",
    "self.numbers[i]",
    "self.floats[i]",
    "self.mixed[i]",
    "self.arrays[i]",
    "self.order[i]",
    "2.5",
    "self.lists[i]",
    "self.numbers[i : i + 3]",
    "[self.codes[key] for key in self.text[i : i + 3]]",
] * 5
FOLLOWED = [
    *(f"c = a {op} b" for op in ["+", "-", "*", "/", "//", "%", ">", "=="] * 2),
    *(
        f"c = a {rest}"
        for rest in [
            "+ 1",
            "* 0.1",
            "/ 255",
            "** 2",
            "> 0.1",
            "- 200",
            "* self.f32[0]",
            "+ self.t64[0, 0, 0]",
        ]
    ),
    *(
        f"c = {name}(a)"
        for name in ["int", "float", "bool", "abs", "-", "np.array", "np.float32", "np.abs", "np.tanh"]
    ),
    *(
        f"c = torch.{name}(a)"
        for name in ["tensor", "as_tensor", "from_numpy", "FloatTensor", "sigmoid", "flatten"]
    ),
    *(
        f"c = a.{call}"
        for call in ["float()", "long()", "half()", "double()", "numpy()", "item()", "tolist()", "T"]
    ),
    *(
        f"c = a.{call}"
        for call in ["astype('f4')", "astype('u1')", "reshape(-1)", "copy()", "clone()", "sum()", "max()"]
    ),
    *(
        f"c = a.{call}"
        for call in ["mean(0)", "sum(axis=-1)", "flip(0)", "clip(-1, 1)", "unsqueeze(0)", "argmax()"]
    ),
    *(
        f"c = a[{index}]"
        for index in ["0", "-1", "::-1", "None", "..., :2", "[1, 0, 1]", "b", "a > 0", "i % 2"]
    ),
    *(
        f"c = {name}([a, b])"
        for name in ["np.array", "np.stack", "np.concatenate", "torch.tensor", "torch.stack", "torch.cat"]
    ),
    *(
        "c = np.maximum(a, b)",
        "c = torch.maximum(a, b)",
        "c = np.where(a > 0, a, b)",
        "c = torch.where(a > 0, a, b)",
    ),
    *(
        "c = np.pad(a, 1, 'edge')",
        "c = np.pad(a, 1, 'mean')",
        "c = np.roll(a, b)",
        "c = np.append(a, 0.5)",
        "c = np.clip(a, b, 9)",
    ),
    *(
        "c = F.pad(a, (1, 2))",
        "c = F.interpolate(a[None], 5, mode='linear')",
        "c = torch.tensor([a], dtype=torch.int16)",
    ),
    *(
        "c = a.shape[0]",
        "c, *_ = a",
        "c = a if isinstance(a, int) else b",
        "c = [a, b][1]",
        "c, b = b, a",
        "assert len(a) == 2; c = a",
    ),
    *(
        "c = a * 1; c += b",
        "c = a; c *= 2",
        "c = a + 0; a = c[:1]; c -= 1",
        "c = a.clone().mul_(b)",
        "c = a + 0; b = c; c += 1",
    ),
]
UNFOLLOWED = [
    *(
        "c = a if i % 3 else b",
        "c = -a if i == 5 else a",
        "c = a + random.random()",
        "c = a * np.random.rand()",
    ),
    *(
        "c = a + torch.rand(())",
        "self.calls += 1; c = a + self.calls",
        "a[0] = 1; c = a",
        "c = a; self.order[i] = 0",
    ),
    *(
        "c = np.sinh(a)",
        "c = a + hash(i)",
        "c = a.add_(1)",
        "c = [x for x in (a, b) if i > 20 or x is a][-1]",
    ),
]


def load(folder, lines):
    path = folder / f"generated{abs(hash(tuple(lines)))}.py"
    path.write_text(HEADER + "".join(f"        {line}\n" for line in lines))
    return runpy.run_path(str(path))["Generated"]


def generate(seed):
    """Lines that run for the first sample. They may fail for others, as real methods do."""
    choose, names = random.Random(seed), {}
    exec(HEADER + "        pass", names)
    names |= {"self": names["Generated"](), "i": 2}
    lines = []

    def add(candidates, then=""):
        while True:
            line, trial = choose.choice(candidates) + then, dict(names)
            try:
                exec(line, trial)
            except Exception:
                continue
            names.update(trial)
            return lines.append(line)

    add([f"a = {read}" for read in READS])
    add([f"b = {read}" for read in READS])
    for _ in range(choose.randint(1, 4)):
        add(
            UNFOLLOWED if choose.random() < 0.08 else FOLLOWED,
            choose.choice(["; a = c", "; a, b = c, a", "; b = c"]),
        )
    return [*lines, choose.choice(["return a, b", "return {'a': a, 'more': [b, i]}", "return c"])]


def outcome(cls, make):
    """Each batch or error, and what has become of the dataset."""
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    dataset, seen = make(), []
    loader = cls(dataset, 4, shuffle=True)
    batches = iter(loader)
    for _ in range(len(loader)):
        try:
            seen.append(next(batches))
        except Exception as error:
            uncollated = cls is DataLoader and any(text in str(error) for text in COLLATE_LIMITS)
            seen.append(None if uncollated else type(error).__name__)
    return seen, [getattr(dataset, name) for name in (*TABLES, "order", "calls")], loader


def assert_alike(found, expected):
    if expected is None:
        return
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert_alike(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_alike(*pair)
    elif isinstance(expected, str):
        assert found == expected
    else:
        torch.testing.assert_close(found, expected, equal_nan=True)


def test_generated_methods_give_dataloaders_batches_errors_and_side_effects(tmp_path):
    followed = 0
    for seed in range(SEEDS):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            lines = generate(seed)
            make = load(tmp_path, lines)
            (*found, loader), (*expected, _) = outcome(Loader, make), outcome(DataLoader, make)
            followed += loader.explain().startswith("Fast path")
        try:
            assert_alike(found, expected)
        except (AssertionError, ValueError) as error:
            pytest.fail("\n".join([f"seed {seed}:", *lines, str(error)]))
    assert SEEDS / 2 < followed < SEEDS
