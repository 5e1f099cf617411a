"""The torch profiler on a worker's first rank. Only the engine thread uses it."""

import logging
import os
import time

import torch

from baton.services.common.heartbeat import heartbeat_suspended

LONGEST_SECONDS = 60  # all events stay in memory until the end

_log = logging.getLogger(__name__)


class Profiler:
    """Records traces with the torch profiler.

    `start` and `stop` return the path of the trace, or raise ValueError with the reason.
    """

    def __init__(self, folder: str | None, name: str) -> None:
        self._folder, self._name = folder, name
        self._running: torch.profiler.profile | None = None
        self._path, self._deadline = "", 0.0

    def start(self) -> str:
        if self._folder is None or not os.access(self._folder, os.W_OK):
            raise ValueError(
                "start the worker with --profile-dir set to a folder that it may write"
            )
        if self._running is not None:
            raise ValueError("the profiler is running already")
        name = f"{self._name}-{time.time_ns() // 10**6}.json"
        self._path = os.path.abspath(os.path.join(self._folder, name))
        self._deadline = time.monotonic() + LONGEST_SECONDS
        self._running = torch.profiler.profile()
        self._running.start()
        return self._path

    @heartbeat_suspended()  # a long trace takes minutes to write
    def stop(self) -> str:
        if (running := self._running) is None:
            raise ValueError("the profiler is not running")
        self._running = None
        running.stop()
        try:
            running.export_chrome_trace(self._path)
        except (OSError, RuntimeError) as error:
            raise ValueError(f"cannot write {self._path}: {error}") from error
        return self._path

    def check_deadline(self) -> None:
        if self._running is not None and time.monotonic() > self._deadline:
            try:
                _log.info("the profiler has stopped by itself, and written %s", self.stop())
            except ValueError as error:
                _log.warning("%s", error)
