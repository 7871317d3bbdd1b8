"""Ways in which a loader that works a batch at a time could differ from DataLoader without a sign."""

import functools
import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset
from torchvision import datasets, tv_tensors
from torchvision import transforms as v1
from torchvision.transforms import v2

from tests.loader.helpers import assert_like_dataloader, assert_same, cifar, epochs, pictures
from truestep import Loader

pytestmark = pytest.mark.filterwarnings("ignore:truestep")


class Own(Dataset):
    def __init__(self, rows, transform):
        self.rows, self.transform = rows, transform

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.transform(self.rows[index]), index


def masked():
    images = torch.from_numpy(pictures(24, 3, 8, 8))
    return [
        (image, {"mask": tv_tensors.Mask(image[0]), "id": torch.ones(1, 2).cumsum(1)}) for image in images
    ]


@pytest.mark.parametrize("arguments", [{}, {"cache": True}, {"cache": True, "batch_size": None}])
def test_a_mask_moves_with_its_image_and_other_fields_stay(arguments):
    steps = [v2.CenterCrop(7), v2.RandomHorizontalFlip(), torch.clone, v2.RandomCrop(5)]
    for image, more in Loader(masked(), **{"batch_size": 8, **arguments}, transform=v2.Compose(steps)):
        assert torch.equal(image[..., 0, :, :], more["mask"])
        assert more["id"][..., 0].eq(1).all()


def test_boxes_move_with_their_image():
    boxes = tv_tensors.BoundingBoxes([[0, 0, 2, 2]], format="XYXY", canvas_size=(8, 8))
    ((_, found),) = Loader([(torch.ones(1, 8, 8), boxes)], transform=v2.RandomHorizontalFlip(1))
    assert found.tolist() == [[[6, 0, 8, 2]]]


def test_a_transform_that_would_leave_the_mask_behind_is_refused():
    with pytest.raises(TypeError, match=r"RandomHorizontalFlip would move the image.*v2"):
        list(Loader(masked(), 8, transform=v1.RandomHorizontalFlip()))


class Rarely:
    def __init__(self, draw):
        self.steps = [{"draw": draw}]

    def __call__(self, row):
        return -row if self.steps[0]["draw"]() < 1e-9 else row


GLOBAL_RNG = np.random.default_rng(0)


def closed_over():
    rng = np.random.RandomState(0)
    return lambda: rng.rand()


@pytest.mark.parametrize(
    "draw",
    [random.Random(0).random, np.random.default_rng(0).random, closed_over(), lambda: GLOBAL_RNG.random()],
)
def test_a_rare_random_step_is_never_cached_wherever_its_generator_is(draw):
    with pytest.raises(ValueError, match="draws random numbers"):
        Loader(Own(torch.ones(16, 2), Rarely(draw)), cache=True)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_generator_sets_the_augmentation_only_where_it_would_seed_workers(num_workers):
    dataset = cifar(v1.Compose([v1.RandomCrop(12, 4), v1.ToTensor()]))

    def images(seed):
        generator = torch.Generator().manual_seed(42)
        return epochs(Loader(dataset, 24, True, generator=generator, num_workers=num_workers), 1, seed)[0][0][
            0
        ][0]

    assert torch.equal(images(0), images(0))
    assert torch.equal(images(0), images(1)) == bool(num_workers)


def test_a_cache_is_read_again_when_anything_that_the_dataset_reaches_changes():
    settings = {"scale": 1}
    inner = Own(torch.ones(40, 4), lambda row: row)
    outer = Own(inner, lambda pair: pair[0] * settings["scale"])
    loader = Loader(outer, 16, cache=True)
    for change in [
        lambda: setattr(inner, "transform", lambda row: 2 * row),
        lambda: settings.update(scale=3),
        lambda: inner.rows[13].zero_(),
        lambda: setattr(inner, "rows", np.ones((40, 4))),
        lambda: inner.rows[13].fill(5),
    ]:
        list(loader)
        change()
        assert_same(list(loader), list(DataLoader(outer, 16)))


@pytest.mark.parametrize("cls", [datasets.CIFAR10, TensorDataset, Subset])
def test_a_patched_getitem_is_used(monkeypatch, cls):
    name = "__getitems__" if cls is Subset else "__getitem__"
    plain = getattr(cls, name)

    @functools.wraps(plain)
    def patched(self, index):
        return plain(self, index)[::-1]

    monkeypatch.setattr(cls, name, patched)
    rows = TensorDataset(torch.rand(9), torch.arange(9))
    assert_like_dataloader(cifar(v1.ToTensor()) if cls is datasets.CIFAR10 else Subset(rows, range(9)))


class Turn:
    def __call__(self, image):
        self.turns = int(torch.randint(4, ()))
        return torch.rot90(image, self.turns, (1, 2))


def through_an_object():
    turn = Turn()
    return cifar(v1.Compose([v1.ToTensor(), turn]), target_transform=lambda _: turn.turns)


def through_a_variable():
    noise = 0

    def add(image):
        nonlocal noise
        noise = torch.rand(())
        return image + noise

    return cifar(v1.Compose([v1.ToTensor(), add, v1.Pad(1), v1.Lambda(lambda image: image * noise)]))


def test_a_step_may_write_every_sample_to_one_buffer():
    buffer = torch.empty(3, 12, 12)
    assert_like_dataloader(cifar(v1.Compose([v1.ToTensor(), buffer.copy_, v1.Normalize(1, 2)])))


@pytest.mark.parametrize("make", [through_an_object, through_a_variable])
def test_steps_that_share_state_see_each_sample_in_turn(make):
    assert "share state" in assert_like_dataloader(make()).explain()


@pytest.mark.parametrize("spoil", [lambda data: b"<html>404</html>", lambda data: data[: len(data) * 3 // 4]])
def test_a_corrupt_file_is_named_while_caching(tmp_path, spoil):
    (tmp_path / "a").mkdir()
    for index in range(20):
        Image.fromarray(pictures(32, 32, 3)).save(tmp_path / f"a/{index}.jpg")
    (tmp_path / "a/12.jpg").write_bytes(spoil((tmp_path / "a/12.jpg").read_bytes()))
    folder = datasets.ImageFolder(tmp_path, v1.Compose([v1.RandomResizedCrop(16), v1.ToTensor()]))
    with pytest.raises(OSError, match=r"12\.jpg"):
        list(Loader(folder, 8, cache=True))


@pytest.mark.parametrize("early", [False, True])
def test_a_subclass_keeps_attributes_that_are_named_like_loaders_arguments(early):
    class Augmenting(Loader):
        cache = "the subclass's own"

        def __init__(self, *arguments, transform):
            if early:
                self.transform, self.device = transform, "not a device"
            super().__init__(*arguments)
            if not early:
                self.transform, self.device = transform, "not a device"

        def __iter__(self):
            return (self.transform(batch[0]) for batch in super().__iter__())

    loader = Augmenting(TensorDataset(torch.zeros(8)), 4, transform=lambda x: x + 1)
    assert next(iter(loader)).tolist() == [1] * 4


def test_a_worker_init_fn_may_change_a_stock_dataset():
    def prepare(worker):
        torch.utils.data.get_worker_info().dataset.tensors = (torch.ones(9),)

    assert_like_dataloader(TensorDataset(torch.zeros(9)), num_workers=1, worker_init_fn=prepare)


def test_an_argument_that_is_set_later_takes_effect():
    loader = Loader(torch.zeros(4), 4)
    loader.batch_transform = torch.exp
    assert next(iter(loader)).tolist() == [1] * 4


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("wrapped", [False, True])
def test_making_a_loader_leaves_the_data_alone(cache, wrapped):
    rows, normalize = torch.ones(32, 3, 8, 8), v1.Normalize(0.5, 0.25, inplace=True)
    dataset = Own(rows, normalize)
    Loader(Own(dataset, lambda pair: pair[0]) if wrapped else dataset, 32, cache=cache)
    assert rows.eq(1).all()
    assert normalize.inplace
