"""Measure the time to truestep.Loader's first batch, with and without compiled kernels, and its memory.

    python benchmarks/loader/start_up.py [ROW ...]

Exits with 1 if a built-in dataset takes more memory than its target. That part needs Linux.
"""

import argparse
import multiprocessing
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import built_in
import torch
from speed import ROWS, show

import truestep

USUAL = [*built_in.ROWS, "randaugment", "jpeg", "jpeg-timm"]
MEMORY_TARGET = 1.2  # times the data, besides the batches in flight


def loader(row, dataset):
    return truestep.Loader(dataset, row.batch_size, shuffle=True, **row.arguments, **row.options)


def first_batch(row, dataset):
    start = time.perf_counter()
    next(iter(loader(row, dataset)))
    return time.perf_counter() - start


def resident(entry):
    return 1024 * int(re.search(rf"{entry}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def memory(row):
    """The data's bytes, the growth over making it and running two epochs, and the most allowed."""
    before, dataset = resident("VmRSS"), row.dataset()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    batch = max(sum(each.nbytes for each in batch) for _ in range(2) for batch in loader(row, dataset))
    stored = getattr(dataset, "tensors", None) or [dataset.data, torch.tensor(dataset.targets)]
    data = sum(each.nbytes for each in stored)
    # The loop's batch, the one being handed over, and the next. Small batches are made 2 MB at a time.
    return data, resident("VmHWM") - before, MEMORY_TARGET * data + 3 * max(batch, 2 << 20)


def measure(name):
    """Memory is watched last, since imports and kernels do not grow with the data."""
    row, dataset = ROWS[name], ROWS[name].dataset()
    times = first_batch(row, dataset), first_batch(row, dataset)
    return times, memory(row) if name in built_in.ROWS and sys.platform == "linux" else ()


def in_new_process(name):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        found = pool.apply(measure, [name])
        pool.close()
        pool.join()
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", default=USUAL, metavar="ROW", help="as for speed.py")
    names = parser.parse_args().rows
    if unknown := set(names) - set(ROWS):
        parser.error(f"no such row: {', '.join(unknown)}")
    show("Pipeline", "First time ever", "In a new process", "After that", "Data", "Peak memory", "Allowed")
    show(*["---"] * 7)
    met = True
    for name in names:
        with tempfile.TemporaryDirectory() as os.environ["NUMBA_CACHE_DIR"]:
            ((cold, _), _), ((warm, later), sizes) = in_new_process(name), in_new_process(name)
        megabytes = [f"{size / 1e6:.0f} MB" for size in sizes] or [""] * 3
        show(ROWS[name].title, f"{cold:.2f} s", f"{warm:.2f} s", f"{1000 * later:.0f} ms", *megabytes)
        met &= not sizes or sizes[1] <= sizes[2]
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
