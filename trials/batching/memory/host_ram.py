"""Reads how much more RAM this process can allocate."""

from pathlib import Path

import psutil  # accelerate depends on it.

CGROUP = Path("/sys/fs/cgroup")
# For cgroup v2 and v1, these name the limit, the usage and the reclaimable page cache in memory.stat.
_CGROUP_FILES = [
    ("memory.max", "memory.current", "inactive_file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_inactive_file"),
]


def has_process_limit() -> bool:
    """Returns whether the allocator may refuse although RAM is free. Only Linux can rule that out."""
    names = ("RLIMIT_AS", "RLIMIT_DATA")
    return not psutil.LINUX or any(
        psutil.Process().rlimit(getattr(psutil, name))[0] != psutil.RLIM_INFINITY for name in names
    )


def free_ram(cgroup: Path = CGROUP) -> int:
    """Returns the host's available bytes, or what is left of the container's limit if that is less."""
    free = psutil.virtual_memory().available
    for limit, usage, droppable in _CGROUP_FILES:
        try:
            left = int((cgroup / limit).read_text()) - int((cgroup / usage).read_text())
            lines = (cgroup / limit).with_name("memory.stat").read_text().splitlines()
        except (OSError, ValueError):  # The host has the other version, or the limit is "max".
            continue
        free = min(free, left + int(dict(line.split() for line in lines).get(droppable, 0)))
    return max(free, 0)
