"""Folders of images give PIL's pixels, whatever the files' formats and sizes."""

import io
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile, ImageOps
from scipy import stats
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import InterpolationMode, v2

from tests.loader.helpers import (
    assert_fast_and_like_dataloader,
    assert_like_dataloader,
    assert_same,
    cifar,
    epochs,
    no_warning,
    pictures,
)
from truestep import Loader
from truestep.loader.images import DecodedImages, ImageFiles, feeds, jpeg, pil_steps, sizing
from truestep.loader.images.pipeline import ImagePipeline
from truestep.loader.threads import ThreadPool

# The suffix, the image's mode, and how it is saved.
FORMATS = [
    ("jpg", "RGB", {"subsampling": 2}),
    ("jpg", "RGB", {"subsampling": 1, "quality": 95}),
    ("jpg", "RGB", {"subsampling": 0, "optimize": True}),
    ("jpg", "RGB", {"restart_marker_blocks": 2}),
    ("jpg", "RGB", {"progressive": True}),
    ("jpg", "RGB", {"keep_rgb": True}),
    ("jpg", "L", {}),
    ("jpg", "CMYK", {}),
    ("jpg", "RGB", {"format": "PNG"}),
    ("png", "RGB", {"format": "JPEG"}),
    ("png", "RGBA", {}),
    ("png", "P", {}),
    ("png", "L", {}),
    ("bmp", "RGB", {}),
]
CENTRE = v1.Compose([v1.Resize(20), v1.CenterCrop(16), v1.ToTensor()])


def picture(height, width, seed=0):
    return Image.fromarray(pictures(height, width, 3, seed=seed))


def write(root, sizes, formats=FORMATS):
    for at, size in enumerate(sizes):
        suffix, mode, options = formats[at % len(formats)]
        (root / f"class{at % 2}").mkdir(exist_ok=True)
        picture(*size, seed=at).convert(mode).save(root / f"class{at % 2}/{at:02}.{suffix}", **options)
    return root


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    sizes = [*np.random.default_rng(0).integers(20, 90, (28, 2)).tolist(), (1, 1), (2, 70), (130, 3)]
    return write(tmp_path_factory.mktemp("mixed"), sizes)


def run(column, steps, rows=None):
    plan, rng = ImagePipeline(column, steps), np.random.default_rng(0)
    assert not any(plan.obstacles)
    rows = np.arange(len(column)) if rows is None else rows
    values = feeds.ImageFeeds(ThreadPool(1)).make(plan, lambda: rng).start(rows)()
    return getattr(values, "data", values)


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize(
    "steps",
    [
        [v1.Resize(37), v1.CenterCrop(32), v1.ToTensor(), v1.Normalize([0.5] * 3, [0.2] * 3)],
        [v1.Resize((24, 33), InterpolationMode.BICUBIC), v1.PILToTensor()],
        [v2.Resize(9, InterpolationMode.LANCZOS), v2.CenterCrop((12, 7)), v2.PILToTensor()],
        [v1.Resize((70, 5), InterpolationMode.NEAREST), v1.ToTensor()],
        [v1.CenterCrop(41), v1.Resize(10), v1.ToTensor()],
        [
            v1.RandomVerticalFlip(1),
            v1.Resize(21),
            v1.RandomHorizontalFlip(1),
            v1.CenterCrop(8),
            v1.ToTensor(),
        ],
        [v1.Grayscale(), v1.Resize(30), v1.Resize((9, 9)), v1.ToTensor()],
        [v1.RandomRotation((9, 9), expand=True), v1.ColorJitter((2, 2)), v1.CenterCrop(9), v1.ToTensor()],
        [v1.Resize((9, 9)), v1.RandomPerspective(0, 1), v1.Pad(1), v1.ToTensor()],
    ],
)
def test_a_folder_gives_dataloaders_batches(mixed, steps, cache):
    dataset = ImageFolder(mixed, v1.Compose(steps))
    with no_warning():
        loader = Loader(dataset, 5, cache=cache)
        assert_same(list(loader), list(DataLoader(dataset, 5)))
    assert "per sample" not in loader.explain()


def test_tensors_are_resized_as_v2_resizes_them(mixed):
    steps = [v2.ToImage(), v2.Resize((19, 23), InterpolationMode.BICUBIC), v2.ToPureTensor()]
    assert_fast_and_like_dataloader(ImageFolder(mixed, v2.Compose(steps)), atol=1)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic", "lanczos"])
def test_a_random_box_has_pils_pixels_though_only_its_rows_are_decoded(mixed, monkeypatch, mode):
    drawn, place = [], sizing.Sizing.place
    monkeypatch.setattr(sizing.Sizing, "place", lambda *given: drawn.append(place(*given)) or drawn[-1])
    files, mode = ImageFiles(sorted(mixed.glob("*/*")) * 4, "RGB"), InterpolationMode(mode)
    found = run(files, [v1.RandomResizedCrop((18, 35), (0.02, 1), (0.3, 3), mode), v1.PILToTensor()])
    for row, each in enumerate(drawn):
        box = each.rows.origin, each.columns.origin, each.rows.length, each.columns.length
        expected = v1.functional.resized_crop(files.image(row), *box, [18, 35], mode)
        assert torch.equal(found[row], v1.PILToTensor()(expected))
    assert len(drawn) == len(files)


@pytest.mark.parametrize("size", [(40, 60), (12, 250)])
@pytest.mark.parametrize(
    "steps",
    [
        [v1.RandomResizedCrop(8)],
        [v1.RandomHorizontalFlip(0.3), v1.Resize(20), v1.RandomCrop(8)],
        [v2.RandomCrop((16, 8), padding=(9, 3), pad_if_needed=True)],
        [v1.RandomCrop(8, padding=5, padding_mode="edge"), v1.RandomRotation(20)],
    ],
)
def test_crops_have_torchvisions_distribution(steps, size):
    rows, columns = np.indices(size)
    image = Image.fromarray(np.dstack([rows * 6 + 1, columns + 1, rows]).astype(np.uint8))
    steps = [*steps, v1.PILToTensor()]
    found = run(DecodedImages.of([image]), steps, np.zeros(1200, np.int64))
    torch.manual_seed(0)
    expected = torch.stack([v1.Compose(steps)(image) for _ in range(400)])

    def corners(images):
        first, last = images[:, :2, 0, 0].int(), images[:, :2, -1, -1].int()
        return torch.cat([first, last, last - first], 1).T

    for pair in zip(corners(found), corners(expected), strict=True):
        assert stats.ks_2samp(*pair, method="asymp").pvalue > 0.001


@pytest.mark.parametrize("first", [[], [v1.RandomRotation(30)]])
def test_a_seed_fixes_the_crops_on_any_number_of_threads(mixed, first):
    dataset = ImageFolder(mixed, v1.Compose([*first, v1.RandomResizedCrop(8), v1.ToTensor()]))
    (first, _), (second, _) = found = epochs(Loader(dataset, 31))
    assert not torch.equal(first[0][0], second[0][0])
    assert_same(epochs(Loader(dataset, 31, num_workers=3)), found)
    assert_same(epochs(Loader(dataset, 31, cache=True)), found)


@pytest.mark.parametrize("version", [v1, v2])
def test_pils_steps_draw_on_threads_just_as_they_draw_from_the_global_generator(version):
    needed = {"RandomAdjustSharpness": [2], "RandomAffine": [9, (0.1, 0.1)], "RandomCrop": [8]}
    needed |= {"RandomPosterize": [3], "RandomResizedCrop": [8], "RandomRotation": [9], "RandomSolarize": [9]}
    needed |= {"ColorJitter": [0.4] * 4, "RandomApply": [[version.RandomRotation(9)]]}
    for name in [*pil_steps._RANDOM, "RandomApply"]:
        step = getattr(version, name)(*needed.get(name, []))
        for seed in range(6):
            torch.manual_seed(seed)
            expected, state = step(picture(12, 15)), torch.get_rng_state()
            assert pil_steps.PilSteps([step])(picture(12, 15), seed) == expected, name
            assert torch.equal(torch.get_rng_state(), state), name


def test_a_step_that_changes_the_size_of_only_some_images_keeps_its_probability():
    steps = [v1.RandomApply([v1.Pad(1)], 0.5), v1.PILToTensor()]
    plan, rng = ImagePipeline(DecodedImages.of([picture(4, 4)]), steps), np.random.default_rng(0)
    feed = feeds.ImageFeeds(ThreadPool(1)).make(plan, lambda: rng)
    widths = [feed.start(np.zeros(1, np.int64))().data.shape[-1] for _ in range(300)]
    assert 120 < widths.count(6) < 180


@pytest.mark.parametrize("flip", [0, 1])
def test_reduced_decoding_gives_the_pixels_of_pils_draft(tmp_path, flip):
    write(tmp_path, [(30, 70), (45, 67), (99, 81), (161, 203), (330, 410), (83, 200), (90, 90)], FORMATS[:5])
    steps = v1.Compose([v1.RandomVerticalFlip(flip), v1.Resize((20, 20)), v1.ToTensor()])

    def drafted(path):
        with Image.open(path) as image:
            image.draft("RGB", (20, 20))
            return image.convert("RGB")

    found = list(Loader(ImageFolder(tmp_path, steps), 7, reduced_decode=True))
    assert_same(found, list(DataLoader(ImageFolder(tmp_path, steps, loader=drafted), 7)))
    assert not torch.equal(found[0][0], next(iter(Loader(ImageFolder(tmp_path, steps), 7)))[0])


def test_reduced_decoding_takes_the_same_random_boxes(tmp_path):
    rows, columns = np.indices((250, 250), np.uint8)
    (tmp_path / "one").mkdir()
    Image.fromarray(np.dstack([rows, columns, rows])).save(tmp_path / "one/ramp.jpg", quality=98)
    steps = v1.Compose([v1.RandomResizedCrop(24), v1.RandomHorizontalFlip(), v1.PILToTensor()])
    full, reduced = (
        epochs(Loader(ImageFolder(tmp_path, steps), 40, sampler=[0] * 40, reduced_decode=flag), 1)[0][0][0][0]
        for flag in (False, True)
    )
    assert 0 < (full.int() - reduced.int()).abs().max() <= 12  # a box's edge moves by up to 7 pixels


def test_fixed_transforms_leave_the_global_generator_alone(mixed):
    loader, state = Loader(ImageFolder(mixed, CENTRE), 8, generator=torch.Generator()), torch.get_rng_state()
    list(loader)
    assert torch.equal(torch.get_rng_state(), state)


def test_images_of_one_size_need_no_resizing(tmp_path):
    steps = v1.Compose([v1.RandomHorizontalFlip(1), v1.Pad(2), v1.ToTensor()])
    dataset = ImageFolder(write(tmp_path, [(12, 17)] * 15), steps)
    with no_warning():
        assert_same(list(Loader(dataset, 4)), list(DataLoader(dataset, 4)))


def test_one_image_of_another_size_is_treated_as_torchvision_treats_it(tmp_path):
    write(tmp_path, [(12, 17)] * 2 + [(17, 12)] + [(12, 17)] * 27)
    dataset = ImageFolder(tmp_path, v1.Compose([v1.ToTensor(), v1.CenterCrop(9)]))
    assert_fast_and_like_dataloader(dataset)
    dataset.transform = v1.ToTensor()
    assert_fast_and_like_dataloader(dataset, batch_size=1)
    with pytest.raises(RuntimeError, match="equal size"):
        list(Loader(dataset, 4))
    dataset.transform = v1.Compose([v1.RandomCrop((12, 17)), v1.ToTensor()])
    with pytest.raises(ValueError, match="larger than input image"):
        list(Loader(dataset, 4))


@pytest.mark.parametrize("mode", [None, "L", "RGB"])
def test_files_are_converted_as_pil_converts_them(tmp_path, mode):
    formats = [("jpg", "L", {})] * 2 + [("jpg", "RGB", {})] + [("jpg", "L", {})] * 27
    paths = sorted(write(tmp_path, [(20, 30)] * 30, formats).glob("*/*"))
    steps = [v1.CenterCrop(16), v1.Grayscale(), v1.ToTensor()]
    images = [Image.open(path).convert(mode) for path in paths]
    assert torch.equal(run(ImageFiles(paths, mode), steps), torch.stack(list(map(v1.Compose(steps), images))))


@pytest.mark.filterwarnings("ignore:truestep")
@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("place", [0, 1])
def test_a_step_of_ones_own_sees_the_files_metadata(tmp_path, place, cache):
    exif = Image.Exif()
    exif[0x0112] = 3  # upside down
    write(tmp_path, [(20, 30), (30, 25)] * 3, [("jpg", "RGB", {"exif": exif})])
    steps = [v1.Resize((16, 16)), v1.ToTensor()]
    steps.insert(place, ImageOps.exif_transpose)
    assert_like_dataloader(ImageFolder(tmp_path, v1.Compose(steps)), cache=cache)


@pytest.mark.filterwarnings("ignore:truestep")
def test_images_that_wait_for_a_slow_step_are_decoded_a_few_at_a_time(mixed, monkeypatch):
    monkeypatch.setattr(feeds, "_DECODED_TOGETHER", 100_000)
    assert_like_dataloader(ImageFolder(mixed, v1.Compose([ImageOps.invert, CENTRE])), batch_size=20)


class Views:
    def __init__(self, *transforms):
        self.transforms = transforms

    def __call__(self, image):
        return [transform(image) for transform in self.transforms]


def test_several_views_share_one_decoding(mixed, monkeypatch):
    whole = v1.Compose([v1.Resize((9, 9)), v1.ToTensor()])
    loader = assert_fast_and_like_dataloader(ImageFolder(mixed, Views(CENTRE, whole)), num_workers=0)
    opened, plain = [], ImageFiles.open
    monkeypatch.setattr(ImageFiles, "open", lambda files, row: opened.append(row) or plain(files, row))
    list(loader)
    assert len(opened) == len(loader.dataset)


@pytest.mark.filterwarnings("ignore:Image size")
def test_damaged_jpegs_give_pils_pixels_or_an_error_as_pil_does(tmp_path):
    rng, path, outcomes = np.random.default_rng(0), tmp_path / "damaged.jpg", set()
    for at in range(300):
        picture(70, 30).save(path, **FORMATS[at % 5][2])
        data = bytearray(path.read_bytes())
        place = rng.integers(len(data) if at % 2 else 620)  # anywhere, or in the header
        data[place : place + rng.integers(3)] = rng.choice([0, 255, rng.integers(256)], 1).tolist()
        path.write_bytes(data)
        try:
            with Image.open(path) as image:
                expected = np.asarray(image.convert("RGB"))[:20].tobytes()
        except OSError:
            with pytest.raises(OSError, match=r"damaged\.jpg"):
                ImageFiles([path], "RGB").open(0).pixels(20, 1)
            outcomes.add("error")
        else:
            assert ImageFiles([path], "RGB").open(0).pixels(20, 1).tobytes().startswith(expected), at
            outcomes.add("pixels")
    assert len(outcomes) == 2


class Preset:
    def __init__(self):
        self.transforms = CENTRE

    def __call__(self, image):
        return self.transforms(image)


@pytest.mark.parametrize("cache", [False, True])
def test_a_class_that_wraps_the_transform_is_followed(mixed, cache):
    assert_fast_and_like_dataloader(ImageFolder(mixed, Preset()), cache=cache)


class Photos(Dataset):
    def __init__(self, root, transform):
        self.paths, self.transform = sorted(root.glob("*/*")), transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB")), index


@pytest.mark.parametrize("cls", [ImageFolder, Photos])
def test_several_views_come_from_one_cached_image(tmp_path, cls):
    views = Views(CENTRE, v1.Compose([v1.Resize((9, 9)), v1.ToTensor()]))
    dataset = Subset(cls(write(tmp_path, [(30, 40), (50, 30)] * 3), views), [5, 1, 2])
    with no_warning():
        loader, expected = Loader(dataset, 2, cache=True), list(DataLoader(dataset, 2))
    write(tmp_path, [(25, 25)] * 6)
    assert_same(list(loader), expected)


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("cls", [None, ImageFolder, Photos])
def test_each_view_has_its_own_draw(mixed, cls, cache):
    crop = v1.Compose([v1.RandomResizedCrop(8), v1.ToTensor()])
    dataset = cls(mixed, Views(crop, crop)) if cls else cifar(Views(crop, crop))
    with no_warning():
        (one, other), _ = next(iter(Loader(dataset, 20, sampler=[3] * 20, num_workers=2, cache=cache)))
    assert len(torch.cat([one, other]).unique(dim=0)) > 30


def damaged(damage):
    file = io.BytesIO()
    picture(120, 40).save(file, "JPEG")
    data = file.getvalue()
    table, late = data.index(b"\xff\xdb"), len(data) - 150
    return {
        "html": b"<html>404</html>",
        "empty": b"",
        "truncated": data[:late],
        "bad marker": data[:late] + b"\xff\xc0" + data[late:],
        "no table": data.replace(b"\xff\xdb", b"\xff\xfe"),
        "bad scan": data.replace(b"\x03\x11\x00\x3f\x00", b"\x03\xff\x3f\x00"),
        "stray bytes": data[:table] + b"\x00\x01" + data[table:],
        "trailer": data + b"more" + data,
        "early end": data[:900] + b"\xff\xd9",
    }[damage]


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("damage", ["html", "empty", "truncated", "bad marker", "bad scan", "no table"])
def test_a_corrupt_file_is_named(tmp_path, damage, cache):
    (write(tmp_path, [(20, 20)] * 20) / "class0/02.jpg").write_bytes(damaged(damage))
    with pytest.raises(OSError):
        list(DataLoader(ImageFolder(tmp_path, CENTRE), 4))
    with pytest.raises(OSError, match=r"class0.02\.jpg"):
        list(Loader(ImageFolder(tmp_path, CENTRE), 4, cache=cache))


class Files(Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, at):
        return CENTRE(Image.open(self.paths[at]).convert("RGB")), 0


@pytest.mark.parametrize("own_class", [False, True])
def test_each_bad_file_costs_only_its_own_batch(tmp_path, own_class):
    folder = ImageFolder(write(tmp_path, [(20, 20)] * 40, FORMATS[:1]), CENTRE)
    paths = [path for path, _ in folder.samples]
    for at, damage in {9: "truncated", 30: "html", 33: "truncated"}.items():
        Path(paths[at]).write_bytes(damaged(damage))
    batches, named = iter(Loader(Files(paths) if own_class else folder, 4)), {}
    for number in range(10):
        try:
            assert len(next(batches)[0]) == 4
        except OSError as error:
            (named[number],) = (at for at, path in enumerate(paths) if path in str(error))
    assert named == {2: 9, 7: 30, 8: 33} and next(batches, None) is None


@pytest.mark.parametrize("damage", ["stray bytes", "trailer", "early end", "truncated"])
def test_a_flawed_file_that_pil_accepts_has_pils_pixels(tmp_path, monkeypatch, damage):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", damage == "truncated")
    (write(tmp_path, [(20, 20)] * 4) / "class0/02.jpg").write_bytes(damaged(damage))
    assert_fast_and_like_dataloader(ImageFolder(tmp_path, v1.Compose([v1.Resize((50, 9)), v1.ToTensor()])))


def test_pils_limit_on_size_holds(tmp_path, monkeypatch):
    dataset = ImageFolder(write(tmp_path, [(20, 20)] * 2 + [(60, 60)], FORMATS[:1]), CENTRE)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with pytest.raises(Exception, match=r"02\.jpg.*exceeds limit"):
        list(Loader(dataset, 3))


def test_ordinary_jpegs_are_not_left_to_pil(tmp_path, monkeypatch):
    pytest.importorskip("simplejpeg")
    dataset = ImageFolder(write(tmp_path, [(20, 30)] * 5), CENTRE)
    expected = list(DataLoader(dataset, 5))
    monkeypatch.setattr(ImageFiles, "image", None)
    assert_same(list(Loader(dataset, 5)), expected)


def test_folders_load_without_simplejpeg(mixed, monkeypatch):
    monkeypatch.setitem(sys.modules, "simplejpeg", None)
    monkeypatch.setattr(jpeg, "_library", jpeg._library.__wrapped__)
    monkeypatch.setattr(jpeg, "available", jpeg.available.__wrapped__)
    assert not jpeg.available()
    assert_fast_and_like_dataloader(ImageFolder(mixed, CENTRE))


def test_a_loader_of_ones_own_is_used(mixed):
    with pytest.warns(UserWarning, match="truestep"):
        assert_like_dataloader(ImageFolder(mixed, CENTRE, loader=lambda path: picture(20, len(path))))


@pytest.mark.parametrize("cache", [False, True])
def test_subsets_and_concatenations_of_folders(mixed, cache):
    folder = ImageFolder(mixed, CENTRE)
    loader = assert_fast_and_like_dataloader(ConcatDataset([Subset(folder, [9, 3, 20]), folder]), cache=cache)
    assert_same(epochs(pickle.loads(pickle.dumps(loader))), epochs(loader))


def test_a_cache_reads_no_file_again_until_the_list_changes(tmp_path):
    dataset = ImageFolder(write(tmp_path, [(30, 40), (50, 30)] * 3), CENTRE)
    loader, expected = Loader(dataset, 3, cache=True), list(DataLoader(dataset, 3))
    hidden = tmp_path.rename(tmp_path.with_suffix(".hidden"))
    assert_same(list(loader), expected)
    hidden.rename(tmp_path)
    dataset.samples.reverse()
    assert_same(list(loader), list(DataLoader(dataset, 3)))


def test_cached_images_of_ones_own_dataset_are_cropped_in_batches():
    class Pictures(Dataset):
        transform = None

        def __len__(self):
            return 9

        def __getitem__(self, index):
            return self.transform(picture(20 + index, 40 - index, index)), index

    dataset = Pictures()
    dataset.transform = v1.Compose([v1.RandomResizedCrop(8, (1, 1), (1, 1)), v1.ToTensor()])
    with no_warning():
        assert_same(list(Loader(dataset, 4, cache=True)), list(DataLoader(dataset, 4)))


@pytest.mark.cuda
def test_batches_arrive_on_the_device(mixed):
    with no_warning():
        images, labels = next(iter(Loader(ImageFolder(mixed, CENTRE), 4, device="cuda")))
    assert (images.shape, images.dtype) == ((4, 3, 16, 16), torch.float32)
    assert images.is_cuda and labels.is_cuda
