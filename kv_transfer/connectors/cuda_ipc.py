"""Writes KV with a kernel, straight into the GPU pool of another process on the same host."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

import msgspec
import torch

from baton.kernels.state.pool_layout import PoolLayout
from baton.kv_transfer.connectors.base import Connector, Options, UnavailableError, Writer
from baton.kv_transfer.connectors.mapped import MappedWriter
from baton.kv_transfer.cuda_driver import DriverError, Mapping, export
from baton.kv_transfer.pool import Pool

# The same for every process on a host, in whichever container.
_HOST_ID = Path("/proc/sys/kernel/random/boot_id")


class _Offer(msgspec.Struct):
    host: str
    tensors: list[tuple[bytes, int]]  # for each buffer: a handle and an offset
    card: str = ""  # its UUID. A receiver that names none gives no verdict on a checksum


class CudaIpcConnector(Connector):
    name = "cuda-ipc"

    def __init__(self, pool: Pool, options: Options) -> None:
        super().__init__(pool, options)
        if not pool.on_gpu:
            raise UnavailableError("the pool is not on a GPU")
        self._faulty_cards: set[str] = set()
        card = str(torch.cuda.get_device_properties(pool.cache.device).uuid)
        try:
            self._offer = _Offer(_HOST_ID.read_text(), [*map(export, pool.cache.buffers)], card)
        except (DriverError, OSError) as error:
            raise UnavailableError(f"the pool cannot be shared: {error}") from error

    def offer(self) -> bytes:
        return msgspec.msgpack.encode(self._offer)

    def connect(self, offer: bytes, peer: PoolLayout) -> Writer:
        theirs = msgspec.msgpack.decode(offer, type=_Offer)
        if theirs.host != self._offer.host:
            raise UnavailableError("the receiver is on another host")
        if theirs.card in self._faulty_cards:
            raise UnavailableError("KV that was written to its card has arrived damaged")
        with ExitStack() as opened:
            mappings, buffers = {}, []  # small buffers may lie in one allocation
            for (handle, offset), size in zip(theirs.tensors, peer.buffer_bytes, strict=True):
                if handle not in mappings:
                    try:
                        mappings[handle] = Mapping(handle)
                    except DriverError as error:
                        raise UnavailableError(f"its pool cannot be mapped: {error}") from error
                    opened.callback(mappings[handle].close)
                buffers.append(mappings[handle].tensor(offset, (size,), torch.uint8))
            writer = MappedWriter(self.pool, peer, buffers, opened.pop_all().close)
        # A driver may offer access between cards that an IOMMU or a PCIe switch silently breaks.
        if theirs.card not in ("", self._offer.card):
            writer.on_damage = partial(self._faulty_cards.add, theirs.card)
        return writer
