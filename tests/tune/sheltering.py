"""What the tests of the shelter share."""

import os
import sys
import textwrap
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import pytest

from truestep.errors import InputError
from truestep.tune.shelter import Shelter, ways
from truestep.tune.shelter.inside.plan import LANDLOCK, OVERLAY, USER_OVERLAY

WAYS = (OVERLAY, USER_OVERLAY, LANDLOCK)


@contextmanager
def sheltered(way):
    """With None, as on a system that has no way to protect."""
    with mock.patch.object(ways, "in_order", lambda: [way] * bool(way)):
        try:
            shelter = Shelter(unprotected=not way).__enter__()
        except InputError as error:
            if "got through" in str(error):
                raise
            pytest.skip(str(error))
    try:
        yield shelter
    finally:
        shelter.__exit__()


def choosing(way):
    """For the start of a program that uses a shelter."""
    return f"from truestep.tune.shelter import ways; ways.in_order = lambda: [{way!r}]\n"


def output_of(shelter, program, *arguments, sources=None, **environment):
    """`program` is a command, or Python's code. It must succeed."""
    command = [sys.executable, "-c", textwrap.dedent(program)] if isinstance(program, str) else program
    output = shelter.scratch / "output.txt"
    status = shelter.run([*command, *map(str, arguments)], sources or {}, output, 120, environment)
    assert status == 0, output.read_text()
    return output.read_text()


def state(*folders):
    """All that there is to know of them, but for when they were read."""
    paths = [path for folder in folders for path in (folder, *folder.rglob("*"))]
    return {
        path: (
            each.st_mode,
            each.st_nlink,
            each.st_mtime_ns,
            each.st_ctime_ns,
            path.is_file() and path.read_bytes(),
        )
        for path, each in zip(paths, map(Path.lstat, paths), strict=True)
    }


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


def processes_in(folder):
    """The command of each other process that works in `folder`, or in a private view of it."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if os.readlink(process / "cwd").endswith(str(folder)) and int(process.name) != os.getpid():
                found[int(process.name)] = (process / "cmdline").read_bytes().replace(b"\0", b" ").decode()
    return found


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return result
