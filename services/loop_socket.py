"""A ZeroMQ socket that an event loop reads, and that any thread may write."""

import asyncio
import threading
from collections.abc import Callable
from typing import cast

import zmq

# As plain numbers, because arithmetic on enums is slow.
_NOW, _MORE = int(zmq.NOBLOCK), int(zmq.SNDMORE)
_EVENTS, _READABLE, _HAS_MORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.RCVMORE)


class LoopSocket:
    """Not zmq.asyncio's, whose futures cost more than all else that a message needs.

    `receive` gets each message's frames, on the loop that this was made on.
    """

    def __init__(self, socket: zmq.Socket[bytes], receive: Callable[[list[bytes]], None]) -> None:
        self._socket, self._receive = socket, receive
        self._lock = threading.Lock()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(socket.FD, self._read)
        self._loop.call_soon(self._read)

    @property
    def closed(self) -> bool:
        return self._socket.closed

    def send(self, frame: bytes, to: bytes | None = None) -> None:
        """Never waits: a message that does not fit is dropped. A ROUTER needs `to`."""
        with self._lock:
            try:
                if to is not None:
                    self._socket.send(to, _NOW | _MORE)
                self._socket.send(frame, _NOW)
            except zmq.Again:
                pass
            if self._has_mail():  # sending may have used up the descriptor's signal
                self._loop.call_soon_threadsafe(self._read)

    def close(self) -> None:
        with self._lock:
            self._loop.remove_reader(self._socket.FD)
            self._socket.close()

    def _has_mail(self) -> bool:
        return bool(cast(int, self._socket.get(_EVENTS)) & _READABLE)

    def _read(self) -> None:
        """The descriptor signals only once, so this takes all that has come."""
        while True:
            with self._lock:
                if self.closed or not self._has_mail():
                    return
                frames = [self._socket.recv(_NOW)]
                while self._socket.get(_HAS_MORE):
                    frames.append(self._socket.recv(_NOW))
            try:
                self._receive(frames)
            except Exception:
                self._loop.call_soon(self._read)  # or the socket would never signal again
                raise
