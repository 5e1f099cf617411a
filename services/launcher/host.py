"""What this host has. Run as a module, it prints each card's memory in bytes."""

import contextlib
import math
import os
import subprocess
from pathlib import Path

import psutil

from baton.proto.errors import SetupError
from baton.services.launcher.processes import python_module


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


def card_bytes() -> list[int]:
    """The memory of each card, read in another process so that CUDA never starts in this one."""
    import torch

    if torch.cuda.device_count() == 0:  # this asks NVML
        return []
    try:
        sizes = subprocess.check_output(python_module(__name__), timeout=120)
    except subprocess.SubprocessError as error:
        raise SetupError("cannot read the cards' memory; --device cpu does without them") from error
    return [int(size) for size in sizes.split()]


if __name__ == "__main__":
    from torch import cuda

    # A driver that is too old shows cards that torch cannot use. Workers then take the CPU.
    for card in range(cuda.device_count() if cuda.is_available() else 0):
        print(cuda.get_device_properties(card).total_memory)
