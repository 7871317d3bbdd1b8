"""The data that the loader benchmarks read. None of it is downloaded."""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image
from torchvision import datasets, transforms

MEAN, STD = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)

_PICTURES, _COPIES = 192, 4
# Heights and widths that are common in ImageNet.
_SIZES = [(375, 500)] * 4 + [(333, 500)] * 2 + [(500, 375), (500, 333), (480, 640), (240, 320)]


def normalised(*steps):
    return transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])


def in_memory(cls, data, targets, transform):
    """One of torchvision's dataset classes, holding this data."""
    dataset = cls.__new__(cls)
    datasets.VisionDataset.__init__(dataset, "", transform=transform)
    dataset.data, dataset.targets, dataset.train = data, targets, True
    return dataset


def cifar(samples, transform):
    rng = np.random.default_rng(0)
    data = rng.integers(0, 256, (samples, 32, 32, 3), dtype=np.uint8)
    return in_memory(datasets.CIFAR10, data, rng.integers(0, 10, samples).tolist(), transform)


def photographs():
    from sklearn.datasets import load_sample_images

    return list(map(Image.fromarray, load_sample_images().images))


@cache
def jpeg_folder(scale=1):
    """Parts of photographs with a little grain. At a scale of 1 they have about ImageNet's 114 kB a file."""
    root = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, root)
    rng, photos = np.random.default_rng(0), photographs()
    grain = rng.normal(0, 3, (640 * scale, 640 * scale, 3)).round().astype(np.int16)
    for at in range(_PICTURES // scale**2):
        height, width = (side * scale for side in _SIZES[at % len(_SIZES)])
        left, top = rng.integers(0, 100, 2).tolist()
        part = photos[rng.integers(2)].resize((width, height), box=(left, top, left + 540, top + 327))
        pixels = (np.asarray(part) + grain[:height, :width]).clip(0, 255).astype(np.uint8)
        (root / f"class{at % 8}").mkdir(exist_ok=True)
        first, *copies = (root / f"class{at % 8}/{at}-{copy}.jpg" for copy in range(_COPIES))
        colour = int(rng.choice([0, 2]))  # 4:4:4 or 4:2:0
        Image.fromarray(pixels).save(first, quality=96 if scale == 1 else 90, subsampling=colour)
        for copy in copies:
            shutil.copyfile(first, copy)
    return root
