"""How many cores this process may keep busy. In a container, that is often fewer than it sees."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_MEMBERSHIPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
# Each gives the microseconds that a group may run and the period, in version 2 and in version 1 of cgroups.
_QUOTA_FILES = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])


def usable_cores() -> int:
    seen = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(seen, cpu_limit() or seen)


def cpu_limit() -> int | None:
    """Gives the cores' worth of time that the process is allowed, if that is limited."""
    return min(map(math.ceil, _cpu_limits()), default=None)


def _cpu_limits() -> Iterator[float]:
    for group in _own_groups():
        for names in _QUOTA_FILES:
            # A group with no limit has no such file, or has "max" or -1 in it.
            with suppress(OSError, ValueError):
                words = " ".join((group / name).read_text(encoding="ascii") for name in names).split()
                quota, period = map(int, words)
                if quota > 0:
                    yield quota / period


def _own_groups() -> Iterator[Path]:
    """Yields the process's groups and all that hold them. A container may see only the top one."""
    if not _MEMBERSHIPS.exists():
        return
    for line in os.fsdecode(_MEMBERSHIPS.read_bytes()).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            group = PurePosixPath(name.lstrip("/"))
            yield from (_CGROUPS / controllers / each for each in (group, *group.parents))
