"""Enforces --drain-timeout from a thread of its own, in case the engine thread is stuck."""

import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable

GRACE_SECONDS = 3.0  # lets a healthy worker finish its step and remove itself from Redis

_log = logging.getLogger(__name__)


class DrainDeadline:
    """Exits the process if a drain takes too long. Create it in the main thread.

    The time runs from SIGTERM, or from a call of `start`. The thread then calls `on_start`.
    """

    def __init__(self, drain_timeout: float, on_start: Callable[[], None]) -> None:
        self._on_start = on_start
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self._started = False
        # A Python handler waits for the main thread, but the wakeup fd gets the signal at once.
        signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        threading.Thread(target=self._enforce, args=[drain_timeout], daemon=True).start()

    def start(self) -> None:
        if not self._started:
            self._started = True
            self._writer.send(bytes([signal.SIGTERM]))

    def _enforce(self, drain_timeout: float) -> None:
        while signal.SIGTERM not in self._reader.recv(64):
            pass
        self._on_start()
        time.sleep(drain_timeout + GRACE_SECONDS)
        _log.error("the engine has not stopped within --drain-timeout, so this worker ends")
        os._exit(1)
