"""Time truestep.Loader beside DataLoader at its best worker count, and beside any peers, taking turns."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch
from torch.utils.data import DataLoader, RandomSampler

import truestep

TURN_SECONDS = 0.7


@dataclass(frozen=True)
class Peer:
    """`start(dataset, batch_size, device)` is a context that gives a function to time a turn, or None."""

    name: str
    start: Callable
    target: float | None = None


@dataclass(frozen=True)
class Row:
    title: str
    dataset: Callable
    batch_size: int
    target: float = 0.9  # times DataLoader
    arguments: dict = field(default_factory=dict)  # for both loaders
    options: dict = field(default_factory=dict)  # for truestep.Loader alone
    peers: tuple = ()


@dataclass(frozen=True)
class Result:
    """Samples a second, in each round."""

    workers: int
    ours: tuple
    dataloader: tuple
    peers: dict

    def ratios(self, other):
        return [ours / theirs for ours, theirs in zip(self.ours, other, strict=True)]


def rate(epoch, samples, device="cpu"):
    """Samples a second, over as many whole epochs as fill a turn."""
    start, count = time.perf_counter(), 0
    while True:
        for _ in epoch():
            pass
        if device == "cuda":
            torch.cuda.synchronize()
        count += samples
        if (taken := time.perf_counter() - start) > TURN_SECONDS:
            return count / taken


def in_process(make_epoch):
    """A peer's `start`, from a function of the same arguments that gives `rate`'s first two."""

    def start(dataset, batch_size, device):
        return nullcontext(partial(rate, *make_epoch(dataset, batch_size, device), device))

    return start


class DataLoaderTurns:
    """Its epochs are cut to about a turn, in batches that its workers share evenly. They persist."""

    def __init__(self, row, dataset, workers, device, speed):
        self.speed, self.indices, self.share = speed, [], row.batch_size * max(workers, 1)
        self.dataset, self.device = dataset, device
        options = {"num_workers": workers, "persistent_workers": workers > 0, "pin_memory": device == "cuda"}
        self.loader = DataLoader(dataset, row.batch_size, sampler=self.indices, **options, **row.arguments)
        self.indices += RandomSampler(dataset, num_samples=self.share)
        list(self.loader)  # starts the workers

    def __call__(self):
        shares = max(2, math.ceil(1.2 * self.speed * TURN_SECONDS / self.share))
        self.indices[:] = RandomSampler(self.dataset, num_samples=shares * self.share)
        self.speed = rate(self.epoch, len(self.indices), self.device)
        return self.speed

    def epoch(self):
        if self.device == "cpu":
            return self.loader
        return ([each.to(self.device, non_blocking=True) for each in batch] for batch in self.loader)


def best_dataloader(row, dataset, cores, device):
    """The best worker count, and a function that times a turn with it."""
    turns = {0: DataLoaderTurns(row, dataset, 0, device, 0)}
    alone = turns[0]()
    for workers in sorted({max(2, cores // 2), cores, cores + 1}):
        turns[workers] = DataLoaderTurns(row, dataset, workers, device, alone / 2)
        turns[workers]()
    best = max(turns, key=lambda workers: turns[workers].speed)
    return best, turns[best]


def compare(row, rounds, cores, device="cpu"):
    """truestep.Loader is given DataLoader's arguments, worker count included, and runs whole epochs."""
    dataset = row.dataset()
    workers, theirs = best_dataloader(row, dataset, cores, device)
    options = {"num_workers": workers, "persistent_workers": workers > 0, **row.arguments, **row.options}
    if device != "cpu":
        options["device"] = device
    loader = truestep.Loader(dataset, row.batch_size, shuffle=True, **options)
    turns = [partial(rate, loader.__iter__, len(dataset), device), theirs]
    turns[0]()  # compiles the kernels
    with ExitStack() as stack:
        peers = {peer: stack.enter_context(peer.start(dataset, row.batch_size, device)) for peer in row.peers}
        turns += filter(None, peers.values())
        ours, plain, *others = zip(*([turn() for turn in turns] for _ in range(rounds)), strict=True)
    return Result(workers, ours, plain, {peer: others.pop(0) if peers[peer] else () for peer in peers})
