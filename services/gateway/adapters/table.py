"""The table of adapter names. Each gateway holds a full copy, and Redis only relays it.

    adapters:VERSION:MODEL          hash  `table`, which is JSON, its `digest` and its `signature`
    adapter-readers:VERSION:MODEL   hash  gateway -> the end of its lease, and its table's digest

Two tables merge by taking the later record of each name, so the order of exchanges does not matter,
and any gateway refills a Redis that has lost some or all of it.
"""

import asyncio
import contextlib
import hashlib
import logging
import secrets
import time

import msgspec
from msgspec import Struct

from baton.proto.sampling import Adapter
from baton.proto.secret import is_signed, signed_name
from baton.services.common.settings import ClusterSettings
from baton.services.directory.store import RedisUnavailableError, Store

FORMAT_VERSION = 1
EXCHANGE_SECONDS = 1.0
LEASE_SECONDS = 3
# A gateway that is cut off from Redis for longer brings an unloaded name back.
REMEMBER_UNLOADED_SECONDS = 24 * 3600

# Stores the given table, unless the stored one has changed since the caller last read it. Returns
# the stored digest, the number of gateways with another table, and, if the caller is one of them,
# the stored table and its signature.
_EXCHANGE = b"""
local scope, reader, lease, digest, replaces, text, signature = unpack(ARGV)
local key, readers = prefix .. 'adapters:' .. scope, prefix .. 'adapter-readers:' .. scope
local stored = redis.call('HGET', key, 'digest') or ''
if text ~= '' and stored == replaces then
    redis.call('HSET', key, 'digest', digest, 'table', text, 'signature', signature)
    stored = digest
end
local now, behind = tonumber(redis.call('TIME')[1]), 0
redis.call('HSET', readers, reader, string.format('%d %s', now + tonumber(lease), digest))
redis.call('EXPIRE', readers, lease)
local rows = redis.call('HGETALL', readers)
for n = 1, #rows, 2 do
    local ends, held = string.match(rows[n + 1], '^(%d+) (.*)$')
    if tonumber(ends or 0) < now then
        redis.call('HDEL', readers, rows[n])
    elseif held ~= stored then
        behind = behind + 1
    end
end
if stored == digest then return {stored, behind, '', ''} end
local function field(name) return redis.call('HGET', key, name) or '' end
return {stored, behind, field('table'), field('signature')}
"""

_log = logging.getLogger(__name__)


class Record(Struct, frozen=True):
    """What one name stands for. The fields are stored in Redis, so their names must stay."""

    # A version, above that of the record it replaces; for a load or unload, the time in ms.
    stamp: int
    adapter: Adapter | None  # None once unloaded
    flagged: str = ""  # the digest of the adapter that --lora-modules last gave this name

    @property
    def rank(self) -> tuple[int, bytes]:
        """Orders two records of one name. The JSON breaks ties alike on every gateway."""
        return self.stamp, msgspec.json.encode(self)


class SharedTable:
    """One gateway's copy of the table."""

    def __init__(self, cluster: ClusterSettings, config_digest: str) -> None:
        self.records: dict[str, Record] = {}
        self._store, self._secret = Store(cluster.redis_url, cluster.namespace), cluster.secret()
        self._scope, self._reader = f"{FORMAT_VERSION}:{config_digest}", secrets.token_hex(8)
        self._text = self._digest = self._stored = b""

    def merge(self, records: dict[str, Record]) -> None:
        oldest = (time.time() - REMEMBER_UNLOADED_SECONDS) * 1000
        ranked = sorted([*self.records.items(), *records.items()], key=lambda item: item[1].rank)
        self.records = {
            name: record
            for name, record in dict(ranked).items()
            if record.adapter or record.flagged or record.stamp > oldest
        }
        self._text = msgspec.json.encode(self.records, order="sorted")
        self._digest = hashlib.sha256(self._text).hexdigest().encode()

    async def exchange(self) -> bool:
        """Syncs with Redis once.

        True if every gateway now has this table. Raises RedisUnavailableError.
        """
        text = self._text if self._digest != self._stored else b""
        signature = text and signed_name(self._secret, self._signed_part(text))
        stored, behind, text, signature = await self._store.run(
            _EXCHANGE,
            *(self._scope, self._reader, LEASE_SECONDS),
            *(self._digest, self._stored, text, signature),
        )
        if text and stored != self._stored:
            self._accept(text, signature)
        self._stored = stored
        return not behind and stored == self._digest

    async def propagate(self) -> None:
        """Waits until the other gateways have this table. Unreachable ones catch up later."""
        with contextlib.suppress(RedisUnavailableError, TimeoutError):
            async with asyncio.timeout(LEASE_SECONDS + 2):
                while not await self.exchange():  # noqa: ASYNC110 (they poll too)
                    await asyncio.sleep(EXCHANGE_SECONDS / 20)

    async def keep_in_sync(self) -> None:
        while True:
            await asyncio.sleep(EXCHANGE_SECONDS)
            with contextlib.suppress(RedisUnavailableError):
                await self.exchange()

    async def aclose(self) -> None:
        await self._store.aclose()

    def _accept(self, text: bytes, signature: bytes) -> None:
        # Workers fetch what a record names, so writing to Redis must not be enough to make one.
        try:
            if not is_signed(signature, self._secret, self._signed_part(text)):
                raise ValueError("they were not written with this cluster's secret")
            self.merge(msgspec.json.decode(text, type=dict[str, Record]))
        except (ValueError, RecursionError) as error:
            _log.warning("ignoring the adapters that Redis lists: %s", error)

    def _signed_part(self, text: bytes) -> str:
        return f"adapters {self._scope} {hashlib.sha256(text).hexdigest()}"
