"""One rank's pool of KV: a tensor for each group, all indexed by the same block numbers."""

import contextlib
import math
import mmap
import os
import secrets
import sys
from collections.abc import Sequence
from io import FileIO
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.kernels.progress import Progress
from baton.proto.kv import GroupLayout

MEMORY_FILE_PREFIX = "baton-"


class Group(NamedTuple):
    layout: GroupLayout
    heads: range  # those that this rank holds
    stage: range | None = None  # the layers that it holds, if not all

    @property
    def layers(self) -> range:
        return range(self.layout.layers) if self.stage is None else self.stage

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.layout.dtype)
        return dtype

    @property
    def head_bytes(self) -> int:
        """For one token."""
        layout = self.layout
        return len(self.layers) * layout.planes * layout.head_dim * self.dtype.itemsize

    def shape(self, blocks: int, block_size: int) -> tuple[int, ...]:
        """Of a pool of `blocks` usable blocks, after the one that takes the padding."""
        layout = self.layout
        return (
            len(self.layers),
            layout.planes,
            blocks + 1,
            len(self.heads),
            block_size,
            layout.head_dim,
        )


class Cache:
    """It starts with no usable block, so that a trial step can show how much memory is left."""

    def __init__(self, groups: Sequence[Group], block_size: int, device: torch.device) -> None:
        self.groups, self.block_size, self.device = tuple(groups), block_size, device
        self.progress = Progress(self.groups[0].layers, device)
        self.allocate(0)

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[[group.layout.name for group in self.groups].index(name)]

    @property
    def block_bytes(self) -> int:
        return self.block_size * sum(group.head_bytes * len(group.heads) for group in self.groups)

    def allocate(self, blocks: int) -> None:
        self.blocks = blocks
        forms = [(group.shape(blocks, self.block_size), group.dtype) for group in self.groups]
        self.files: list[FileIO] = []  # one a group, if other processes can map the pool
        if self.device.type == "cpu":
            with contextlib.suppress(OSError):
                files = [memory_file(math.prod(shape) * dtype.itemsize) for shape, dtype in forms]
                self.tensors = [
                    map_file(file).view(dtype).view(shape)
                    for file, (shape, dtype) in zip(files, forms, strict=True)
                ]
                self.files = files
                return
        self.tensors = [
            torch.empty(shape, dtype=dtype, device=self.device) for shape, dtype in forms
        ]


def memory_file(size: int) -> FileIO:
    """It is in no folder: /dev/shm does not limit it, and it ends with its last user."""
    if sys.platform != "linux":
        raise OSError("it needs Linux")
    file = FileIO(os.memfd_create(MEMORY_FILE_PREFIX + secrets.token_hex(16)), "r+")
    file.truncate(size)
    return file


def map_file(file: FileIO) -> Tensor:
    return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)


def slots_of(blocks: Sequence[int], block_size: int, tokens: range) -> NDArray[np.int32]:
    """Where `tokens` lie. `blocks` starts with the block of the first of them."""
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
