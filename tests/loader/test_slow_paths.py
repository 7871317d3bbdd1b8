"""What Loader does not recognise still gives the right batches, with one warning that names it."""

import sys
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, IterableDataset, Subset, TensorDataset
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import v2

from tests.loader.helpers import assert_like_dataloader, assert_same, cifar, pictures
from tests.loader.own import own
from truestep import Loader

ROWS = torch.arange(36.0).view(12, 3)
PREPARED = {"num_workers": 1, "worker_init_fn": lambda worker: torch.set_printoptions(4)}


class Unusual(TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index].sinh()


class InBulk(TensorDataset):
    def __getitems__(self, indices):
        return [self.tensors[0][index] + 1 for index in indices]


class Relabelled(datasets.CIFAR10):
    def __getitem__(self, index):
        return super().__getitem__(index)[0], hash(index)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ROWS)


class Inverting(v1.ToTensor):
    def __call__(self, image):
        return torch.rsub(super().__call__(image), 1)


def hooked():
    pad = v1.Pad(1)
    pad.register_forward_hook(lambda module, inputs, output: output + 1)
    return pad


def around(*middle):
    return cifar(v1.Compose([v1.CenterCrop(8), v1.ToTensor(), *middle, v1.Normalize(0.5, 0.2)]))


def longest(samples):
    return max(len(sample) for sample in samples)


CASES = {
    "Unusual.__getitem__ cannot be batched at test_slow_paths.py.*Tensor.sinh": lambda: (
        Subset(Unusual(ROWS), [3, 1, 2]),
        {},
    ),
    "InBulk.*has a __getitems__": lambda: (InBulk(ROWS), {}),
    "Relabelled.*it calls hash": lambda: (cifar(v1.ToTensor(), cls=Relabelled), {}),
    "list has its own __getitem__.*cache=True": lambda: (list(ROWS), {}),
    "Stream is an IterableDataset": lambda: (Stream(), {"shuffle": False}),
    r"collate_fn \(longest\)": lambda: (ROWS, {"collate_fn": longest, **PREPARED}),
    "batch_size=None": lambda: (
        TensorDataset(ROWS),
        {"batch_size": None, "shuffle": False, "sampler": BatchSampler(range(12), 5, False)},
    ),
    "requires gradients": lambda: (ROWS.clone().requires_grad_(), {}),
    "strides": lambda: (ROWS.numpy()[::-1], {}),
    "dtype <U1": lambda: (np.array(list("abcdefg")), {}),
    "nest their fields": lambda: (ConcatDataset([ROWS, TensorDataset(ROWS)]), {"batch_size": 1}),
    "Lambda has no batched form": lambda: (around(v1.Lambda(lambda image: image.cumprod(0)[1:])), {}),
    "<lambda>.*RandomPerspective": lambda: (
        around(lambda x: x * x, v1.Pad(1), v1.RandomPerspective(p=0)),
        {},
    ),
    "Inverting": lambda: (cifar(v1.Compose([v1.Pad(1), Inverting(), v1.Pad(2)])), {}),
    "Pad has no batched form": lambda: (around(hooked()), {}),
    "expand=True": lambda: (around(v1.RandomRotation(40, expand=True), v1.CenterCrop(5)), {}),
    "RandomApply holds RandomPerspective": lambda: (around(v1.RandomApply([v1.RandomPerspective()])), {}),
    "RandomApply changes the size": lambda: (around(v1.RandomApply([v1.Pad(2)]), v1.CenterCrop(9)), {}),
    "box interpolation": lambda: (
        cifar(v1.Compose([v1.Resize(5, v1.InterpolationMode.BOX), v1.ToTensor()])),
        {},
    ),
    "target_transform": lambda: (
        cifar(v1.ToTensor(), target_transform=lambda t: {"name": hex(t), "t": t}),
        {},
    ),
    "batches the rest: target_transform": lambda: (
        cifar(v1.ToTensor(), target_transform=hash),
        {"num_workers": 1},
    ),
    "batches the rest: Lambda": lambda: (around(v1.Lambda(torch.sinh)), {"num_workers": 1}),
    "Lambda.*1 workers": lambda: (around(v1.Lambda(torch.sinh)), PREPARED),
}


@pytest.mark.parametrize("cause", CASES)
def test_the_batches_are_dataloaders_and_one_warning_names_the_cause(cause):
    dataset, arguments = CASES[cause]()
    with pytest.warns(UserWarning, match=cause) as caught:
        assert_like_dataloader(dataset, **arguments)
    (warning,) = [warning for warning in caught if "truestep" in str(warning.message)]
    assert warning.filename.endswith("helpers.py")


pytestmark = pytest.mark.filterwarnings("ignore:truestep")


@pytest.mark.parametrize(
    ("method", "arguments", "called"),
    [
        (lambda self, i: self.pairs[i], {"batch_size": 2}, True),
        (lambda self, i: self.pairs[i], {"batch_size": 20}, False),
        (lambda self, i: self.table[i], {"batch_size": 1}, False),
        (lambda self, i: self.ragged[i], {"batch_size": 20, "collate_fn": list}, True),
        (lambda self, i: torch.tensor(self.ragged[i]), {"batch_size": 20, "collate_fn": list}, False),
    ],
)
def test_the_method_itself_is_called_only_where_batching_would_cost_more(method, arguments, called):
    loader, calls = assert_like_dataloader(own(method), **arguments), []
    profiling = sys.getprofile()
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code is method.__code__))
    try:
        list(loader)
    finally:
        sys.setprofile(profiling)
    assert any(calls) == called


def test_only_the_unrecognised_step_runs_on_each_sample(monkeypatch):
    dataset, given = around(lambda image: given.append(image.shape) or image), []
    expected = list(DataLoader(dataset, 5))
    given.clear()
    for name in ("center_crop", "normalize"):
        monkeypatch.setattr(v1.functional, name, None)
    assert_same(list(Loader(dataset, 5)), expected)
    assert given == [(3, 8, 8)] * 24


def test_a_step_of_the_users_is_given_the_type_that_it_would_get_from_the_dataset():
    seen = []

    def note(value):
        seen.append(type(value).__name__)
        return value

    steps = [v2.Pad(1), note, np.array, note, v2.ToImage(), note, v2.ToPureTensor(), note]
    next(iter(Loader(cifar(v1.Compose(steps), target_transform=note))))
    assert seen == ["Image", "ndarray", "Image", "Tensor", "int"]


@pytest.mark.parametrize("arguments", [{}, {"num_workers": 1}, {"collate_fn": list}, {"batch_size": None}])
def test_transform_and_batch_transform_apply_off_the_fast_path(arguments):
    transform = v1.Compose([v1.ToTensor(), v1.Resize((6, 6))])
    samples = [{"image": pictures(8 + index % 2, 8, 3, seed=index), "id": str(index)} for index in range(9)]
    transformed = [{**sample, "image": transform(sample["image"])} for sample in samples]
    arguments = {"batch_size": 4, **arguments}
    loader = Loader(samples, transform=transform, batch_transform=lambda batch: [batch], **arguments)
    assert_same(list(loader), [[batch] for batch in DataLoader(transformed, **arguments)], atol=1e-6)
    assert len(iter(loader)) == len(loader)


def test_off_the_fast_path_each_sample_still_has_its_own_draw():
    (batch,) = Loader([torch.tensor([[[0.0, 1.0]]])] * 200, 200, transform=v2.RandomHorizontalFlip())
    assert 60 < batch[..., 0].sum() < 140


def test_persistent_workers_warn_of_a_stream_that_exceeds_its_length():
    class Long(Stream):
        def __len__(self):
            return 3

    loader = Loader(Long(), None, num_workers=1, persistent_workers=True)
    next(iter(loader))
    len(loader)
    with pytest.warns(UserWarning, match="was reported to be 3"):
        list(loader)


def test_persistent_workers_are_kept_until_the_transform_is_replaced():
    dataset = cifar(v1.ToTensor(), cls=Relabelled)
    loader = Loader(dataset, 24, num_workers=1, persistent_workers=True)
    assert iter(loader) is iter(loader)
    dataset.transform = v1.PILToTensor()
    assert next(iter(loader))[0].dtype == torch.uint8


@pytest.mark.parametrize(
    ("steps", "error"),
    [
        ([v1.PILToTensor(), v1.Normalize(0.5, 0.5)], TypeError),
        ([v1.RandomCrop(99), v1.ToTensor()], ValueError),
        ([v1.ToTensor(), v1.Normalize(0, 0)], ValueError),
        ([v1.ToTensor(), v1.ToTensor()], TypeError),
    ],
)
def test_a_misused_transform_raises_torchvisions_own_error(steps, error):
    with pytest.raises(error) as theirs:
        list(DataLoader(cifar(v1.Compose(steps))))
    with pytest.raises(error) as ours:
        list(Loader(cifar(v1.Compose(steps))))
    assert str(ours.value) == str(theirs.value)


def test_a_transform_that_is_set_later_is_warned_of_once():
    dataset = cifar(v1.ToTensor())
    loader = Loader(dataset, 5)
    dataset.transform = v1.Compose([v1.AugMix(), v1.ToTensor()])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(loader), list(loader)
    assert ["AugMix" in str(warning.message) for warning in caught] == [True]


def test_explain_shows_each_step_and_how_it_runs():
    assert Loader(cifar(v1.ToTensor()), 4, batch_transform=tuple.__call__).explain().splitlines()[:5] == [
        "Fast path: 24 samples",
        "CIFAR10",
        "  sample[0]: PIL[3, 12, 12] -> float32[3, 12, 12], 10.4 kB on cpu",
        "    ToTensor: batched",
        "  sample[1]: int64[], 192 bytes on cpu",
    ]
    mixed = Loader(around(v1.Lambda(torch.sinh)), 4).explain()
    assert "Lambda: per sample" in mixed
    assert "Normalize: batched" in mixed
    assert "DataLoader, because:\n  Unusual.__getitem__" in Loader(Unusual(ROWS)).explain()


@pytest.mark.parametrize("container", [np.array, list])
@pytest.mark.parametrize("version", [v1, v2])
def test_transform_takes_channels_first_arrays_as_tensors(container, version):
    images = pictures(4, 3, 5, 6)
    (batch,) = Loader(container(images), 4, transform=version.RandomHorizontalFlip(1))
    assert torch.equal(batch, torch.from_numpy(images).flip(3))


def test_transform_does_not_guess_at_arrays_whose_channels_may_be_last():
    with pytest.warns(UserWarning, match="put ToImage or ToTensor before it"):
        Loader(pictures(4, 5, 6, 3), 4, transform=v2.RandomHorizontalFlip(1))
