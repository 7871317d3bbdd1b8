"""Measure how far Loader's pixels are from those that torchvision gets through PIL, in grey levels.

The images are 32x32 reductions of patches of scikit-learn's two photographs. Random parameters are fixed.
"""

import numpy as np
import torch
from data import in_memory, photographs
from torch.utils.data import DataLoader
from torchvision import datasets
from torchvision import transforms as t

import truestep

BILINEAR, BICUBIC = t.InterpolationMode.BILINEAR, t.InterpolationMode.BICUBIC
ANGLES = (-29.0, -7.3, 3.1, 14.6)
CASES = {
    "flips, Pad, CenterCrop": [t.RandomHorizontalFlip(1), t.Pad(3, padding_mode="reflect"), t.CenterCrop(21)],
    "Resize": [
        t.Resize(size, mode) for size in (19, 75) for mode in (t.InterpolationMode.NEAREST, BILINEAR, BICUBIC)
    ],
    "Grayscale": [t.Grayscale(3), t.RandomGrayscale(1)],
    "rotation, nearest": [t.RandomRotation((a, a)) for a in ANGLES],
    "rotation, bilinear": [t.RandomRotation((a, a), BILINEAR) for a in ANGLES],
    "affine, nearest": [t.RandomAffine((a, a), scale=(1.1, 1.1), shear=(6, 6)) for a in ANGLES],
    "affine, bilinear": [t.RandomAffine((a, a), None, (1.1, 1.1), (6, 6), BILINEAR) for a in ANGLES],
    **{
        name: [t.ColorJitter(**{name: (factor, factor)}) for factor in (0.63, 1.37)]
        for name in ("brightness", "contrast", "saturation")
    },
    "hue": [t.ColorJitter(hue=(shift, shift)) for shift in (-0.1, 0.03)],
}


def patches():
    photos = photographs()
    corners = [(x, y) for x in range(0, 513, 64) for y in range(0, 257, 64)]
    return np.stack(
        [photo.resize((32, 32), box=(x, y, x + 128, y + 128)) for photo in photos for x, y in corners]
    )


def differences(images, step):
    dataset = in_memory(datasets.CIFAR10, images, [0] * len(images), t.Compose([step, t.PILToTensor()]))
    ours, theirs = (next(iter(cls(dataset, len(images))))[0] for cls in (truestep.Loader, DataLoader))
    return (ours.float() - theirs.float()).abs().flatten()


def main():
    images = patches()
    print(f"{'':24}{'mean':>8}{'largest':>9}{'over 1':>9}")
    for name, steps in CASES.items():
        found = torch.cat([differences(images, step) for step in steps])
        print(f"{name:24}{found.mean():8.2f}{found.max():9.0f}{(found > 1).float().mean():9.2%}")


if __name__ == "__main__":
    main()
