"""KV through memory that two processes of one host share.

Between CPU pools the sender writes in place. Otherwise it stages pieces in memory of its own, and
the receiver reads them from there. Either opens the other's memory through /proc.
"""

import os
from io import FileIO
from typing import Annotated

import msgspec
from torch import Tensor

from baton.kernels.state.cache import MEMORY_FILE_PREFIX, map_file, memory_file
from baton.kernels.state.pool_layout import PoolLayout
from baton.kv_transfer.connectors.base import Connector, Options, Piece, UnavailableError, Writer
from baton.kv_transfer.connectors.mapped import MappedWriter
from baton.kv_transfer.pool import Pool
from baton.kv_transfer.staged import MAX_PIECE_BYTES, StagedWriter


class _Handle(msgspec.Struct):
    pid: int
    descriptor: int
    link: str  # holds the file's random name: the same pid elsewhere is another process

    @classmethod
    def of(cls, file: FileIO) -> "_Handle":
        return cls(os.getpid(), file.fileno(), _link("self", file.fileno()))

    def open(self) -> FileIO:
        """Raises OSError. It opens nothing but Baton's own memory files."""
        ours = self.link.startswith(f"/memfd:{MEMORY_FILE_PREFIX}")
        if ours and _link(self.pid, self.descriptor) == self.link:
            file = FileIO(f"/proc/{self.pid}/fd/{self.descriptor}", "r+")
            if _link("self", file.fileno()) == self.link:
                return file
            file.close()
        raise FileNotFoundError("no such memory file")


def _link(process: int | str, descriptor: int) -> str:
    return os.readlink(f"/proc/{process}/fd/{descriptor}")


class _Offer(msgspec.Struct):
    beacon: _Handle  # whoever can open this is near enough
    pool: list[_Handle]  # for each buffer, if the pool can be written in place


class _Staged(msgspec.Struct):
    file: _Handle
    offset: Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class _ShmWriter(StagedWriter):
    manner = "staged"

    def __init__(self, pool: Pool) -> None:
        super().__init__(pool, self._allocate)

    def write(self, piece: Piece) -> bytes:
        offset = int(self.stage(piece).storage_offset())
        return msgspec.msgpack.encode(_Staged(_Handle.of(self._file), offset))

    def close(self) -> None:
        self._file.close()

    def _allocate(self, size: int) -> Tensor:
        self._file = memory_file(size)
        return map_file(self._file)


class ShmConnector(Connector):
    name = "shm"

    def __init__(self, pool: Pool, options: Options) -> None:
        super().__init__(pool, options)
        try:
            self._beacon = memory_file(0)
            self._offer = _Offer(_Handle.of(self._beacon), [*map(_Handle.of, pool.cache.files)])
        except OSError as error:
            raise UnavailableError(f"memory cannot be shared here: {error}") from error
        self._buffer = pool.host_buffer(MAX_PIECE_BYTES)

    def offer(self) -> bytes:
        return msgspec.msgpack.encode(self._offer)

    def connect(self, offer: bytes, peer: PoolLayout) -> Writer:
        theirs = msgspec.msgpack.decode(offer, type=_Offer)
        try:
            with theirs.beacon.open() as beacon:
                if os.fstat(beacon.fileno()).st_uid != os.geteuid():  # it could not open ours
                    raise PermissionError
        except OSError as error:
            why = "the receiver is on another host, in another container, or another user's"
            raise UnavailableError(why) from error
        staged = self.pool.on_gpu or not theirs.pool
        if staged and self.options.connector == "auto":
            raise UnavailableError("it cannot write in place, and staging is no faster than zmq")
        try:
            if staged:
                return _ShmWriter(self.pool)
            buffers = []
            for handle in theirs.pool:
                with handle.open() as file:
                    buffers.append(map_file(file))
        except OSError as error:
            raise UnavailableError(f"memory cannot be mapped: {error}") from error
        return MappedWriter(self.pool, peer, buffers)

    def read(self, payload: memoryview, size: int) -> Tensor:
        # Reading, not mapping, leaves nothing to undo when a sender dies.
        packed = self._buffer[:size]
        try:
            staged = msgspec.msgpack.decode(payload, type=_Staged)
            with staged.file.open() as file:
                count = os.preadv(file.fileno(), [packed.numpy().data], staged.offset)
        except (msgspec.DecodeError, RecursionError, OSError) as error:
            raise ValueError(f"a staged piece cannot be read: {error}") from error
        if count != size:
            raise ValueError("a staged piece has the wrong size")
        return packed
