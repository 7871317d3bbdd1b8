"""The command line. Each command imports what it needs when it runs, so that all start quickly."""

import sys
from collections.abc import Callable
from typing import NoReturn

import click

from truestep import __version__
from truestep.cli.compare import compare
from truestep.cli.demo import demo
from truestep.cli.report import report
from truestep.cli.run import run
from truestep.cli.tune import tune
from truestep.errors import InputError
from truestep.own_imports import Apart


@click.group(
    commands=[run, tune, report, compare, demo], context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(__version__, prog_name="truestep")
# DeepSpeed and torch.distributed.launch put one of these first. It is meant for the script.
@click.option("--local_rank", "old_spelling", hidden=True)
@click.option("--local-rank", "new_spelling", hidden=True)
@click.pass_context
def truestep(context: click.Context, old_spelling: str | None, new_spelling: str | None) -> None:
    """Find the line that really slows a PyTorch loop."""
    given = {"--local_rank": old_spelling, "--local-rank": new_spelling}
    context.obj = [f"{option}={value}" for option, value in given.items() if value is not None]


def main() -> NoReturn:
    """A command returns its exit code, or a function that exits."""
    with Apart():
        outcome = _command()
    if callable(outcome):
        outcome()
    sys.exit(outcome)


def _command() -> int | Callable[[], NoReturn] | None:
    try:
        outcome: int | Callable[[], NoReturn] | None = truestep.main(
            prog_name="truestep", standalone_mode=False
        )
    except InputError as error:
        click.echo(f"truestep: {error}", err=True)
        sys.exit(2)
    except click.ClickException as error:
        error.show()
        sys.exit(2)
    except click.Abort:
        sys.exit(130)
    return outcome
