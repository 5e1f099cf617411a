"""How a child of `baton up` shows that it is not frozen: it keeps touching a file.

The file is absent until the child serves, and while it has a good reason not to answer.
"""

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

HEARTBEAT_VARIABLE = "BATON_HEARTBEAT_FILE"
BEAT_SECONDS = 2.0


def start_heartbeat(is_healthy: Callable[[], bool] = lambda: True) -> None:
    """Beats from the running event loop for as long as that runs. Does nothing with no launcher."""
    if not (file := os.environ.get(HEARTBEAT_VARIABLE)):
        return
    loop = asyncio.get_running_loop()

    def beat() -> None:
        loop.call_later(BEAT_SECONDS, beat)
        if is_healthy():
            with contextlib.suppress(FileNotFoundError):  # in `heartbeat_suspended`
                os.utime(file)

    Path(file).touch()
    beat()


@contextlib.contextmanager
def heartbeat_suspended() -> Iterator[None]:
    """For long work that holds the interpreter, which must not be taken for a freeze."""
    if file := os.environ.get(HEARTBEAT_VARIABLE):
        Path(file).unlink(missing_ok=True)
    try:
        yield
    finally:
        if file:
            Path(file).touch()
