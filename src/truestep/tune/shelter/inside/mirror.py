"""A private copy of the file system, made lazily and without privileges.

Each folder of the mirror holds a link to every real entry that has not been changed. So the kernel resolves
most reads by itself, deleting is removing a link, and all of a program's processes see the same files.
This only lets a program run: it is Landlock that keeps a write from following a link.
"""

import errno
import fcntl
import os
import stat
from _thread import get_ident
from collections.abc import Callable

# By name, since `redirect` replaces those in `os`.
from io import FileIO
from os import access, chmod, getcwd, lstat, mkdir, readlink, rename, scandir, symlink, unlink, utime
from os import open as open_descriptor

# How much of a path must be private: nothing; its name in its folder; a file to be overwritten; its content.
READ, NAME, EMPTY, CONTENT = range(4)
# As the `dir_fd` of an absolute path, which ignores it, this tells `landlock` that the path is private.
VOUCHED = 0x7E57ED
_OURS = "/./."  # starts the target of each link that stands for a real entry
_UNLISTED = "/.truestep-unlisted"  # a link to the real folder, in place of entries that could not be listed
_MOST_LINKS = 40  # in one path, as in Linux
_CHUNK = 1 << 20  # bytes copied at a time


class Mirror:
    def __init__(self, private: str) -> None:
        self.root = f"{private}/files"
        self._temporary = f"{private}/tmp"
        self._home = os.path.dirname(private)  # all that is the shelter's
        self._locking: set[int] = set()  # threads, which a signal handler or a finalizer may bring back here

    def create(self, temporary: str) -> None:
        """Jobs on clusters keep data in their `TMPDIR`, so the program's shows what the user's holds."""
        self._adopt(self.root, "/", NAME)
        self._fill(self._temporary, temporary)

    def holds(self, place: str) -> bool:
        """Whether a place that `locate` gave is not the user's."""
        return f"{place}/".startswith(f"{self._home}/")

    def shown(self, path: str) -> str:
        """As the program knows it."""
        return path[len(self.root) :] or "/" if f"{path}/".startswith(f"{self.root}/") else path

    def guess(self, path: str) -> str:
        """Where to read, unless a link in an untouched folder leads elsewhere. Our cwd is in the mirror."""
        return self.root + path if path[:1] == "/" and not self._is_direct(path) else path

    def locate(self, path: str, need: int = READ, follow: bool = True) -> str:
        path = path if path[:1] == "/" else f"{getcwd()}/{path}"
        if _is_device(path):
            return path
        if get_ident() in self._locking:
            return self._walk(path, need, follow)
        return self._alone(lambda: self._walk(path, need, follow))

    def _is_direct(self, path: str) -> bool:
        return self.holds(path) or _is_device(path)

    def _alone(self, work: Callable[[], str]) -> str:
        lock = open_descriptor(self.root, os.O_RDONLY)
        try:
            self._locking.add(get_ident())
            fcntl.flock(lock, fcntl.LOCK_EX)
            return work()
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # a child that was forked meanwhile shares the descriptor
            os.close(lock)
            self._locking.discard(get_ident())

    def _start(self, path: str) -> tuple[list[str], list[str]]:
        """The folders passed so far, and the names to go, the next one last."""
        if self.holds(path := self.shown(path)):
            return [self.root, self._home], _names(path.removeprefix(self._home))
        return [self.root], _names(path)

    def _walk(self, path: str, need: int, follow: bool) -> str:
        trail, names = self._start(path)
        links = 0
        while names:
            name = names.pop()
            if name == "..":
                trail = trail[:-1] or trail
                continue
            place = f"{trail[-1]}/{name}"
            if self._is_direct(shown := self.shown(place)):
                place = shown
            if _is_device(place):
                return "/".join([place, *reversed(names)])
            target = self._target(trail[-1], name, place)
            if target.startswith(_OURS):
                real = target.removeprefix(_OURS)
                place = self._adopt(place, real, NAME if names else need) if need else real
            elif target and (names or follow):
                if (links := links + 1) > _MOST_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
                trail, more = self._start(target) if target[0] == "/" else (trail, _names(target))
                names += more
                continue
            trail.append(place)
        return trail[-1]

    def _target(self, folder: str, name: str, place: str) -> str:
        """Empty where `place` is not a link."""
        try:
            return readlink(place)
        except FileNotFoundError:
            try:
                self._link(f"{readlink(folder + _UNLISTED)}/{name}", place, check=True)
                return readlink(place)
            except OSError:
                return ""
        except OSError:
            return ""

    def _link(self, real: str, place: str, check: bool) -> None:
        is_users = check and stat.S_ISLNK(lstat(real).st_mode)
        symlink(self.guess(readlink(real)) if is_users else _OURS + real, place)

    def _adopt(self, place: str, real: str, need: int) -> str:
        """Put a folder of links, or a copy, in place of the link to `real`."""
        status, fresh = lstat(real), f"{os.path.dirname(place)}/.truestep-{os.urandom(8).hex()}"
        mode = stat.S_IMODE(status.st_mode)
        if stat.S_ISDIR(status.st_mode):
            mkdir(fresh)
            self._fill(fresh, real.rstrip("/"))
            mode |= stat.S_IRWXU
            if place != self.root:
                unlink(place)
        elif need == NAME:
            return place
        elif not stat.S_ISREG(status.st_mode):
            return real
        else:
            with FileIO(fresh, "x") as copy:
                if need == CONTENT:
                    _copy(real, copy)
        chmod(fresh, mode, dir_fd=VOUCHED)
        utime(fresh, ns=(status.st_atime_ns, status.st_mtime_ns), dir_fd=VOUCHED)
        rename(fresh, place)
        return place

    def _fill(self, folder: str, real: str) -> None:
        if not access(f"{real}/", os.R_OK):
            return symlink(real, folder + _UNLISTED)
        with scandir(f"{real}/") as entries:
            for entry in entries:
                if entry.path != self._home:  # or a walk would come to the mirror, and through it everywhere
                    self._link(entry.path, f"{folder}/{entry.name}", check=entry.is_symlink())


def _copy(real: str, copy: FileIO) -> None:
    with FileIO(real) as original:
        while chunk := original.read(_CHUNK):
            while chunk:
                chunk = chunk[copy.write(chunk) :]


def _names(path: str) -> list[str]:
    return [name for name in reversed(path.split("/")) if name not in ("", ".")]


def _is_device(path: str) -> bool:
    return path.startswith(("/proc/", "/sys/", "/dev/")) and not f"{path}/".startswith("/dev/shm/")
