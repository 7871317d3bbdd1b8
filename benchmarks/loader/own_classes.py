"""Time Loader on dataset classes of the kinds that people write, beside DataLoader at its best worker count.

    python benchmarks/loader/own_classes.py [WORKLOAD ...] [--rounds N]

Both get the same dataset and arguments. Exits with 1 if a target is missed.
"""

import argparse
import os
import random
import statistics
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

import truestep

sys.path.append(str(Path(__file__).parents[2] / "examples"))


class Images(Dataset):
    def __init__(self, count, *more):
        self.data = np.random.default_rng(0).integers(0, 256, (count, 32, 32, 3), dtype=np.uint8)
        self.targets = [index % 10 for index in range(count)]
        augment = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()]
        self.transform = transforms.Compose(
            [*augment, transforms.ToTensor(), transforms.Normalize(0.5, 0.25), *more]
        )

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        image = Image.fromarray(self.data[index])
        if self.transform is not None:
            image = self.transform(image)
        return image, self.targets[index]


class NoisyImages(Images):
    def __getitem__(self, index):
        image = self.transform(Image.fromarray(self.data[index]))
        if random.random() < 0.5:
            image = image + 0.1
        return image, self.targets[index]


def cutout(image):
    top, left = random.randrange(24), random.randrange(24)
    image[:, top : top + 8, left : left + 8] = 0
    return image


class Table(Dataset):
    def __init__(self, count):
        self.features, self.labels = np.random.default_rng(0).normal(size=(count, 32)), np.arange(count) % 2

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return torch.tensor(self.features[index], dtype=torch.float32), int(self.labels[index])


class Unfollowed(Table):
    def __getitem__(self, index):
        return self.features[index] * random.random()


class Frame(Table):
    def __init__(self, count):
        import pandas

        super().__init__(count)
        self.frame = pandas.DataFrame(self.features).assign(label=self.labels)

    def __getitem__(self, index):
        row = self.frame.iloc[index]
        return torch.tensor(row.values[:-1], dtype=torch.float32), int(row["label"])


class Windows(Table):
    def __len__(self):
        return len(self.labels) - 48

    def __getitem__(self, index):
        return self.features[index : index + 48, :7].astype(np.float32), self.features[index + 48, 0]


class Sentences(Table):
    def __init__(self, count):
        super().__init__(count)
        self.tokens = [list(range(5 + index % 60)) for index in range(count)]

    def __getitem__(self, index):
        return torch.tensor(self.tokens[index]), self.labels[index]


def padded(samples):
    tokens, labels = zip(*samples, strict=True)
    return pad_sequence(tokens, batch_first=True), torch.tensor(labels)


def starved_gpu():
    from starved_gpu import Pictures, make_data

    return Pictures(*make_data())


# The dataset, the arguments of both loaders, those of Loader alone, and how many times as fast it must be.
WORKLOADS = {
    "images": (lambda: Images(10_000), {"batch_size": 256}, {}, 20),
    "table": (lambda: Table(50_000), {"batch_size": 64}, {}, 10),
    "starved-gpu": (starved_gpu, {"batch_size": 64}, {}, 5),
    "frame": (lambda: Frame(10_000), {"batch_size": 64}, {}, 0.9),
    "windows": (lambda: Windows(50_000), {"batch_size": 64}, {}, 0.9),
    "unknown-transform": (lambda: Images(5_000, cutout), {"batch_size": 128}, {}, 0.9),
    "branch": (lambda: NoisyImages(5_000), {"batch_size": 128}, {}, 0.9),
    "unfollowed": (lambda: Unfollowed(50_000), {"batch_size": 64}, {}, 0.9),
    "collate": (lambda: Sentences(20_000), {"batch_size": 64, "collate_fn": padded}, {}, 0.9),
    "collate-cached": (
        lambda: Sentences(20_000),
        {"batch_size": 64, "collate_fn": padded},
        {"cache": True},
        0.9,
    ),
}


def seconds(loader):
    """Short epochs are repeated until they have had a quarter of a second."""
    taken = []
    while sum(taken) < 0.25:
        start = time.perf_counter()
        for _ in loader:
            pass
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        taken.append(time.perf_counter() - start)
    return statistics.median(taken)


def compare(name, rounds):
    make, shared, own, target = WORKLOADS[name]
    dataset = make()

    def loader(cls, workers, **more):
        made = cls(
            dataset, shuffle=True, num_workers=workers, persistent_workers=workers > 0, **shared, **more
        )
        next(iter(made))  # starts the workers, or loads the kernels
        return made

    # A forked worker cannot use CUDA.
    counts = [0] if name == "starved-gpu" and torch.cuda.is_available() else sorted({0, 1, os.cpu_count()})
    best = min(counts, key=lambda workers: seconds(loader(DataLoader, workers)))
    pair = loader(DataLoader, best), loader(truestep.Loader, best, **own)
    times = [list(map(seconds, pair)) for _ in range(rounds)]
    theirs, ours = (len(dataset) / statistics.median(column) for column in zip(*times, strict=True))
    print(f"{name:20}{best:8}{theirs:14,.0f}{ours:14,.0f}{ours / theirs:9.2f}{target:8}", flush=True)
    return ours / theirs >= target


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(unknown)}")
    warnings.filterwarnings("ignore", "truestep")
    print(f"torch {torch.__version__}, {os.cpu_count()} cores, samples/s, median of {options.rounds} rounds")
    print(f"{'':20}{'workers':>8}{'DataLoader':>14}{'Loader':>14}{'times':>9}{'target':>8}")
    met = [compare(name, options.rounds) for name in options.workloads]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
