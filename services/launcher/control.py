"""The socket on which `baton scale` commands a running `baton up`.

It is a Unix socket in a folder that only the launcher's user can enter, so no key or port gives
access to it. A connection carries one line of JSON each way.
"""

import contextlib
import socket
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from baton.proto.control import WorkerRole
from baton.proto.errors import SetupError
from baton.services.common.owner_files import find_owner_file, owner_file

_POINTER = "launcher-{}.path"  # the file that names the socket
_MOST_BYTES, _LINE_SECONDS = 4096, 1.0

Counts = dict[WorkerRole, int]


class Answer(Struct):
    counts: Counts  # the workers that there are now, by the role that they were started in
    error: str = ""


class Caller:
    """A `baton scale` that waits for its answer."""

    def __init__(self, connection: socket.socket, wanted: Counts) -> None:
        self._connection, self.wanted = connection, wanted

    def answer(self, answer: Answer) -> None:
        with self._connection, contextlib.suppress(OSError):  # it may have stopped waiting
            self._connection.sendall(msgspec.json.encode(answer) + b"\n")


@contextlib.contextmanager
def listen(private_folder: str, host: str, port: int) -> Iterator[socket.socket]:
    """Yields the socket of the launcher whose gateway has that address. Raises OSError."""
    path = Path(private_folder, "control")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        path.chmod(0o600)
        listener.listen()
        listener.setblocking(False)
        with owner_file(_POINTER, host, port, str(path)):
            yield listener


def accept(listener: socket.socket) -> Caller | None:
    """The next caller, if one is waiting."""
    try:
        connection, _ = listener.accept()
    except OSError:
        return None
    connection.settimeout(_LINE_SECONDS)
    try:  # a line this short arrives in one piece
        return Caller(connection, msgspec.json.decode(connection.recv(_MOST_BYTES), type=Counts))
    except (OSError, ValueError, msgspec.DecodeError) as error:
        Caller(connection, {}).answer(Answer({}, f"the request cannot be read: {error}"))
        return None


def call(url: str, wanted: Counts, seconds: float) -> Answer:
    """Asks this user's `baton up` at `url` for these numbers of workers. Raises SetupError."""
    try:
        found = find_owner_file(_POINTER, url if "://" in url else f"http://{url}")
    except ValueError as error:
        raise SetupError(f"{url} is not a URL: {error}") from error
    if found is None:
        raise SetupError(f"you have no `baton up` on this host that is ready at {url}")
    try:
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as lines:
            connection.settimeout(seconds)
            connection.connect(found[1])
            connection.sendall(msgspec.json.encode(wanted) + b"\n")
            line = lines.readline(2**16)
    except OSError as error:
        raise SetupError(f"`baton up` does not answer: {error}") from error
    if not line:
        raise SetupError("`baton up` stopped before it had finished")
    return msgspec.json.decode(line, type=Answer)
