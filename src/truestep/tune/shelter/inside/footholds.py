"""Folders that a user's overlay must be given at the start.

Before a write, an overlay copies each folder on the way to the file. In a user namespace it cannot copy one
of another owner or group, such as /data/users on the way to /data/users/me. It can use one made beforehand.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice

from .system import mount_points

_SYSTEMS = (
    "/proc",
    "/sys",
    "/dev",
    "/run",
    "/usr",
    "/etc",
    "/boot",
    "/snap",
    "/nix",
    "/var/lib",
    "/var/cache",
)
_MOST_ENTRIES, _MOST_FOLDERS = 100, 200  # looked at in a folder, and looked into: together about 10 ms


def footholds(folder: str, words: Iterable[str]) -> set[str]:
    """Those on the way to `folder` or its entries, a path in `words`, or a writable folder near a mount."""
    named = [part for word in words for part in word.split("=") if "/" in part]
    beside = [entry.path for entry in _entries(folder)]
    found = set()
    for path in map(os.path.realpath, {folder, *named, *beside, *_writable()}):
        chain: list[str] = []
        while path != "/":
            with suppress(OSError):
                if os.path.isdir(path) and (chain or is_foreign(path)):
                    chain.append(path)
            path = os.path.dirname(path)
        found.update(chain)
    return found


def _writable() -> list[str]:
    kinds = mount_points()
    found: list[str] = []
    queue = [each for each in kinds if kinds[each] != "autofs" and not each.startswith(_SYSTEMS)]
    for folder in islice(queue, _MOST_FOLDERS):
        for entry in _entries(folder):
            if entry.path in kinds or entry.path in _SYSTEMS or not entry.is_dir(follow_symlinks=False):
                continue
            (found if os.access(entry.path, os.W_OK) else queue).append(entry.path)
    return found


def _entries(folder: str) -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        return list(islice(entries, _MOST_ENTRIES))
    return []


def is_foreign(path: str) -> bool:
    status = os.stat(path)
    return (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid())
