"""Writing straight into a pool that is mapped into this process."""

import functools
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from baton.kernels.cache import upload
from baton.kv_transfer.connector import Piece, Pool, UnavailableError, Writer


@functools.cache
def host_id() -> str:
    """The same for all processes under one running kernel, in whatever containers."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError as error:
        raise UnavailableError("it needs Linux") from error


class MappedWriter(Writer):
    piece_bytes = 2**30  # nothing is staged, so there is no reason to cut

    def __init__(
        self, pool: Pool, targets: list[Tensor], heads: list[range], unmap: Callable[[], None]
    ) -> None:
        self._pool, self._targets, self._heads, self._unmap = pool, targets, heads, unmap

    def write(self, piece: Piece) -> None:
        cache, first = self._pool.cache, piece.heads.start - self._heads[piece.group].start
        target = self._targets[piece.group].narrow(3, first, len(piece.heads))
        if piece.target_slots.max() >= target.shape[2] * target.shape[4]:
            raise ValueError("the receiver named a block outside its pool")
        self._pool.kernels.copy_slots(
            cache.heads(piece.group, piece.heads),
            upload(piece.source_slots, cache.device),
            target,
            upload(piece.target_slots, cache.device),
        )
        self._pool.finish_copies()

    def close(self) -> None:
        self._targets = []
        self._unmap()
