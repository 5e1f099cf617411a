"""KV written by a kernel straight into the pool of another process on the same host."""

from contextlib import ExitStack

import msgspec

from baton.kernels.cache import Group
from baton.kv_transfer.connector import Connector, Pool, UnavailableError, Writer
from baton.kv_transfer.cuda_driver import DriverError, Mapping, export
from baton.kv_transfer.mapped import MappedWriter, host_id


class _Offer(msgspec.Struct):
    host: str
    blocks: int
    block_size: int
    tensors: list[tuple[bytes, int]]  # for each group: a handle and an offset


class CudaIpcConnector(Connector):
    name, one_sided = "cuda-ipc", True

    def __init__(self, pool: Pool) -> None:
        super().__init__(pool)
        cache = pool.cache
        if cache.device.type != "cuda":
            raise UnavailableError("the pool is not on a GPU")
        try:
            tensors = [export(tensor) for tensor in cache.tensors]
        except DriverError as error:
            raise UnavailableError(f"the pool cannot be shared: {error}") from error
        self._offer = _Offer(host_id(), cache.blocks, cache.block_size, tensors)

    def offer(self) -> bytes:
        return msgspec.msgpack.encode(self._offer)

    def connect(self, offer: bytes, heads: list[range]) -> Writer:
        theirs = msgspec.msgpack.decode(offer, type=_Offer)
        if theirs.host != host_id():
            raise UnavailableError("the receiver is on another host")
        with ExitStack() as opened:
            mappings, targets = {}, []  # small groups may lie in one allocation
            for own, held, (handle, offset) in zip(
                self.pool.cache.groups, heads, theirs.tensors, strict=True
            ):
                if handle not in mappings:
                    try:
                        mappings[handle] = Mapping(handle)
                    except DriverError as error:
                        raise UnavailableError(f"its pool cannot be mapped: {error}") from error
                    opened.callback(mappings[handle].close)
                shape = Group(own.layout, held).shape(theirs.blocks, theirs.block_size)
                targets.append(mappings[handle].tensor(offset, shape, own.dtype))
            return MappedWriter(self.pool, targets, heads, opened.pop_all().close)
