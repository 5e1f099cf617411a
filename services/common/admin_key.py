"""The admin key that `baton up` makes, in a file where its owner's other commands find it.

The file is named after the address that the gateway listens on, and is locked while the launcher
lives. A file without a lock was left by a launcher that was killed, and whoever has the port by now
is not sent its key.
"""

import contextlib
import fcntl
import os
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from baton.proto.secret import new_secret, trim_key
from baton.services.common.state_folder import state_folder

_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@contextlib.contextmanager
def new_admin_key(host: str, port: int) -> Iterator[tuple[str, Path]]:
    """Yields a random key and its file, which only this user can read. Raises OSError."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET  # as the gateway listens
    path, key = _key_file(_addresses(host or "0.0.0.0", family)[0], port), new_secret()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
        print(key, file=file, flush=True)
        fcntl.flock(file, fcntl.LOCK_EX)
        os.replace(file.name, path)
        try:
            yield key, path
        finally:
            path.unlink(missing_ok=True)


def find_admin_key(url: str) -> tuple[str, str | None]:
    """The URL to call, and the key of the running `baton up` at `url` if it made one.

    A name such as localhost has several addresses, and another user may listen on the others. So
    with plain HTTP, the URL that is returned has the one address that the key belongs to.
    """
    parts = urlsplit(url)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    try:
        addresses = _addresses(parts.hostname or "", socket.AF_UNSPEC)
    except (OSError, UnicodeError):
        addresses = []  # the request will report it
    for address in addresses:
        if key := _read_if_locked(address, port):
            netloc = f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
            return (url if parts.scheme == "https" else parts._replace(netloc=netloc).geturl()), key
    return url, None


def _addresses(host: str, family: socket.AddressFamily) -> list[str]:
    found = [str(each[4][0]) for each in socket.getaddrinfo(host, None, family, socket.SOCK_STREAM)]
    return [_LOOPBACK_OF.get(address, address) for address in found]


def _key_file(address: str, port: int) -> Path:
    # Hosts may share a home folder.
    return state_folder() / f"admin-{socket.gethostname()}-{address}-{port}.key"


def _read_if_locked(address: str, port: int) -> str | None:
    with contextlib.suppress(OSError), _key_file(address, port).open(encoding="utf-8") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return trim_key(file.read())
    return None
