"""Benchmark rows for JPEG folders and the heavier image transforms."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import simplejpeg
import torch
from data import cifar, jpeg_folder, normalised
from measure import Peer, Row, in_process
from PIL import Image
from torchvision import transforms as T
from torchvision.datasets import ImageFolder


def folder(*steps):
    return lambda: ImageFolder(jpeg_folder(), normalised(*steps))


def small(*steps):
    return lambda: cifar(20_000, normalised(T.RandomCrop(32, padding=4), T.RandomHorizontalFlip(), *steps))


def timm_folder():
    from timm.data import create_transform

    options = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
    transform = create_transform(224, is_training=True, interpolation="bicubic", **options)
    return ImageFolder(jpeg_folder(), transform)


class TwoViews:
    def __init__(self, size, taps):
        colour = [T.RandomApply([T.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8), T.RandomGrayscale(0.2)]
        crop = [T.RandomResizedCrop(size), T.RandomHorizontalFlip()]
        self.transform = normalised(*crop, *colour, T.GaussianBlur(taps))

    def __call__(self, image):
        return [self.transform(image), self.transform(image)]


class Photos(torch.utils.data.Dataset):
    def __init__(self):
        self.root, self.transform = jpeg_folder(), normalised(*TRAINING)
        self.names = [str(path.relative_to(self.root)) for path in sorted(self.root.glob("*/*"))]
        self.labels = [at % 8 for at in range(len(self.names))]

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        image = Image.open(os.path.join(self.root, self.names[index])).convert("RGB")
        return self.transform(image), self.labels[index]


@contextmanager
def dali(dataset, batch_size, device):
    """It has a process of its own, so that its threads and libraries leave the others alone."""
    if not (find_spec("nvidia") and find_spec("nvidia.dali")):
        yield None
        return
    program = Path(__file__).with_name("dali_peer.py")
    command = [sys.executable, program, dataset.root, str(batch_size), str(torch.get_num_threads())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def turn():
            print(file=process.stdin, flush=True)
            return float(process.stdout.readline())

        turn()
        yield turn


def decoding(dataset, batch_size, device):
    files = [Path(path).read_bytes() for path, _ in dataset.samples[::3]]

    def epoch():
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            yield from pool.map(simplejpeg.decode_jpeg, files)

    return epoch, len(files)


def large_folder():
    return ImageFolder(jpeg_folder(scale=4), normalised(*TRAINING))


TRAINING = T.RandomResizedCrop(224), T.RandomHorizontalFlip()
ROWS = {
    "randaugment": Row("CIFAR10 with RandAugment", small(T.RandAugment()), 256, 10),
    "jpeg": Row(
        "JPEG folder, ImageNet's training transform",
        folder(*TRAINING),
        64,
        2,
        peers=(Peer("DALI on the CPU", dali, 1), Peer("only decoding whole files", in_process(decoding))),
    ),
    "jpeg-cached": Row("The same with `cache=True`", folder(*TRAINING), 64, 10, options={"cache": True}),
    "jpeg-own-class": Row("The same files through an own class", Photos, 64),
    "jpeg-large": Row("JPEGs of 3 megapixels", large_folder, 8),
    "jpeg-reduced": Row(
        "The same with `reduced_decode=True`", large_folder, 8, options={"reduced_decode": True}
    ),
    "jpeg-validation": Row(
        "JPEG folder, Resize and CenterCrop", folder(T.Resize(256), T.CenterCrop(224)), 64
    ),
    "jpeg-rotated": Row("JPEG folder, rotated before the crop", folder(T.RandomRotation(30), *TRAINING), 64),
    "jpeg-timm": Row("JPEG folder, timm's training transform", timm_folder, 64),
    "jpeg-two-views": Row(
        "JPEG folder, SimCLR's two views", lambda: ImageFolder(jpeg_folder(), TwoViews(96, 9)), 64
    ),
    "two-views": Row("CIFAR10 with SimCLR's two views", lambda: cifar(10_000, TwoViews(32, 3)), 256),
    "trivialaugment": Row("CIFAR10 with TrivialAugmentWide", small(T.TrivialAugmentWide()), 256),
    "autoaugment": Row("CIFAR10 with AutoAugment", small(T.AutoAugment(T.AutoAugmentPolicy.CIFAR10)), 256),
    "blur": Row("CIFAR10 with GaussianBlur", small(T.GaussianBlur(3)), 256),
}
