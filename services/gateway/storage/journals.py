"""The journals of resumable streams in Redis, and the event ids that point into them.

    journals:VERSION:NAME   hash  END -> the journal's bytes up to END, from an earlier END or 0

NAME is random. Pieces are sealed for the place `NAME END`, and ids for their request and API key.
An id is `2.NAME.SEALED`, so that a request which is refused unread can still renew its journal.
Those of version 1 lack the NAME.
"""

import base64
import binascii
import contextlib
import re

from baton.services.common.settings import ClusterSettings
from baton.services.gateway.errors import ApiError
from baton.services.gateway.storage.vault import Vault

FORMAT_VERSION = 1
KEPT_SECONDS = 600  # after the last write or read

_ID = re.compile(r"(?:1|2\.(?P<name>[0-9a-f]{24}))\.(?P<sealed>.*)")

_PRELUDE = b"local key = prefix .. 'journals:%d:' .. ARGV[1]\n" % FORMAT_VERSION
_READ = _PRELUDE + b"redis.call('EXPIRE', key, ARGV[2]) return redis.call('HGETALL', key)"
_RENEW = _PRELUDE + b"return redis.call('EXPIRE', key, ARGV[2])"
_APPEND = (
    _PRELUDE
    + b"""
if ARGV[2] ~= '0' and redis.call('HEXISTS', key, ARGV[2]) == 0 then return 0 end
redis.call('HSET', key, ARGV[3], ARGV[4])
return redis.call('EXPIRE', key, ARGV[5])
"""
)


class JournalStore:
    def __init__(self, cluster: ClusterSettings) -> None:
        self._vault = Vault(cluster, f"journals:{FORMAT_VERSION}")

    def place(self, request: str) -> str:
        """What binds an event id to `request` and to the current API key."""
        return f"{self._vault.owner()} {request}"

    def write_id(self, place: str, name: str, content: bytes) -> bytes:
        sealed = self._vault.seal(place, content)
        return b"2.%b.%b" % (name.encode(), base64.urlsafe_b64encode(sealed))

    def read_id(self, place: str, event_id: str) -> bytes | None:
        """The id's content, or None unless a gateway of this fleet wrote it for `place`."""
        if not (parts := _ID.fullmatch(event_id)):
            return None
        try:
            sealed = base64.urlsafe_b64decode(parts["sealed"])
        except (binascii.Error, ValueError):
            return None
        return self._vault.unseal(place, sealed)

    async def renew(self, event_id: str) -> None:
        """Keeps the id's journal for a client that is told to try again, if Redis answers."""
        if (parts := _ID.fullmatch(event_id)) and parts["name"]:
            with contextlib.suppress(ApiError):
                await self._vault.run(_RENEW, parts["name"], KEPT_SECONDS)

    async def append(self, name: str, start: int, piece: bytes) -> bool:
        """Stores the bytes from `start` on. False if Redis has lost those before. Raises a 503."""
        end = start + len(piece)
        sealed = self._vault.seal(f"{name} {end}", piece)
        return bool(await self._vault.run(_APPEND, name, start, end, sealed, KEPT_SECONDS))

    async def read(self, name: str, length: int) -> bytes | None:
        """A journal's first `length` bytes, or None if Redis lacks some. Raises a 503.

        It renews the journal, which a client that is told to try again will still need.
        """
        words = await self._vault.run(_READ, name, KEPT_SECONDS)
        assert isinstance(words, list)
        journal = bytearray()
        # Pieces overlap where a write that seemed to fail was made again with more.
        for end, sealed in sorted(zip(map(int, words[::2]), words[1::2], strict=True)):
            piece = self._vault.unseal(f"{name} {end}", sealed)
            if piece is not None and end - len(piece) <= len(journal):
                journal[end - len(piece) :] = piece
        return bytes(journal[:length]) if len(journal) >= length else None

    async def aclose(self) -> None:
        await self._vault.aclose()
