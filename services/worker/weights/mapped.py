"""A trainer's tensors on this rank's card, read where they lie through CUDA IPC."""

import functools
import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor

from baton.kv_transfer import cuda_driver
from baton.models.loading.sources import NamedTensors
from baton.proto.weights import IpcHandle

_ROW_WORDS, _ROWS_AT_ONCE = 2**18, 64


def card_uuid(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""


class MappedTensors:
    """A trainer's tensors, mapped by CUDA IPC. They stay valid until `close`, even if it dies."""

    def __init__(self) -> None:
        self._mappings: dict[bytes, cuda_driver.Mapping] = {}
        self._counters: list[tuple[bytes, int]] = []

    def map(
        self, handle: IpcHandle, shape: tuple[int, ...], dtype: torch.dtype, releases: bool
    ) -> Tensor:
        """Maps a tensor. torch keeps it allocated until exactly one reader `releases` it."""
        if releases:
            self._counters.append(handle.counter)
        if handle.handle not in self._mappings:
            self._mappings[handle.handle] = cuda_driver.Mapping(handle.handle)
        return self._mappings[handle.handle].tensor(handle.offset, shape, dtype)

    def close(self) -> None:
        while self._mappings:
            self._mappings.popitem()[1].close()
        while self._counters:
            torch.UntypedStorage._release_ipc_counter_cuda(*self._counters.pop())


class BorrowedWeights(NamedTensors):
    """Tensors that their owner could still change. `checksums` are from when they were sent."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        checksums: Mapping[str, bytes],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        named = {name: (tuple(each.shape), each) for name, each in tensors.items()}
        super().__init__(named, "the update", device, dtype)
        self._borrowed, self._checksums = tensors, checksums

    def digest(self) -> str:
        digest = hashlib.sha256()
        for name, each in sorted(self._borrowed.items()):
            digest.update(f"{name} {each.dtype} {list(each.shape)} ".encode())
            digest.update(self._checksums[name])
        return digest.hexdigest()

    def is_unchanged(self) -> bool:
        return all(checksum(each) == self._checksums[name] for name, each in self._borrowed.items())


def checksum(tensor: Tensor) -> bytes:
    """A checksum of every byte, computed on the tensor's device. SHA-256 would need the host.

    Each row of 32-bit words is multiplied by fixed random 64-bit keys and summed, so two rows that
    differ have the same sum once in 2**32 times at worst.
    """
    data, keys = tensor.reshape(-1).view(torch.uint8), _keys(tensor.device)
    sums, row_bytes = [keys[:0]], 4 * _ROW_WORDS
    for part in torch.split(data, row_bytes * _ROWS_AT_ONCE) if len(data) else ():
        width = min(len(part) + -len(part) % 4, row_bytes)
        if len(part) % width or part.storage_offset() % 4:
            part = torch.cat((part, part.new_zeros(-len(part) % width)))
        sums.append((part.view(torch.int32).view(-1, width // 4) * keys[: width // 4]).sum(1))
    return torch.cat(sums).cpu().numpy().tobytes()


@functools.cache
def _keys(device: torch.device) -> Tensor:
    data = bytearray(hashlib.shake_128(b"baton").digest(8 * _ROW_WORDS))
    return (torch.frombuffer(data, dtype=torch.int64) | 1).to(device)
