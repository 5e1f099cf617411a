"""Files through which a running `baton up` tells its owner's other commands a secret.

A file is named after the address that the gateway listens on, and is locked while the launcher
lives. A file without a lock was left by a launcher that was killed, and says nothing about whoever
has the port by now.
"""

import contextlib
import fcntl
import os
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from baton.services.common.state_folder import state_folder

_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@contextlib.contextmanager
def owner_file(pattern: str, host: str, port: int, text: str) -> Iterator[Path]:
    """Yields a file that only this user can read. `pattern` has {} for the address. OSError."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET  # as the gateway listens
    path = _path(pattern, _addresses(host or "0.0.0.0", family)[0], port)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
        print(text, file=file, flush=True)
        fcntl.flock(file, fcntl.LOCK_EX)
        os.replace(file.name, path)
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)


def find_owner_file(pattern: str, url: str) -> tuple[str, str] | None:
    """The address and port of this user's running `baton up` at `url`, and its file's text."""
    parts = urlsplit(url)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    try:
        addresses = _addresses(parts.hostname or "", socket.AF_UNSPEC)
    except (OSError, UnicodeError):
        return None
    for address in addresses:
        if text := _read_if_locked(pattern, address, port):
            return f"[{address}]:{port}" if ":" in address else f"{address}:{port}", text
    return None


def _addresses(host: str, family: socket.AddressFamily) -> list[str]:
    found = [str(each[4][0]) for each in socket.getaddrinfo(host, None, family, socket.SOCK_STREAM)]
    return [_LOOPBACK_OF.get(address, address) for address in found]


def _path(pattern: str, address: str, port: int) -> Path:
    # Hosts may share a home folder.
    return state_folder() / pattern.format(f"{socket.gethostname()}-{address}-{port}")


def _read_if_locked(pattern: str, address: str, port: int) -> str | None:
    with contextlib.suppress(OSError), _path(pattern, address, port).open(encoding="utf-8") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read().removesuffix("\n")
    return None
