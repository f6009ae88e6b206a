"""What this machine offers: cores, and memory for a KV cache."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from umbel.errors import OptionError


def default_threads(root: Path = Path("/")) -> int:
    """One for each physical core that the process may use, within its cgroup's quota."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cores = {
        _read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu
        for cpu in os.sched_getaffinity(0)
    }
    limits = [len(cores)]
    for group in _cgroups(root, "cpu"):
        version_1 = f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        quota, _, period = (_read(group / "cpu.max") or version_1).partition(" ")
        if quota.isdecimal() and period.isdecimal():
            limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def memory_bytes(root: Path = Path("/")) -> int:
    """Physical memory, within the cgroup's limit."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for group in _cgroups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdecimal():
            limits.append(int(limit))
    return min(limits)


def modest_cache(free: int, one_context: int) -> int:
    """The default bytes for a cache that shares `free` memory with others."""
    return max(min(2 << 30, free // 4), min(one_context, free // 2))


def pages_in(cache_memory: int, page_bytes: int, page_size: int) -> int:
    if cache_memory < page_bytes:
        raise OptionError(
            f"cache_memory={cache_memory} is less than one page of {page_size} tokens. "
            f"Give this model at least {page_bytes} bytes."
        )
    return cache_memory // page_bytes


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors, in either version."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / folder


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""
