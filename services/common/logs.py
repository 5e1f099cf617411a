"""The log of every process. Writing to it never waits for whoever reads it."""

import atexit
import contextlib
import io
import logging
import os
import select
import sys
import threading
from pathlib import Path
from typing import Any

BUFFER_BYTES = 2**20  # lines that do not fit behind the unread ones are dropped
FLUSH_SECONDS = 0.5
# Names the file in which the launcher, which has no metrics, counts the lines that it has dropped.
DROPS_VARIABLE = "BATON_LOG_DROPS_FILE"


class _LossyWriter(io.BufferedIOBase):
    """Writes to a file descriptor from a thread of its own, and drops what would have to wait.

    Not O_NONBLOCK: that flag is shared with the shell and whoever else has the pipe or terminal.
    """

    name = "<stderr>"

    def __init__(self, descriptor: int) -> None:
        self.dropped_lines = 0
        self.drops_file: int | None = None
        self._descriptor = descriptor
        self._unwritten = bytearray()
        self._unreported = 0  # dropped lines that the log itself does not mention yet
        self._stuck = False  # True from a wait that timed out until the next write succeeds
        self._changed = threading.Condition()
        threading.Thread(target=self._keep_writing, name="log", daemon=True).start()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: Any) -> int:
        with self._changed:
            # Once full it drops until all is written, so that the log has one gap and not many.
            if self._unwritten and (
                self._unreported or len(self._unwritten) + len(data) > BUFFER_BYTES
            ):
                self._count_drops(bytes(data).count(b"\n"))
            else:
                self._unwritten += data
                self._changed.notify_all()
        return len(data)

    def wait_until_written(self) -> None:
        with self._changed:
            if not self._stuck:
                self._stuck = not self._changed.wait_for(lambda: not self._unwritten, FLUSH_SECONDS)

    def _count_drops(self, lines: int) -> None:
        self.dropped_lines += lines
        self._unreported += lines
        if self.drops_file is not None:
            with contextlib.suppress(OSError):
                os.pwrite(self.drops_file, self.dropped_lines.to_bytes(8), 0)

    def _keep_writing(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unwritten)
                # Whole lines, and few enough that a pipe does not mix them with another process's.
                end = self._unwritten.rfind(b"\n", 0, select.PIPE_BUF) + 1
                lines = self._unwritten[: end or self._unwritten.find(b"\n") + 1 or None]
            try:
                written, failed = os.write(self._descriptor, lines), False
            except BlockingIOError:  # another process has made the descriptor non-blocking
                select.select([], [self._descriptor], [])
                continue
            except OSError:  # the terminal is gone, or the disk is full
                written, failed = len(lines), True
            with self._changed:
                del self._unwritten[:written]
                if failed:
                    self._count_drops(lines.count(b"\n"))
                if not self._unwritten:
                    if self._unreported and not failed:
                        notice = b"%d lines of this log were dropped, because it was not read\n"
                        self._unwritten += notice % self._unreported
                    self._unreported, self._stuck = 0, False
                    self._changed.notify_all()


class _Handler(logging.StreamHandler):  # type: ignore[type-arg]
    def emit(self, record: logging.LogRecord) -> None:
        super().emit(record)
        if record.levelno >= logging.ERROR:  # it may be the last words before `os._exit`
            flush_log()


_writer: _LossyWriter | None = None


def set_up_logging(level: str) -> None:
    """Log to standard error. `level` is for Baton's own messages; libraries only warn.

    It replaces `sys.stderr`, so that warnings, tracebacks and relayed lines never wait either.
    """
    global _writer
    if (stderr := sys.__stderr__) and sys.stderr is stderr:
        stderr.flush()
        _writer = _LossyWriter(stderr.fileno())
        sys.stderr = io.TextIOWrapper(
            _writer, stderr.encoding, "backslashreplace", line_buffering=True
        )
        atexit.register(flush_log)
    logging.basicConfig(
        handlers=[_Handler()],
        format="%(asctime)s %(levelname)s %(message)s",
        datefmt="%Y-%m-%d %H:%M:%S",
        level=logging.ERROR if level == "error" else logging.WARNING,
    )
    logging.getLogger("baton").setLevel(level.upper())


def print_without_waiting(text: str) -> None:
    """Prints to standard output, which may be unread or closed just as the log may."""
    _LossyWriter(1).write(os.fsencode(f"{text}\n"))


def flush_log() -> None:
    """Waits until the log is written, for `FLUSH_SECONDS` at most. Call it before `os._exit`."""
    if _writer:
        _writer.wait_until_written()


def dropped_lines() -> int:
    """The number of lines that this process has dropped."""
    return _writer.dropped_lines if _writer else 0


def share_dropped_lines(path: Path) -> dict[str, str]:
    """Keeps `dropped_lines` in a file. Returns the variables with which a child can read it."""
    if _writer:
        _writer.drops_file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    return {DROPS_VARIABLE: str(path)}


def launcher_dropped_lines() -> int:
    """The number of lines, of all its children, that this process's launcher has dropped."""
    try:
        return int.from_bytes(Path(os.environ[DROPS_VARIABLE]).read_bytes())
    except (KeyError, OSError):
        return 0
