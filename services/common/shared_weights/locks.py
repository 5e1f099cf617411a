"""Locks on the files through which workers share their weights."""

import contextlib
import fcntl
import time

from baton.proto.errors import SetupError


def lock(file: int, kind: int, seconds: float, complaint: str) -> None:
    """`flock` with a deadline, after which it raises SetupError with `complaint`."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(file, kind | fcntl.LOCK_NB)
        time.sleep(0.01)
    raise SetupError(complaint)
