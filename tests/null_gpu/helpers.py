"""For `cuda` tests, on the null GPU or on a card."""

import json
import os
import subprocess
import sys
import textwrap

import torch


def device_events(folder, work):
    """The kernels and copies that torch.profiler sees while `work` runs, each linked to its call."""
    with torch.profiler.profile() as profile:
        work()
    profile.export_chrome_trace(str(folder / "trace.json"))
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    calls = {
        event["args"]["correlation"]
        for event in events
        if event.get("cat") in ("cuda_runtime", "cuda_driver")
    }
    found = [event for event in events if event.get("cat") in ("kernel", "gpu_memcpy")]
    assert all(event["args"]["correlation"] in calls for event in found)
    return found


def in_new_process(source, **variables):
    """For what lasts as long as a process does: the start of CUDA, its contexts and its sticky errors."""
    command = [sys.executable, "-c", "import os, torch\n" + textwrap.dedent(source)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=120)
