"""KV as the payload of the data socket's own messages. It works between any two ranks.

A payload is `[layers, planes, heads, tokens, head_dim]`, row-major and little-endian.
"""

import numpy as np
import torch
from numpy.typing import NDArray

from baton.kernels.cache import upload
from baton.kv_transfer.connector import Connector, Piece, Pool, Writer

PIECE_BYTES = 8 * 2**20


class ZmqWriter(Writer):
    piece_bytes = PIECE_BYTES

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    def write(self, piece: Piece) -> memoryview:
        cache = self._pool.cache
        slots = upload(piece.source_slots, cache.device)
        dense = self._pool.kernels.gather(cache.heads(piece.group, piece.heads), slots)
        staged = dense.to("cpu", non_blocking=True)  # into pinned memory, which ZMQ sends as it is
        self._pool.finish_copies()
        return staged.flatten().view(torch.uint8).numpy().data


class ZmqConnector(Connector):
    name, one_sided = "zmq", False

    def connect(self, offer: bytes, heads: list[range]) -> Writer:
        return ZmqWriter(self.pool)

    def read(self, payload: memoryview, group: int, heads: range, slots: NDArray[np.int32]) -> None:
        cache = self.pool.cache
        target = cache.heads(group, heads)
        if len(payload) != cache.groups[group].head_bytes * len(heads) * len(slots):
            raise ValueError("a payload has the wrong size")
        layers, planes, _, _, _, head_dim = target.shape
        dense = torch.frombuffer(payload, dtype=target.dtype).to(cache.device)
        dense = dense.view(layers, planes, len(heads), len(slots), head_dim)
        self.pool.kernels.scatter(target, upload(slots, cache.device), dense)
        self.pool.finish_copies()
