"""Writing a report to the files that the user has named."""

import json
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from truestep.errors import InputError
from truestep.trace.saved.folder import MANIFEST, is_saved_run

if TYPE_CHECKING:
    from truestep.report.model import Report


def check_apart(outputs: list[Path | None], inputs: list[Path]) -> None:
    for output, source in product(filter(None, outputs), inputs):
        with suppress(OSError):
            if output.samefile(source):
                raise InputError(f"cannot write {output}: it is the file to be read")


def write_report(report: "Report", json_file: Path | None, html_file: Path | None) -> None:
    """If one file cannot be written, the other still is."""
    failures = []
    for path, write in ((json_file, _write_as_json), (html_file, _write_as_html)):
        try:
            if path:
                write(path, report)
        except InputError as error:
            failures.append(str(error))
    if failures:
        raise InputError("; ".join(failures))


def _write_as_json(path: Path, report: "Report") -> None:
    from truestep.report.as_json import to_dict

    write_json(path, to_dict(report))


def _write_as_html(path: Path, report: "Report") -> None:
    from truestep.report.html import render_html

    write_text(path, render_html(report))


def write_json(path: Path, content: object) -> None:
    try:
        # Asked to indent, Python's own encoder takes several times as long.
        text = msgspec.json.format(json.dumps(content), indent=2)
    except msgspec.DecodeError:  # a lone surrogate, from a file's name
        text = json.dumps(content, indent=2)
    write_text(path, text + "\n")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="replace"))


def write_bytes(path: Path, content: bytes) -> None:

    try:
        if path.name == MANIFEST and is_saved_run(path.parent):
            raise InputError(f"cannot write {path}: it is the saved run itself")
        with suppress(FileExistsError):  # writing names the cause better: the parent is not a folder
            path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
