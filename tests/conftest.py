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
# These tests are marked `alone`: they time workers or ranks, which need a core each.
ALONE = (
    "tests/capture/test_line_costs.py::test_a_fetch_is_split",
    "tests/findings/test_workers.py",
    "tests/frameworks/test_hugging_face.py::test_a_slow_dataset_line",
    "tests/ranks/test_jobs.py",
)


def pytest_itemcollected(item):
    if item.nodeid.startswith(ALONE):
        item.add_marker(pytest.mark.alone)


def pytest_collection_modifyitems(config, items):
    """Tests of real runs get another try: sampling is statistical, and other processes take the cores."""
    for item in items if config.pluginmanager.hasplugin("rerunfailures") else ():
        if {"record", "run_json", "subprocess", "time", "nbformat"} & vars(item.module).keys():
            item.add_marker(pytest.mark.flaky(reruns=2))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """Outside CI, a file of tests skips if a package that it imports is not installed."""
    report = yield
    error = report.call.excinfo.value.__cause__ if report.failed else None
    missing = (error.name or "").partition(".")[0] if isinstance(error, ModuleNotFoundError) else ""
    if missing not in ("", "tests", "truestep") and not os.environ.get("TRUESTEP_CI"):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 1, f"needs {missing}")
    return report


@pytest.fixture(scope="session")
def traces():
    if not TRACES.is_dir():
        skip_outside_ci("needs the recorded GPU traces in ../shared/traces")
    return TRACES
