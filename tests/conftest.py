import gc
import os
from pathlib import Path

import pytest

from tests.skipping import skip_outside_ci

pytest_plugins = ["tests.devices"]

# Idle OpenMP threads spin, which makes torch many times slower on a machine that is busy with other work.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# With every framework imported, a full collection takes long enough to pass for a stall in a recorded loop.
gc.set_threshold(*gc.get_threshold()[:2], 1_000_000)

TRACES = Path(__file__).resolve().parents[2] / "shared" / "traces"


def pytest_collection_modifyitems(config, items):
    """Tests of real runs get another try: sampling is statistical, and other processes take the cores."""
    for item in items if config.pluginmanager.hasplugin("rerunfailures") else ():
        if {"record", "run_json", "subprocess", "time", "nbformat"} & vars(item.module).keys():
            item.add_marker(pytest.mark.flaky(reruns=2))


@pytest.fixture(scope="session")
def traces():
    if not TRACES.is_dir():
        skip_outside_ci("needs the recorded GPU traces in ../shared/traces")
    return TRACES
