"""Datasets with a __getitem__ of their own."""

from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch.utils.data import Dataset
from torchvision import transforms as v1

from tests.loader.helpers import cifar, pictures

COUNT = 40
Record = namedtuple("Record", ["name", "value"])


@dataclass
class Features:
    ids: list
    size: int


class Data(Dataset):
    """Holds data of every usual kind. `own` gives it a __getitem__."""

    def __init__(self):
        rng = np.random.default_rng(0)
        self.pixels, self.table = pictures(COUNT, 8, 6, 3), rng.normal(size=(COUNT, 6))
        self.images = torch.from_numpy(rng.random((COUNT, 3, 8, 6), np.float32))
        self.series, self.tokens = rng.normal(size=(COUNT + 9, 2)), torch.arange(COUNT * 5 + 1)
        self.labels, self.classes = [at % 5 for at in range(COUNT)], torch.arange(COUNT) % 5
        self.order, self.mean = rng.permutation(COUNT), rng.normal(size=6)
        self.pairs = [(f"name{at}", self.table[at]) for at in range(COUNT)]
        self.records = [Record(f"name{at}", at / 2) for at in range(COUNT)]
        self.features = [Features([at, at + 1, 7], at) for at in range(COUNT)]
        self.ragged = [list(range(1 + at % 4)) for at in range(COUNT)]
        self.numbers = {f"name{at}": at * at for at in range(COUNT)}
        self.frame = pd.DataFrame(
            {"a": self.table[:, 0], "b": np.arange(COUNT), "c": self.table[:, 1].astype("f4")}
        )
        self.mixed = self.frame.assign(name=[f"name{at}" for at in range(COUNT)])
        self.shuffled = self.mixed.sample(frac=1, random_state=0)
        self.transform = v1.Compose([v1.CenterCrop(5), v1.ToTensor(), v1.Normalize(0.5, 0.25)])
        self.text = "pack my box with five dozen liquor jugs, née crème brûlée"
        self.letters = {letter: at for at, letter in enumerate(sorted(set(self.text)))}
        self.inner, self.scale, self.nothing = cifar(v1.ToTensor(), COUNT), 2, None

    def __len__(self):
        return COUNT

    @property
    def width(self):
        return self.scale * 2

    def doubled(self, value, by=2):
        return value * by


def own(method, **attributes):
    dataset = type("Own", (Data,), {"__getitem__": method})()
    vars(dataset).update(attributes)
    return dataset


def as_torchvision_does(self, index):
    if torch.is_tensor(index):
        index = index.tolist()
    image, label = Image.fromarray(self.pixels[index]), self.labels[index]
    if self.transform is not None:
        image = self.transform(image)
    if self.nothing:
        label = self.nothing(label)
    return image, label
