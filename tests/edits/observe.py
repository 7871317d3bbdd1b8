"""Run a script in a process of its own: for its findings, or for what its model sees with fixed seeds."""

import contextlib
import gc
import multiprocessing
import os
import random
import runpy
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from tests.reports import report_from_path
from tests.running import assert_no_rule_failed, record_script
from truestep.capture.process.limits import Limits
from truestep.findings.options.doubts import doubted
from truestep.report.as_json import to_dict

# Importing takes longer than most of the scripts do, so they are forked from a process that has done it.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["torch", "torch._dynamo", "torchvision", "truestep.report.as_json"])
calls, depth, models = [], 0, {}


def observe(script, most_calls):
    """A script that never ends is stopped after so many calls of its model."""
    in_process(run, script, most_calls)
    return torch.load(script.with_name("results.pt"), weights_only=False)


def report_of(script, seconds):
    """The JSON of `truestep run --seconds`, with further findings for the edits that only `tune` tries."""
    return in_process(profile, script, seconds)


def in_process(function, script, limit):
    with ProcessPoolExecutor(1, PROCESSES) as process:
        return process.submit(as_script, function, script, limit, dict(os.environ)).result(timeout=120)


def as_script(function, script, limit, environment):
    os.environ.update(environment)
    os.chdir(script.parent)
    multiprocessing.set_start_method(None, force=True)  # the usual one, for a loader's workers
    sys.argv, sys.path[0] = [script.name], str(script.parent)
    gc.freeze()  # collecting among torch's imports would add a second
    return function(script, limit)


def profile(script, seconds):
    folder = Path(tempfile.mkdtemp(dir=script.parent))
    record_script(script, folder, Limits(seconds=seconds))
    report = report_from_path(folder)
    assert_no_rule_failed(report.warnings)
    report = replace(report, findings=[*report.findings, *doubted(report.findings)])
    shutil.rmtree(folder)
    return to_dict(report)


def enter(most_calls):
    global depth
    if len(calls) >= most_calls:
        raise SystemExit
    depth += 1


def leave(module, inputs, output):
    """Of an outermost call of a module with weights: a few numbers from every sample."""
    global depth
    depth -= 1
    if not depth and next(module.parameters(), None) is not None:
        models[id(module)] = module
        output = output[0] if isinstance(output, tuple) else output  # as a recurrent layer gives
        rows = [each.detach().reshape(len(each), -1).double().cpu() for each in (inputs[0], output)]
        form = [(tuple(each.shape), each.dtype) for each in (inputs[0], output)]
        calls.append(
            (form, *(torch.stack([each.mean(1), each.std(1, correction=0), each[:, 0]], 1) for each in rows))
        )


def run(script, most_calls):
    torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: enter(most_calls))
    torch.nn.modules.module.register_module_forward_hook(leave)
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    variables = {}
    with contextlib.suppress(SystemExit):
        variables = runpy.run_path(script.name, run_name="__main__")
    results = {
        "forms": [form for form, _, _ in calls],
        "inputs": torch.cat([inputs for _, inputs, _ in calls]),
        "outputs": torch.cat([outputs for _, _, outputs in calls]),
        "weights": [weight.detach().cpu() for model in models.values() for weight in model.parameters()],
        "variables": {
            name: value.detach().cpu() for name, value in variables.items() if torch.is_tensor(value)
        },
        "generator": torch.get_rng_state(),
    }
    torch.save(results, "results.pt")
