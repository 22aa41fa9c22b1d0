"""The memory and the processor time that this machine, or our container, allows."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def available_memory() -> int:
    """Return the bytes of free memory, within the container's limit if there is one."""
    available = psutil.virtual_memory().available
    for limit, stat, used in (
        ("memory.max", "memory.stat", "anon"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
    ):
        with contextlib.suppress(OSError, ValueError, KeyError):
            counters = dict(line.split() for line in (_CGROUP / stat).read_text().splitlines())
            available = min(available, int((_CGROUP / limit).read_text()) - int(counters[used]))
    return int(available)


def cpu_quota() -> int | None:
    """Return the container's share of cores, if it is less than the cores that can be seen."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((_CGROUP / n).read_text() for n in names).split())
            if 0 < quota / period < len(os.sched_getaffinity(0)):
                return max(quota // period, 1)
    return None


def with_huge_pages(env: Mapping[str, str]) -> dict[str, str]:
    """Add huge pages to a model server's environment. The deployer's own tunables win."""
    tunables = f"glibc.malloc.hugetlb=1:{os.getenv('GLIBC_TUNABLES', '')}".strip(":")
    return {**env, "GLIBC_TUNABLES": tunables}
