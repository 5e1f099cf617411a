"""One rank's door for KV, in and out."""

import logging
import os
import threading
from collections.abc import Callable

import numpy as np
import torch
import zmq

from baton.kernels.cache import upload
from baton.kv_transfer.connector import Connector, Pool, UnavailableError
from baton.kv_transfer.cuda_ipc_connector import CudaIpcConnector
from baton.kv_transfer.receiver import Receiver
from baton.kv_transfer.sender import Sender
from baton.kv_transfer.zmq_connector import PIECE_BYTES, ZmqConnector
from baton.proto.errors import SetupError
from baton.proto.kv import Endpoint
from baton.proto.ranks import Event, Send, TransferCommand

CONNECTORS: list[type[Connector]] = [CudaIpcConnector, ZmqConnector]  # the best first

_log = logging.getLogger(__name__)


def data_socket() -> zmq.Socket[bytes]:
    """For the caller to bind."""
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
    socket.router_mandatory = True
    socket.maxmsgsize = 2 * PIECE_BYTES
    socket.rcvhwm = 8
    return socket


class Port:
    """`notify` is called from any thread."""

    def __init__(
        self,
        pool: Pool,
        socket: zmq.Socket[bytes],
        address: str,
        *,
        rank: int,
        connector: str,
        timeout: float,
        notify: Callable[[Event], None],
    ) -> None:
        heads = tuple((group.heads.start, group.heads.stop) for group in pool.cache.groups)
        self.endpoint = Endpoint(address, heads)
        _warm_up(pool)
        connectors = _connectors(pool, connector)
        self._sender = Sender(pool, connectors, rank, timeout, notify)
        self._receiver = Receiver(socket, pool, connectors, rank, notify)
        threading.Thread(target=self._receive, daemon=True).start()

    def tell(self, command: TransferCommand) -> None:
        """From the thread that launches steps."""
        if isinstance(command, Send):
            self._sender.send(command)
        else:
            self._receiver.tell(command)

    def _receive(self) -> None:
        try:
            self._receiver.run()
        except Exception:  # a worker that cannot receive would keep its reservations for ever
            _log.exception("the thread that receives KV has failed")
            os._exit(1)


def _connectors(pool: Pool, asked: str) -> list[Connector]:
    connectors = []
    for kind in CONNECTORS:
        try:
            if asked in ("auto", kind.name):
                connectors.append(kind(pool))
        except UnavailableError as error:
            if asked != "auto":
                raise SetupError(f"--kv-connector {asked} cannot be used: {error}") from error
            _log.debug("no %s here: %s", kind.name, error)
    return connectors


@torch.inference_mode()
def _warm_up(pool: Pool) -> None:
    """Compiles the copies, on the block that belongs to nobody."""
    for count in (1, 3, 16):
        slots = upload(np.arange(count, dtype=np.int32), pool.cache.device)
        for tensor in pool.cache.tensors:
            pool.kernels.scatter(tensor, slots, pool.kernels.gather(tensor, slots))
            pool.kernels.copy_slots(tensor, slots, tensor, slots)
    pool.finish_copies()
