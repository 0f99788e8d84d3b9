"""The cores and the memory that this process may use. In a container they are not the host's."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """By the process's affinity and its CPU quota, rounded up."""
    if sys.platform == "win32":
        import psutil

        allowed = len(psutil.Process().cpu_affinity())
    elif sys.platform == "linux":
        allowed = len(os.sched_getaffinity(0))
    else:
        allowed = os.cpu_count() or 1
    quotas = [*_limits("cpu", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([allowed, *(math.ceil(time / period) for time, period in quotas)])


def core_limit() -> int | None:
    """None with the whole machine, where a runtime does better to count physical cores itself."""
    return cores if (cores := usable_cores()) < (os.cpu_count() or 1) else None


def within_limit(threads: int) -> int:
    """For a count that a library has chosen by the host's cores."""
    return min(threads, core_limit() or threads)


def usable_memory() -> int:
    """In bytes."""
    if sys.platform == "win32":
        import psutil

        return psutil.virtual_memory().total
    limits = [*_limits("memory", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *(n for (n,) in limits)])


@cache
def _limits(controller: str, *names: str) -> list[list[int]]:
    """The numbers in these files, for each cgroup that has them. "max" and -1 mean no limit."""
    found = []
    for folder in _groups(controller):
        with suppress(OSError, ValueError):
            words = " ".join((folder / name).read_text() for name in names).split()
            if min(numbers := [*map(int, words)]) > 0:
                found.append(numbers)
    return found


def _groups(controller: str) -> Iterator[Path]:
    """This process's, of cgroup v1 or v2, and all above. A container may see only the topmost."""
    with suppress(OSError):
        for line in os.fsdecode(_OWN_GROUPS.read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                top, own = _GROUPS / (controllers and controller), PurePosixPath(path.lstrip("/"))
                yield from (top / one for one in (own, *own.parents))
