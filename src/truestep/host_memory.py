"""How much of the host's memory this process can still take."""

import os
import re
from contextlib import suppress
from pathlib import Path

# A container's limit, and the line of its statistics that counts what cannot be given back: cgroup v2, v1.
_GROUPS = [
    ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.stat", "anon"),
    ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "/sys/fs/cgroup/memory/memory.stat", "total_rss"),
]


def free_on_host() -> float:
    """Bytes, or infinity where the system does not say."""
    limits = [float("inf")]
    with suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, ValueError):
        limits.append(1024 * _entry("/proc/meminfo", "MemAvailable:"))
    for limit, statistics, used in _GROUPS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(limit).read_text()) - _entry(statistics, used))
    return min(limits)


def _entry(path: str, name: str) -> int:
    found = re.search(rf"^{name}\s+(\d+)", Path(path).read_text(), re.MULTILINE)
    if found is None:
        raise ValueError(name)
    return int(found[1])
