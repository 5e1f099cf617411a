"""--enable-sleep-mode: matrices and the pool in memory that can be freed while its addresses stay.

All else stays where it is, so rotary tables, rows and CUDA graphs are whole after a sleep.
"""

import mmap
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from baton.kv_transfer.cuda_driver import Reservation
from baton.models.loading.refill import tensors_of
from baton.models.loading.store import Weights, WeightStore
from baton.proto.errors import SetupError
from baton.proto.weights import MemoryTag
from baton.services.common.settings import WorkerSettings

_LEAST_CARD_BYTES = 2**20  # a card's pages have 2 MiB, so smaller tensors are left to torch


def sleepable(settings: WorkerSettings) -> WorkerSettings:
    """`settings` with the zmq connector, which sleep mode needs.

    The other connectors let peers or a network card hold on to the pool's memory.
    """
    if settings.kv_connector not in ("auto", "zmq"):
        raise SetupError(f"--enable-sleep-mode does not work with {settings.kv_connector}: use zmq")
    return replace(settings, kv_connector="zmq")


class _Region(Protocol):
    """Memory that can be freed and restored at one address. It lives while a tensor uses it."""

    def tensor(self) -> Tensor: ...

    def free(self) -> None: ...

    def restore(self) -> None: ...


class _HostRegion(mmap.mmap):
    def tensor(self) -> Tensor:
        return torch.frombuffer(self, dtype=torch.uint8)

    def free(self) -> None:
        self.madvise(mmap.MADV_DONTNEED)

    def restore(self) -> None:
        """Does nothing, since pages come back as they are touched."""


class SleepStore(WeightStore):
    """A weight store whose memory, and the pool's, can be freed while the worker sleeps.

    Its methods raise DriverError if the card has no memory, and may then be called again.
    """

    def __init__(self) -> None:
        self.asleep: set[MemoryTag] = set()
        self.pool_allocator = lambda size, device: self._allocate("kv_cache", size, device)
        self._regions: dict[MemoryTag, weakref.WeakValueDictionary[int, _Region]] = {
            tag: weakref.WeakValueDictionary() for tag in ("weights", "kv_cache")
        }  # by address
        self._saved: list[tuple[_Region, Tensor]] = []

    def get(self, name: str, make: Callable[[], Weights]) -> Weights:
        return self.place(make())

    def place(self, weights: Weights) -> Weights:
        for each in tensors_of(weights):
            least = _LEAST_CARD_BYTES if each.is_cuda else 1
            if each.nbytes < least or not each.is_contiguous():
                continue
            if each.untyped_storage().data_ptr() not in self._regions["weights"]:  # else it is tied
                home = self._allocate("weights", each.nbytes, each.device)
                home = home.view(each.dtype).view(each.shape).copy_(each)
                each.set_(home.untyped_storage(), 0, home.shape, home.stride())
                self.borrowed_bytes += each.nbytes if each.is_cuda else 0  # torch does not count it
        return weights

    @torch.inference_mode()
    def sleep(self, device: torch.device, keeps_weights: bool) -> None:
        if not keeps_weights:
            self._saved = []
        elif "weights" not in self.asleep:
            self._saved = [(each, _on_host(each)) for each in self._regions["weights"].values()]
        if device.type == "cuda":
            torch.cuda.synchronize(device)
            torch.cuda.empty_cache()
        for tag, regions in self._regions.items():
            self.asleep.add(tag)
            for region in regions.values():
                region.free()

    @torch.inference_mode()
    def wake(self, tag: MemoryTag) -> None:
        for region in self._regions[tag].values():
            region.restore()
        while tag == "weights" and self._saved:
            region, saved = self._saved.pop()
            region.tensor().copy_(saved)
        self.asleep.discard(tag)

    def _allocate(self, tag: MemoryTag, size: int, device: torch.device) -> Tensor:
        if not size:
            return torch.empty(0, dtype=torch.uint8, device=device)
        region: _Region
        if device.type == "cuda":
            region = Reservation(size, device.index)
        else:
            region = _HostRegion(-1, size, mmap.MAP_PRIVATE)
        tensor = region.tensor()
        self._regions[tag][tensor.data_ptr()] = region
        return tensor


def _on_host(region: _Region) -> Tensor:
    data = region.tensor()
    return torch.empty_like(data, device="cpu", pin_memory=data.is_cuda).copy_(data)
