"""KV as the payload of the data socket's own messages. It works between any two ranks."""

import torch
from torch import Tensor

from baton.kernels.state.pool_layout import PoolLayout
from baton.kv_transfer.connectors.base import Connector, Options, Piece, UnavailableError, Writer
from baton.kv_transfer.pool import Pool
from baton.kv_transfer.staged import StagedWriter


class ZmqWriter(StagedWriter):
    manner, uses_socket = "TCP", True

    def write(self, piece: Piece) -> memoryview:
        return self.stage(piece).numpy().data


class ZmqConnector(Connector):
    name = "zmq"

    def __init__(self, pool: Pool, options: Options) -> None:
        super().__init__(pool, options)
        if options.require_rdma:
            raise UnavailableError("it uses TCP, which --require-rdma forbids")

    def connect(self, offer: bytes, peer: PoolLayout) -> Writer:
        return ZmqWriter(self.pool, self.pool.host_buffer)

    def read(self, payload: memoryview, size: int) -> Tensor:
        if len(payload) != size:
            raise ValueError("a payload has the wrong size")
        return torch.frombuffer(payload, dtype=torch.uint8)
