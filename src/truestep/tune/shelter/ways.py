"""The ways to keep a program from the user's files, and the proof that one works here."""

import errno
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from truestep.errors import InputError
from truestep.tune.shelter.inside.footholds import footholds, is_foreign
from truestep.tune.shelter.inside.plan import LANDLOCK, OVERLAY, USER_OVERLAY
from truestep.tune.shelter.inside.system import is_within, mount_points

Run = Callable[[Sequence[str], Mapping[Path, bytes], Path, float], int | None]

IN_SHARED_MEMORY = "it must leave /dev/shm open to loader workers, and this folder is there"
# The errors that each way gives a program which would otherwise have run.
_REFUSALS = {
    OVERLAY: (errno.EROFS,),
    USER_OVERLAY: (errno.EROFS, errno.EOVERFLOW),
    LANDLOCK: (errno.EACCES,),
}
_LAST_BYTES = 2000  # of a program's output: enough for the error that ended it
_PROBE_S = 20  # it takes a twentieth of a second, unless a network's mount hangs
# Under -S, so that no Python layer helps. An overlay must also let a folder be removed and made again.
_PROBE = """
import os, sys
file, folder, is_overlay, may_write = sys.argv[1:]
def remake(): os.unlink(folder + "/file"); os.rmdir(folder); os.mkdir(folder)
for change in (
    lambda: open(file, "a").write("more"), lambda: os.truncate(file, 1), lambda: os.open(file, os.O_TRUNC),
    lambda: os.chmod(file, 0o600), lambda: os.utime(file, (1, 1)), remake,
):
    try: change()
    except OSError as error:
        if is_overlay: sys.exit(error.strerror)
if may_write and not os.access(".", os.W_OK): sys.exit("this folder cannot be overlaid")
"""


def in_order() -> Iterator[str]:
    """The ways worth a try, the one under which most programs run first."""
    if sys.platform == "linux":
        yield OVERLAY
        yield from (LANDLOCK, USER_OVERLAY) if _hinders_users() else (USER_OVERLAY, LANDLOCK)


def _hinders_users() -> bool:
    """A user's overlay cannot change what has another owner or group, hold a mount, or let one arrive."""
    folder, groups = os.getcwd(), set(os.getgroups()) - {os.getegid()}
    for point, kind in mount_points().items():
        if (point != folder and is_within(point, folder)) or (
            kind == "autofs" and not point.startswith(("/proc", "/boot", "/efi"))
        ):
            return True
    writable = (each for each in footholds(folder, sys.argv[1:]) if os.access(each, os.W_OK))
    return is_foreign(folder) or any(os.stat(each).st_gid in groups for each in writable)


def flaw(way: str, run: Run, home: Path) -> str | None:
    """Why `run` does not protect, by a try on files in `home` that stand for the user's. None if it does."""
    canary = home / way
    file, folder, output = canary / "file", canary / "folder", home / "probe.txt"
    folder.mkdir(parents=True)
    for each in (file, folder / "file"):
        each.write_text("text")
        each.chmod(0o644)
    before = _state(canary)
    flags = ["1" * (way != LANDLOCK), "1" * os.access(".", os.W_OK)]
    command = [sys.executable, "-I", "-S", "-c", _PROBE, str(file), str(folder), *flags]
    try:
        status = run(command, {}, output, _PROBE_S)
    except InputError as error:
        return str(error).rpartition(": ")[2]
    if status != 0:
        return output.read_text(errors="replace").strip().rpartition("\n")[2] or "it did not answer"
    if _state(canary) != before:
        return "a write got through"
    if way == LANDLOCK and is_within(os.getcwd(), "/dev/shm"):
        return IN_SHARED_MEMORY
    return None


def own_up(way: str, output: Path) -> None:
    """Add a line to an output that ends in an error which may be our doing."""
    with output.open("r+b") as file:
        file.seek(max(output.stat().st_size - _LAST_BYTES, 0))
        last = file.read().decode(errors="replace")
        for error in map(os.strerror, _REFUSALS.get(way, ())):
            if error in last:
                line = f'"{error}" may come from how truestep protects your files ({way}).'
                file.write(f"\n{line}\n".encode())


def _state(folder: Path) -> dict[Path, tuple[int, ...]]:
    statuses = {path: path.stat() for path in folder.rglob("*")}
    return {path: (each.st_size, each.st_mode, each.st_mtime_ns) for path, each in statuses.items()}
