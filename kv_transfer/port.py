"""One rank's access to KV transfers: its connectors, its sender and its receiver."""

import logging
import os
import threading
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from baton.kv_transfer.channel import Candidates
from baton.kv_transfer.connectors.base import (
    MAX_PIECE_BYTES,
    PIECES_IN_FLIGHT,
    Connector,
    Options,
    UnavailableError,
)
from baton.kv_transfer.connectors.cuda_ipc import CudaIpcConnector
from baton.kv_transfer.connectors.nixl import NixlConnector
from baton.kv_transfer.connectors.shm import ShmConnector
from baton.kv_transfer.connectors.zmq import ZmqConnector
from baton.kv_transfer.plan import Region
from baton.kv_transfer.pool import Pool
from baton.kv_transfer.receiver import Receiver
from baton.kv_transfer.sender import Sender
from baton.proto.errors import SetupError
from baton.proto.kv import Endpoint
from baton.proto.ranks import Dropped, Event, Send, TransferCommand
from baton.proto.secret import GuardedSocket

# In the order in which `auto` tries them.
CONNECTORS: list[type[Connector]] = [CudaIpcConnector, ShmConnector, NixlConnector, ZmqConnector]

_log = logging.getLogger(__name__)


def data_socket(encryption_secret: str | None) -> GuardedSocket:
    """Makes the socket on which a rank receives KV. The caller binds it."""
    socket = GuardedSocket(encryption_secret, "password")
    socket.router_mandatory = True
    socket.maxmsgsize, socket.rcvhwm = MAX_PIECE_BYTES, 2 * PIECES_IN_FLIGHT
    return socket


class Port:
    """Executes a rank's transfer commands, and reports events to `notify`, from any thread."""

    def __init__(
        self,
        pool: Pool,
        socket: GuardedSocket,
        options: Options,
        rank: int,
        notify: Callable[[Event], None],
    ) -> None:
        self.endpoint = Endpoint(options.address, pool.parts)
        if options.connector == "shm" and pool.on_gpu:
            _log.warning("--kv-connector shm is for CPUs, so on a GPU it acts as auto")
            options = replace(options, connector="auto")
        _warm_up(pool)
        candidates = _candidates(pool, options)
        connectors = [each for each in candidates.values() if isinstance(each, Connector)]
        self._sender = Sender(pool, candidates, options, rank, notify)
        self._receiver = Receiver(socket, pool, connectors, options, rank, notify)
        socket.on_refusal = lambda: notify(Dropped())
        threading.Thread(target=self._receive, daemon=True).start()

    def execute(self, command: TransferCommand) -> None:
        """Starts a command, without waiting. Call it from the thread that launches steps."""
        if isinstance(command, Send):
            self._sender.send(command)
        else:
            self._receiver.execute(command)

    def _receive(self) -> None:
        try:
            self._receiver.run()
        except Exception:  # a worker that cannot receive would keep its reservations for ever
            _log.exception("the thread that receives KV has failed")
            os._exit(1)


def _candidates(pool: Pool, options: Options) -> Candidates:
    """Sets up the connectors that the flags allow. Raises SetupError if a required one fails."""
    candidates: dict[str, Connector | str] = {}
    for kind in CONNECTORS:
        if options.connector in ("auto", kind.name):
            try:
                candidates[kind.name] = kind(pool, options)
            except UnavailableError as error:
                candidates[kind.name] = str(error)
    if isinstance(why := candidates.get(options.connector), str):
        raise SetupError(f"--kv-connector {options.connector} cannot be used: {why}")
    nixl = candidates.get("nixl", f"--kv-connector is {options.connector}")
    if options.require_rdma and isinstance(nixl, str):
        raise SetupError(f"--require-rdma needs the nixl connector, but {nixl}")
    return candidates


@torch.inference_mode()
def _warm_up(pool: Pool) -> None:
    """Compiles the copy kernels by running them on block 0, which no sequence uses."""
    for count in (1, 3, 16):
        for index, part in enumerate(pool.parts):
            if not (region := Region.of(index, part)).layers:
                continue
            layout = pool.cache.shards[index].layout
            size = pool.cache.layout.slots_per_block(layout.group)
            slots = np.arange(count if layout.per_token else 1, dtype=np.int32) % size
            packed = pool.host_buffer(pool.packed_bytes(region, len(slots)))
            pool.pack(region, slots, packed)
            pool.unpack(region, slots, packed)
            pool.copy(pool.cache.tensors[index], slots, pool.cache.tensors[index], slots)
    pool.finish()
