"""The admin key that `baton up` makes, in a file where its owner's other commands find it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from baton.proto.secret import new_secret, trim_key
from baton.services.common.owner_files import find_owner_file, owner_file

_FILE = "admin-{}.key"


@contextlib.contextmanager
def new_admin_key(host: str, port: int) -> Iterator[tuple[str, Path]]:
    """Yields a random key and its file, which only this user can read. Raises OSError."""
    with owner_file(_FILE, host, port, key := new_secret()) as path:
        yield key, path


def find_admin_key(url: str) -> tuple[str, str | None]:
    """The URL to call, and the key of the running `baton up` at `url` if it made one.

    A name such as localhost has several addresses, and another user may listen on the others. So
    with plain HTTP, the URL that is returned has the one address that the key belongs to.
    """
    if (found := find_owner_file(_FILE, url)) is None:
        return url, None
    parts, (netloc, key) = urlsplit(url), found
    return (url if parts.scheme == "https" else parts._replace(netloc=netloc).geturl()), trim_key(
        key
    )
