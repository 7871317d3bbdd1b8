"""Time examples/starved_gpu.py against its rewrite, taking turns in one run."""

import contextlib
import importlib
import io
import statistics
import sys
import time
from pathlib import Path

import torch

ROUNDS = 3


def seconds(work, loader):
    start = time.perf_counter()
    for _ in work(loader):
        pass
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def main():
    sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
    original, mended = map(importlib.import_module, ("starved_gpu", "starved_gpu_mended"))
    data = original.make_data()
    loaders = original.make_loader(*data), mended.make_loader(*data)

    def train(loader):
        with contextlib.redirect_stdout(io.StringIO()):
            original.train(loader, epochs=1)
        return ()

    train(loaders[1])  # loads the kernels, and warms torch up
    print(f"on {original.DEVICE}")
    for title, work in (("loading alone", iter), ("training", train)):
        rounds = [[seconds(work, loader) for loader in loaders] for _ in range(ROUNDS)]
        before, after = map(statistics.median, zip(*rounds, strict=True))
        print(f"{title}: {before:.2f} s to {after:.3f} s an epoch, {before / after:.1f} times")


if __name__ == "__main__":
    main()
