"""`truestep report`."""

import sys
from pathlib import Path

import click

from truestep.cli.outputs import check_apart, html_option, json_option, write_report


@click.command()
@json_option
@html_option
@click.argument("path", type=click.Path(path_type=Path, readable=False))
def report(json_file: Path | None, html_file: Path | None, path: Path) -> None:
    """Report on a saved run or a torch.profiler trace."""
    from truestep.report.from_path import report_from_path
    from truestep.report.progress import progress
    from truestep.report.terminal import print_report

    check_apart([json_file, html_file], [path])
    with progress(f"Reading {path.name}") as advance:
        result = report_from_path(path, advance)
    try:
        write_report(result, json_file, html_file)
    finally:
        print_report(result, sys.stdout)
