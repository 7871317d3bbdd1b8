"""`truestep tune`."""

import math
import os
from pathlib import Path

import click

from truestep.cli.run import options_given
from truestep.errors import InputError

_BUDGET = 600.0  # seconds: enough for several edits and one compilation


# Everything after the script or the module is the script's own, options too.
@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--json",
    "json_file",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Write the JSON here, not under .truestep/.",
)
@click.option(
    "--patch",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Write the patch here, not under .truestep/.",
)
@click.option("--lower-precision", is_flag=True, help="Also try autocast, TF32, and float32 for float64.")
@click.option(
    "--budget",
    type=click.FloatRange(0, 1e9, min_open=True),
    default=_BUDGET,
    metavar="SECONDS",
    help="End with the best patch so far after this long. Ten minutes by default.",
)
@click.option(
    "--unprotected", is_flag=True, help="Go on where the script cannot be kept from writing to your files."
)
@click.option("-m", "module", is_flag=True, help="SCRIPT is a module, as for python -m.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def tune(
    json_file: Path | None,
    patch: Path | None,
    lower_precision: bool,
    budget: float,
    unprotected: bool,
    module: bool,
    script: str,
    args: tuple[str, ...],
) -> int:
    """Try the fixes, check their results, and write a patch that is proven faster."""
    from truestep.capture.process.commands import IsLauncher, resolve
    from truestep.capture.process.launchers import launch_of
    from truestep.capture.process.script import Target
    from truestep.tune.command import tune_script
    from truestep.tune.model import ONE_PROCESS

    if math.isnan(budget):
        raise InputError("--budget takes a number, not nan")
    if patch and json_file and patch.resolve() == json_file.resolve():
        raise InputError(f"--patch and --json both name {patch}")
    if launch_of(os.environ):
        raise InputError(ONE_PROCESS)
    try:
        target = resolve(Target(script, args, module), options_given(click.get_current_context()), "tune")
    except IsLauncher:
        raise InputError(ONE_PROCESS) from None
    target.check()
    tune_script(target, budget, lower_precision, unprotected, patch, json_file)
    return 0
