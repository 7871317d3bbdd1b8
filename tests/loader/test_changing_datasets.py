"""A followed __getitem__ gives DataLoader's batches although the dataset changes under it."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset, default_collate
from torchvision import transforms as v1

from tests.loader.helpers import (
    assert_fast_and_like_dataloader,
    assert_like_dataloader,
    assert_same,
    cifar,
    no_warning,
    pictures,
)
from tests.loader.own import COUNT, as_torchvision_does, own
from truestep import Loader
from truestep.loader.tracing import library

pytestmark = pytest.mark.usefixtures("small_batches_too")

SCALE = 1


def changeable(self, index):
    image = self.transform(Image.fromarray(self.pixels[index]))
    return (
        image * self.width,
        self.table[index] * (self.mean * SCALE),
        self.classes[index],
        self.doubled(index),
    )


CHANGES = [
    lambda data, patch: setattr(data, "scale", 2.0),
    lambda data, patch: setattr(data, "table", data.table + 1),
    lambda data, patch: data.mean.fill(3),
    lambda data, patch: data.classes.add_(1),
    lambda data, patch: data.transform.transforms.pop(),
    lambda data, patch: setattr(data.transform.transforms[0], "size", (3, 3)),
    lambda data, patch: setattr(data, "doubled", abs),
    lambda data, patch: patch.setattr(type(data), "width", 9),
    lambda data, patch: patch.setattr(type(data), "__getitem__", as_torchvision_does),
    lambda data, patch: patch.setitem(globals(), "SCALE", 5),
]


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: f"line {change.__code__.co_firstlineno}")
def test_a_change_in_the_middle_of_an_epoch_shows_in_the_next_batch(change):
    def history(cls):
        dataset, seen = own(changeable), []
        loader = cls(dataset, 5)
        with pytest.MonkeyPatch.context() as patch:
            for batch in loader:
                seen.append(batch)
                if len(seen) == 3:
                    change(dataset, patch)
            return seen, list(loader)

    with pytest.warns(UserWarning, match="changed during the epoch") as caught:
        assert_same(history(Loader), history(DataLoader))
    assert len(caught) == 1


def test_edits_that_leave_no_trace_show_in_the_next_epoch():
    dataset = own(
        lambda self, i: (self.table[i], self.labels[i], self.frame["a"].values[i], self.frame.iloc[i, 1])
    )
    loader = Loader(dataset, 5)
    list(loader)
    dataset.table[3], dataset.labels[4], dataset.frame["a"], dataset.frame.iloc[7, 1] = 0, 9, 1.5, -1
    assert_same(list(loader), list(DataLoader(dataset, 5)))


def edited_history(cls, dataset, edit, wrap=lambda dataset: dataset, **arguments):
    loader, seen = cls(wrap(dataset), 5, **arguments), []
    assert cls is DataLoader or loader.explain().startswith("Fast path")
    for batch in loader:
        seen.append(batch)
        if len(seen) == 2:
            edit(dataset)
    return seen, list(loader)


def assign(container, key, value):
    container[key] = value


# Samples 10 and 11 are in the very next batch, and 33 is in a later one.
EDITS = {
    "array": (lambda self, i: self.table[i], lambda data: assign(data.table, ([10, 33], 2), 7)),
    "one pixel": (as_torchvision_does, lambda data: assign(data.pixels, ([11, 33], 4, 3, 1), 7)),
    "window": (lambda self, i: self.series[i : i + 4], lambda data: assign(data.series, 30, 7)),
    "window by columns": (lambda self, i: self.columns[i : i + 9], lambda data: assign(data.columns, 30, 7)),
    "wide rows": (lambda self, i: self.wide[i], lambda data: assign(data.wide, ([10, 33], 5), 7)),
    "tensor's data": (lambda self, i: self.classes[i], lambda data: data.classes.data.add_(1)),
    "list": (as_torchvision_does, lambda data: data.labels.reverse()),
    "order": (lambda self, i: self.table[self.order[i]], lambda data: data.order.sort()),
    "order in a list": (lambda self, i: self.table[self.labels[i]], lambda data: data.labels.sort()),
    "dict": (lambda self, i: self.numbers[f"name{i}"], lambda data: data.numbers.update(name10=0, name33=0)),
    "record": (
        lambda self, i: self.table[self.features[i].size],
        lambda data: [setattr(data.features[at], "size", 0) for at in (10, 33)],
    ),
    "list in a list": (lambda self, i: len(self.ragged[i]), lambda data: data.ragged[33].append(0)),
    "array in a tuple": (lambda self, i: self.pairs[i][1] * 2, lambda data: data.table.fill(1)),
    "two indices": (lambda self, i: self.table[i, i % 6], lambda data: data.table.fill(1)),
    "converted whole": (lambda self, i: self.large.astype("f4")[i], lambda data: data.large.fill(1)),
    "converted list": (lambda self, i: torch.tensor(self.many)[i], lambda data: data.many.reverse()),
    "joined constant": (
        lambda self, i: np.concatenate([self.table[i], self.mean]),
        lambda data: data.mean.fill(1),
    ),
    "vocabulary": (
        lambda self, i: torch.tensor([self.letters[letter] for letter in self.text[i : i + 9]]),
        lambda data: data.letters.update(o=99),
    ),
    "constant cell": (lambda self, i: i * self.large[7, 7], lambda data: data.large.fill(1)),
    "large set": (lambda self, i: i in self.chosen, lambda data: data.chosen.discard(33)),
    "epoch in a tensor": (lambda self, i: i * self.epoch.item(), lambda data: data.epoch.numpy().fill(2)),
}
if int(pd.__version__.split(".")[0]) >= 3:
    EDITS["cell"] = lambda self, i: self.frame.iloc[i]["b"], lambda data: assign(data.frame.loc, (33, "b"), 0)
    EDITS["column"] = lambda self, i: self.frame["b"].values[i], lambda data: assign(data.frame, "b", 0)


@pytest.mark.filterwarnings("ignore:truestep")
@pytest.mark.parametrize("kind", EDITS)
def test_an_edit_in_place_shows_in_the_very_next_batch(kind):
    def history(cls):
        more = {"large": np.zeros((COUNT, 999)), "many": list(range(999)), "chosen": set(range(999))}
        more |= {"columns": np.arange(15e3).reshape(300, 50).T, "wide": np.zeros((COUNT, 2000))}
        return edited_history(cls, own(EDITS[kind][0], epoch=torch.ones(()), **more), EDITS[kind][1])

    assert_same(history(Loader), history(DataLoader))


@pytest.mark.parametrize(
    "arguments",
    [
        {"collate_fn": lambda samples: default_collate(samples)[::-1]},
        {"wrap": lambda dataset: TensorDataset(torch.ones(3, 6).double(), torch.arange(3)) + dataset},
    ],
    ids=["collate_fn", "ConcatDataset"],
)
def test_an_edit_shows_whatever_puts_the_samples_together(arguments):
    def history(cls):
        dataset = own(lambda self, i: (torch.from_numpy(self.table[i]), self.classes[i]))
        return edited_history(cls, dataset, lambda data: assign(data.table, 33, 7), **arguments)

    assert_same(history(Loader), history(DataLoader))


def test_files_that_are_reordered_during_an_epoch_keep_their_labels(tmp_path):
    for at in range(COUNT):
        Image.fromarray(pictures(6, 6, 3, seed=at)).save(tmp_path / f"{at}.png")

    def history(cls):
        dataset = own(
            lambda self, i: (self.transform(Image.open(self.files[i][0])), self.files[i][1]),
            files=[(str(tmp_path / f"{at}.png"), at) for at in range(COUNT)],
        )
        return edited_history(cls, dataset, lambda data: data.files.reverse())

    assert_same(history(Loader), history(DataLoader))


def curriculum(self, index):
    if self.epoch >= 2:
        return self.series[index : index + 2 + self.epoch]
    return self.table[(index + self.epoch) % COUNT]


@pytest.mark.parametrize("num_workers", [0, 1])
def test_set_epoch_takes_effect(num_workers):
    dataset = own(curriculum, epoch=0)
    loader = Loader(dataset, 5, num_workers=num_workers)
    for dataset.epoch in range(4):
        with no_warning():
            assert_same(list(loader), list(DataLoader(dataset, 5)))


@pytest.mark.filterwarnings("ignore:truestep")
def test_a_library_function_that_has_been_replaced_is_called(monkeypatch):
    dataset = own(lambda self, i: np.abs(self.table[i]))
    loader = Loader(dataset, 5)
    monkeypatch.setattr(np, "abs", lambda row: row + np.random.rand())
    np.random.seed(0)
    found = list(loader)
    np.random.seed(0)
    assert_same(found, list(DataLoader(dataset, 5)))


@pytest.mark.parametrize("make", [lambda: cifar(v1.ToTensor()), lambda: own(as_torchvision_does)])
def test_a_function_that_torchvisions_transforms_use_may_be_replaced(monkeypatch, make):
    plain = v1.functional.to_tensor
    monkeypatch.setattr(v1.functional, "to_tensor", lambda image: 1 - plain(image))
    with pytest.warns(UserWarning, match="to_tensor has been replaced"):
        assert_like_dataloader(make())


def test_a_function_is_followed_again_once_its_replacement_is_gone(monkeypatch):
    library._functions.cache_clear()
    plain = v1.functional.to_tensor
    with monkeypatch.context() as patches:
        patches.setattr(v1.functional, "to_tensor", lambda image: 1 - plain(image))
        assert_fast_and_like_dataloader(own(lambda self, i: torch.abs(self.images[i])))
    assert_fast_and_like_dataloader(own(lambda self, i: v1.functional.to_tensor(self.pixels[i])))


@pytest.mark.parametrize("before", [{}, {"later": None}, {"later": []}, {"later": [0]}], ids=str)
def test_a_dataset_may_be_made_ready_after_its_loader(before):
    dataset = own(lambda self, i: self.table[self.later[i]], **before)
    with no_warning():
        loader = Loader(dataset, 5)
        dataset.later = dataset.later if before.get("later") is not None else []
        dataset.later[:] = dataset.order.tolist()
        assert_same(list(loader), list(DataLoader(dataset, 5)))
    assert loader.explain().startswith("Fast path:")


def test_an_edit_of_a_record_array_shows_in_the_next_batch():
    dataset = own(lambda self, i: self.rows[i]["y"], rows=np.zeros(COUNT, [("x", "f4"), ("y", "i8")]))
    for number, batch in enumerate(Loader(dataset, 5)):
        assert batch.tolist() == [number] * 5
        dataset.rows["y"] += 1
