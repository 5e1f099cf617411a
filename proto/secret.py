"""The cluster's secret, and how sockets prove to each other that they know it.

All services derive one Curve key pair from it, and use that at both ends of every connection.
"""

import contextlib
import functools
import hashlib
import hmac
import logging
import os
import secrets
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from baton.proto.errors import SetupError

MIN_SECRET_CHARACTERS = 16
MISMATCH = "both ends must have the same cluster secret and the same --encrypt-kv"
FAILED_HANDSHAKES = (
    zmq.Event.HANDSHAKE_FAILED_NO_DETAIL
    | zmq.Event.HANDSHAKE_FAILED_PROTOCOL
    | zmq.Event.HANDSHAKE_FAILED_AUTH
)

# How a client is let in. "curve" also encrypts. "password" only keeps strangers from sending, and
# is for a socket whose messages are encrypted by their sender: an eavesdropper can repeat it.
Mechanism = Literal["curve", "password"]

_NONCE_BYTES = 16
_SECONDS_BETWEEN_WARNINGS = 60

_log = logging.getLogger(__name__)


def new_secret() -> str:
    return secrets.token_urlsafe(32)


def trim_key(text: str) -> str:
    """A key or secret without the byte-order mark and white space that an editor put around it."""
    return text.strip().removeprefix("\ufeff").strip()


@functools.cache
def secret_in(path: Path) -> str:
    """Reads the secret in a file, and first creates the file if it is missing.

    Services that start together all get the same secret. Raises OSError or UnicodeError.
    """
    if not path.exists():
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            print(new_secret(), file=draft, flush=True)
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, path)
    return path.read_text(encoding="utf-8-sig").strip()


@functools.cache
def _key(secret: str) -> bytes:
    """Stretches the secret, since whoever records a handshake can test guesses offline."""
    return hashlib.pbkdf2_hmac("sha256", os.fsencode(secret), b"baton cluster secret", 100_000)


def derive_key(secret: str, purpose: bytes) -> bytes:
    """32 bytes that only holders of the secret know, and that differ for each `purpose`."""
    return hmac.digest(_key(secret), purpose, "sha256")


@functools.cache
def _key_pair(secret: str) -> tuple[bytes, bytes]:
    """The cluster's public and private Curve keys."""
    if not zmq.has("curve"):
        raise SetupError("a cluster secret needs a pyzmq with CURVE, as its wheels have")
    private = z85.encode(derive_key(secret, b"curve"))
    return zmq.curve_public(private), private


def _password(secret: str) -> bytes:
    return derive_key(secret, b"password").hex().encode()


def secure_client(
    socket: zmq.Socket[Any], secret: str | None, mechanism: Mechanism = "curve"
) -> None:
    """Gives a client socket its credentials, if there is a secret. Call it before connecting."""
    if secret is not None and mechanism == "password":
        socket.plain_username, socket.plain_password = b"baton", _password(secret)
    elif secret is not None:
        public, private = _key_pair(secret)
        socket.curve_serverkey = socket.curve_publickey = public
        socket.curve_secretkey = private


class GuardedSocket(zmq.Socket[bytes]):
    """A ROUTER socket. With a secret, it accepts only clients that know the secret."""

    on_refusal: Callable[[], None] | None = None  # called from another thread

    def __init__(self, secret: str | None, mechanism: Mechanism = "curve") -> None:
        # Its own context, because a context has only one ZAP handler and one I/O thread.
        super().__init__(zmq.Context(), zmq.ROUTER)
        zap_handler = self.context.socket(zmq.REP)
        zap_handler.bind("inproc://zeromq.zap.01")
        credential = b""
        if secret is not None and mechanism == "password":
            credential, self.plain_server = _password(secret), True
        elif secret is not None:
            public, self.curve_secretkey = _key_pair(secret)
            credential, self.curve_server = z85.decode(public), True
        failures = self.get_monitor_socket(FAILED_HANDSHAKES)
        threading.Thread(
            target=self._guard, args=(zap_handler, failures, credential), daemon=True
        ).start()

    def _guard(
        self, zap_handler: zmq.Socket[bytes], failures: zmq.Socket[bytes], credential: bytes
    ) -> None:
        next_warning = 0.0
        while True:
            ready, _, _ = zmq.select([zap_handler, failures], [], [])
            if zap_handler in ready:  # ZAP, which is ZeroMQ's RFC 27
                version, request, *_, offered = zap_handler.recv_multipart()
                known = hmac.compare_digest(offered, credential)
                zap_handler.send_multipart(
                    [version, request, b"200" if known else b"400", b"", b"", b""]
                )
            if failures in ready:
                address = recv_monitor_message(failures)["endpoint"].decode()
                if time.monotonic() >= next_warning:
                    next_warning = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
                    _log.warning("refused a connection to %s: %s", address, MISMATCH)
                if self.on_refusal is not None:
                    self.on_refusal()


def signed_name(secret: str | None, address: str) -> bytes:
    """A new routing id that proves to the socket at `address` that a client knows the secret."""
    nonce = secrets.token_hex(_NONCE_BYTES // 2).encode()
    return nonce if secret is None else nonce + _signature(secret, address, nonce)


def is_signed(name: bytes, secret: str | None, address: str) -> bool:
    nonce, signature = name[:_NONCE_BYTES], name[_NONCE_BYTES:]
    return secret is None or hmac.compare_digest(signature, _signature(secret, address, nonce))


def _signature(secret: str, address: str, nonce: bytes) -> bytes:
    return derive_key(secret, b"name" + nonce + address.encode())
