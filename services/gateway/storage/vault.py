"""Hides clients' data from whoever reads Redis, and from clients with other API keys."""

import hmac
import os
import zlib

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from baton.proto.secret import derive_key
from baton.services.common.settings import ClusterSettings
from baton.services.directory.store import RedisUnavailableError, Store
from baton.services.gateway.errors import ApiError
from baton.services.gateway.tenants import current_tenant

_NONCE_BYTES = 12


class Vault:
    """Names and seals one kind of data with the cluster secret, and runs its scripts on Redis."""

    def __init__(self, cluster: ClusterSettings, scope: str) -> None:
        self._store = Store(cluster.redis_url, cluster.namespace)
        self._key = derive_key(cluster.secret() or "", f"vault {scope}".encode())

    def owner(self) -> str:
        """The current API key's name in Redis."""
        return self.digest(f"owner {current_tenant.get().owner}")

    def digest(self, text: str) -> str:
        """A name for `text` that does not reveal it, and is safe in a Redis key."""
        return hmac.digest(self._key, b"name " + text.encode(), "sha256")[:16].hex()

    def seal(self, place: str, data: bytes) -> bytes:
        """A nonce, then `data`, compressed by zlib and encrypted by AES-256-GCM for `place`."""
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._cipher(place).encrypt(nonce, zlib.compress(data, 1), None)

    def unseal(self, place: str, sealed: bytes) -> bytes | None:
        """The data, or None unless a gateway with this cluster secret sealed it for `place`."""
        nonce, rest = sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:]
        try:
            return zlib.decompress(self._cipher(place).decrypt(nonce, rest, None))
        except (InvalidTag, ValueError):
            return None

    async def run(self, script: bytes, *args: bytes | str | int) -> object:
        """Like `Store.run`, but raises a 503 if Redis fails."""
        try:
            return await self._store.run(script, *args)
        except RedisUnavailableError as error:
            raise ApiError(503, "Redis, which holds what is stored, is unavailable.") from error

    async def aclose(self) -> None:
        await self._store.aclose()

    def _cipher(self, place: str) -> AESGCM:
        return AESGCM(hmac.digest(self._key, b"cipher " + place.encode(), "sha256"))
