"""How much memory the host has left, and whether a model's weights fit. It needs no torch."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from baton.engine.config import EngineConfig
from baton.proto.errors import SetupError

if TYPE_CHECKING:
    from baton.models.spec import ModelSpec

GB = 10**9
_CPU_MARGIN = 1.1  # for the matrix that is being packed, and then for activations and some KV
# By version of cgroups: the files of the limit and the usage, and the prefix in memory.stat.
_VERSIONS = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def available_bytes(swap: bool = False) -> int:
    """What this process can still take, of the host's memory and under its cgroups' limits."""
    host = psutil.virtual_memory()
    if sys.platform != "linux":  # where swap grows as it is needed
        return int(host.total if swap else host.available)
    free_swap = psutil.swap_memory().free if swap else 0
    rooms = [host.available + free_swap]
    with contextlib.suppress(OSError):
        membership = Path("/proc/self/cgroup").read_text()
        rooms += cgroup_rooms(Path("/sys/fs/cgroup"), membership, free_swap)
    return int(min(rooms))


def cgroup_folders(root: Path, membership: str) -> Iterator[tuple[str, Path]]:
    """The controllers and folder of each of a process's cgroups, and of their ancestors.

    `membership` is the text of /proc/self/cgroup. Version 2 names no controllers.
    """
    for line in membership.splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for path in (group, *group.parents):
            yield controllers, root / controllers / path


def cgroup_rooms(root: Path, membership: str, free_swap: int = 0) -> list[int]:
    """What each memory limit leaves. Cached files count as free, since the kernel drops them."""
    rooms = []
    for controllers, folder in cgroup_folders(root, membership):
        with contextlib.suppress(OSError, KeyError, ValueError):  # no limit is "max"
            *files, prefix = _VERSIONS[controllers]
            limit, used = (int((folder / file).read_text()) for file in files)
            counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            cached = sum(int(counts[f"{prefix}{age}_file"]) for age in ("active", "inactive"))
            cached += int(counts.get("slab_reclaimable", 0))
            room = max(limit - used, -cached)
            rooms.append(room + cached + min(free_swap, _swap_room(folder, room)))
    return rooms


def _swap_room(folder: Path, memory_room: int) -> int:
    """What a cgroup may still swap out. Version 1 limits the sum of memory and swap."""
    for files, other in (
        (("memory.swap.max", "memory.swap.current"), 0),
        (("memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes"), memory_room),
    ):
        with contextlib.suppress(OSError, ValueError):
            limit, used = (int((folder / file).read_text()) for file in files)
            return max(limit - used - other, 0)
    return sys.maxsize


def replica_bytes(spec: "ModelSpec", config: EngineConfig, folder: Path, gpu: bool) -> int:
    """About what one replica's weights take. It errs low, so that no model is refused wrongly.

    Where the config does not tell, the size of the files does, which is 0 before their download.
    """
    real, method = config.load_format != "dummy", spec.quantization
    # A CPU keeps weights as they are stored, whatever the type of the activations.
    is_wide = real and spec.dtype == "float32" and not (method.schemes or config.quantization)
    widens = config.dtype == "float32" if gpu else is_wide and config.dtype in ("auto", "float32")
    size = spec.weight_bytes("float32" if widens else "auto", config.quantization)
    if method.packs_head and not gpu:  # its tables are quantised too
        size = int(spec.parameter_count * method.stored_bits / 8)
    if config.shares_experts:
        size //= config.data_parallel_size
    if real and (is_wide or spec.code_identity or len(method.schemes) > 1):
        return min(size, file_bytes(folder))
    return size


def file_bytes(folder: Path) -> int:
    """The size of a checkpoint's weights, in the first format that it has."""
    patterns = ("*.safetensors", "pytorch_model*.bin", "*.gguf")
    files = next(filter(None, (list(folder.glob(each)) for each in patterns)), [])
    return sum(file.stat().st_size for file in files)


def check_host_fits(name: str, weights: int, loaded: int = 0) -> None:
    """Raises SetupError unless the host has room for `weights` bytes, of which it has `loaded`."""
    needed, room = weights * _CPU_MARGIN, available_bytes(swap=True) + loaded
    if loaded < weights and needed > room:
        raise SetupError(
            f"{name} does not fit: it needs about {needed / GB:.1f} GB of memory, and "
            f"{room / GB:.1f} GB are available. Take a smaller or a quantised model"
        )


def check_card_fits(name: str, weights: int, ranks: int, card_bytes: int) -> None:
    if weights / ranks > card_bytes:
        raise SetupError(
            f"{name} does not fit: its weights need about {weights / ranks / GB:.1f} GB on each "
            f"card, and a card has {card_bytes / GB:.1f} GB. Raise --tensor-parallel-size, or "
            "take a quantised model"
        )
