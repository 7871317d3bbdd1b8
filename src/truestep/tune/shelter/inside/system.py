"""Calls that Python's own library lacks."""

import ctypes
import os

_LIBC = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: object) -> int:
    """A function of the C library, which raises as those of `os` do."""
    converted = [
        os.fsencode(each) if isinstance(each, str) else ctypes.c_long(each) if isinstance(each, int) else each
        for each in arguments
    ]
    result: int = getattr(_LIBC, name)(*converted)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def mount_points() -> dict[str, str]:
    """With the type of each."""
    with open("/proc/self/mounts", "rb") as file:
        rows = [line.split(b" ") for line in file]
    return {os.fsdecode(row[1].decode("unicode_escape").encode("latin-1")): row[2].decode() for row in rows}
