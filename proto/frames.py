"""ZeroMQ messages of several frames.

Tokens wait for this, and pyzmq's own methods for it are several times slower.
"""

from typing import cast

import zmq

# As plain numbers, because arithmetic on enums is slow.
_NOW, _MORE = int(zmq.NOBLOCK), int(zmq.SNDMORE)
_EVENTS, _READABLE, _HAS_MORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.RCVMORE)


def send_frames(socket: zmq.Socket[bytes], *frames: bytes | memoryview) -> None:
    """Never waits, but raises `zmq.Again`. A view must stay as it is until it has left."""
    for left, frame in enumerate(frames, 1 - len(frames)):
        socket.send(frame, _NOW | _MORE if left else _NOW, copy=isinstance(frame, bytes))


def has_message(socket: zmq.Socket[bytes]) -> bool:
    return bool(cast(int, socket.get(_EVENTS)) & _READABLE)


def has_more_frames(socket: zmq.Socket[bytes]) -> bool:
    return bool(socket.get(_HAS_MORE))
