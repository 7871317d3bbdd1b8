"""How much memory is in use, and how much more there is. No counter is reset, and no device is started."""

import contextlib
import ctypes
import functools
import mmap
import sys
from typing import Any, NamedTuple

import torch

from truestep.host_memory import free_on_host

CPU = torch.device("cpu")


class GpuUsage(NamedTuple):
    allocated: int = 0
    peak: int = 0
    reserved: int = 0


def device_at(index: int | None) -> torch.device:
    return CPU if index is None else torch.device("cuda", index)


def gpu_usage(index: int | None) -> GpuUsage:
    with contextlib.suppress(RuntimeError, KeyError):  # a custom allocator keeps no count
        if index is not None:
            figures = torch.cuda.memory_stats_as_nested_dict(index)
            allocated, reserved = figures["allocated_bytes"]["all"], figures["reserved_bytes"]["all"]
            return GpuUsage(allocated["current"], allocated["peak"], reserved["current"])
    return GpuUsage()


def gpu_capacity(index: int) -> tuple[int, int]:
    """What torch could reserve, beside other users and within any limit of the script's, and the whole."""
    free, total = torch.cuda.mem_get_info(index)
    share = 1.0
    with contextlib.suppress(AttributeError, RuntimeError):  # older releases do not say
        share = torch.cuda.get_per_process_memory_fraction(index)
    return min(free + gpu_usage(index).reserved, int(share * total)), total


def resident() -> int:
    """On macOS its peak stands in. 0 on Windows."""
    if sys.platform == "linux":
        return _pages(1)
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def host_free() -> int:
    """0 where the system does not say."""
    free = free_on_host()
    if sys.platform == "linux":
        import resource

        for limit, field in ((resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5)):
            if (most := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
                free = min(free, most - _pages(field))
    return 0 if free == float("inf") else max(int(free), 0)


def _pages(field: int) -> int:
    with contextlib.suppress(OSError, ValueError, IndexError), open("/proc/self/statm", "rb", 0) as file:
        return int(file.read(128).split()[field]) * mmap.PAGESIZE
    return 0


class _HeapFigures(ctypes.Structure):
    """glibc's `mallinfo2`."""

    _fields_ = (("figures", ctypes.c_size_t * 10),)


def heap_in_use() -> int:
    """Unlike resident memory, it falls with each block that is freed. 0 without glibc 2.33."""
    if not (read := _mallinfo()):
        return 0
    _, _, _, _, mapped, _, _, in_arenas, _, _ = read().figures
    return int(mapped + in_arenas)


@functools.cache
def _mallinfo() -> Any:
    if read := sys.platform == "linux" and getattr(ctypes.PyDLL(None), "mallinfo2", None):
        read.restype = _HeapFigures
    return read
