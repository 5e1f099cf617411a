"""Broadcast groups of a trainer and the fleet's ranks. They meet at the trainer's `TCPStore`."""

import ctypes
import pickletools
import socket
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from baton.proto.errors import SetupError

JOIN_SECONDS = 120
BROADCAST_SECONDS = 300  # for each one, since a trainer may gather its shards in between

_NCCL_UINT8, _NCCL_FLOAT32, _NCCL_SUM = 1, 7, 0
_NCCL_ID_BYTES = 128
_NCCL_ID_KEY = "broadcast_from/0/0"  # where vLLM's trainer side leaves it


def _meet(host: str, port: int, size: int, listener: int | None = None) -> Any:
    timeout, is_master = timedelta(seconds=JOIN_SECONDS), listener is not None
    return dist.TCPStore(host, port, size, is_master, timeout, master_listen_fd=listener)  # type: ignore[attr-defined]


class GlooGroup:
    """torch.distributed's gloo, apart from any default group. Rank 0 passes its `listener`."""

    def __init__(
        self, host: str, port: int, rank: int, size: int, listener: int | None = None
    ) -> None:
        self._store = _meet(host, port, size, listener)
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._timeout = timedelta(seconds=BROADCAST_SECONDS)
        options._devices = [gloo.create_device(hostname=_address_towards(host, port))]
        self._group = gloo(self._store, rank, size, options)

    def broadcast(self, data: Tensor, source: int) -> None:
        """Fills `data`, which is bytes in host memory, or sends it if this rank is `source`."""
        self._group.broadcast(data, source).wait()

    def close(self) -> None:
        self._group = None  # its last reference closes the sockets, so that no peer waits on


def _address_towards(host: str, port: int) -> str:
    """This host's own address on the route to `host`.

    Gloo listens only on that address, which is loopback for a trainer on this host.
    """
    family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # sends nothing
        return str(probe.getsockname()[0])


class _NcclId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_ubyte * _NCCL_ID_BYTES)]


class NcclGroup:
    """A bare NCCL communicator, as vLLM's trainer side makes. torch's groups cannot join one."""

    def __init__(self, host: str, port: int, rank: int, size: int, device: torch.device) -> None:
        self._nccl, self._device = ctypes.CDLL("libnccl.so.2"), device  # torch has loaded it
        self._nccl.ncclGetErrorString.restype = ctypes.c_char_p
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._comm = ctypes.c_void_p()
        unique_id = _NcclId.from_buffer_copy(nccl_id(_meet(host, port, size).get(_NCCL_ID_KEY)))
        self._check(self._nccl.ncclCommInitRank(ctypes.byref(self._comm), size, unique_id, rank))
        with torch.cuda.stream(self._stream):  # the trainer warms the communicator up like this
            self._run("ncclAllReduce", torch.zeros(1, device=device), _NCCL_FLOAT32, _NCCL_SUM)

    def broadcast(self, data: Tensor, source: int) -> None:
        """Fills `data`, which is bytes in host memory."""
        with torch.cuda.stream(self._stream):
            on_card = torch.empty_like(data, device=self._device)
            self._run("ncclBroadcast", on_card, _NCCL_UINT8, source)
            data.copy_(on_card)

    def close(self) -> None:
        comm, self._comm = self._comm, ctypes.c_void_p()
        if comm:
            self._nccl.ncclCommAbort(comm)

    def _run(self, function: str, tensor: Tensor, dtype: int, argument: int) -> None:
        """Runs a collective in place, and waits for it."""
        data, stream = (ctypes.c_void_p(p) for p in (tensor.data_ptr(), self._stream.cuda_stream))
        count, call = ctypes.c_size_t(tensor.numel()), getattr(self._nccl, function)
        self._check(call(data, data, count, dtype, argument, self._comm, stream))
        status, deadline = ctypes.c_int(), time.monotonic() + BROADCAST_SECONDS
        while not self._stream.query():
            self._check(self._nccl.ncclCommGetAsyncError(self._comm, ctypes.byref(status)))
            self._check(status.value)
            if time.monotonic() > deadline:
                raise SetupError(f"the trainer sent nothing for {BROADCAST_SECONDS} s")
            time.sleep(0.0005)

    def _check(self, status: int) -> None:
        if status:
            raise SetupError(f"NCCL failed: {self._nccl.ncclGetErrorString(status).decode()}")


def nccl_id(pickled: bytes) -> bytes:
    """The bytes of an id that the trainer has pickled. They are only looked for, never loaded."""
    for _, argument, _ in pickletools.genops(pickled):
        if isinstance(argument, bytes) and len(argument) == _NCCL_ID_BYTES:
            return argument
    raise SetupError("the trainer's store has no NCCL id")
