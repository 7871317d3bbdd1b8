"""The true step times of a script on CUDA, taken without truestep. A script imports this, and that is all.

A CUDA event marks each call of the model. At exit, stopwatch.json gets the mean milliseconds between marks,
for "train" (with gradients) and for "eval". The first step is left out, and so are the profiler's.
"""

import atexit
import json
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from statistics import mean

import torch

model, marks = None, []


def mark(module, inputs):
    global model
    if model is None and isinstance(module, torch.nn.Sequential):
        model = module
    if module is model:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        marks.append(
            (event, "train" if torch.is_grad_enabled() else "eval", torch.autograd._profiler_enabled())
        )


def save():
    steps = defaultdict(list)
    for (start, kind, profiled), (end, next_kind, next_profiled) in pairwise(marks):
        if kind == next_kind and not (profiled or next_profiled) and end.query():
            steps[kind].append(start.elapsed_time(end))
    Path("stopwatch.json").write_text(json.dumps({kind: mean(ms[1:]) for kind, ms in steps.items()}))


torch.nn.modules.module.register_module_forward_pre_hook(mark)
atexit.register(save)
