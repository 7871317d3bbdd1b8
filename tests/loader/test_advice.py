"""What the profiler is told about a DataLoader agrees with what Loader then does."""

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset
from torchvision import datasets
from torchvision import transforms as v1

from tests.loader.helpers import cifar
from truestep import Loader
from truestep.loader.advice import Advice, advise


class Unreadable(Dataset):
    transform = v1.Compose([v1.RandomRotation(8), v1.RandomRotation(8, expand=True), abs])

    def __len__(self):
        return 4

    def __getitem__(self, index):
        raise AssertionError("a sample was read")


def test_a_recognised_dataset_is_fast_as_it_is():
    dataset = Subset(cifar(v1.Compose([v1.RandomCrop(8), v1.ToTensor()])), [1, 2])
    state = torch.get_rng_state()
    assert advise(DataLoader(dataset, shuffle=True)) == Advice(
        True, True, ("RandomCrop", "ToTensor"), (), (), True
    )
    assert torch.equal(torch.get_rng_state(), state)
    assert Loader(dataset).explain().startswith("Fast path:")


def test_steps_with_no_batched_form_are_named():
    advice = advise(DataLoader(cifar(v1.Compose([v1.AugMix(), v1.ToTensor()])), num_workers=1))
    assert (advice.source_is_fast, advice.per_sample_transforms, advice.obstacles) == (True, ("AugMix",), ())


def test_image_files_are_not_taken_for_samples_in_memory(tmp_path):
    """The profiler would predict that their decoding goes away."""
    (tmp_path / "cats").mkdir()
    (tmp_path / "cats" / "unread.jpg").touch()
    advice = advise(DataLoader(datasets.ImageFolder(tmp_path, v1.ToTensor())))
    obstacles = ("ImageFolder decodes a file for each sample",)
    assert advice == Advice(False, True, ("ToTensor",), (), obstacles, True)


def test_a_dataset_of_the_users_own_is_cacheable_and_is_not_read():
    obstacles = ("Unreadable has its own __getitem__",)
    names = ("RandomRotation", "abs")
    assert advise(DataLoader(Unreadable())) == Advice(False, True, names, names, obstacles, True)


def test_a_collate_fn_is_an_obstacle():
    advice = advise(DataLoader(TensorDataset(torch.ones(3)), collate_fn=sorted))
    assert (advice.source_is_fast, advice.default_collate) == (True, False)
    assert advice.obstacles == ("collate_fn (sorted) needs the samples one by one",)


def test_an_iterable_dataset_is_not_cacheable():
    class Stream(IterableDataset):
        def __iter__(self):
            raise AssertionError("a sample was read")

    obstacles = ("Stream is an IterableDataset",)
    assert advise(DataLoader(Stream())) == Advice(False, False, (), (), obstacles, True, stays_slow=True)


def test_a_dataset_that_fails_under_inspection_gets_no_advice():
    class Touchy(Unreadable):
        @property
        def transform(self):
            raise RuntimeError("not yet")

    advice = advise(DataLoader(Touchy()))
    assert not advice.source_is_fast
    assert not advice.cacheable
    assert "not yet" in advice.obstacles[0]
