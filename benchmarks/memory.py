"""The peak and the largest batch, against plain runs on null GPUs of several sizes.

    python -m tests.null_gpu python -m benchmarks.memory [GIGABYTES...]

A size is `ok` if the predicted batch runs there, and one that is 25% larger does not.
"""

import gc
import os
import sys
import tempfile
from pathlib import Path

import torch

from tests.memory.programs import ADAM, SGD, empty_gpu, plain_peak, preamble, training
from tests.running import record

BATCHES = {"mlp": 512, "resnet": 16, "transformer": 8}
SIZES = (1, 2, 4, 8, 16, 24, 80)
MOST_PEAK_ERROR, MOST_RISE, LARGER = 0.02, 0.01, 1.25


def check(model, optimizer, gigabytes, folder):
    os.environ["NULL_GPU_GB"] = str(gigabytes)
    empty_gpu()
    head = preamble(model)
    recorded = record(folder, training(BATCHES[model], optimizer), head)
    watched, memory = torch.cuda.max_memory_allocated(), recorded.report.loops[0].memory
    recorded.variables.clear()
    plain = plain_peak(recorded.script.path)
    runs, larger_runs = (
        plain_peak(folder / "larger.py", head + training(int(times * memory.largest_batch), optimizer, 3))
        for times in (1, LARGER)
    )
    error, rise = memory.peak / plain - 1, watched / plain - 1
    verdict = "TOO LARGE" if not runs else "TOO SMALL" if larger_runs else "ok"
    verdict = "OFF" if abs(error) > MOST_PEAK_ERROR or rise > MOST_RISE else verdict
    name = optimizer.partition("(")[0].rpartition(".")[2]
    print(
        f"{model:<13}{name:<6}{gigabytes:>4g}{error:>9.2%}{rise:>9.2%}{memory.largest_batch:>11,}  {verdict}"
    )
    return verdict


def main():
    os.environ.update(NULL_GPU_NOCOPY="1", NULL_GPU_TFLOPS="100000")
    if "Null GPU" not in torch.cuda.get_device_name():
        sys.exit(__doc__)
    gc.freeze()
    print(f"{'model':<19}{'GB':>4}{'peak':>9}{'rise':>9}{'batch':>11}")
    verdicts = []
    for model in BATCHES:
        for optimizer in (SGD, ADAM):
            for gigabytes in map(float, sys.argv[1:] or SIZES):
                with tempfile.TemporaryDirectory() as folder:
                    verdicts.append(check(model, optimizer, gigabytes, Path(folder)))
    print(f"{verdicts.count('ok')} of {len(verdicts)} are ok.")
    return set(verdicts) != {"ok"}


if __name__ == "__main__":
    sys.exit(main())
