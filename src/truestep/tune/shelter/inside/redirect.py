"""Python's own file functions, sent to the mirror."""

import io
import os
import stat
import sys
from collections.abc import Iterator
from functools import partial
from os import getcwd, lstat, readlink
from os import open as open_descriptor
from os import stat as real_stat
from typing import Any

from .mirror import CONTENT, EMPTY, NAME, READ, VOUCHED, Mirror
from .replacing import Function, rename, replace

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class Redirect:
    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror

    def install(self) -> None:
        groups: dict[Function, str] = {
            self._read: "access statvfs getxattr listxattr",
            lambda original, path=None: self._read(original, "." if path is None else path): "listdir",
            self._name: "mkdir mkfifo mknod remove rmdir unlink",
            self._change: "chdir chown setxattr removexattr",
            self._vouch: "chmod utime",
            self._rename: "rename replace",
            self._stat: "stat",
            partial(self._stat, follow_symlinks=False): "lstat",
            self._open_descriptor: "open",
            self._scandir: "scandir",
            self._link: "link",
            self._symlink: "symlink",
            self._readlink: "readlink",
            self._truncate: "truncate",
            lambda _: self._mirror.shown(getcwd()): "getcwd",
            lambda _: os.fsencode(os.getcwd()): "getcwdb",
        }
        names = {name: wrapper for wrapper, names in groups.items() for name in names.split()}
        replace({io.open: self._open} | {getattr(os, n): each for n, each in names.items() if hasattr(os, n)})
        sys.path[:] = map(self._mirror.shown, sys.path)

    def _locate(self, path: Any, need: int, follow: bool = True, dir_fd: int | None = None) -> Any:
        if isinstance(path, int) or not (name := os.fsdecode(path)):
            return path
        if dir_fd is not None and name[0] != "/":
            name = f"{_folder_of(dir_fd)}/{name}"
        place = self._mirror.locate(name, need, follow)
        return os.fsencode(place) if isinstance(os.fspath(path), bytes) else place

    def _at(self, need: int, follow: bool, original: Function, path: Any, *args: Any, **options: Any) -> Any:
        follow = options.get("follow_symlinks", follow)
        try:
            return original(self._locate(path, need, follow, options.get("dir_fd")), *args, **options)
        except OSError as error:
            error.filename = path if isinstance(path, int) else os.fspath(path)
            raise

    def _read(self, original: Function, path: Any, *args: Any, **options: Any) -> Any:
        """Data is read at the kernel's speed. Sources, which must never be missed, are looked for exactly."""
        name = path if isinstance(path, int) else os.fspath(path)
        if isinstance(name, str) and ".." not in name and not name.endswith((".py", ".pyc")):
            try:
                if found := original(self._mirror.guess(name), *args, **options):
                    return found
            except OSError:
                pass
        return self._at(READ, True, original, name, *args, **options)

    def _name(self, original: Function, path: Any, *args: Any, **options: Any) -> Any:
        return self._at(NAME, False, original, path, *args, **options)

    def _change(self, original: Function, path: Any, *args: Any, **options: Any) -> Any:
        return self._at(CONTENT, True, original, path, *args, **options)

    def _vouch(self, original: Function, path: Any, *args: Any, **options: Any) -> Any:
        place = self._locate(path, CONTENT, options.get("follow_symlinks", True), options.get("dir_fd"))
        if not isinstance(place, int) and self._mirror.holds(os.fsdecode(place)):
            options["dir_fd"] = VOUCHED
        return original(place, *args, **options)

    def _stat(
        self, _: Function, path: Any, *, dir_fd: int | None = None, follow_symlinks: bool = True
    ) -> Any:
        status = self._read(real_stat, path, dir_fd=dir_fd, follow_symlinks=follow_symlinks)
        if stat.S_ISLNK(status.st_mode):  # perhaps only one of the mirror's
            return self._at(READ, False, lstat, path, dir_fd=dir_fd)
        return status

    def _open(self, original: Function, file: Any, *args: Any, **options: Any) -> Any:
        if len(args) < 7 and options.get("opener") is None:
            options["opener"] = self._opener
        return original(file, *args, **options)

    def _opener(self, path: Any, flags: int) -> Any:
        return self._open_descriptor(open_descriptor, path, flags, 0o666)

    def _open_descriptor(self, original: Function, path: Any, flags: int, *args: Any, **options: Any) -> Any:
        follow = not flags & (os.O_NOFOLLOW | os.O_EXCL)
        if follow and not flags & _WRITING:
            return self._read(original, path, flags, *args, **options)
        need = READ if not flags & _WRITING else EMPTY if flags & os.O_TRUNC else CONTENT
        return self._at(need, follow, original, path, flags, *args, **options)

    def _truncate(self, original: Function, path: Any, length: int) -> None:
        if isinstance(path, int):
            return os.ftruncate(path, length)
        with open(path, "r+b") as file:
            file.truncate(length)

    def _rename(self, original: Function, src: Any, dst: Any, **options: Any) -> None:
        src = self._locate(src, NAME, False, options.get("src_dir_fd"))
        rename(original, src, self._locate(dst, NAME, False, options.get("dst_dir_fd")))

    def _link(self, original: Function, src: Any, dst: Any, **options: Any) -> None:
        src = self._locate(src, CONTENT, options.get("follow_symlinks", True), options.get("src_dir_fd"))
        original(src, self._locate(dst, NAME, False, options.get("dst_dir_fd")), **options)

    def _symlink(self, original: Function, src: Any, dst: Any, *args: Any, **options: Any) -> None:
        place = self._locate(dst, NAME, False, options.get("dir_fd"))
        original(self._mirror.guess(os.fsdecode(src)), place, *args, **options)

    def _readlink(self, original: Function, path: Any, **options: Any) -> Any:
        target = self._at(READ, False, original, path, **options)
        shown = self._mirror.shown(os.fsdecode(target))
        return os.fsencode(shown) if isinstance(target, bytes) else shown

    def _scandir(self, original: Function, path: Any = None) -> Any:
        if isinstance(path, int):
            return _Entries(_folder_of(path), os.listdir(path), "")
        path = "." if path is None else os.fspath(path)
        place = self._locate(path, READ)
        try:
            is_untouched = not self._mirror.holds(os.fsdecode(place))
            if is_untouched and os.path.samestat(real_stat(place), real_stat(path)):
                return original(path)
        except OSError:
            pass
        return _Entries(path, os.listdir(path), path)


def _folder_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return readlink(f"/proc/self/fd/{descriptor}")


class _Entry:
    """An `os.DirEntry` that sees through the mirror's links."""

    def __init__(self, name: Any, path: Any, place: Any) -> None:
        self.name, self.path, self._place = name, path, place

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._place, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self._place).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._place) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._place) and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return os.path.islink(self._place)

    def is_junction(self) -> bool:
        return False


class _Entries(Iterator[_Entry]):
    def __init__(self, folder: Any, names: list[Any], spelled: Any) -> None:
        self._left = (_Entry(name, os.path.join(spelled, name), os.path.join(folder, name)) for name in names)

    def __next__(self) -> _Entry:
        return next(self._left)

    def __enter__(self) -> "_Entries":
        return self

    def close(self, *_: object) -> None:
        self._left.close()

    __exit__ = close
