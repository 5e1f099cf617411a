"""Collects a trainer's tensors on one rank. The model is not touched until all of them are here.

Broadcast tensors wait in host memory. Those on this card stay in the trainer's memory. So a card
never has two copies of Baton's weights, and a trainer that dies leaves the old ones whole.
"""

import math
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import psutil
import torch
from torch import Tensor

from baton.engine.weights.reloader import NewWeights
from baton.models.loading.sources import NamedTensors, WeightSource
from baton.proto.errors import SetupError
from baton.proto.weights import Join, Map, Receive, TensorInfo
from baton.services.worker.weights.groups import GlooGroup, NcclGroup
from baton.services.worker.weights.mapped import BorrowedWeights, MappedTensors, card_uuid, checksum
from baton.services.worker.weights.packing import lay_out

NOT_BEGUN = "no update has been started: call /start_weight_update first"


@dataclass
class _Group:
    members: GlooGroup | NcclGroup
    terms: Join
    last_tensors: dict[int, tuple[TensorInfo, ...]] = field(default_factory=dict)  # by source


@dataclass
class _Update:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    checksums: dict[str, bytes] = field(default_factory=dict)  # of those that are mapped
    mapped: MappedTensors = field(default_factory=MappedTensors)
    failure: str = ""
    in_use: threading.Lock = field(default_factory=threading.Lock)


class Staging:
    """Collects a trainer's tensors on one rank.

    Each method may be called on a thread of its own, and most wait for the trainer.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype, rank: int) -> None:
        self._device, self._dtype, self._rank = device, dtype, rank
        self._group: _Group | None = None
        self._update: _Update | None = None

    def join(self, terms: Join) -> None:
        self.leave()
        place = terms.host, terms.port, terms.first_rank + self._rank, terms.world_size
        if terms.backend == "nccl" and self._device.type != "cuda":
            raise SetupError("a worker on a CPU takes only the backend gloo")
        if terms.backend == "gloo" or self._device.type != "cuda":
            self._group = _Group(GlooGroup(*place), terms)
        else:
            self._group = _Group(NcclGroup(*place, self._device), terms)

    def leave(self) -> None:
        group, self._group = self._group, None
        if group:
            group.members.close()

    def begin(self) -> None:
        self.discard()
        self._update = _Update()

    def discard(self) -> None:
        update, self._update = self._update, None
        if update and update.in_use.acquire(blocking=False):  # else its user closes it
            update.mapped.close()

    def receive(self, asked: Receive) -> None:
        with self._using() as update:
            if (group := self._group) is None:
                raise SetupError("it is in no trainer's group: call /init_weight_transfer_engine")
            try:
                update.tensors |= _receive(group, asked)
            except BaseException:  # the group is out of step, and leaving it tells the others
                group.members.close()
                self._group = None if self._group is group else self._group
                raise

    def map(self, asked: Map) -> None:
        with self._using() as update:
            card, releases = card_uuid(self._device), self._rank in asked.releasing_ranks
            for info, handles in zip(asked.tensors, asked.handles, strict=True):
                if card not in handles:
                    raise SetupError(f"{info.name} has no IPC handle for the card {card or 'cpu'}")
                tensor = update.mapped.map(handles[card], info.shape, _dtype(info), releases)
                update.tensors[info.name], update.checksums[info.name] = tensor, checksum(tensor)

    def add(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Takes copies of tensors of this process, whose owner may free each at once."""
        with self._using() as update:
            for name, tensor in tensors:
                _require_memory(tensor.nbytes)
                update.tensors[name] = tensor.detach().to("cpu", copy=True)

    def seal(self) -> NewWeights:
        """The tensors so far, which are valid until `discard`."""
        with self._using() as update:
            source: WeightSource
            if not update.checksums:
                named = {name: (tuple(each.shape), each) for name, each in update.tensors.items()}
                source = NamedTensors(named, "the update", self._device, self._dtype)
            elif update.checksums.keys() == update.tensors.keys():
                source = BorrowedWeights(
                    update.tensors, update.checksums, self._device, self._dtype
                )
            else:
                raise SetupError("one update cannot come both by broadcast and by CUDA IPC")
            return NewWeights(source, source.digest())

    @contextmanager
    def _using(self) -> Iterator[_Update]:
        if (update := self._update) is None:
            raise SetupError(NOT_BEGUN)
        if update.failure:
            raise SetupError(f"this update has failed: {update.failure}")
        if not update.in_use.acquire(blocking=False):
            raise SetupError("an earlier part of this update is still on its way")
        try:
            yield update
        except BaseException as error:
            update.failure = str(error) or repr(error)
            update.tensors.clear()
            raise
        finally:
            if update.failure or update is not self._update:
                update.mapped.close()
            update.in_use.release()


def _receive(group: _Group, asked: Receive) -> dict[str, Tensor]:
    terms = group.terms
    if not (tensors := asked.tensors or group.last_tensors.get(asked.source)):
        raise SetupError("the update names no tensor")
    group.last_tensors[asked.source] = tensors
    packing = {None: terms.packing, True: "whole", False: "none"}[asked.is_packed]
    sizes = [math.prod(info.shape) * _dtype(info).itemsize for info in tensors]
    _require_memory(sum(sizes))
    layout = lay_out(sizes, packing, terms.buffer_bytes)
    data = torch.empty(layout.offsets[-1] + sizes[-1], dtype=torch.uint8)
    for part in layout.broadcasts:
        group.members.broadcast(data[part.start : part.stop], asked.source)
    received = {}
    for info, offset, size in zip(tensors, layout.offsets, sizes, strict=True):
        own, dtype = data[offset : offset + size], _dtype(info)
        own = own.clone() if offset % dtype.itemsize else own
        received[info.name] = own.view(dtype).view(info.shape)
    return received


def _dtype(info: TensorInfo) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(info.dtype), torch.dtype):
        raise SetupError(f"{info.name} has the unknown type {info.dtype!r}")
    return dtype


def _require_memory(size: int) -> None:
    if size > (available := psutil.virtual_memory().available):
        raise SetupError(
            f"each rank needs {size / 1e9:.1f} GB more of host memory for the update, and "
            f"{available / 1e9:.1f} GB are available: use /update_weights_from_disk"
        )
