"""Loader holds and copies no more than DataLoader where a method only takes a little from its data."""

import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset
from torchvision import transforms as v1

from tests.loader.helpers import assert_fast_and_like_dataloader, assert_like_dataloader
from tests.loader.own import own
from truestep import Loader
from truestep.loader.sources import columns
from truestep.loader.transforms import chain

pytestmark = pytest.mark.usefixtures("small_batches_too")
PAD = v1.Pad(1)
VOLUMES = np.random.default_rng(0).random((4, 50, 64, 64), np.float32)


def window(self, i):
    series = self.volumes[i % 4]
    return series[i : i + 3] + series[i + 3, 0] + len(series)


def last_of_a_window(self, i):
    part = self.volumes[0, i : i + 20]  # shorter near the end
    return PAD(torch.from_numpy(part[-1])), part.shape[0]


def gathered_bytes(loader):
    """For each sample."""
    (part,) = loader._plan().parts
    program = part.trace.program
    stacked = [each.example for rule in program.rules.values() for each in rule.inputs]
    return sum(getattr(each, "nbytes", 8) for each in (*stacked, *(node.example for node in program.reads)))


@pytest.mark.parametrize(
    "method",
    [
        lambda self, i: self.volumes[i // 10][i % 10],
        lambda self, i: torch.from_numpy(self.volumes[i // 10])[i % 10] * 2,
        lambda self, i: torch.from_numpy(self.shards[i // 10])[i % 10],
        lambda self, i: self.shards[i % 4][:2].astype("f8"),
        lambda self, i: self.volumes[i % 4][:2],
        window,
    ],
    ids=["slices", "a view between", "shards", "a list", "a fixed part", "windows"],
)
@pytest.mark.filterwarnings("ignore:truestep.Loader runs")
def test_a_view_is_not_gathered_for_a_small_part_of_it(method):
    dataset = own(
        lambda self, i: PAD(torch.as_tensor(method(self, i))), volumes=VOLUMES, shards=list(VOLUMES)
    )
    loader = assert_like_dataloader(dataset)
    assert gathered_bytes(loader) < VOLUMES[0].nbytes / 5 and "Pad: batched" in loader.explain()


def test_with_no_transform_there_is_then_nothing_to_gain():
    with pytest.warns(UserWarning, match="off its fast path.* takes a little from a large view"):
        assert_like_dataloader(own(window, volumes=VOLUMES))
    assert_fast_and_like_dataloader(own(lambda self, i: self.volumes[i % 4][:2], volumes=VOLUMES))


@pytest.mark.filterwarnings("ignore:truestep.Loader")
def test_a_view_that_is_not_gathered_may_still_change_its_shape():
    assert_like_dataloader(own(last_of_a_window, volumes=VOLUMES))


def test_a_large_value_on_the_way_is_made_for_one_sample_at_a_time():
    dataset = own(lambda self, i: float((self.large[i % 2] * 2)[i]), large=np.ones((2, 1_500_000)))
    with pytest.warns(UserWarning, match="a batch would hold .* MB for each sample"):
        loader = Loader(dataset, 20)
    tracemalloc.start()
    assert [batch.tolist() for batch in loader] == [[2.0] * 20] * 2
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 * dataset.large[0].nbytes


def test_large_images_are_cropped_before_they_are_stacked(monkeypatch):
    def stack(values):
        assert values[0].shape == (1, 8, 8)
        return columns.stack(values)

    monkeypatch.setattr(chain, "stack", stack)
    steps = v1.Compose([v1.CenterCrop(8), v1.Pad(1)])
    images = list(torch.rand(40, 1, 200, 200))
    assert_fast_and_like_dataloader(own(lambda self, i: steps(self.large[i]), large=images))


def test_many_small_parts_are_left_to_dataloader():
    dataset = ConcatDataset([own(lambda self, i: self.table[i]) for _ in range(10)])
    assert_fast_and_like_dataloader(dataset, batch_size=64)
    with pytest.warns(UserWarning, match=r"too little from each of the ConcatDataset's 10 parts\.$"):
        assert_like_dataloader(dataset, batch_size=8)


@pytest.mark.parametrize(
    ("method", "left"),
    [
        (lambda self, i: self.rows[i], True),
        (lambda self, i: (self.rows[i]["x"], self.labels[i]), True),
        (lambda self, i: (self.rows[i]["x"], self.images[i], self.classes[i]), False),
        (lambda self, i: self.pairs[i], False),
    ],
    ids=["dicts", "tensors", "beside gathered fields", "arrays"],
)
def test_tensors_that_are_only_looked_up_are_left_to_the_dataset(method, left):
    loader = assert_fast_and_like_dataloader(own(method, rows=[{"x": torch.rand(3)} for _ in range(40)]))
    assert loader._plan().parts[0].trace.program.saves_work != left
