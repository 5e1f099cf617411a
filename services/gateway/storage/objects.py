"""Objects that clients keep in Redis: encrypted, for their API key alone, and for a limited time.

Keys start with `objects:VERSION:KIND:`. OWNER and ID are keyed digests of the API key and the id.

    OWNER:ID   hash  part -> its data, sealed for the place `OWNER:ID PART`
    OWNER      zset  the owner's OWNER:ID -> when it expires, in ms
    expiry     zset  the same for all owners
    usage      zset  OWNER -> the bytes of its objects
    sizes      hash  OWNER:ID -> its bytes, and `total` -> those of all
"""

from collections.abc import Mapping

from baton.services.common.settings import ClusterSettings
from baton.services.gateway.errors import ApiError
from baton.services.gateway.offload import offload
from baton.services.gateway.storage.vault import Vault

FORMAT_VERSION = 1
OVERHEAD_BYTES = 1024  # counted for each object, to cover its key and its entries in the indexes
LEAST_OBJECTS = 16  # no object may take more than this share, and so push out most others

_PRELUDE = b"""
local base, name = prefix .. 'objects:' .. ARGV[1] .. ':', ARGV[2]
local expiry, usage, sizes = base .. 'expiry', base .. 'usage', base .. 'sizes'
local function owner_of(name) return string.match(name, '^[^:]*') end
local function count(owner, bytes)
    redis.call('HINCRBY', sizes, 'total', bytes)
    if tonumber(redis.call('ZINCRBY', usage, bytes, owner)) <= 0 then
        redis.call('ZREM', usage, owner)
    end
end
local function remove(name)
    local size = redis.call('HGET', sizes, name)
    if size then count(owner_of(name), -tonumber(size)) end
    redis.call('HDEL', sizes, name)
    redis.call('ZREM', expiry, name)
    redis.call('ZREM', base .. owner_of(name), name)
    return redis.call('DEL', base .. name)
end
"""
_GET = _PRELUDE + b"return redis.call('HGET', base .. name, ARGV[3])"
_DELETE = _PRELUDE + b"return remove(name)"
_PUT = (
    _PRELUDE
    + b"""
local lifetime, capacity, size = tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])
local time, owner = redis.call('TIME'), owner_of(name)
local now = tonumber(time[1]) * 1000 + math.floor(tonumber(time[2]) / 1000)
remove(name)
for _, expired in ipairs(redis.call('ZRANGEBYSCORE', expiry, 0, now, 'LIMIT', 0, 256)) do
    remove(expired)
end
while tonumber(redis.call('HGET', sizes, 'total') or 0) + size > capacity do
    local largest = redis.call('ZRANGE', usage, -1, -1)[1]
    -- A Redis with its own `maxmemory` may have dropped any of the indexes.
    local oldest = largest and redis.call('ZRANGE', base .. largest, 0, 0)[1]
        or redis.call('ZRANGE', expiry, 0, 0)[1]
    if oldest then remove(oldest) else redis.call('DEL', sizes, usage) end
end
redis.call('HSET', base .. name, unpack(ARGV, 6))
redis.call('PEXPIRE', base .. name, lifetime)
redis.call('HSET', sizes, name, size)
redis.call('ZADD', expiry, now + lifetime, name)
redis.call('ZADD', base .. owner, now + lifetime, name)
count(owner, size)
for _, index in ipairs({expiry, usage, sizes, base .. owner}) do
    if redis.call('PTTL', index) < lifetime then redis.call('PEXPIRE', index, lifetime) end
end
"""
)


class ObjectStore:
    """The objects of one kind. Each has an id and named parts, and belongs to the current key.

    All of them together take at most `capacity` bytes of Redis, which the prefix index needs too.
    Room is made by dropping the oldest objects of the key that holds the most.
    """

    def __init__(self, cluster: ClusterSettings, kind: str, seconds: float, capacity: int) -> None:
        self._scope = f"{FORMAT_VERSION}:{kind}"
        self._vault = Vault(cluster, f"objects:{self._scope}")
        self._milliseconds, self._capacity = max(round(seconds * 1000), 1), capacity

    async def put(self, object_id: str, parts: Mapping[str, bytes]) -> None:
        """Stores or replaces an object. Raises a 413 if it is too large, or a 503."""
        name = self._name(object_id)
        sealed = await offload(
            lambda: [self._vault.seal(f"{name} {part}", data) for part, data in parts.items()],
            sum(map(len, parts.values())),
        )
        size, most = sum(map(len, sealed)) + OVERHEAD_BYTES, self._capacity // LEAST_OBJECTS
        if size > most:
            raise ApiError(413, f"A stored object may take {most} bytes at most.")
        fields = (word for pair in zip(parts, sealed, strict=True) for word in pair)
        limits = self._milliseconds, self._capacity
        await self._vault.run(_PUT, self._scope, name, *limits, size, *fields)

    async def get(self, object_id: str, part: str) -> bytes | None:
        """One part of an object, or None if this key has no such object. Raises a 503."""
        name = self._name(object_id)
        sealed = await self._vault.run(_GET, self._scope, name, part)
        if not isinstance(sealed, bytes):
            return None
        return await offload(lambda: self._vault.unseal(f"{name} {part}", sealed), len(sealed))

    async def delete(self, object_id: str) -> bool:
        """Deletes an object. True if this key had it. Raises a 503."""
        return bool(await self._vault.run(_DELETE, self._scope, self._name(object_id)))

    async def aclose(self) -> None:
        await self._vault.aclose()

    def _name(self, object_id: str) -> str:
        return f"{self._vault.owner()}:{self._vault.digest(object_id)}"
