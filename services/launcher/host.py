"""The cores that this host lets Baton use."""

import contextlib
import math
import os
from pathlib import Path

import psutil


def usable_cores() -> int:
    """Physical cores, as far as this process's affinity and cgroup allow."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):  # Linux
        limits.append(len(os.sched_getaffinity(0)))
        with contextlib.suppress(OSError):
            limits += cgroup_quotas(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup").read_text())
    return min(limits)


def cgroup_quotas(root: Path, membership: str) -> list[int]:
    """The CPU quotas, in cores, of the cgroups that `membership` names and of those above them."""
    quotas = []
    for line in membership.splitlines():
        _, controllers, name = line.split(":", 2)
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]  # v1, v2
        group = Path(name.lstrip("/"))
        for folder in (root / controllers / path for path in [group, *group.parents]):
            with contextlib.suppress(OSError):
                quota, period = " ".join((folder / file).read_text() for file in files).split()
                if quota not in ("max", "-1"):
                    quotas.append(math.ceil(int(quota) / int(period)))
    return quotas
