"""Runs the services as children: shows their logs, notices their ends, and stops them."""

import contextlib
import logging
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from baton.services.launcher.processes import Process, ProcessGroup

STOP_SECONDS = 10

_log = logging.getLogger(__name__)


class Child:
    def __init__(self, name: str, process: Process, quiet: bool) -> None:
        self.name, self.process = name, process
        self._last_line = b""
        self._relay = threading.Thread(target=self._relay_lines, args=[quiet], daemon=True)
        self._relay.start()

    def flush(self) -> None:
        self._relay.join(timeout=1)  # a process of its own may still hold the pipe

    def describe_end(self) -> str:
        self.flush()
        status = self.process.returncode
        if status < 0:
            return f"{self.name} was killed by signal {-status} ({signal.strsignal(-status)})"
        words = self._last_line.decode(errors="replace").removeprefix("error: ")
        return f"{self.name} exited with status {status}: {words}"

    def _relay_lines(self, quiet: bool) -> None:
        assert self.process.stdout is not None
        with self.process.stdout as lines:
            for line in lines:
                self._last_line = line.strip() or self._last_line
                if not quiet:
                    # Keep reading when the terminal is gone, or the child would block.
                    with contextlib.suppress(OSError):
                        sys.stderr.buffer.write(b"[%s] %s\n" % (self.name.encode(), line.rstrip()))
                        sys.stderr.buffer.flush()


class Supervisor:
    """Leaving it stops every child: first by asking, then at a deadline or a second signal."""

    def __enter__(self) -> Self:
        self._group = ProcessGroup()
        self._children: list[Child] = []
        self._signals = 0
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._count_signal)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(signal.SIGHUP, self._count_signal)
        return self

    def __exit__(self, *exception: object) -> None:
        _log.info("stopping")
        # Workers sign off in Redis, so it must outlast them. It has nothing to save.
        services = [child.process for child in self._children if child.name != "redis"]
        for process in services:
            process.terminate()
        deadline = time.monotonic() + STOP_SECONDS
        while self._signals < 2 and time.monotonic() < deadline:
            if all(process.poll() is not None for process in services):
                break
            time.sleep(0.02)
        self._group.close()
        for child in self._children:
            child.flush()

    def start(
        self, name: str, command: Sequence[str], env: Mapping[str, str], *, quiet: bool = False
    ) -> Child:
        child = Child(name, self._group.spawn(command, subprocess.PIPE, env), quiet)
        _log.info("started %s, pid %d", name, child.process.pid)
        self._children.append(child)
        return child

    def watch(self, until: Callable[[], bool], on_end: Callable[[Child], None]) -> bool:
        """Report children as they end. True once `until()` is, false when told to stop."""
        while not self._signals:
            for child in [child for child in self._children if child.process.poll() is not None]:
                self._children.remove(child)
                on_end(child)
            if until():
                return True
            time.sleep(0.1)
        return False

    def _count_signal(self, *_: object) -> None:
        self._signals += 1
