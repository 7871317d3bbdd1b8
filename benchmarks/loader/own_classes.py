"""Dataset classes of the kinds that people write, as rows for speed.py."""

import random
import sys
from pathlib import Path

import numpy as np
import torch
from measure import Row
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, default_collate
from torchvision import transforms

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


class StoredSentences(Sentences):
    """The least work that a __getitem__ can do."""

    def __init__(self, count):
        super().__init__(count)
        self.tokens, self.labels = list(map(torch.tensor, self.tokens)), self.labels.tolist()

    def __getitem__(self, index):
        return self.tokens[index], self.labels[index]


def mixed_up(samples):
    images, labels = default_collate(samples)
    share = random.random()
    return share * images + (1 - share) * images.flip(0), labels


def padded(samples):
    tokens, labels = zip(*samples, strict=True)
    return pad_sequence(tokens, batch_first=True), torch.tensor(labels)


def starved_gpu():
    from starved_gpu import Pictures, make_data

    return Pictures(*make_data())


PADDED, CACHED = {"collate_fn": padded}, {"cache": True}
ROWS = {
    "own-images": Row("Own class over an image array, crop and flip", lambda: Images(20_000), 256, 20),
    "own-table": Row("Own class over a table", lambda: Table(50_000), 64, 10),
    "starved-gpu": Row("`examples/starved_gpu.py`, its class as it stands", starved_gpu, 64, 5),
    "own-frame": Row("Own class over a data frame", lambda: Frame(20_000), 64),
    "own-windows": Row("Own class of sliding windows", lambda: Windows(50_000), 64),
    "own-step": Row("Own class with a per-sample transform", lambda: Images(10_000, cutout), 128),
    "own-branch": Row("Own class that ends in a random branch", lambda: NoisyImages(10_000), 128),
    "own-unfollowed": Row("Own class that cannot be followed", lambda: Unfollowed(50_000), 64),
    "mixup": Row(
        "Images with a mixup `collate_fn`", lambda: Images(10_000), 128, 0.9, {"collate_fn": mixed_up}
    ),
    "padded": Row("Ragged lists with a `collate_fn`", lambda: Sentences(20_000), 64, 0.9, PADDED),
    "padded-cached": Row("The same, cached", lambda: Sentences(20_000), 64, 0.9, PADDED, CACHED),
    "stored": Row("Ragged tensors with a `collate_fn`", lambda: StoredSentences(20_000), 64, 0.9, PADDED),
    "stored-cached": Row("The same, cached", lambda: StoredSentences(20_000), 64, 0.9, PADDED, CACHED),
}
