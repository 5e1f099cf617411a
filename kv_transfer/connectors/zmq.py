"""Sends KV as the payload of the data socket's own messages. It works between any two ranks."""

import torch
from torch import Tensor

from baton.kernels.state.pool_layout import PoolLayout
from baton.kv_transfer.connectors.base import (
    PIECES_IN_FLIGHT,
    Connector,
    Options,
    Piece,
    UnavailableError,
    Writer,
)
from baton.kv_transfer.pool import Pool


class ZmqWriter(Writer):
    """Packs pieces into a ring of host buffers.

    A payload stays valid during the next `PIECES_IN_FLIGHT - 1` writes.
    """

    one_sided, description = False, "TCP"
    piece_bytes = 4 * 2**20

    def __init__(self, pool: Pool) -> None:
        self._pool, self._num_written = pool, 0
        self._ring = pool.host_buffer(PIECES_IN_FLIGHT * self.piece_bytes)

    def write(self, piece: Piece) -> memoryview:
        size = self._pool.packed_bytes(piece.region, len(piece.source_slots))
        packed = self._ring.narrow(0, self._num_written % PIECES_IN_FLIGHT * self.piece_bytes, size)
        self._pool.pack(piece.region, piece.source_slots, packed)
        self._num_written += 1
        return packed.numpy().data


class ZmqConnector(Connector):
    name = "zmq"

    def __init__(self, pool: Pool, options: Options) -> None:
        super().__init__(pool, options)
        if options.require_rdma:
            raise UnavailableError("it uses TCP, which --require-rdma forbids")

    def connect(self, offer: bytes, peer: PoolLayout) -> Writer:
        return ZmqWriter(self.pool)

    def read(self, payload: memoryview, size: int) -> Tensor:
        if len(payload) != size:
            raise ValueError("a payload has the wrong size")
        return torch.frombuffer(payload, dtype=torch.uint8)
