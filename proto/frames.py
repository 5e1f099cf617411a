"""Helpers for ZeroMQ messages of several frames.

They are on every token's path, and pyzmq's own multipart methods are several times slower.
"""

from typing import cast

import zmq

# As plain numbers, because arithmetic on enums is slow.
_NOW, _MORE = int(zmq.NOBLOCK), int(zmq.SNDMORE)
_EVENTS, _READABLE, _HAS_MORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.RCVMORE)


def send_frames(socket: zmq.Socket[bytes], *frames: bytes | memoryview) -> None:
    """Sends one message without blocking, or raises `zmq.Again`.

    A memoryview is not copied, so do not change it until the peer has acknowledged it.
    """
    for left, frame in enumerate(frames, 1 - len(frames)):
        socket.send(frame, _NOW | _MORE if left else _NOW, copy=isinstance(frame, bytes))


def has_message(socket: zmq.Socket[bytes]) -> bool:
    return bool(cast(int, socket.get(_EVENTS)) & _READABLE)


def has_more_frames(socket: zmq.Socket[bytes]) -> bool:
    return bool(socket.get(_HAS_MORE))
