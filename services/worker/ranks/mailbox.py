"""Messages between the processes of a worker, on sockets that the cluster's secret guards."""

import logging
import threading
from collections.abc import Callable

import zmq
from zmq.utils.monitor import recv_monitor_message

from baton.proto.codec import BadFrameError, Decoder, encode
from baton.proto.secret import FAILED_HANDSHAKES, GuardedSocket, secure_client
from baton.proto.world import WorldMessage
from baton.services.worker.addresses import listen

_PING_MILLISECONDS = 500

_log = logging.getLogger(__name__)


def open_mailbox(
    secret: str | None, host: str, port: int, deliver: Callable[[WorldMessage], None]
) -> str:
    """Listens on `host` alone, and returns the address. A thread of its own calls `deliver`."""
    socket = GuardedSocket(secret)
    socket.rcvhwm = 0  # at a limit, ZeroMQ would stop reading, and so stop answering pings
    address = listen(socket, host, port, host)

    def read() -> None:
        decoder: Decoder[WorldMessage] = Decoder(WorldMessage)
        while True:
            try:
                message = decoder.decode(socket.recv_multipart()[-1])
            except BadFrameError as error:
                _log.debug("dropped a frame at %s: %s", address, error)
            else:
                deliver(message)

    threading.Thread(target=read, daemon=True).start()
    return address


class Line:
    """A connection to another process's mailbox. Any thread may send on it, and never waits.

    `on_break` is called, in another thread, whenever the peer closes the connection or leaves a
    ping unanswered for `silence` seconds. Its argument is true if the handshake failed. ZeroMQ's
    own thread answers pings, so a peer is silent only if it is stopped or cut off: a long step
    does not count, even one that holds the GIL.
    """

    def __init__(
        self, secret: str | None, address: str, silence: float, on_break: Callable[[bool], None]
    ) -> None:
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        self._socket, self._sending = socket, threading.Lock()
        socket.linger, socket.sndhwm, socket.ipv6 = 0, 0, "[" in address
        socket.heartbeat_ivl = _PING_MILLISECONDS
        socket.heartbeat_timeout = int(silence * 1000)
        secure_client(socket, secret)
        monitor = socket.get_monitor_socket(zmq.Event.DISCONNECTED | FAILED_HANDSHAKES)
        socket.connect(address)

        def watch() -> None:
            while True:
                on_break(recv_monitor_message(monitor)["event"] != zmq.Event.DISCONNECTED)

        threading.Thread(target=watch, daemon=True).start()

    def send(self, message: WorldMessage) -> None:
        with self._sending:
            self._socket.send(encode(message))
