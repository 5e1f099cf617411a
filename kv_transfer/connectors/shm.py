"""Writes KV straight into the CPU pool of another process on the same host.

A CPU pool lies in memory files (`memfd_create`), which the sender opens through /proc.
"""

import os
from io import FileIO

import msgspec
from torch import Tensor

from baton.kernels.state.cache import MEMORY_FILE_PREFIX, map_file
from baton.kernels.state.pool_layout import PoolLayout
from baton.kv_transfer.connectors.base import Connector, Options, UnavailableError, Writer
from baton.kv_transfer.connectors.mapped import MappedWriter
from baton.kv_transfer.pool import Pool


class _Handle(msgspec.Struct):
    """Names a memory file for another process."""

    pid: int
    descriptor: int
    # The descriptor's target, which has the file's random name. The pid alone could be another
    # process's, on another host or in another container.
    link: str

    @classmethod
    def of(cls, file: FileIO) -> "_Handle":
        return cls(os.getpid(), file.fileno(), _link("self", file.fileno()))

    def map(self) -> Tensor:
        """Maps the file if it is one of Baton's and this user's. Otherwise raises OSError."""
        is_batons = self.link.startswith(f"/memfd:{MEMORY_FILE_PREFIX}")
        if is_batons and _link(self.pid, self.descriptor) == self.link:
            with FileIO(f"/proc/{self.pid}/fd/{self.descriptor}", "r+") as file:
                is_same = _link("self", file.fileno()) == self.link
                if is_same and os.fstat(file.fileno()).st_uid == os.geteuid():
                    return map_file(file)
        raise FileNotFoundError("no such memory file")


def _link(process: int | str, descriptor: int) -> str:
    return os.readlink(f"/proc/{process}/fd/{descriptor}")


class _Offer(msgspec.Struct):
    pool: list[_Handle]  # one for each buffer


class ShmConnector(Connector):
    name = "shm"

    def __init__(self, pool: Pool, options: Options) -> None:
        super().__init__(pool, options)
        if pool.on_gpu:
            raise UnavailableError("the pool is on a GPU")
        if not pool.cache.files:
            raise UnavailableError("memory cannot be shared here: it needs Linux's memory files")
        try:
            self._offer = _Offer([_Handle.of(file) for file in pool.cache.files])
        except OSError as error:
            raise UnavailableError(f"memory cannot be shared here: {error}") from error

    def offer(self) -> bytes:
        return msgspec.msgpack.encode(self._offer)

    def connect(self, offer: bytes, peer: PoolLayout) -> Writer:
        try:
            buffers = [handle.map() for handle in msgspec.msgpack.decode(offer, type=_Offer).pool]
        except (FileNotFoundError, PermissionError) as error:
            why = "the receiver is on another host, in another container, or another user's"
            raise UnavailableError(why) from error
        except OSError as error:
            raise UnavailableError(f"memory cannot be mapped: {error}") from error
        return MappedWriter(self.pool, peer, buffers)
