"""Where a rank's state tensors lie in its memory. A peer computes the same to write there.

Every tensor is indexed `[layers, planes, blocks, heads, block_size, head_dim]`. Keys and values
have two planes. A section of a recurrent state has one, and a block size of 1.

With one cache group, each tensor is dense, in a buffer of its own. With several, all tensors are
strided views of one buffer. That is cut into slabs, and a slab into the blocks of whichever group
has taken it. Such a block holds all the layers of its group, one tensor after another.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from baton.proto.kv import StateLayout

ALIGNMENT = 128  # bytes, of every block and of every tensor within one


class StateShard(NamedTuple):
    """The part of one state tensor that a rank holds."""

    layout: StateLayout
    heads: range
    stage: range | None = None  # its layers, if not all; it may be empty
    # For each of those layers, the model's layer that writes it. Empty if they may be written at
    # any time during a step.
    writers: tuple[int, ...] = ()

    @property
    def layers(self) -> range:
        return range(self.layout.layers) if self.stage is None else self.stage

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.layout.dtype)
        return dtype

    @property
    def slot_bytes(self) -> int:
        """The size of one token, or of one recurrent state."""
        vectors = len(self.layers) * self.layout.planes * len(self.heads)
        return vectors * self.layout.head_dim * self.dtype.itemsize


class Placement(NamedTuple):
    buffer: int
    offset: int  # in bytes
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements


@dataclass(frozen=True)
class PoolLayout:
    """The sizes and strides of a pool. Slab 0 takes padding's writes, and `num_slabs` follow it."""

    shards: tuple[StateShard, ...]
    block_size: int
    num_slabs: int = 0
    blocks_per_slab: tuple[int, ...] = (1,)  # by group

    def shards_of(self, group: int) -> list[int]:
        return [index for index, each in enumerate(self.shards) if each.layout.group == group]

    def slots_per_block(self, group: int) -> int:
        per_token = self.shards[self.shards_of(group)[0]].layout.per_token
        return self.block_size if per_token else 1

    def num_blocks(self, group: int) -> int:
        """The number of blocks that `group` can address, those of slab 0 included."""
        return (self.num_slabs + 1) * self.blocks_per_slab[group]

    def block_bytes(self, group: int) -> int:
        return sum(map(self._aligned_bytes, self.shards_of(group)))

    @cached_property
    def slab_bytes(self) -> int:
        counts = self.blocks_per_slab
        size = max(count * self.block_bytes(group) for group, count in enumerate(counts))
        if not self._is_shared:
            return size
        unit = math.lcm(*counts) * ALIGNMENT
        return max(size + -size % unit, unit)  # a pipeline stage may have no state at all

    @property
    def buffer_bytes(self) -> list[int]:
        if self._is_shared:
            return [self.slab_bytes * (self.num_slabs + 1)]
        sizes = map(self._aligned_bytes, range(len(self.shards)))
        return [max(size * (self.num_slabs + 1), ALIGNMENT) for size in sizes]

    def place(self, index: int) -> Placement:
        shard = self.shards[index]
        layout, group = shard.layout, shard.layout.group
        blocks, size = self.num_blocks(group), self.slots_per_block(group)
        shape = (len(shard.layers), layout.planes, blocks, len(shard.heads), size, layout.head_dim)
        within, dense = (size * layout.head_dim, layout.head_dim, 1), math.prod(shape[3:])
        if not self._is_shared:
            strides = (layout.planes * blocks * dense, blocks * dense, dense)
            return Placement(index, 0, shape, strides + within)
        offset = sum(self._aligned_bytes(each) for each in self.shards_of(group) if each < index)
        block = self.slab_bytes // self.blocks_per_slab[group] // shard.dtype.itemsize
        return Placement(0, offset, shape, (layout.planes * dense, dense, block, *within))

    def views(self, buffers: Sequence[Tensor]) -> list[Tensor]:
        """Views the byte `buffers` as the state tensors. Raises ValueError for wrong sizes."""
        if [len(buffer) for buffer in buffers] != self.buffer_bytes:
            raise ValueError("the memory does not have the size of the pool")
        tensors = []
        for index, shard in enumerate(self.shards):
            buffer, offset, shape, strides = self.place(index)
            tensors.append(buffers[buffer][offset:].view(shard.dtype).as_strided(shape, strides))
        return tensors

    @property
    def _is_shared(self) -> bool:
        return len(self.blocks_per_slab) > 1

    def _aligned_bytes(self, index: int) -> int:
        shard = self.shards[index]
        size = shard.slot_bytes * self.slots_per_block(shard.layout.group)
        return size + -size % ALIGNMENT if self._is_shared else size
