"""AES-256-GCM for the messages of one connection to a data socket.

CurveZMQ, which encrypts the control sockets, takes several times the CPU time for each byte.

The two ends exchange new X25519 keys in the clear. The connection's keys come from that exchange
and from the cluster secret, so only ends that know the secret understand each other, and a secret
that leaks later does not open recorded traffic.
"""

import hashlib
import hmac
from collections import deque
from collections.abc import Sequence

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from baton.kv_transfer.connectors.base import PIECES_IN_FLIGHT
from baton.proto.kv import KeyShare
from baton.proto.secret import derive_key

TAG_BYTES = 16

# Each message has a key of its own, so a nonce only tells its two frames apart.
_HEADER_NONCE, _PAYLOAD_NONCE = b"\0" * 12, b"\1" * 12

Frame = bytes | memoryview


class KeyExchange:
    """One end's part in agreeing on the keys of one connection."""

    def __init__(self, secret: str) -> None:
        self._secret, self._private = secret, X25519PrivateKey.generate()
        self.share = KeyShare(self._private.public_key().public_bytes_raw())

    def finish(self, peer: KeyShare, *, is_sender: bool) -> "Cipher":
        """Derives the connection's cipher. Raises ValueError if the peer's share is not usable."""
        shared = self._private.exchange(X25519PublicKey.from_public_bytes(peer.public))
        sender, receiver = (self.share, peer) if is_sender else (peer, self.share)
        agreed = hashlib.sha256(shared + sender.public + receiver.public).digest()
        forward = derive_key(self._secret, b"to receiver" + agreed)
        backward = derive_key(self._secret, b"to sender" + agreed)
        return Cipher(forward, backward) if is_sender else Cipher(backward, forward)


class Cipher:
    """Encrypts what one end sends, and decrypts what it receives. One thread uses it.

    A message is a header and at most one payload. Its key comes from its number, which both ends
    count, so a message that is replayed or out of order does not decrypt.
    """

    def __init__(self, sending_key: bytes, receiving_key: bytes) -> None:
        self._sending_key, self._receiving_key = sending_key, receiving_key
        self._num_sent = self._num_received = 0
        self._ring = deque(memoryview(b"") for _ in range(PIECES_IN_FLIGHT))

    def encrypt(self, header: bytes, *payload: Frame) -> list[Frame]:
        """Returns the frames to send. A payload's stays valid for `PIECES_IN_FLIGHT - 1` more."""
        aes = _message_cipher(self._sending_key, self._num_sent)
        self._num_sent += 1
        frames: list[Frame] = [aes.encrypt(_HEADER_NONCE, header, b"%d" % len(payload))]
        if payload:
            (plain,) = payload
            frames.append(self._next_buffer(len(plain) + TAG_BYTES))
            aes.encrypt_into(_PAYLOAD_NONCE, plain, header, frames[1])
        return frames

    def decrypt(
        self, header: bytes, payload: Sequence[memoryview] = (), into: memoryview | None = None
    ) -> tuple[bytes, list[memoryview]]:
        """Returns the plain header and payload, which is at the start of `into`.

        Raises ValueError unless this is the peer's next message, whole and unchanged.
        """
        aes, plain = _message_cipher(self._receiving_key, self._num_received), []
        try:
            header = aes.decrypt(_HEADER_NONCE, header, b"%d" % len(payload))
            if payload:
                assert into is not None
                plain = [into[: max(len(payload[0]) - TAG_BYTES, 0)]]
                aes.decrypt_into(_PAYLOAD_NONCE, payload[0], header, plain[0])
        except InvalidTag:
            raise ValueError("a message was changed, repeated or lost on its way") from None
        self._num_received += 1
        return header, plain

    def _next_buffer(self, size: int) -> memoryview:
        self._ring.rotate()
        if len(self._ring[0]) < size:
            self._ring[0] = memoryview(bytearray(size))
        return self._ring[0][:size]


def _message_cipher(key: bytes, number: int) -> AESGCM:
    return AESGCM(hmac.digest(key, number.to_bytes(8), "sha256"))
