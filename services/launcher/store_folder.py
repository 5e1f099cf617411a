"""The folder in which the Redis of `baton up` keeps clients' responses, files and batches.

It holds Redis's snapshot, and the cluster secret without which that cannot be read. Clients find
their data by the port, so each port has a folder.
"""

import contextlib
import fcntl
import logging
from collections.abc import Iterator
from pathlib import Path

from baton.services.common.settings import GatewaySettings
from baton.services.common.state_folder import state_folder
from baton.services.launcher.local_redis import installed_server

_LOST = "stored responses, files and batches will be lost when Baton stops: %s"

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def store_folder(gateway: GatewaySettings) -> Iterator[Path | None]:
    """Yields the folder, which is locked meanwhile, or None if nothing will be kept."""
    with contextlib.ExitStack() as stack:
        folder = None
        if gateway.port and (gateway.response_store_mb or gateway.file_store_mb):
            try:
                folder = _locked(stack, gateway.port)
            except OSError as error:
                _log.warning(_LOST, error)
        yield folder


def _locked(stack: contextlib.ExitStack, port: int) -> Path:
    if not installed_server():
        raise OSError("install redis-server to keep them")
    folder = state_folder() / f"store-{port}"
    for each in (folder.parent, folder):
        each.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        fcntl.flock(stack.enter_context((folder / "lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise OSError(f"another `baton up` uses {folder}") from None
    return folder
