"""A ZeroMQ socket that an event loop reads, and that any thread may write."""

import asyncio
import contextlib
import threading
from collections.abc import Callable

import zmq

from baton.proto.frames import has_message, has_more_frames, send_frames


class LoopSocket:
    """Calls `receive` with each message's frames, on the event loop that created the object.

    It replaces zmq.asyncio, whose futures cost more than all the rest of handling a message.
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

    def send(self, *frames: bytes) -> None:
        """Sends a message without blocking. If the socket's queue is full, it is dropped."""
        with self._lock:
            with contextlib.suppress(zmq.Again):
                send_frames(self._socket, *frames)
            if has_message(self._socket):  # a send can consume the descriptor's read event
                self._loop.call_soon_threadsafe(self._read)

    def close(self) -> None:
        with self._lock:
            self._loop.remove_reader(self._socket.FD)
            self._socket.close()

    def _read(self) -> None:
        """Reads every waiting message, because ZeroMQ's descriptor is edge-triggered."""
        while True:
            with self._lock:
                if self.closed or not has_message(self._socket):
                    return
                frames = [self._socket.recv()]
                while has_more_frames(self._socket):
                    frames.append(self._socket.recv())
            try:
                self._receive(frames)
            except Exception:
                self._loop.call_soon(self._read)  # or the socket would never signal again
                raise
