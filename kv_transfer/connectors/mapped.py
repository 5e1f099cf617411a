"""The writer of `shm` and `cuda-ipc`: it copies into a peer's pool that is mapped here."""

from collections.abc import Callable

from torch import Tensor

from baton.kernels.state.pool_layout import PoolLayout
from baton.kv_transfer.connectors.base import Piece, Writer
from baton.kv_transfer.pool import Pool, view_of


class MappedWriter(Writer):
    one_sided, description = True, "written in place"
    piece_bytes = 2**62  # there is no buffer in between to limit a piece

    def __init__(
        self,
        pool: Pool,
        peer: PoolLayout,
        buffers: list[Tensor],
        unmap: Callable[[], None] | None = None,
    ) -> None:
        self._pool, self._peer, self._targets, self._unmap = pool, peer, peer.views(buffers), unmap
        self.enqueues = pool.on_gpu

    def write(self, piece: Piece) -> None:
        region = piece.region
        target = view_of(self._targets[region.tensor], self._peer.shards[region.tensor], region)
        self._pool.copy(self._pool.view(region), piece.source_slots, target, piece.target_slots)

    def close(self) -> None:
        self._pool.finish()
        self._targets = []
        if self._unmap is not None:
            self._unmap()
