"""What this machine offers: cores, and memory for a KV cache."""

import math
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from umbel.errors import OptionError


def default_threads(root: Path = Path("/")) -> int:
    """One for each physical core that the process may use, within its cgroup's quota."""
    if sys.platform == "darwin":
        return _performance_cores()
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


def swap_bytes(root: Path = Path("/")) -> int:
    """The most that the process could have beyond `memory_bytes`."""
    if sys.platform == "darwin":
        return shutil.disk_usage(root).free  # its swap files grow as they are needed
    total = re.search(r"^SwapTotal: +(\d+) kB$", _read(root / "proc/meminfo"), re.MULTILINE)
    limits = [int(total[1]) << 10 if total else 0]
    for group in _cgroups(root, "memory"):
        if (limit := _read(group / "memory.swap.max")).isdecimal():
            limits.append(int(limit))
        elif (both := _read(group / "memory.memsw.limit_in_bytes")).isdecimal():
            limits.append(max(int(both) - memory_bytes(root), 0))
    return min(limits)


def modest_cache(free: int, one_context: int) -> int:
    """The default bytes for a cache that shares `free` memory with others."""
    return max(min(2 << 30, free // 4), min(one_context, free // 2))


def slots_in(cache_memory: int, state_bytes: int) -> int:
    """Recurrent states get half of a cache at most."""
    if cache_memory < 4 * state_bytes:
        raise OptionError(
            f"cache_memory={cache_memory} cannot hold two recurrent states in half of it. "
            f"Give this model at least {4 * state_bytes} bytes."
        )
    return min(cache_memory // 2 // state_bytes, 2048) if state_bytes else 0


def with_states(one_context: int, state_bytes: int) -> int:
    """The bytes of a cache that holds a context's pages, and the states of a few sequences."""
    return one_context + max(min(one_context, 2048 * state_bytes), 32 * state_bytes)


def pages_in(cache_memory: int, page_bytes: int, page_size: int) -> int:
    if cache_memory < page_bytes:
        raise OptionError(
            f"cache_memory={cache_memory} is less than one page of {page_size} tokens. "
            f"Give this model at least {page_bytes} bytes."
        )
    return cache_memory // page_bytes


def _performance_cores() -> int:
    """Of a Mac. Each step would wait for a thread that is on an efficiency core."""
    report = subprocess.getoutput("/usr/sbin/sysctl hw")
    cores = dict(re.findall(r"^hw\.(?:perflevel(\d+)\.)?physicalcpu: (\d+)$", report, re.MULTILINE))
    # Level 0 is the fastest. Below "Super" cores, the next level is not for efficiency either.
    fast = {"0", *re.findall(r"^hw\.perflevel(\d+)\.name: Performance$", report, re.MULTILINE)}
    # Before macOS 12 there are no levels.
    return sum(int(cores.get(level, 0)) for level in fast) or int(cores.get("", 1))


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors, in either version."""
    top = root / "sys/fs/cgroup"
    # Version 1 names a mount for its controllers, though not always in the order that /proc has.
    mounts = [path for path in top.glob("*") if controller in path.name.split(",")]
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for mount in mounts if controllers else [top]:
                yield from (mount / folder for folder in (group, *group.parents))


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""
