"""Counts the gateways of one model through Redis, so that they export workers' metrics once."""

import asyncio
import contextlib
from typing import Self

from baton.services.common.settings import ClusterSettings
from baton.services.directory.store import RedisUnavailableError, Store

RENEW_SECONDS = 1.0
LEASE_SECONDS = 5

# A sorted set of names by the end of their lease, on Redis's clock.
_RENEW = b"""
local key, name, lease = prefix .. 'gateways:' .. ARGV[1], ARGV[2], tonumber(ARGV[3])
local now = tonumber(redis.call('TIME')[1])
redis.call('ZREMRANGEBYSCORE', key, '-inf', now)
redis.call('ZADD', key, now + lease, name)
redis.call('EXPIRE', key, lease)
return redis.call('ZRANGE', key, 0, -1)
"""


class Peers:
    """Holds this gateway's lease, and counts all leases. An async context manager.

    Processes that share a port have one name. While Redis is unavailable the last count holds.
    """

    def __init__(self, cluster: ClusterSettings, config_digest: str, name: str) -> None:
        self.count = 1
        self.is_first = True
        self._store, self._model = Store(cluster.redis_url, cluster.namespace), config_digest
        self._name = name.encode()

    async def __aenter__(self) -> Self:
        self._task = asyncio.create_task(self._renew())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        await self._store.aclose()

    async def _renew(self) -> None:
        while True:
            with contextlib.suppress(RedisUnavailableError):
                names = await self._store.run(_RENEW, self._model, self._name, LEASE_SECONDS)
                self.count, self.is_first = len(names), min(names) == self._name
            await asyncio.sleep(RENEW_SECONDS)
