"""A child of `baton up` shows that it is not frozen by touching a file every few seconds.

The file is absent while the child loads, and during `heartbeat_suspended`. A worker's
data-parallel replicas share one file, so one that is not healthy stops the others' beats too.
"""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

HEARTBEAT_VARIABLE = "BATON_HEARTBEAT_FILE"
BEAT_SECONDS = 2.0


def start_heartbeat(is_healthy: Callable[[], bool] = lambda: True) -> None:
    """Touches the file from the running event loop. Without a launcher it does nothing."""
    if not (file := os.environ.get(HEARTBEAT_VARIABLE)):
        return
    loop, veto = asyncio.get_running_loop(), Path(f"{file}.veto")

    def beat() -> None:
        loop.call_later(BEAT_SECONDS, beat)
        if not is_healthy():
            veto.touch()
        elif not veto.exists() or abs(time.time() - veto.stat().st_mtime) > 2 * BEAT_SECONDS:
            with contextlib.suppress(FileNotFoundError):  # in `heartbeat_suspended`
                os.utime(file)

    Path(file).touch()
    beat()


@contextlib.contextmanager
def heartbeat_suspended() -> Iterator[None]:
    """Turns off the launcher's check for a freeze, during long work that holds the GIL."""
    if file := os.environ.get(HEARTBEAT_VARIABLE):
        Path(file).unlink(missing_ok=True)
    try:
        yield
    finally:
        if file:
            Path(file).touch()
