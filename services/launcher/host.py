"""Counts the cores that Baton may use on this host."""

import contextlib
import math
import os
from pathlib import Path

import psutil

from baton.engine.memory import cgroup_folders


def usable_cores() -> int:
    """The number of physical cores, or fewer if this process's affinity or cgroup says so."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):  # Linux
        limits.append(len(os.sched_getaffinity(0)))
        with contextlib.suppress(OSError):
            limits += cgroup_quotas(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup").read_text())
    return min(limits)


def cgroup_quotas(root: Path, membership: str) -> list[int]:
    """The CPU quotas, in cores, of a process's cgroups and their ancestors."""
    quotas = []
    for controllers, folder in cgroup_folders(root, membership):
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]  # v1, v2
        with contextlib.suppress(OSError):
            quota, period = " ".join((folder / file).read_text() for file in files).split()
            if quota not in ("max", "-1"):
                quotas.append(math.ceil(int(quota) / int(period)))
    return quotas
