"""Packing KV into host memory, for the receiver to put into its pool."""

from collections.abc import Callable

from torch import Tensor

from baton.kv_transfer.connectors.base import Piece, Writer
from baton.kv_transfer.pool import Pool

PIECES_IN_FLIGHT = 4
MAX_PIECE_BYTES = 16 * 2**20


class StagedWriter(Writer):
    """Its buffers take turns: a payload stays valid for the next `PIECES_IN_FLIGHT - 1` writes."""

    one_sided = False
    piece_bytes = 4 * 2**20

    def __init__(self, pool: Pool, allocate: Callable[[int], Tensor]) -> None:
        self._pool, self._written = pool, 0
        self._buffers = allocate(PIECES_IN_FLIGHT * self.piece_bytes)

    def stage(self, piece: Piece) -> Tensor:
        size = self._pool.packed_bytes(piece.region, len(piece.source_slots))
        packed = self._buffers.narrow(0, self._written % PIECES_IN_FLIGHT * self.piece_bytes, size)
        self._pool.pack(piece.region, piece.source_slots, packed)
        self._written += 1
        return packed
