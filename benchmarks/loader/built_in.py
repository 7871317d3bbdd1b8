"""Benchmark rows for torch's and torchvision's own datasets, each with a peer that makes the same batches."""

import torch
from data import MEAN, STD, cifar, normalised
from measure import Peer, Row, in_process
from torch import nn
from torch.utils.data import TensorDataset
from torchvision import transforms as T

KORNIA_SAMPLES = 2048  # in an epoch, which is cut short as DataLoader's is


def table(samples=100_000):
    return TensorDataset(torch.randn(samples, 32), torch.randn(samples, 2))


def crop_flip(samples=50_000):
    return cifar(samples, normalised(T.RandomCrop(32, padding=4), T.RandomHorizontalFlip()))


def rotate_resize(samples=20_000):
    random = [T.RandomHorizontalFlip(), T.RandomRotation(8)]
    return cifar(samples, T.Compose([*random, T.ToTensor(), T.Resize(128), T.Pad(16)]))


def permute_and_slice(dataset, batch_size, device):
    features, targets = (tensor.to(device) for tensor in dataset.tensors)

    def epoch():
        order = torch.randperm(len(features), device=device)
        x, y = features[order], targets[order]
        for start in range(0, len(x), batch_size):
            yield x[start : start + batch_size], y[start : start + batch_size]

    return epoch, len(features)


def with_kornia(dataset, batch_size, device, *modules):
    """Kornia is spared DataLoader: its batches are indexed straight from a uint8 tensor on the device."""
    images = torch.from_numpy(dataset.data).permute(0, 3, 1, 2).contiguous().to(device)
    labels, augment = torch.tensor(dataset.targets, device=device), nn.Sequential(*modules).to(device)

    def epoch():
        for indices in torch.randperm(len(images), device=device)[:KORNIA_SAMPLES].split(batch_size):
            yield augment(images[indices].float().div_(255)), labels[indices]

    return epoch, KORNIA_SAMPLES


def kornia_crop_flip(*arguments):
    from kornia import augmentation as k

    # "resample" is the faster of Kornia's two ways to crop a batch.
    crop = k.RandomCrop((32, 32), padding=4, cropping_mode="resample", resample="nearest")
    return with_kornia(*arguments, crop, k.RandomHorizontalFlip(), k.Normalize(MEAN, STD))


def kornia_rotate_resize(*arguments):
    from kornia import augmentation as k
    from kornia.geometry import Resize

    rotate = k.RandomRotation(8.0, resample="nearest", p=1.0)
    return with_kornia(*arguments, k.RandomHorizontalFlip(), rotate, Resize((128, 128)), nn.ZeroPad2d(16))


ROWS = {
    "table": Row(
        "TensorDataset of 32 floats and 2 targets",
        table,
        16,
        25,
        peers=(Peer("a hand-written loader", in_process(permute_and_slice), 1.3),),
    ),
    "crop": Row(
        "CIFAR10 with crop and flip",
        crop_flip,
        256,
        120,
        peers=(Peer("Kornia", in_process(kornia_crop_flip), 15),),
    ),
    "rotate": Row(
        "CIFAR10 with flip, rotation, resize and pad",
        rotate_resize,
        64,
        15,
        peers=(Peer("Kornia", in_process(kornia_rotate_resize), 5),),
    ),
}
