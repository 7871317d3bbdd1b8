"""Running scripts under truestep: in this process for speed, or through the command line."""

import json
import runpy
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

PREAMBLE = """\
import time
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
def table(count): return TensorDataset(torch.randn(count, 8), torch.randn(count, 1))
x, y = torch.randn(4, 8), torch.randn(4, 1)
def learn(x, y):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
"""


def quickly(preamble):
    """For a new process. Collecting garbage among torch's imports, and at exit, would add a second."""
    return f"import gc; gc.disable()\n{preamble}gc.freeze(); gc.enable()\n"


@dataclass
class Script:
    """A script in which a comment such as `# slow` names a line."""

    path: Path

    @classmethod
    def write(cls, folder, body, preamble=None, name="train.py"):
        preamble = quickly(PREAMBLE) if preamble is None else preamble
        (folder / name).write_text(preamble + textwrap.dedent(body), encoding="utf-8")
        return cls(folder / name)

    def line(self, text):
        lines = self.path.read_text(encoding="utf-8").splitlines()
        (number,) = (number for number, line in enumerate(lines, 1) if text in line)
        return number

    def where(self, tag):
        return f"{self.path.name}:{self.line(f'# {tag}')}"


class Recorded:
    """A script, and a saved run of it."""

    def __init__(self, script, folder):
        from tests.reports import report_from_path

        self.script, self.folder, self.report = script, folder, report_from_path(folder)
        assert_no_rule_failed(self.report.warnings)

    @cached_property
    def variables(self):
        """Those that the script leaves. Unless it has just been recorded, it is run for them."""
        return runpy.run_path(str(self.script.path))

    def loop(self, tag):
        (loop,) = (loop for loop in self.report.loops if loop.where == self.script.where(tag))
        return loop

    def counts(self):
        """Every loop's steps, warm-up included, by its line."""
        return {loop.where: loop.steps + loop.warmup_steps for loop in self.report.loops}

    def share(self, tag, loop=0):
        """The share of the step charged to a line, with the calls that it makes."""
        loop, number = self.report.loops[loop], self.script.line(f"# {tag}")
        return sum(line.true_ms for line in loop.lines if line.line == number) / loop.step_ms


def record(folder, body, preamble=PREAMBLE, limits=None, windowed=True, raises=()):
    """Record a script in this process, and report on what was saved."""
    script, out = Script.write(folder, body, preamble), folder / "run"
    out.mkdir()
    variables = record_script(script.path, out, limits, windowed, name=None, raises=raises)
    recorded = Recorded(script, out)
    recorded.variables = variables
    return recorded


def record_script(path, out, limits, windowed=True, name="__main__", raises=()):
    """Gives the variables that it leaves. It may die of an error that it `raises`."""
    import torch

    from truestep.capture.process.limits import LimitReached
    from truestep.capture.session import Session
    from truestep.capture.stacks.user_code import UserCode

    # The tests' own frames are on the stack, and are not the script's.
    foreign = [str(each) for each in (ROOT / "tests").rglob("*.py")]
    session = Session(path.name, out, UserCode(str(path.parent), foreign=foreign), limits, windowed)
    anomaly_mode, benchmark = torch.is_anomaly_enabled(), torch.backends.cudnn.benchmark
    session.start()
    try:
        return runpy.run_path(str(path), run_name=name)
    except LimitReached:
        return {}
    except raises as error:
        session.note_ending(error)
        return {}
    finally:
        session.finish()
        torch.set_anomaly_enabled(anomaly_mode)
        torch.backends.cudnn.benchmark = benchmark
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # the next script must not start behind this one's queue


def assert_no_rule_failed(warnings):
    """A rule that raises only leaves a warning, so a test that expects no finding would pass."""
    failures = [warning for warning in warnings if "so the findings may be incomplete" in warning]
    assert not failures, failures


def truestep(*args, cwd, timeout=120, **options):
    command = [sys.executable, "-m", "truestep", *map(str, args)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=timeout, **options)


def run_json(script, *options, args=(), cwd=None):
    """`truestep run`, which must succeed. Gives the JSON report and the finished process."""
    cwd = cwd or script.path.parent
    done = truestep("run", "--json", "report.json", *options, script.path, *args, cwd=cwd)
    assert done.returncode == 0, done.stderr
    report = json.loads((cwd / "report.json").read_text(encoding="utf-8"))
    assert_no_rule_failed(report["warnings"])
    return report, done
