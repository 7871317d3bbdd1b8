"""Forbidding this process and its children, for good, to change any file outside the shelter."""

import ctypes
import os
import struct
from contextlib import suppress

from .mirror import VOUCHED
from .plan import Confinement
from .system import call

_CREATE, _ADD_RULE, _RESTRICT = 444, 445, 446  # Landlock's calls, the same on every architecture
_WRITE, _REMOVE_FILE, _MAKE_FILE, _REFER, _TRUNCATE = 0x2, 0x20, 0x100, 0x2000, 0x4000  # linux/landlock.h
_CHANGES = 0x1FF2  # all that its first version knows, but for reading and executing
_NO_NEW_PRIVILEGES = 38  # from linux/prctl.h

# Landlock says nothing of modes, owners, times and attributes, nor before Linux 6.2 of truncation. A seccomp
# filter does. By architecture: its mark; `seccomp`; `truncate`; `ioctl`; each `open`, with the position of
# its flags; `fchmodat` and `utimensat`; and the other calls of the families chmod, chown, utime and xattr.
_CALLS = {
    "x86_64": (0xC000003E, 317, 76, 16, {2: 1, 257: 2}, (268, 280),
               (90, 91, 92, 93, 94, 132, 188, 189, 190, 197, 198, 199, 235, 260, 261)),
    "aarch64": (0xC00000B7, 277, 45, 29, {56: 2}, (53, 88), (5, 6, 7, 14, 15, 16, 52, 54, 55)),
}  # fmt: skip
_NEWER = (452, 463, 466, 469)  # fchmodat2, setxattrat, removexattrat and file_setattr, on both
_OPENAT2 = 437  # its flags cannot be seen, and callers fall back on `openat`
_SET_FLAGS = (0x40086602, 0x401C5820)  # the ioctls of `chattr`
_LOAD, _AND, _IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06  # from linux/bpf_common.h
# From linux/seccomp.h. To "fail" with no error does nothing, and lets `cp -p` and `tar` go on.
_ALLOW, _IGNORE, _REFUSE, _UNKNOWN = 0x7FFF0000, 0x50000, 0x50001, 0x50026
_FULL_SPEED = 4  # or older kernels turn off speculation for a filtered process

_Instruction = tuple[int, int, int, int]


def enter(plan: Confinement) -> None:
    call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    version = call("syscall", _CREATE, None, 0, 1)
    handled = _CHANGES | _REFER * (version >= 2) | _TRUNCATE * (version >= 3)
    rules = call("syscall", _CREATE, struct.pack("Q", handled), 8, 0)
    allowed = {
        plan.scratch: handled,
        plan.private: handled,
        f"/proc/self/fd/{plan.output}": _WRITE | _TRUNCATE,  # which /dev/stdout names
        "/dev": _WRITE,
        "/proc": _WRITE | _TRUNCATE,
        "/dev/shm": _WRITE | _TRUNCATE | _MAKE_FILE | _REMOVE_FILE,
    }
    for path, rights in allowed.items():
        with suppress(OSError):  # which only forbids more
            rule = struct.pack("=Qi", rights & handled, os.open(path, os.O_PATH))
            call("syscall", _ADD_RULE, rules, 1, rule, 0)
    call("syscall", _RESTRICT, rules, 0)
    _close_gaps()


def _close_gaps() -> None:
    if (machine := os.uname().machine) not in _CALLS:
        raise OSError(f"modes and times cannot be guarded on {machine}")
    mark, seccomp, truncate, ioctl, opens, vouchable, others = _CALLS[machine]
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, mark), *_give(_UNKNOWN), (_LOAD, 0, 0, 0)]
    for number, at in opens.items():
        flags = [_argument(at), (_AND, 0, 0, os.O_ACCMODE | os.O_TRUNC)]
        program += _when(number, flags + _when(os.O_TRUNC, _give(_REFUSE)) + _give(_ALLOW))
    for number in vouchable:
        program += _when(number, [_argument(0), *_when(VOUCHED, _give(_ALLOW)), *_give(_IGNORE)])
    requests = [each for request in _SET_FLAGS for each in _when(request, _give(_REFUSE))]
    program += _when(ioctl, [_argument(1), *requests, *_give(_ALLOW)])
    for number in (*others, *_NEWER):
        program += _when(number, _give(_IGNORE))
    program += _when(truncate, _give(_REFUSE)) + _when(_OPENAT2, _give(_UNKNOWN)) + _give(_ALLOW)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    call("syscall", seccomp, 1, _FULL_SPEED, struct.pack("HP", len(program), ctypes.addressof(code)))


def _when(value: int, then: list[_Instruction]) -> list[_Instruction]:
    return [(_IF_EQUAL, 0, len(then), value), *then]


def _give(answer: int) -> list[_Instruction]:
    return [(_RETURN, 0, 0, answer)]


def _argument(position: int) -> _Instruction:
    """Its lower half."""
    return _LOAD, 0, 0, 16 + 8 * position
