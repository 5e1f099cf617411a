"""A faulty link: it forwards ports of 127.0.0.2 to the same ones of 127.0.0.1."""

import contextlib
import socket
import threading

from baton.services.common.processes import free_port

BULK_BYTES = 2**14  # only KV comes in reads this long


def free_ports(count):
    while True:
        ports = range(first := free_port(), first + count)
        with contextlib.suppress(OSError, OverflowError):
            return [free_port("127.0.0.1", port) for port in ports]


@contextlib.contextmanager
def bit_flipper(ports):
    """Setting the event that this gives flips one bit of the next bulk data."""
    faulty = threading.Event()

    def start(work, *arguments):
        threading.Thread(target=work, args=arguments, daemon=True).start()

    def pump(source, target):
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(2**16)):
                if len(data) >= BULK_BYTES and faulty.is_set():
                    faulty.clear()
                    data[len(data) // 2] ^= 1
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def serve(listener, port):
        with contextlib.suppress(OSError):
            while True:
                near = sockets.enter_context(listener.accept()[0])
                far = sockets.enter_context(socket.create_connection(("127.0.0.1", port)))
                start(pump, near, far)
                start(pump, far, near)

    with contextlib.ExitStack() as sockets:
        for port in ports:
            start(serve, sockets.enter_context(socket.create_server(("127.0.0.2", port))), port)
        yield faulty
