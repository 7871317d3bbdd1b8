"""Batches belong to the user, errors reach the user, and nothing is left behind."""

import gc
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, SubsetRandomSampler, TensorDataset
from torchvision import transforms as v1

from tests.loader.helpers import assert_like_dataloader, assert_same, cifar, epochs
from tests.loader.own import own
from truestep import Loader
from truestep.loader import feeds


def large(*more):
    """Large enough for threads and reused memory: 48 batches of 16 are 3 MB each."""
    return cifar(v1.Compose([*more, v1.ToTensor(), v1.Pad(60)]), count=768, size=8)


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    monkeypatch.setattr("truestep.loader.loader.thread_count", lambda *_: 3)


def helpers():
    return [thread for thread in threading.enumerate() if thread.name == "truestep-loader"]


@pytest.mark.parametrize(
    "keep",
    [lambda x: x, lambda x: x[3, :, 60:68], lambda x: x.numpy()[3], lambda x: x.detach().view(-1)],
    ids=["the batch", "a view", "a NumPy view", "detached"],
)
def test_whatever_is_kept_of_a_batch_is_never_overwritten(keep):
    loader = Loader(large(), 16, shuffle=True)
    kept = [(keep(x), keep(x.clone())) for _ in range(2) for at, (x, _) in enumerate(loader) if at % 9 == 0]
    assert all(np.array_equal(found, expected) for found, expected in kept)


def test_threads_make_the_batches_that_one_thread_makes(monkeypatch):
    def sums():
        loader = Loader(large(v1.RandomRotation(30)), 50, shuffle=True, batch_transform=lambda b: b[0].sum(2))
        return epochs(loader, 1)

    threaded = sums()
    monkeypatch.setattr("truestep.loader.loader.thread_count", lambda *_: 1)
    assert_same(sums(), threaded)


@pytest.mark.filterwarnings("ignore:truestep")
@pytest.mark.parametrize("transform", [None, v1.Normalize(1, 2, inplace=True), lambda x: x.add_(1)])
@pytest.mark.parametrize("cache", [False, True])
def test_editing_a_batch_never_changes_the_dataset(transform, cache):
    rows = torch.ones(8, 1, 2, 2)
    loader = Loader(list(rows) if cache else rows, 8, transform=transform, cache=cache)
    first = next(iter(loader)).clone()
    next(iter(loader)).zero_()
    assert torch.equal(next(iter(loader)), first)
    assert rows.eq(1).all()


def test_editing_one_batch_does_not_disturb_autograd_for_another():
    weight = torch.ones(2, requires_grad=True)
    first, second, *_ = Loader(torch.ones(20, 2), 4)
    loss = (first * weight).sum()
    second.mul_(weight)
    (loss + second.sum()).backward()
    assert weight.grad.tolist() == [8, 8]


def test_changes_to_the_dataset_between_epochs_take_effect():
    dataset = cifar(v1.Compose([v1.ToTensor()]))
    subset = Subset(dataset, [1, 2, 3, 4])
    loader = Loader(subset, 3)
    changes = [
        lambda: setattr(dataset, "transform", v1.Compose([v1.Pad(1), v1.PILToTensor()])),
        lambda: setattr(dataset.transform.transforms[0], "padding", 2),
        lambda: dataset.transform.transforms.append(v1.CenterCrop(5)),
        lambda: dataset.data[2].fill(7),
        lambda: setattr(dataset, "data", dataset.data[::-1].copy()),
        lambda: dataset.targets.__setitem__(1, 99),
        lambda: dataset.targets.__setitem__(1, 99.0),
        lambda: subset.indices.append(9),
    ]
    for change in changes:
        list(loader)
        change()
        assert_same(list(loader), list(DataLoader(subset, 3)))


def test_two_epochs_can_run_at_once():
    loader = Loader(large(), 16)
    assert all(torch.equal(one[0], other[0]) for one, other in zip(loader, loader, strict=True))


def test_an_error_in_a_thread_reaches_the_loop(monkeypatch):
    failed = threading.Event()

    def gather(*arguments):
        if threading.current_thread() is threading.main_thread():
            failed.wait(10)
        else:
            failed.set()
            raise OSError("the disk has gone")

    monkeypatch.setattr(feeds, "_gatherer", lambda data: gather)
    with pytest.raises(OSError, match="the disk has gone"):
        list(Loader(torch.zeros(64, 100_000), 16))


@pytest.mark.filterwarnings("ignore:truestep")
def test_the_epoch_goes_on_after_an_error_in_one_batch():
    def picky(row):
        if row == 3:
            raise KeyError("bad sample")
        return row

    batches = iter(Loader(torch.arange(6), 2, transform=picky))
    assert next(batches).tolist() == [0, 1]
    with pytest.raises(KeyError, match="bad sample"):
        next(batches)
    assert next(batches).tolist() == [4, 5]


def test_leaving_an_epoch_leaves_no_thread_or_memory_even_without_the_garbage_collector():
    loader = Loader(large(), 16)
    list(loader)
    gc.collect()
    assert not helpers()
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(5):
            for _ in loader:
                assert helpers()
                break
        del _
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert not helpers()
    assert held < 1e6 < 6e6 < peak < 30e6


def test_a_script_can_end_in_the_middle_of_an_epoch_and_plain_tensors_need_no_numba_or_torchvision():
    script = """
import sys, torch, truestep
from truestep.loader.advice import advise
loader = truestep.Loader(torch.zeros(400, 100_000), 16)
advise(loader)
batches = iter(loader)
next(batches)
print([name for name in ("numba", "torchvision", "truestep.capture") if name in sys.modules])
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=100)
    assert (result.returncode, result.stdout, result.stderr) == (0, "[]\n", "")


def mismatched():
    dataset = TensorDataset(torch.ones(5), torch.ones(5))
    dataset.tensors = torch.ones(5), torch.ones(4)
    return dataset


def short_of_labels():
    dataset = cifar(v1.ToTensor())
    dataset.targets.pop()
    return dataset


class Boastful(TensorDataset):
    def __len__(self):
        return 9


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda: Loader(mismatched()), ValueError, r"different lengths: \[5, 4\]"),
        (lambda: Loader(short_of_labels()), ValueError, r"CIFAR10 have different lengths: \[24, 23\]"),
        (lambda: Loader(Boastful(torch.ones(5))), ValueError, "holds 5 samples"),
        (lambda: Loader(ConcatDataset([torch.ones(4, 2), torch.ones(4, 3)]), 2), ValueError, "ragged"),
        (lambda: Loader(Subset(torch.ones(4), [1, 4])), ValueError, "index 4 is out of range"),
        (lambda: Loader(torch.tensor(1.0)), ValueError, "first dimension"),
        (lambda: Loader(x for x in range(3)), TypeError, "dataset must be"),
        (lambda: Loader(torch.ones(4), transform=[v1.Pad(1)]), TypeError, "Compose"),
        (lambda: Loader(torch.ones(4), transform=v1.ToTensor), TypeError, "transform must be"),
        (lambda: Loader(torch.ones(4), batch_transform=3), TypeError, "batch_transform must be"),
        (lambda: Loader(torch.ones(4), cache="disk"), TypeError, "cache must be"),
        (lambda: Loader(torch.ones(4), device_memory="4GB"), TypeError, "number of bytes"),
        (lambda: Loader(torch.ones(4), device_memory=0.5), ValueError, "number of bytes"),
        (lambda: Loader(torch.ones(4), device="gpu"), ValueError, "does not name a device"),
        (lambda: Loader(torch.ones(4), device="cuda:99"), ValueError, "cuda:99"),
        (lambda: Loader(torch.ones(4), 0), ValueError, "batch_size"),
        (lambda: list(Loader(torch.ones(4), batch_transform=lambda b: None)), TypeError, "returned None"),
        (lambda: iter(Loader(cifar())), TypeError, "ToTensor"),
    ],
)
def test_bad_input_is_refused_before_any_work(make, error, cause):
    with pytest.raises(error, match=cause):
        make()


@pytest.mark.parametrize("index", [24, -25, 2**40])
def test_an_index_out_of_range_raises_at_its_own_batch(index):
    batches = iter(Loader(cifar(v1.ToTensor()), 2, sampler=[0, 1, 2, index], num_workers=1))
    assert next(batches)[1].tolist() == [0, 1]
    with pytest.raises(IndexError, match=r"out of (range|bounds)"):
        next(batches)


@pytest.mark.filterwarnings("ignore:truestep.Loader")
@pytest.mark.parametrize("cache", [False, True])
def test_an_index_outside_the_length_means_what_the_dataset_makes_of_it(cache):
    shorter = type("Shorter", (TensorDataset,), {"__len__": lambda self: 4})(torch.arange(9))
    sampler = SubsetRandomSampler([0, 1, 2, 3, -1, 6])
    for dataset in (shorter, own(lambda self, i: i * 2)):
        assert_like_dataloader(dataset, cache=cache, batch_size=2, shuffle=False, sampler=sampler)


@pytest.mark.parametrize("make", [lambda: cifar(v1.ToTensor()), large])
def test_a_batch_taken_in_inference_mode_leaves_the_later_ones_fit_for_training(make):
    batches = iter(Loader(make(), 8))
    with torch.inference_mode():
        next(batches)
    assert not any(field.is_inference() for batch in batches for field in batch)
