"""A mask is moved by its image's draw, in batches."""

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, default_collate
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

from tests.loader.helpers import assert_same, no_warning, pictures
from truestep import Loader
from truestep.loader.sources.columns import Form
from truestep.loader.transforms import ops
from truestep.loader.transforms.chain import Pipeline

IMAGES = torch.from_numpy(pictures(12, 3, 14, 19))
FILL = {tv_tensors.Mask: 1, "others": 7}


def pairs(make_mask):
    return [(tv_tensors.Image(image), tv_tensors.Mask(make_mask(image)), 5) for image in IMAGES]


@pytest.mark.parametrize(
    "make_mask",
    [lambda x: x[0], lambda x: x[1:].long() * 3 - 100, lambda x: x[0] > 99],
    ids=["uint8", "int64", "bool"],
)
def test_with_fixed_parameters_masks_are_torchvisions(make_mask):
    transform = v2.Compose(
        [
            v2.RandomHorizontalFlip(1),
            v2.Pad(2, FILL),
            v2.ColorJitter((1, 1), (0.5, 0.5)),
            v2.RandomApply([v2.RandomRotation((17, 17), InterpolationMode.BILINEAR, fill=FILL)], 1),
            v2.Resize((31, 12)),
            v2.RandomResizedCrop(9, (5, 5)),
            v2.CenterCrop((8, 11)),
            v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int32}, scale=True),
            v2.Normalize([0.5] * 3, [0.5] * 3),
            v2.ToPureTensor(),
        ]
    )
    with no_warning():
        (found,) = Loader(pairs(make_mask), 12, transform=transform, cache=True)
    assert_same(found, default_collate([transform(*pair) for pair in pairs(make_mask)]), atol=0.02)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64])
def test_each_mask_has_its_own_images_draw(dtype):
    steps = [v2.RandomCrop(14, 3), v2.RandomInvert(0), v2.RandomVerticalFlip(), v2.RandomErasing(0)]
    steps += [v2.RandomApply([v2.RandomSolarize(255, 0), v2.RandomAffine(30, (0.1, 0.1))])]
    steps += [v2.RandomResizedCrop(10, interpolation=InterpolationMode.NEAREST)]
    dataset = pairs(lambda image: image[0].to(dtype))
    with no_warning():
        loader = Loader(dataset, 100, sampler=[0] * 5000, transform=v2.Compose(steps), cache=True)
    images, masks, _ = map(torch.cat, zip(*loader, strict=True))
    assert masks.dtype == dtype and torch.equal(images[:, 0], masks.to(torch.uint8))
    assert len(masks.unique(dim=0)) > 4500


def test_kernels_and_torch_move_masks_alike():
    steps = [v2.RandomResizedCrop(8), v2.GaussianBlur(3), v2.RandomRotation(20, fill=FILL)]
    image, mask = Form("image", (3, 14, 19), torch.uint8), Form("mask", (14, 19), torch.uint8)
    pipeline = Pipeline(steps, image).for_mask(steps, mask)
    params = ops.draw(pipeline.ops, np.random.default_rng(0), len(IMAGES))
    assert torch.equal(pipeline(IMAGES[:, 0], params), pipeline.finish(pipeline.view(IMAGES[:, 0]), params))


@pytest.mark.parametrize("more", [{"collate_fn": lambda samples: default_collate(samples)}, {}])
@pytest.mark.parametrize(
    "step", [v2.RandomHorizontalFlip(), v2.RandomChoice([v2.RandomVerticalFlip(), v2.Identity()])]
)
@pytest.mark.filterwarnings("ignore:truestep")
def test_masks_stay_with_their_images_off_the_fast_path(step, more):
    for images, masks, _ in Loader(pairs(lambda image: image[0]), 4, transform=step, cache=True, **more):
        assert torch.equal(images[:, 0], masks)


class Scenes(Dataset):
    """Each image is its own mask, and has one bright box."""

    def __init__(self, method, transform):
        self.method, self.transform = method, transform
        self.images = torch.zeros(12, 1, 14, 19, dtype=torch.uint8)
        self.images[:, :, 5:8, 7:12] = 255

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.method(self, self.images[index])


def together(self, image):
    return self.transform(tv_tensors.Image(image), tv_tensors.Mask(image))


def stacked(self, image):
    both = self.transform(torch.cat([image, image]))
    return both[:1], both[1:]


def with_the_state_restored(self, image):
    state = torch.get_rng_state()
    moved = self.transform(image)
    torch.set_rng_state(state)
    return moved, self.transform(image)


def with_one_seed(self, image):
    seed = np.random.randint(1 << 30)
    torch.manual_seed(seed)
    moved = self.transform(image)
    torch.manual_seed(seed)
    return moved, self.transform(image)


def with_the_same_parameters(self, image):
    box = v1.RandomCrop.get_params(image, (12, 12))
    return v1.functional.crop(image, *box), v1.functional.crop(image, *box)


MOVES = v2.Compose([v2.RandomCrop(12), v2.RandomHorizontalFlip()])


@pytest.mark.filterwarnings("ignore:truestep")
@pytest.mark.parametrize(
    "method", [together, stacked, with_the_state_restored, with_one_seed, with_the_same_parameters]
)
def test_a_class_that_shares_a_draw_between_image_and_mask_still_does(method):
    for images, masks in Loader(Scenes(method, MOVES), 12):
        assert torch.equal(images, masks) and len(images.unique(dim=0)) > 2


def boxed(self, image):
    box = tv_tensors.BoundingBoxes([[7, 5, 12, 8]], format="XYXY", canvas_size=(14, 19))
    sample = tv_tensors.Image(image), {"boxes": box, "labels": torch.ones(1)}
    return self.transform(*sample) if self.transform else sample


@pytest.mark.filterwarnings("ignore:truestep")
@pytest.mark.parametrize("arguments", [{}, {"transform": MOVES}, {"transform": MOVES, "cache": True}])
def test_boxes_share_their_images_draw(arguments):
    ((images, targets),) = Loader(Scenes(boxed, None if arguments else MOVES), 12, **arguments)
    for image, ((left, top, right, bottom),) in zip(images, targets["boxes"].tolist(), strict=True):
        assert image[:, top:bottom, left:right].all() and image.count_nonzero() == (right - left) * (
            bottom - top
        )
    assert len(images.unique(dim=0)) > 2
