"""`truestep demo`: a slow loop, its findings, and the patch that `tune` proves."""

import importlib.util
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from truestep.errors import InputError
from truestep.own_imports import PACKAGE

_BUDGET = 90  # seconds: enough for an edit or two, and about as long as anyone watches a demo


@click.command()
def demo() -> int:
    """Profile a small training run, and tune it."""
    if importlib.util.find_spec("torch") is None:
        raise InputError("the demo needs PyTorch: pip install torch")
    try:
        folder = Path(tempfile.mkdtemp(prefix="truestep-demo-"))
        shutil.copyfile(Path(PACKAGE, "demo", "slow.py"), folder / "slow.py")
    except OSError as error:
        raise InputError(f"the demo cannot write to a temporary folder: {error.strerror}") from None

    _heading("1. Run a training script, unchanged, and see where its time goes.")
    if code := _truestep(folder, "run", "--out", "before", "slow.py"):
        return code
    _heading("2. Have the fixes tried and checked.")
    # The script writes nothing, so it may run on a system that cannot protect files.
    options = "--budget", str(_BUDGET), "--unprotected", "--patch", "faster.patch"
    if code := _truestep(folder, "tune", *options, "slow.py"):
        return code
    _heading("Now try `truestep run your_script.py`, or `truestep tune your_script.py`.")
    click.echo(f"The demo's script and its patch are in {folder}.")
    click.echo(f"The first report, as a page: {(folder / 'before' / 'report.html').as_uri()}")
    return 0


def _heading(text: str) -> None:
    click.secho(f"\n{text}", bold=True, fg="cyan")


def _truestep(folder: Path, *arguments: str) -> int:
    click.secho(f"$ truestep {' '.join(arguments)}", bold=True)
    # The whole story goes to one stream, so that it can be piped.
    return subprocess.call(
        [sys.executable, "-m", "truestep", *arguments], cwd=folder, stderr=subprocess.STDOUT
    )
