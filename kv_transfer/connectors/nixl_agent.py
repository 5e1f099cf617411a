"""A wrapper of NIXL's bindings that always knows which transport it uses.

By default UCX silently falls back to TCP, and NIXL cannot report what it chose. So an agent is
allowed one kind of transport only.
"""

import contextlib
import os
import secrets
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from baton.kv_transfer.connectors.base import UnavailableError

Transport = Literal["RDMA", "TCP"]

_UCX_TRANSPORTS = {"RDMA": "ib", "TCP": "tcp"}
_IDLE_WAKE_MICROSECONDS = 100_000  # with NIXL's default of 0, an idle agent spins a core
_LONGEST_NAP_SECONDS = 0.002


def rdma_ports() -> list[str]:
    """The names of this host's active RDMA ports, such as `mlx5_0:1`."""
    ports = []
    # A container sees the host's ports in /sys even when it has no device to open.
    if Path("/dev/infiniband").is_dir():
        for port in sorted(Path("/sys/class/infiniband").glob("*/ports/*")):
            with contextlib.suppress(OSError):
                if "ACTIVE" in (port / "state").read_text():
                    ports.append(f"{port.parents[1].name}:{port.name}")
    return ports


class Agent:
    """Registers `tensors` as a source and a target of writes. Any thread may use it."""

    def __init__(self, transport: Transport, devices: str, tensors: list[Tensor]) -> None:
        self.transport, self.devices = transport, devices
        device = tensors[0].device
        self.gpu = device.index or 0 if device.type == "cuda" else None
        # UCX reads these when it is loaded and when a backend is made.
        os.environ["UCX_TLS"] = _UCX_TRANSPORTS[transport] + ",cuda_copy" * (self.gpu is not None)
        os.environ["UCX_NET_DEVICES"] = devices
        try:
            from nixl import _bindings
        except ImportError as error:
            raise UnavailableError(f"{error}: pip install 'baton-serve[rdma]'") from error
        self._nixl: Any = _bindings
        self._users: Counter[str] = Counter()  # the number of writers to each peer
        self._lock = threading.Lock()

        config = self._nixl.nixlAgentConfig()
        config.useProgThread, config.useListenThread = True, False
        config.pthrDelay = _IDLE_WAKE_MICROSECONDS
        config.syncMode = self._nixl.NIXL_THREAD_SYNC_STRICT
        regions = [(each.data_ptr(), each.nbytes, self.gpu or 0, "") for each in tensors]
        try:
            self._agent = self._nixl.nixlAgent(secrets.token_hex(16), config)
            self._agent.createBackend("UCX", {})
            self._agent.registerMem(self._nixl.nixlRegDList(self._memory(self.gpu), regions))
            self.metadata: bytes = self._agent.getLocalMD()
        except Exception as error:  # NIXL's errors have no base of their own
            raise UnavailableError(f"UCX cannot use {transport} on {devices}: {error}") from error

    def add_peer(self, metadata: bytes) -> str:
        """Loads a peer's metadata and returns its name. Pair each call with `remove_peer`."""
        with self._lock:
            peer: str = self._agent.loadRemoteMD(metadata).decode()
            self._users[peer] += 1
        return peer

    def remove_peer(self, peer: str) -> None:
        with self._lock:
            self._users[peer] -= 1
            if not self._users[peer]:
                del self._users[peer]
                # NIXL itself forgets a peer that has disconnected.
                with contextlib.suppress(self._nixl.nixlNotFoundError):
                    self._agent.invalidateRemoteMD(peer)

    def prepare(self, peer: str, peer_gpu: int | None, spans: NDArray[np.int64]) -> "Write":
        """Makes a write. Each row of `spans` is a local address, a peer's address and a length."""
        sides = []
        for column, gpu in enumerate((self.gpu, peer_gpu)):
            rows = np.stack([spans[:, column], spans[:, 2], np.full(len(spans), gpu or 0)], axis=1)
            sides.append(self._nixl.nixlXferDList(self._memory(gpu), rows.astype(np.uint64)))
        request = self._agent.createXferReq(self._nixl.NIXL_WRITE, *sides, peer)
        return Write(self._agent, request, self._nixl.NIXL_IN_PROG)

    def _memory(self, gpu: int | None) -> Any:
        return self._nixl.DRAM_SEG if gpu is None else self._nixl.VRAM_SEG


class Write:
    """One NIXL write. It cannot be cancelled: `release` only stops NIXL from tracking it."""

    def __init__(self, agent: Any, request: int, in_progress: Any) -> None:
        self._agent, self._request, self._in_progress = agent, request, in_progress

    def run(self, timeout: float) -> None:
        """Starts the write, and waits until the bytes are in the peer's memory."""
        started = time.monotonic()
        self._agent.postXferReq(self._request)
        while self._agent.getXferStatus(self._request) == self._in_progress:
            if (waited := time.monotonic() - started) > timeout:
                raise TimeoutError(f"a write has not ended after {timeout:g} s")
            time.sleep(min(waited / 10, _LONGEST_NAP_SECONDS))

    def pending(self) -> bool:
        try:
            return bool(self._agent.getXferStatus(self._request) == self._in_progress)
        except Exception:  # a failed write is over too
            return False

    def release(self) -> None:
        with contextlib.suppress(Exception):  # a failed request may be gone with its peer
            self._agent.releaseXferReq(self._request)
