"""`truestep run`."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

import click

from truestep.cli.report import html_option, json_option
from truestep.errors import InputError


# Everything after the script or the module is the script's own, options too.
@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--steps", type=click.IntRange(min=1), metavar="N", help="Stop once a loop has run N steps.")
@click.option(
    "--seconds",
    type=click.FloatRange(0, 1e9, min_open=True),
    metavar="S",
    help="Stop S seconds after the first step.",
)
@click.option(
    "--out", type=click.Path(path_type=Path), metavar="DIR", help="Save the run here, not under .truestep/."
)
@click.option("--no-windows", is_flag=True, help="Never start torch.profiler: time and sample only.")
@json_option
@html_option
@click.option("-m", "module", is_flag=True, help="SCRIPT is a module, as for python -m.")
@click.option("--part-of", hidden=True)  # how a rank that Lightning launches learns of its run
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(
    steps: int | None,
    seconds: float | None,
    out: Path | None,
    no_windows: bool,
    json_file: Path | None,
    html_file: Path | None,
    module: bool,
    part_of: str | None,
    script: str,
    args: tuple[str, ...],
) -> Callable[[], NoReturn]:
    """Run a script unchanged, and say where its time goes."""
    from truestep.capture.process.commands import resolve
    from truestep.capture.process.script import Target
    from truestep.runner.final_report import Outputs
    from truestep.runner.recorded_script import recorder_for, relaunched_recorder, run_recorded

    if seconds and math.isnan(seconds):
        raise InputError("--seconds takes a number, not nan")
    context = click.get_current_context()
    target = resolve(Target(script, (*(context.obj or ()), *args), module), options_given(context))
    target.check()
    if part_of:
        return partial(run_recorded, target, relaunched_recorder(part_of))
    outputs = Outputs(out, json_file, html_file)
    return partial(run_recorded, target, recorder_for(target, steps, seconds, not no_windows, outputs))


def options_given(context: click.Context) -> list[str]:
    """Those that apply to whatever is run, spelled out again."""
    words = []
    for option in context.command.params:
        value = context.params.get(option.name or "")
        if isinstance(option, click.Option) and value and value != option.default and option.name != "module":
            with suppress(OSError, ValueError):
                value = value.relative_to(Path.cwd()) if isinstance(value, Path) else value
            words += [option.opts[0]] if option.is_flag else [option.opts[0], str(value)]
    return words
