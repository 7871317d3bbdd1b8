"""Random parameters are distributed as torchvision's are, and each sample has its own."""

import numpy as np
import pytest
import torch
from scipy import stats
from torchvision import transforms as v1
from torchvision.transforms import v2

from truestep import Loader
from truestep.loader.sources.columns import Dense
from truestep.loader.transforms.chain import Pipeline

THEIRS, OURS = 1600, 20_000
IMAGE = torch.zeros(3, 20, 31)
versions = pytest.mark.parametrize("version", [v1, v2], ids=["v1", "v2"])


def ours(transform, image=IMAGE):
    op = Pipeline([transform], Dense(image[None], "tensor").form).ops[-1]
    return op.sample(np.random.default_rng(0), OURS)


def assert_alike(found, draw):
    """Compares each parameter, and the product of each pair, which shows how they depend on each other."""
    torch.manual_seed(0)
    expected = np.array([draw() for _ in range(THEIRS)], dtype=float)
    pairs = np.triu_indices(expected.shape[1])
    found, expected = (np.c_[rows, rows[:, pairs[0]] * rows[:, pairs[1]]] for rows in (found, expected))
    for at, columns in enumerate(zip(found.T, expected.T, strict=True)):
        assert stats.ks_2samp(*columns, method="asymp").pvalue > 1e-4, at


@versions
def test_random_crop(version):
    padded = torch.zeros(3, 20 + 4, 31 + 2)
    found = ours(version.RandomCrop((18, 30), padding=(1, 2)))
    assert_alike(found, lambda: v1.RandomCrop.get_params(padded, (18, 30))[:2])
    assert (found.min(0).tolist(), found.max(0).tolist()) == ([0, 0], [6, 3])


@pytest.mark.parametrize(
    ("scale", "ratio"),
    [((0.08, 1), (3 / 4, 4 / 3)), ((0.7, 1), (0.3, 1.1)), ((0.7, 1), (2, 3)), ((2, 3), (1, 2))],
    ids=["usual", "often too tall", "often too wide", "never fits"],
)
def test_random_resized_crop(scale, ratio):
    found = ours(v2.RandomResizedCrop(8, scale, ratio))
    assert_alike(found, lambda: v1.RandomResizedCrop.get_params(IMAGE, scale, ratio))


@versions
def test_random_rotation(version):
    assert_alike(
        -ours(version.RandomRotation((-5, 30)))[:, :1], lambda: [v1.RandomRotation.get_params([-5, 30])]
    )


@versions
@pytest.mark.parametrize("shear", [None, 10, (0, 10, -30, 5)])
def test_random_affine(version, shear):
    affine = version.RandomAffine((-5, 30), (0.1, 0.3), (0.5, 2), shear)

    def draw():
        angle, shift, scale, shears = affine.get_params(
            affine.degrees, (0.1, 0.3), (0.5, 2), affine.shear, [31, 20]
        )
        return angle, *shift, scale, *shears

    assert_alike(ours(affine), draw)


@versions
def test_color_jitter(version):
    jitter = version.ColorJitter(1.4, 0.3, (0.5, 0.7), 0.1)

    def draw():
        order, *factors = jitter.get_params(jitter.brightness, jitter.contrast, jitter.saturation, jitter.hue)
        return *order.tolist(), *factors

    assert_alike(ours(jitter), draw)


@pytest.mark.parametrize(("scale", "ratio"), [((0.02, 0.33), (0.3, 3.3)), ((0.6, 1), (0.5, 4))])
def test_random_erasing(scale, ratio):
    def draw():
        *box, value = v1.RandomErasing.get_params(IMAGE, scale, ratio, [1.0])
        return [0] * 4 if value is IMAGE else box

    assert_alike(ours(v2.RandomErasing(1, scale, ratio))[:, :4], draw)


@versions
@pytest.mark.parametrize(
    "name", ["RandomHorizontalFlip", "RandomVerticalFlip", "RandomGrayscale", "RandomErasing"]
)
@pytest.mark.parametrize(("p", "outer"), [(0, 1), (0.2, 1), (1, 1), (0.5, 0.6)])
def test_the_share_of_samples_changed_is_p_and_neighbours_are_independent(version, name, p, outer):
    images = torch.rand(1, 3, 8, 8).expand(6000, -1, -1, -1)
    transform = version.RandomApply([getattr(version, name)(p)], outer)
    torch.manual_seed(0)
    changed = (torch.cat(list(Loader(images, 50, transform=transform))) != images).flatten(1).any(1).double()
    assert changed.mean() == pytest.approx(p * outer, abs=0.025 if 0 < p < 1 else 0)
    for lag in (1, 50, 4096):
        assert (changed[lag:] * changed[:-lag]).mean() == pytest.approx((p * outer) ** 2, abs=0.025)


def test_two_transforms_draw_independently():
    images = torch.arange(4.0).view(1, 1, 2, 2).expand(4000, -1, -1, -1)
    torch.manual_seed(0)
    (batch,) = Loader(
        images, 4000, transform=v2.Compose([v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()])
    )
    assert stats.chisquare(batch[:, 0, 0, 0].long().bincount(minlength=4)).pvalue > 1e-4
