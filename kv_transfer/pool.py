"""One rank's KV, and copies into and out of it."""

import zlib
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.kernels.backend import Kernels
from baton.kernels.state.cache import Cache, upload
from baton.kernels.state.pool_layout import StateShard
from baton.kv_transfer.plan import Region
from baton.proto.kv import Part

Slots = NDArray[np.int32]

_CHECKED_AT_ONCE = 4 * 2**20  # bytes


def within(held: StateShard, region: Region) -> tuple[slice, slice]:
    """A region's layers and heads as slices of a rank's tensor. Raises ValueError if outside."""
    places = []
    for own, wanted in ((held.layers, region.layers), (held.heads, region.heads)):
        if not own.start <= wanted.start < wanted.stop <= own.stop:
            raise ValueError("it names layers or heads that are not held here")
        places.append(slice(wanted.start - own.start, wanted.stop - own.start))
    return places[0], places[1]


def view_of(tensor: Tensor, held: StateShard, region: Region) -> Tensor:
    layers, heads = within(held, region)
    return tensor[layers, :, :, heads]


def runs(source: Slots, source_block: int, target: Slots, target_block: int) -> NDArray[np.int64]:
    """Cuts a copy into runs of tokens that are adjacent within one block on both sides.

    A row is: source block, offset in it, target block, offset in it, length.
    """
    begins = (source % source_block == 0) | (target % target_block == 0)
    begins[0] = True
    begins[1:] |= (np.diff(source) != 1) | (np.diff(target) != 1)
    first = np.flatnonzero(begins)
    places = (*np.divmod(source[first], source_block), *np.divmod(target[first], target_block))
    return np.stack([*places, np.diff(first, append=len(source))], axis=1, dtype=np.int64)


@dataclass(frozen=True)
class Pool:
    """A rank's KV tensors, with the copies that transfers need.

    "Packed" KV is the bytes of `[layers, planes, heads, tokens, head_dim]`, in host memory.
    """

    cache: Cache
    kernels: Kernels

    @property
    def on_gpu(self) -> bool:
        return self.cache.device.type == "cuda"

    @property
    def parts(self) -> tuple[Part, ...]:
        return tuple(Part.of(shard.layers, shard.heads) for shard in self.cache.shards)

    def view(self, region: Region) -> Tensor:
        return view_of(self.cache.tensors[region.tensor], self.cache.shards[region.tensor], region)

    def enter_thread(self) -> None:
        """Gives this thread's copies a CUDA stream of their own, with priority over the steps."""
        if self.on_gpu:
            torch.cuda.set_device(self.cache.device)
            torch.cuda.set_stream(torch.cuda.Stream(priority=-1))  # type: ignore[no-untyped-call]

    def host_buffer(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=self.on_gpu)

    def packed_bytes(self, region: Region, tokens: int) -> int:
        layout = self.cache.shards[region.tensor].layout
        return StateShard(layout, region.heads, region.layers).slot_bytes * tokens

    def pack(self, region: Region, slots: Slots, packed: Tensor) -> None:
        source = self.view(region)
        if self.on_gpu:
            dense = self.kernels.gather(source, upload(slots, source.device))
            packed.copy_(dense.view(-1).view(torch.uint8), non_blocking=True)
            self.finish()
        else:
            self.copy(source, slots, *_as_one_block(packed, source, len(slots)))

    def unpack(self, region: Region, slots: Slots, packed: Tensor) -> None:
        target = self.view(region)
        block, every_slot = _as_one_block(packed.to(target.device), target, len(slots))
        if self.on_gpu:
            dense = block[:, :, 0].view(target.dtype)
            self.kernels.scatter(target, upload(slots, target.device), dense)
            self.finish()
        else:
            self.copy(block, every_slot, target, slots)

    def checksum(self, region: Region, slots: Slots) -> int:
        """The CRC-32 of the packed KV, which does not depend on the block size or the slots."""
        count, value = max(_CHECKED_AT_ONCE // self.packed_bytes(region, 1), 1), 0
        for at in range(0, len(slots), count):
            some = slots[at : at + count]
            packed = self.host_buffer(self.packed_bytes(region, len(some)))
            self.pack(region, some, packed)
            value = zlib.crc32(packed.numpy().data, value)
        return value

    def copy(
        self, source: Tensor, source_slots: Slots, target: Tensor, target_slots: Slots
    ) -> None:
        """Copies slots between two paged tensors. On a GPU it only enqueues the copy."""
        if self.on_gpu:
            ours, theirs = upload(np.array((source_slots, target_slots)), source.device)
            self.kernels.copy_slots(source, ours, target, theirs)
            return
        # Several times faster than indexing by token, and it leaves torch's threads to the step.
        read, written = source.view(torch.uint8).numpy(), target.view(torch.uint8).numpy()
        cuts = runs(source_slots, source.shape[4], target_slots, target.shape[4])
        for block, at, to_block, to, count in cuts.tolist():
            written[:, :, to_block, :, to : to + count] = read[:, :, block, :, at : at + count]

    def finish(self) -> None:
        """Waits for the copies that this thread has enqueued."""
        if self.on_gpu:
            torch.cuda.current_stream().synchronize()


def _as_one_block(packed: Tensor, like: Tensor, tokens: int) -> tuple[Tensor, Slots]:
    layers, planes, _, heads, _, _ = like.shape
    return packed.view(layers, planes, 1, heads, tokens, -1), np.arange(tokens, dtype=np.int32)
