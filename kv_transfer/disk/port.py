"""Copies one rank's state between its pool and the disk tier's files.

The threads that touch the pool never touch the disk, and the reverse. So however slow the disk is,
a block is in use only for the time of a copy in memory.
"""

import errno
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from baton.kernels.state.blocks import gather
from baton.kernels.state.cache import slots_of
from baton.kernels.state.progress import Milestone
from baton.kv_transfer.disk.files import EntryFile, unfinished_path
from baton.kv_transfer.plan import Region
from baton.kv_transfer.pool import Pool, Slots, view_of
from baton.proto.disk import (
    Abandoned,
    Copied,
    DiskCommand,
    DiskEvent,
    Fill,
    Filled,
    Restore,
    Save,
    Written,
)

_READERS, _WRITERS = 8, 2  # an SSD needs several reads at once to reach its speed


@dataclass
class _Reading:
    id: int
    began: float | None = None
    is_abandoned: bool = False


class DiskPort:
    """Executes a rank's disk commands, and reports events to `notify`, from any thread.

    `host_tensors` are those of the host tier.
    """

    def __init__(
        self,
        pool: Pool,
        host_tensors: Sequence[Tensor],
        root: Path,
        rank: int,
        notify: Callable[[DiskEvent], None],
    ) -> None:
        self._pool, self._host_tensors, self._root = pool, host_tensors, root
        self._rank, self._notify = rank, notify
        self._packer = ThreadPoolExecutor(1, initializer=pool.enter_thread)
        self._unpacker = ThreadPoolExecutor(1, initializer=pool.enter_thread)
        self._readers = ThreadPoolExecutor(_READERS, initializer=pool.enter_thread)
        self._writers = ThreadPoolExecutor(_WRITERS)
        self._readings: WeakValueDictionary[int, _Reading] = WeakValueDictionary()

    def execute(self, command: DiskCommand) -> None:
        """Starts a command, without waiting. Call it from the thread that launches steps."""
        if isinstance(command, Save):
            self._packer.submit(self._pack, command, self._pool.cache.progress.milestones()[-1])
        elif isinstance(command, Restore):
            reading = self._readings[command.id] = _Reading(command.id)
            for index, fill in enumerate(command.fills):
                self._readers.submit(self._read, reading, index, fill)
        else:
            if abandoned := self._readings.get(command.id):
                abandoned.is_abandoned = True
            self._unpacker.submit(self._notify, Abandoned(command.id))  # behind any copy under way

    @torch.inference_mode()
    def _pack(self, save: Save, computed: Milestone) -> None:
        entry, packed, failure = save.entry, {}, None
        try:
            computed.wait()
            signed = self._slots(entry.group, save.blocks, entry.start, entry.end)
            hosted = np.flatnonzero(signed < 0)
            places = self._slots(entry.group, list(map(abs, save.blocks)), entry.start, entry.end)
            for number, piece in enumerate(entry.pieces):
                if save.writers[number] == self._rank:
                    region = Region.of(piece.tensor, piece.part)
                    buffer = self._pool.host_buffer(piece.size)
                    self._pool.pack(region, signed.clip(min=0), buffer)  # block 0 is padding
                    if len(hosted):
                        dense = self._dense(buffer, region, len(places))
                        dense[:, :, :, hosted] = self._from_host(region, places[hosted])
                    packed[number] = buffer.numpy().data
        except Exception as error:  # whatever the failure, the blocks must be released
            failure = Written(save.id, repr(error))
        self._notify(Copied(save.id))
        if failure or not packed:
            self._notify(failure or Written(save.id))
        else:
            self._writers.submit(self._write, save, packed)

    def _write(self, save: Save, packed: dict[int, memoryview]) -> None:
        try:
            EntryFile(save.entry).write(unfinished_path(self._root, save.id), packed)
        except Exception as error:
            is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
            self._notify(Written(save.id, str(error), is_full))
        else:
            self._notify(Written(save.id))

    @torch.inference_mode()
    def _read(self, reading: _Reading, index: int, fill: Fill) -> None:
        began = reading.began = reading.began or time.monotonic()
        entry, file, failure = fill.entry, EntryFile(fill.entry), None
        tokens = range(fill.start - entry.start, fill.end - entry.start)
        try:
            slots = self._slots(entry.group, fill.blocks, fill.start, fill.end)
            for number, piece in enumerate(entry.pieces):
                stored, own = (
                    Region.of(piece.tensor, piece.part),
                    self._pool.cache.shards[piece.tensor],
                )
                layers, heads = _common(stored.layers, own.layers), _common(stored.heads, own.heads)
                if reading.is_abandoned or not (layers and heads):
                    continue
                buffer = self._pool.host_buffer(piece.size)
                file.read(self._root, number, buffer.numpy().data)
                dense = self._dense(buffer, stored, entry.end - entry.start)
                wanted = dense[_within(layers, stored.layers), :, _within(heads, stored.heads)]
                wanted = wanted[:, :, :, tokens.start : tokens.stop].reshape(-1)
                region = Region(piece.tensor, layers, heads)
                self._unpacker.submit(self._unpack, reading, region, slots, wanted).result()
        except Exception as error:  # whatever the failure, the tokens are computed instead
            failure = str(error) or repr(error)
        if not reading.is_abandoned:
            self._notify(Filled(reading.id, index, time.monotonic() - began, failure))

    @torch.inference_mode()
    def _unpack(self, reading: _Reading, region: Region, slots: Slots, packed: Tensor) -> None:
        if not reading.is_abandoned:
            self._pool.unpack(region, slots, packed)

    def _slots(self, group: int, blocks: list[int], start: int, end: int) -> Slots:
        return slots_of(blocks, self._pool.cache.layout.slots_per_block(group), range(start, end))

    def _dense(self, packed: Tensor, region: Region, tokens: int) -> Tensor:
        planes = self._pool.cache.shards[region.tensor].layout.planes
        return packed.view(len(region.layers), planes, len(region.heads), tokens, -1)

    def _from_host(self, region: Region, slots: Slots) -> Tensor:
        tensor, shard = self._host_tensors[region.tensor], self._pool.cache.shards[region.tensor]
        return gather(view_of(tensor, shard, region).view(torch.uint8), torch.from_numpy(slots))


def _common(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _within(part: range, whole: range) -> slice:
    return slice(part.start - whole.start, part.stop - whole.start)
