"""One rank's pool of state tensors, and helpers to address and upload to it."""

import contextlib
import mmap
import os
import secrets
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from io import FileIO
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.kernels.state.pool_layout import PoolLayout
from baton.kernels.state.progress import Progress

MEMORY_FILE_PREFIX = "baton-"

Allocator = Callable[[int, torch.device], Tensor]  # gives that many bytes


class Cache:
    """The memory of a rank's pool. It starts empty, so that a trial step shows how much is left."""

    def __init__(self, layout: PoolLayout, device: torch.device) -> None:
        self.layout, self.shards, self.device = layout, layout.shards, device
        self.progress = Progress(layout.shards, device)
        self.allocate(layout.num_slabs)

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[[shard.layout.name for shard in self.shards].index(name)]

    def allocate(self, num_slabs: int, allocator: Allocator | None = None) -> None:
        self.layout = replace(self.layout, num_slabs=num_slabs)
        sizes = self.layout.buffer_bytes
        self.files: list[FileIO] = []  # one a buffer, if other processes can map the pool
        self.buffers: list[Tensor] = []
        if allocator:
            self.buffers = [allocator(size, self.device) for size in sizes]
        elif self.device.type == "cpu":
            with contextlib.suppress(OSError):
                files = list(map(memory_file, sizes))
                self.buffers, self.files = list(map(map_file, files)), files
        if not self.buffers:
            self.buffers = [torch.empty(n, dtype=torch.uint8, device=self.device) for n in sizes]
        self.tensors = self.layout.views(self.buffers)


def memory_file(size: int) -> FileIO:
    """Makes an anonymous file, which /dev/shm does not limit and which ends with its last user."""
    if sys.platform != "linux":
        raise OSError("it needs Linux")
    file = FileIO(os.memfd_create(MEMORY_FILE_PREFIX + secrets.token_hex(16)), "r+")
    file.truncate(size)
    return file


def map_file(file: FileIO) -> Tensor:
    return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)


def slots_of(blocks: Sequence[int], block_size: int, tokens: range) -> NDArray[np.int32]:
    """The cache slot of each of `tokens`. `blocks` starts with the block of the first token."""
    start = tokens.start % block_size
    if len(blocks) < (count := -(-(start + len(tokens)) // block_size)):
        raise ValueError("the blocks do not hold that many tokens")
    firsts = np.array(blocks[:count], np.int32) * block_size
    slots = np.add.outer(firsts, np.arange(block_size, dtype=np.int32)).ravel()
    return slots[start : start + len(tokens)]


def staged(array: NDArray[Any], device: torch.device) -> Tensor:
    """A host tensor that can be copied to `device` without waiting for it."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    return staged(array, device).to(device, non_blocking=True)
