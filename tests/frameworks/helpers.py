import importlib.util
import runpy

import pytest

from tests.conftest import skip_outside_ci
from tests.running import ROOT, record
from truestep.capture.process.trial_limits import TrialLimits
from truestep.capture.stacks.user_code import UserCode


def needs(*packages):
    """A fixture for a whole file."""

    @pytest.fixture(autouse=True, scope="module")
    def installed():
        for package in packages:
            if importlib.util.find_spec(package) is None:
                skip_outside_ci(f"needs {package}")

    return installed


def plainly(run):
    """The variables that the recorded script leaves when it runs without truestep."""
    return runpy.run_path(str(run.script.path))


def counts(run):
    """Every loop's kind and steps, warm-up included."""
    assert not [warning for warning in run.report.warnings if "stopped early" in warning]
    return sorted((loop.kind, loop.steps + loop.warmup_steps) for loop in run.report.loops)


def loop_of(run, kind):
    (loop,) = (loop for loop in run.report.loops if loop.kind == kind)
    return loop


def timed_steps(loop):
    series = loop.series
    return [ms for ms, timed in list(zip(series.step_ms, series.timed, strict=True))[1:] if timed]


def steps_foreseen(folder, body, preamble):
    """The steps of the whole run, as `tune` works them out from its first look."""
    limits = TrialLimits(None, 0.05)
    limits.code = UserCode(str(folder), foreign=[str(each) for each in (ROOT / "tests").rglob("*.py")])
    record(folder, body, preamble, limits, windowed=False)
    return limits.stop.steps / limits.done
