"""A dataset's own __getitem__ is followed and run on whole batches, with DataLoader's results."""

import os
import random
from collections import defaultdict

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    default_collate,
)
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import functional as TF
from torchvision.transforms import v2

from tests.loader.helpers import (
    assert_fast_and_like_dataloader,
    assert_like_dataloader,
    assert_same,
    cifar,
    epochs,
    no_warning,
    pictures,
    stock,
)
from tests.loader.own import COUNT, as_torchvision_does, own
from truestep import Loader

pytestmark = pytest.mark.usefixtures("small_batches_too")


def in_place_on_a_copy(self, index):
    image = self.pixels[index].astype(np.float32)
    image /= 255
    image = torch.from_numpy(image).permute(2, 0, 1)
    return image.sub_(0.5).div_(2)


def builds_a_dict(self, index):
    name, row = self.pairs[index]
    sample = {key: torch.tensor(value[index]) for key, value in {"row": self.table, "n": self.labels}.items()}
    sample["name"] = f"{name}-{index:03d}"
    if row.shape != (6,) or not isinstance(name, str):
        raise ValueError(name)
    sample.update(first=row[0], parts=[row[at : at + 2] for at in range(2)])
    return sample


def reads_a_row(self, index):
    row = self.mixed.iloc[index]
    return torch.tensor(row[["a", "c"]].values.astype(np.float32)), row.b, row["name"], float(row["a"])


def encodes_text(self, index):
    numbers = [self.letters[letter] for letter in self.text[index : index + 9]]
    return torch.tensor(numbers[:-1], dtype=torch.long), torch.tensor(numbers[1:]), numbers[0], numbers


def retries(self, index):
    for attempt in range(3):
        if attempt == 0:
            continue
        try:
            first, *others, last = self.table[index]
            break
        except OSError:
            index += 1
    else:
        raise OSError
    total: float
    with torch.no_grad():
        total = first + last
    return total, others, attempt


BATCHED = [
    encodes_text,
    retries,
    lambda self, i: [self.numbers[name] for name in (self.records[i].name, "name3")],
    as_torchvision_does,
    in_place_on_a_copy,
    builds_a_dict,
    reads_a_row,
    lambda self, i: (self.table[i], self.images[i], self.labels[i], i, 0, "text"),
    lambda self, i: (torch.tensor(self.table[i], dtype=torch.float32), torch.LongTensor([self.labels[i]])),
    lambda self, i: (self.table[i, :-1], self.table[i, -1], int(self.classes[i]), self.classes[i].item()),
    lambda self, i: (self.series[i : i + 8], self.series[i + 8, 0], self.series.T[:, i + 1 : i + 4]),
    lambda self, i: (self.tokens[i * 5 : (i + 1) * 5], self.tokens[i * 5 + 1 : i * 5 + 6]),
    lambda self, i: (self.table[self.order[i]], self.table[-i - 1], self.table[i // 2], i / 3, i % 2 == 0),
    lambda self, i: ((self.table[i] - self.mean) / self.table[i].std(), np.clip(self.table[i], 0, 1)),
    lambda self, i: (self.pixels[i].transpose(2, 0, 1)[::-1] / 255, self.pixels[i].reshape(-1)),
    lambda self, i: (np.concatenate([self.table[i], self.mean]), np.pad(self.table[i], 2, constant_values=7)),
    lambda self, i: (
        self.images[i] * self.labels[i],
        self.images[i] * self.classes[i],
        self.images[i] > i / 40,
    ),
    lambda self, i: F.pad(F.interpolate(self.images[i][None], size=9)[0], (1, 2), value=3),
    lambda self, i: (
        F.one_hot(self.classes[i], 5).float(),
        torch.cat([self.images[i], self.images[i].flip(2)]),
    ),
    lambda self, i: v1.Compose([v1.ToPILImage(), v1.Pad(self.scale), v1.ToTensor()])(self.pixels[i]),
    lambda self, i: TF.normalize(
        TF.to_tensor(Image.fromarray(self.pixels[i, :, :, 0]).convert("RGB")), 0.5, 2
    ),
    lambda self, i: v2.ToDtype(torch.float32, scale=True)(v2.ToImage()(self.pixels[i])) + 1,
    lambda self, i: v1.Compose([v1.ToTensor(), v1.Lambda(torch.flatten)])(self.pixels[i]),
    lambda self, i: (*self.inner[self.order[i]], self.doubled(i, by=self.width)),
    lambda self, i: (
        self.records[i].value,
        self.numbers[self.records[i].name],
        self.records[i],
        self.pairs[i],
    ),
    lambda self, i: (torch.tensor(self.features[i].ids), self.features[i].ids, self.features[i].size),
    lambda self, i: (
        self.frame.iloc[i].values,
        self.frame.iloc[i, 1],
        self.frame.values[i],
        self.frame["c"][i],
    ),
    lambda self, i: (self.shuffled.loc[i, "a"], self.shuffled.name.iloc[i], self.shuffled.b[i]),
]


@pytest.mark.parametrize("method", BATCHED, ids=lambda method: f"line {method.__code__.co_firstlineno}")
def test_usual_methods_are_batched(method):
    assert "by following" in assert_fast_and_like_dataloader(own(method)).explain()


def test_a_followed_method_is_not_called_for_each_sample(monkeypatch):
    loader = Loader(own(as_torchvision_does), 8)
    expected = list(DataLoader(loader.dataset, 8))
    monkeypatch.setattr(Image, "frombuffer", None)
    assert_same(list(loader), expected)


def test_a_subclass_that_extends_a_stock_dataset_is_batched():
    class Indexed(datasets.CIFAR10):
        def __getitem__(self, index):
            return (*super().__getitem__(index), index)

    assert_fast_and_like_dataloader(cifar(v1.ToTensor(), cls=Indexed))


def test_a_wrapper_of_mnist_is_batched():
    grey = {"data": torch.from_numpy(pictures(COUNT, 6, 6)), "targets": torch.arange(COUNT)}
    inner = stock(datasets.MNIST, v1.ToTensor(), **grey)
    assert_fast_and_like_dataloader(own(lambda self, i: self.inner[self.order[i]], inner=inner))


def test_interpolation_differs_at_most_in_the_last_bit():
    dataset = own(lambda self, i: F.interpolate(self.images[i][None], size=(9, 13), mode="bilinear")[0])
    assert_fast_and_like_dataloader(dataset, batch_size=16, atol=2e-7)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_windows_over_an_array_that_is_stored_by_columns(num_workers):
    series = np.asfortranarray(np.arange(18e3).reshape(60, 5, 60))[3:]
    dataset = own(lambda self, i: (self.series[i : i + 9], self.series[i + 2 : i + 6, 1:4, 0]), series=series)
    assert_fast_and_like_dataloader(dataset, num_workers=num_workers)


def test_it_works_under_subsets_and_beside_other_datasets():
    dataset = own(lambda self, i: (self.images[i], self.classes[i]))
    assert_fast_and_like_dataloader(
        Subset(dataset, dataset.order[:9]) + TensorDataset(dataset.images, dataset.classes)
    )


def test_each_sample_and_each_call_has_its_own_draw_and_a_result_is_shared():
    def views(self, index):
        first = self.transform(self.images[0 * index])
        return first, self.transform(self.images[0 * index]), first + 1, first

    with no_warning():
        ((first, second, shifted, again),) = Loader(own(views, transform=v1.RandomCrop(3)), COUNT)
    assert len(first.unique(dim=0)) > 10
    assert not torch.equal(first, second)
    assert torch.equal(shifted, first + 1)
    assert torch.equal(again, first)
    first.zero_()
    assert again.any()


def counts(self, index):
    self.scale += 1
    return self.table[index] * self.scale


def edits_the_data(self, index):
    row = self.table[index]
    row *= 2
    return row


def edits_through_a_view(self, index):
    row = self.table[index].copy()
    head = row[:2]
    head += 1
    return row


def edits_a_constant(self, index):
    target = torch.zeros(5)
    target[self.labels[index]] = 1
    return self.transform(Image.fromarray(self.pixels[index])), target


def branches(self, index):
    return self.table[index] if self.labels[index] else -self.table[index]


def rarely_branches(self, index):
    return -self.table[index] if index == 13 else self.table[index]


def recovers(self, index):
    try:
        return 1 / (index - 13)
    except ZeroDivisionError:
        return 0.0


def seeds_its_transforms(self, index):
    torch.manual_seed(index)
    return v1.RandomCrop(3)(self.images[index])


def asks_forgiveness(self, index):
    try:
        self.numbers[f"name{index + 99 * (index == 13)}"]
    except KeyError:
        return -1
    return index


def measures_a_window(self, index):
    start = index + 35 * (index == 13)
    return index if len(self.series[start : start + 4]) == 4 else -1


def seed_by_content(image):
    torch.manual_seed(int(image.sum() * 99))
    return image


class IntoOneBuffer:
    def __call__(self, image):
        self.buffer = getattr(self, "buffer", image).copy_(image)
        return self.buffer


NOT_BATCHED = [
    lambda self, i: v1.Compose([v1.ToTensor(), self.buffering, v1.Normalize(1, 2)])(self.pixels[i]),
    lambda self, i: sum([self.letters[letter] for letter in self.text[i - 3 : i + 9 * (i % 13)]]),
    lambda self, i: torch.tensor(self.ragged[i][: i % 13] + [0.5] * (i == 13)).sum(),
    asks_forgiveness,
    measures_a_window,
    lambda self, i: v1.Compose([v1.ToTensor(), seed_by_content, v1.RandomCrop(3)])(self.pixels[i]),
    lambda self, i: self.series[i - 2 : i + 1].sum(0),
    lambda self, i: self.pixels[i, 0, 0, 0] + self.pixels[i, 0, 0, 1] * np.uint8(3),
    lambda self, i: self.pixels[i, 0, 0] * self.labels[i] + int(self.pixels[i, 0, 0, 0]) * 300 // 299 % 99,
    counts,
    edits_the_data,
    edits_through_a_view,
    edits_a_constant,
    branches,
    rarely_branches,
    recovers,
    seeds_its_transforms,
    lambda self, i: self.table[i] + random.random() + np.random.rand(),
    lambda self, i: self.images[i] + torch.randn_like(self.images[i]),
    lambda self, i: self.images[i].mul_(2),
    lambda self, i: v1.Normalize(0.5, 2, inplace=True)(self.images[i]),
    lambda self, i: np.add(self.table[i], 1, self.table[i]),
    lambda self, i: self.labels.pop(),
    lambda self, i: self.counter[i % 3] + len(self.counter),
    lambda self, i: self.series[i : i + 11].sum(0),
    lambda self, i: i * 2**70 // 2**69,
    lambda self, i: self.table[i][self.table[i] > 0].sum(),
    lambda self, i: self.classes[i] * (0.5 if i else 1),
    lambda self, i: self.images[i].half() * self.table[i, 0].item(),
]


@pytest.mark.filterwarnings("ignore:.*truestep", "ignore:overflow")
@pytest.mark.parametrize("method", NOT_BATCHED, ids=lambda method: f"line {method.__code__.co_firstlineno}")
def test_other_methods_give_dataloaders_batches_and_side_effects(method):
    def history(cls):
        random.seed(0), np.random.seed(0)
        dataset = own(
            method,
            counter=defaultdict(int),
            buffering=IntoOneBuffer(),
            labels=list(range(200)) if "pop" in method.__code__.co_names else [at % 5 for at in range(COUNT)],
        )
        return (
            epochs(cls(dataset, 5, shuffle=True)),
            torch.from_numpy(dataset.table),
            dataset.images,
            dataset.scale,
        )

    assert_same(history(Loader), history(DataLoader))


def test_the_line_that_ends_the_batching_is_named():
    line = branches.__code__.co_firstlineno + 1
    with pytest.warns(UserWarning, match=rf"test_own_classes.py:{line}: it branches on a value"):
        assert f"test_own_classes.py:{line}" in Loader(own(branches)).explain()


def test_what_comes_before_an_unknown_call_stays_batched(monkeypatch):
    def noisy(self, index):
        image = self.transform(Image.fromarray(self.pixels[index]))
        sample = [image, self.table[index]]
        self.seen.append(index)
        if random.random() < 0.5:
            sample[1] *= 2
        return sample

    def history(cls):
        random.seed(0)
        dataset = own(noisy, seen=[])
        loader = cls(dataset, 5, shuffle=True)
        if cls is Loader:
            monkeypatch.setattr(torch.Tensor, "sub_", None)  # which Normalize uses on each sample
        return epochs(loader), dataset.seen, torch.from_numpy(dataset.table)

    expected = history(DataLoader)
    with pytest.warns(
        UserWarning, match=rf"batches the rest.*:{noisy.__code__.co_firstlineno + 3}: it calls list.append"
    ):
        assert_same(history(Loader), expected)


class Cutout:
    def __call__(self, image):
        self.row = random.randrange(3)
        image[:, self.row] = 0
        return image


def test_an_unknown_transform_runs_on_each_sample_between_batched_ones():
    transform = v1.Compose([v1.ToTensor(), Cutout(), v1.Pad(1)])
    with pytest.warns(UserWarning, match="batches the rest: Cutout"):
        loader = Loader(own(as_torchvision_does, transform=transform), 5)
    assert not vars(transform.transforms[1])
    random.seed(0)
    found = list(loader)
    random.seed(0)
    assert_same(found, list(DataLoader(loader.dataset, 5)))


@pytest.mark.filterwarnings("ignore:truestep")
def test_a_label_may_depend_on_what_an_unknown_transform_drew():
    cutout = Cutout()
    cutout.row = 0
    dataset = own(
        lambda self, i: (self.transform(self.pixels[i]), cutout.row),
        transform=v1.Compose([v1.ToTensor(), cutout]),
    )
    ((images, rows),) = Loader(dataset, COUNT)
    assert not images[torch.arange(COUNT), :, rows].any()


def test_unknown_transforms_of_several_views_see_each_sample_in_turn():
    def history(cls):
        random.seed(0)
        view = v1.Compose([v1.CenterCrop(5), v1.ToTensor(), Cutout(), v1.Pad(1), Cutout(), v1.Pad(1)])
        loader = cls(cifar(lambda image: [view(image) for _ in range(2)]), 5)
        assert cls is DataLoader or loader.explain().count("CenterCrop: batched") == 2
        return epochs(loader)

    with pytest.warns(UserWarning, match="batches the rest: Cutout"):
        assert_same(history(Loader), history(DataLoader))


class Preset:
    def __init__(self, *steps):
        self.steps = v1.Compose(steps)

    def __call__(self, image):
        return self.steps(image)


@pytest.mark.parametrize(
    "transform",
    [Preset(v1.Pad(1), v1.ToTensor()), v1.Compose([v1.ToTensor(), v1.Lambda(lambda image: image * 2 - 1)])],
)
def test_a_transform_of_the_users_on_a_stock_dataset_is_followed(transform):
    assert_fast_and_like_dataloader(cifar(transform), num_workers=1)


def test_a_method_that_asks_which_worker_it_is_in_runs_in_one():
    dataset = own(lambda self, i: i + (torch.utils.data.get_worker_info() is None))
    with pytest.warns(UserWarning, match="which worker"):
        assert_like_dataloader(dataset, num_workers=1)


@pytest.mark.filterwarnings("ignore:truestep")
def test_with_workers_a_rare_random_branch_leaves_the_loops_generator_alone():
    dataset = own(lambda self, i: i + 0 * int(torch.rand(())) if i == 13 else i)
    assert_like_dataloader(dataset, num_workers=1)


def drawn(indices):
    class Sampler:
        def __iter__(self):
            return iter(indices)

    return Sampler()


@pytest.mark.filterwarnings("ignore:truestep")
@pytest.mark.parametrize(
    "indices", [[3, -1, -2, 5], np.arange(4, dtype=np.int32), torch.arange(4), [0, np.int64(1), 2, 3]]
)
@pytest.mark.parametrize("through", ["Subset", list, drawn, SubsetRandomSampler])
def test_the_method_is_given_the_index_as_the_sampler_gave_it(indices, through):
    dataset = own(lambda self, i: (i, i / 2, self.tokens[i], isinstance(i, int)))
    if through == "Subset":
        assert_like_dataloader(Subset(dataset, indices))
    else:
        assert_like_dataloader(dataset, batch_size=2, shuffle=False, sampler=through(indices))


def test_a_sampler_of_numpy_integers_is_batched_from_its_first_epoch(monkeypatch):
    loader = Loader(own(as_torchvision_does), 8, sampler=drawn(np.arange(COUNT)))
    expected, batches = list(DataLoader(loader.dataset, 8)), iter(loader)
    first = next(batches)
    monkeypatch.setattr(Image, "frombuffer", None)
    assert_same([first, *batches], expected)


def test_an_error_is_the_methods_own_and_comes_at_its_own_batch():
    batches = iter(Loader(own(lambda self, i: self.table[i + 100 * (i == 13)]), 5))
    assert len([next(batches), next(batches)]) == 2
    with pytest.raises(IndexError, match="index 113 is out of bounds"):
        next(batches)
    assert len(list(batches)) == 5


def test_a_method_whose_file_has_been_edited_since_it_was_loaded_is_not_followed(tmp_path):
    path, names = tmp_path / "edited.py", {}
    source = "def method(self, i):\n    return i + (i == {})\n"
    path.write_text(source.format(-1))
    exec(compile(source.format(13), str(path), "exec"), names)
    with pytest.warns(UserWarning, match="has changed since it was loaded"):
        assert_like_dataloader(own(names["method"]))


def test_workers_are_started_only_for_a_worker_init_fn_that_does_more_than_seed():
    def prepare(worker):
        torch.utils.data.get_worker_info().dataset.scale = 7

    dataset = own(lambda self, i: i * self.scale)
    assert_fast_and_like_dataloader(
        dataset, num_workers=1, worker_init_fn=lambda worker: np.random.seed(worker)
    )
    with pytest.warns(UserWarning, match="worker_init_fn"):
        assert_like_dataloader(dataset, num_workers=1, worker_init_fn=prepare)


def opens_a_file(self, index):
    with open(os.path.join(self.folder, f"{self.records[index].name}.png"), "rb") as file:
        image = Image.open(file).convert("RGB")
    return self.transform(image), index


def test_image_files_are_decoded_on_threads_and_a_corrupt_one_is_named(tmp_path):
    for at in range(COUNT):
        Image.fromarray(pictures(6 + at % 5, 9, 3, seed=at)).save(tmp_path / f"name{at}.png")
    loader = assert_fast_and_like_dataloader(own(opens_a_file, folder=str(tmp_path)))
    assert "40 image files, decoded on threads" in loader.explain()
    (tmp_path / "name13.png").write_bytes((tmp_path / "name13.png").read_bytes()[:80])
    with pytest.raises(OSError, match=r"name13\.png"):
        list(loader)


def in_colour(image):
    if image.mode != "RGB":
        return image.convert("RGB")
    return image


def converts_if_need_be(self, index):
    image = Image.open(f"{self.folder}/{index}.png")
    if image.mode != "RGB":
        image = image.convert("RGB")
    return self.transform(image)


@pytest.mark.parametrize(
    "method",
    [converts_if_need_be, lambda self, i: self.transform(in_colour(Image.open(f"{self.folder}/{i}.png")))],
)
def test_a_few_grey_files_that_are_converted_leave_the_rest_batched(tmp_path, method):
    for at in range(COUNT):
        Image.fromarray(pictures(6, 9, 3, seed=at)).convert("L" if at == 13 else "RGB").save(
            tmp_path / f"{at}.png"
        )
    assert_fast_and_like_dataloader(own(method, folder=str(tmp_path)))


def test_the_arguments_of_loader_apply_to_a_followed_method():
    dataset = own(lambda self, i: {"x": self.images[i] * 2, "y": self.classes[i]})
    with no_warning():
        loader = Loader(dataset, COUNT, transform=v2.Pad(1))
        assert torch.equal(next(iter(loader))["x"], F.pad(dataset.images * 2, (1, 1, 1, 1)))
        assert all(value.is_meta for value in next(iter(Loader(dataset, 4, device="meta"))).values())


def padded(samples):
    sequences, *others = zip(*samples, strict=True)
    return (
        pad_sequence(sequences),
        [[type(value).__name__ for value in field] for field in others],
        default_collate(others[0]),
    )


@pytest.mark.filterwarnings("ignore:truestep")
@pytest.mark.parametrize("cache", [False, True])
def test_a_collate_fn_is_given_ragged_samples_of_the_types_that_it_would_get(cache):
    dataset = own(
        lambda self, i: (
            torch.tensor(self.ragged[i]),
            *(
                self.table[i],
                self.table[i, 0],
                np.array(i),
                len(self.ragged[i]),
                self.classes[i],
                self.ragged[i],
            ),
            *(Image.fromarray(self.pixels[i]), v2.ToImage()(self.pixels[i])),
        )
    )
    assert assert_like_dataloader(dataset, collate_fn=padded, cache=cache).explain().startswith("Fast path")


@pytest.mark.filterwarnings("ignore:truestep.Loader")
def test_what_goes_by_the_order_in_memory_is_not_batched():
    assert_like_dataloader(own(lambda self, i: self.pixels[i].T.ravel("K")))


@pytest.mark.filterwarnings("ignore:truestep.Loader")
@pytest.mark.parametrize("cache", [False, True])
def test_parts_may_give_different_types_of_number(cache):
    parts = [own(lambda self, i: self.labels[i]), own(lambda self, i: self.labels[i] / 3)]
    assert_like_dataloader(ConcatDataset(parts), cache=cache)


MASKS = (torch.rand(40, 1, 4, 4) < 0.5).float().repeat_interleave(8, 2).repeat_interleave(8, 3)


@pytest.mark.filterwarnings("ignore:truestep.Loader")
@pytest.mark.parametrize(
    "method",
    [
        lambda self, i: F.interpolate(MASKS[i][None], size=50, mode="bilinear")[0].long(),
        lambda self, i: (TF.resize(MASKS[i], [50, 50]) * 255).to(torch.uint8),
        lambda self, i: (v1.Resize(50)(MASKS[i]) == 1).float(),
        lambda self, i: F.interpolate(MASKS[i][None], size=50, mode="bilinear").floor(),
    ],
    ids=["cast", "scaled", "compared", "floor"],
)
def test_rounding_does_not_decide_a_whole_number(method):
    assert_like_dataloader(own(method))


def test_nearest_resizing_is_exact_and_so_stays_batched():
    depths = MASKS / MASKS.flip(2)  # with infinities and NaNs
    resize = v1.Resize(50, v1.InterpolationMode.NEAREST)
    assert_fast_and_like_dataloader(own(lambda self, i: resize(MASKS[i]).long()))
    assert_fast_and_like_dataloader(own(lambda self, i: resize(depths[i]).nan_to_num(nan=-1, posinf=7)))
