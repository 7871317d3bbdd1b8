"""A private view of the whole file system, in which each mount is an overlay or else is read-only."""

import os
import stat
import struct
from contextlib import suppress

from .footholds import footholds
from .plan import USER_OVERLAY, Confinement
from .system import call, is_within, mount_points

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000  # from linux/sched.h
_BIND, _MOVE, _RECURSIVE, _PRIVATE = 0x1000, 0x2000, 0x4000, 0x40000  # from linux/mount.h
_MOUNT_SETATTR, _AT_CWD, _AT_RECURSIVE = 442, -100, 0x8000  # the same on every architecture
_MOST_COPIED = 1 << 20  # bytes: a larger file beside a mount point is read-only, so that starting stays quick


def enter(plan: Confinement) -> None:
    unprivileged = plan.way == USER_OVERLAY
    words = [*plan.command, *plan.named, *plan.sources, plan.temporary, *plan.environment.values()]
    folders = footholds(plan.folder, words) if unprivileged else set()
    _unshare(unprivileged)
    view = _View(plan.private, unprivileged, folders)
    view.show("/")
    for socket in _sockets():
        with suppress(OSError):
            if stat.S_ISSOCK(os.stat(socket).st_mode):
                view.bind(socket, os.path.realpath(socket))
    view.bind(plan.scratch, plan.scratch)
    view.bind(
        f"{plan.private}/tmp", plan.private
    )  # hides the layers, which cannot be read through themselves
    for path, stand_in in plan.sources.items():
        if not os.path.exists(view.root + path):
            os.makedirs(os.path.dirname(view.root + path), exist_ok=True)
            open(view.root + path, "x").close()
        view.bind(stand_in, path)
    os.chdir(view.root)
    call("mount", ".", "/", None, _MOVE, None)
    os.chroot(".")


def _unshare(unprivileged: bool) -> None:
    user, group = os.geteuid(), os.getegid()
    call("unshare", _NEW_MOUNTS | _NEW_USERS * unprivileged)
    if unprivileged:
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)


def _sockets() -> set[str]:
    """No socket answers through an overlay, and the GPU's daemons and the look-up of users listen on them."""
    with suppress(OSError), open("/proc/net/unix", "rb") as file:
        return {os.fsdecode(b"/" + line.rstrip(b"\n").partition(b" /")[2]) for line in file if b" /" in line}
    return set()


def _make_like(real: str, folder: str) -> None:
    mode = stat.S_IMODE(os.stat(real).st_mode)
    os.mkdir(folder)
    os.chmod(folder, mode | stat.S_IRWXU)


class _View:
    def __init__(self, private: str, unprivileged: bool, footholds: set[str]) -> None:
        self._footholds = sorted(footholds)
        self.root = f"{private}/root"
        self._points = mount_points()
        self._options = "volatile,userxattr" if unprivileged else "volatile,redirect_dir=on"
        self._on_disk, self._in_memory = f"{private}/layers", f"{private}/memory"
        for folder in (self.root, self._on_disk, self._in_memory):
            os.mkdir(folder)
        call("mount", "tmpfs", self._in_memory, "tmpfs", 0, None)
        self._layers = 0

    def show(self, path: str) -> None:
        """Show the real `path`, with all that is mounted beneath it."""
        below = [each for each in self._points if each != path and is_within(each, path)]
        if path in ("/proc", "/dev"):
            self.bind(path, path)
            below = [each for each in below if is_within(each, "/dev/shm")]
        elif path == "/sys":
            return self._read_only(path)
        elif not self._is_plain(path):
            self._read_only(path)
        elif not self._overlay(path):
            if below:
                return self._rebuild(path)
            self._read_only(path)
        for each in below:
            if not any(each != other and is_within(each, other) for other in below) and os.path.exists(each):
                self.show(each)

    def bind(self, source: str, path: str) -> None:
        call("mount", source, self.root + path, None, _BIND | _RECURSIVE, None)

    def _is_plain(self, path: str) -> bool:
        return (
            self._points.get(path) != "autofs"
            and os.path.isdir(path)
            and os.access(path, os.R_OK | os.X_OK)
            and (path == "/" or not os.statvfs(path).f_flag & os.ST_RDONLY)
        )

    def _read_only(self, path: str) -> None:
        self.bind(path, path)
        change = struct.pack("4Q", 1, 0, 0, 0)  # set MOUNT_ATTR_RDONLY
        try:
            call("syscall", _MOUNT_SETATTR, _AT_CWD, self.root + path, _AT_RECURSIVE, change, len(change))
        except OSError as error:  # no caller may pass over this one, since the real files now lie open
            raise RuntimeError(f"{path} cannot be made read-only ({error.strerror})") from error

    def _layer(self, path: str) -> str:
        """An empty folder for what is written under `path`. Workers' shared memory must stay memory."""
        self._layers += 1
        layer = f"{self._in_memory if is_within(path, '/dev/shm') else self._on_disk}/{self._layers}"
        _make_like(path, layer)
        return layer

    def _overlay(self, path: str) -> bool:
        upper = self._layer(path)
        os.mkdir(work := f"{upper}-work")
        for folder in self._footholds:
            if folder != path and is_within(folder, path):
                with suppress(OSError):
                    _make_like(folder, f"{upper}/{folder[len(path) :]}")
        # By descriptor, since a comma or a colon in a name would end the option.
        opened = [os.open(each, os.O_PATH) for each in (path, upper, work)]
        layers = "lowerdir=/proc/self/fd/{},upperdir=/proc/self/fd/{},workdir=/proc/self/fd/{}".format(
            *opened
        )
        try:
            call("mount", "overlay", self.root + path, "overlay", 0, f"{layers},{self._options}")
        except OSError:
            return False
        finally:
            for each in opened:
                os.close(each)
        return True

    def _rebuild(self, path: str) -> None:
        """Only root may overlay a folder that has mounts beneath it. Others get it entry by entry."""
        self.bind(self._layer(path), path)
        for entry in os.scandir(path):
            with suppress(FileNotFoundError, PermissionError):
                status, shown = entry.stat(follow_symlinks=False), self.root + entry.path
                if entry.is_symlink():
                    os.symlink(os.readlink(entry.path), shown)
                elif entry.is_dir():
                    os.mkdir(shown)
                    self.show(entry.path)
                elif entry.is_file() and status.st_size <= _MOST_COPIED and os.access(entry.path, os.W_OK):
                    with open(entry.path, "rb") as real, open(shown, "xb") as copy:
                        copy.write(real.read())
                    os.chmod(shown, stat.S_IMODE(status.st_mode))
                    os.utime(shown, ns=(status.st_atime_ns, status.st_mtime_ns))
                else:
                    open(shown, "x").close()
                    self._read_only(entry.path)
