"""Time truestep.Loader beside DataLoader on JPEG folders and heavier transforms, taking turns in one run.

    python benchmarks/loader/images.py [PIPELINE ...] [--rounds N] [--cores N] [--dali PYTHON]

`--dali` names the Python of an environment that has NVIDIA DALI. Exits with 1 if a target is missed.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from workloads import MEAN, STD, cifar

import truestep

FILES, TURN_SECONDS = 1024, 1.5
# Heights and widths that are common in ImageNet.
SIZES = [(375, 500)] * 4 + [(333, 500)] * 2 + [(500, 375), (500, 333), (480, 640), (240, 320)]


def write_folder(root):
    """Parts of photographs with a little grain, at about ImageNet's 114 kB a file."""
    rng, photos = np.random.default_rng(0), list(map(Image.fromarray, load_sample_images().images))
    grain = rng.normal(0, 3, (640, 640, 3))
    for at in range(FILES):
        height, width = SIZES[at % len(SIZES)]
        left, top = rng.integers(0, 100, 2).tolist()
        part = photos[rng.integers(2)].resize((width, height), box=(left, top, left + 540, top + 327))
        pixels = (np.asarray(part) + grain[:height, :width]).clip(0, 255).astype(np.uint8)
        (root / f"class{at % 8}").mkdir(exist_ok=True)
        colour = int(rng.choice([0, 2]))  # 4:4:4 or 4:2:0
        Image.fromarray(pixels).save(root / f"class{at % 8}/{at}.jpg", quality=96, subsampling=colour)
    print(f"{FILES:,} JPEGs of {np.mean([file.stat().st_size for file in root.glob('*/*')]) / 1e3:.0f} kB")


def finished(*steps):
    return [*steps, T.ToTensor(), T.Normalize(MEAN, STD)]


def folder(*steps):
    return lambda root: ImageFolder(root, T.Compose(finished(*steps)))


def small(*steps):
    return lambda root: cifar(20_000, finished(T.RandomCrop(32, padding=4), T.RandomHorizontalFlip(), *steps))


def timm_folder(root):
    from timm.data import create_transform

    options = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
    return ImageFolder(root, create_transform(224, is_training=True, interpolation="bicubic", **options))


class TwoViews:
    def __init__(self, size, taps):
        colour = [T.RandomApply([T.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8), T.RandomGrayscale(0.2)]
        steps = [T.RandomResizedCrop(size), T.RandomHorizontalFlip(), *colour, T.GaussianBlur(taps)]
        self.transform = T.Compose(finished(*steps))

    def __call__(self, image):
        return [self.transform(image), self.transform(image)]


def small_views(root):
    dataset = cifar(10_000, [])
    dataset.transform = TwoViews(32, 3)
    return dataset


@dataclass(frozen=True)
class Pipeline:
    dataset: Callable  # (folder of JPEGs) -> dataset
    batch_size: int
    target: float = 0.9
    cache: bool = False


training = folder(T.RandomResizedCrop(224), T.RandomHorizontalFlip())
PIPELINES = {
    "jpeg": Pipeline(training, 64, 2),
    "jpeg-cached": Pipeline(training, 64, 10, cache=True),
    "jpeg-validation": Pipeline(folder(T.Resize(256), T.CenterCrop(224)), 64),
    "jpeg-rotated": Pipeline(folder(T.RandomRotation(30), T.RandomResizedCrop(224)), 64),
    "jpeg-timm": Pipeline(timm_folder, 64),
    "jpeg-two-views": Pipeline(lambda root: ImageFolder(root, TwoViews(96, 9)), 64),
    "two-views": Pipeline(small_views, 256),
    "randaugment": Pipeline(small(T.RandAugment()), 256, 10),
    "trivialaugment": Pipeline(small(T.TrivialAugmentWide()), 256),
    "autoaugment": Pipeline(small(T.AutoAugment(T.AutoAugmentPolicy.CIFAR10)), 256),
    "blur": Pipeline(small(T.GaussianBlur(3)), 256),
}


def endless(loader):
    while True:
        yield from loader


def rate(loader, seconds=TURN_SECONDS):
    """Samples a second over whole epochs."""
    start, count = time.perf_counter(), 0
    for batch in endless(loader):
        count += len(batch[-1])
        if (taken := time.perf_counter() - start) > seconds and count % len(loader.dataset) == 0:
            return count / taken


def dali_rate(process):
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


def best_dataloader(dataset, batch_size, cores):
    def warmed(workers):
        loader = DataLoader(dataset, batch_size, True, num_workers=workers, persistent_workers=True)
        rate(loader, 0)
        return loader

    return max(map(warmed, (cores, cores + 1)), key=lambda loader: rate(loader, 0))


def compare(name, root, options, stack):
    pipeline = PIPELINES[name]
    dataset = pipeline.dataset(root)
    # DataLoader's epochs are cut short, to a few seconds.
    some = torch.utils.data.Subset(dataset, range(min(len(dataset), 6 * options.cores * pipeline.batch_size)))
    theirs, start = best_dataloader(some, pipeline.batch_size, options.cores), time.perf_counter()
    best = theirs.num_workers
    ours = truestep.Loader(dataset, pipeline.batch_size, True, num_workers=best, cache=pipeline.cache)
    if pipeline.cache:
        print(f"{name}: the cache was filled at {len(dataset) / (time.perf_counter() - start):,.0f} a second")
    rate(ours, 0)
    turns = {f"DataLoader, {best} workers": lambda: rate(theirs), "truestep.Loader": lambda: rate(ours)}
    targets = dict.fromkeys(list(turns)[:1], pipeline.target)
    if name == "jpeg" and options.dali:
        command = [options.dali, Path(__file__).with_name("dali_peer.py"), root, str(options.cores)]
        process = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        dali_rate(process)
        turns["DALI on the CPU"], targets["DALI on the CPU"] = lambda: dali_rate(process), 1
    rounds = [[turn() for turn in turns.values()] for _ in range(options.rounds)]
    rates = dict(zip(turns, zip(*rounds, strict=True), strict=True))
    print(f"{name}, batch {pipeline.batch_size}")
    for label, found in rates.items():
        spread = f"({min(found):,.0f} to {max(found):,.0f})"
        print(f"  {label:24}{statistics.median(found):>10,.0f} samples/s  {spread}")
    met = True
    for label, target in targets.items():
        ratio = statistics.median(rates["truestep.Loader"]) / statistics.median(rates[label])
        print(f"  {ratio:.1f} times {label} (target {target})", flush=True)
        met &= ratio >= target
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pipelines", nargs="*", default=list(PIPELINES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--dali", metavar="PYTHON")
    parser.add_argument("--folder", type=Path, help="an ImageFolder to use in place of the one that is made")
    options = parser.parse_args()
    if unknown := set(options.pipelines) - set(PIPELINES):
        parser.error(f"no such pipeline: {', '.join(unknown)}")
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.cores])
    torch.set_num_threads(options.cores)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    print(f"torch {torch.__version__}, {options.cores} cores, median of {options.rounds} rounds")
    with ExitStack() as stack:
        root = options.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if not options.folder and any(name.startswith("jpeg") for name in options.pipelines):
            write_folder(root)
        met = [compare(name, root, options, stack) for name in options.pipelines]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
