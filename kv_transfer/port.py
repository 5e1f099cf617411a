"""One rank's door for KV, in and out."""

import logging
import os
import threading
from collections.abc import Callable

import numpy as np
import torch

from baton.kv_transfer.channel import Choices
from baton.kv_transfer.connectors.base import Connector, Options, UnavailableError
from baton.kv_transfer.connectors.cuda_ipc import CudaIpcConnector
from baton.kv_transfer.connectors.nixl import NixlConnector
from baton.kv_transfer.connectors.shm import ShmConnector
from baton.kv_transfer.connectors.zmq import ZmqConnector
from baton.kv_transfer.plan import Region
from baton.kv_transfer.pool import Pool
from baton.kv_transfer.receiver import Receiver
from baton.kv_transfer.sender import Sender
from baton.kv_transfer.staged import MAX_PIECE_BYTES, PIECES_IN_FLIGHT
from baton.proto.errors import SetupError
from baton.proto.kv import Endpoint
from baton.proto.ranks import Dropped, Event, Send, TransferCommand
from baton.proto.secret import GuardedSocket

# The best first.
CONNECTORS: list[type[Connector]] = [CudaIpcConnector, ShmConnector, NixlConnector, ZmqConnector]

_log = logging.getLogger(__name__)


def data_socket(curve_secret: str | None) -> GuardedSocket:
    """For the caller to bind."""
    socket = GuardedSocket(curve_secret)
    socket.router_mandatory = True
    socket.maxmsgsize, socket.rcvhwm = MAX_PIECE_BYTES, 2 * PIECES_IN_FLIGHT
    return socket


class Port:
    """`notify` is called from any thread."""

    def __init__(
        self,
        pool: Pool,
        socket: GuardedSocket,
        options: Options,
        rank: int,
        notify: Callable[[Event], None],
    ) -> None:
        self.endpoint = Endpoint(options.address, pool.parts)
        _warm_up(pool)
        choices = _choices(pool, options)
        connectors = [each for each in choices.values() if isinstance(each, Connector)]
        self._sender = Sender(pool, choices, options, rank, notify)
        self._receiver = Receiver(socket, pool, connectors, options, rank, notify)
        socket.on_refusal = lambda: notify(Dropped())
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


def _choices(pool: Pool, options: Options) -> Choices:
    choices: dict[str, Connector | str] = {}
    for kind in CONNECTORS:
        if options.connector in ("auto", kind.name):
            try:
                choices[kind.name] = kind(pool, options)
            except UnavailableError as error:
                choices[kind.name] = str(error)
    if isinstance(why := choices.get(options.connector), str):
        raise SetupError(f"--kv-connector {options.connector} cannot be used: {why}")
    nixl = choices.get("nixl", f"--kv-connector is {options.connector}")
    if options.require_rdma and isinstance(nixl, str):
        raise SetupError(f"--require-rdma needs the nixl connector, but {nixl}")
    return choices


@torch.inference_mode()
def _warm_up(pool: Pool) -> None:
    """Compiles the copies, on the block that belongs to nobody."""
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
