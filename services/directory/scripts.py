"""The stored format, and the Lua scripts that are its only readers and writers.

    leases          sorted set  worker id -> when its lease ends, in ms on Redis's clock
    workers         hash        worker id -> its WorkerInfo as JSON
    updates         hash        worker id -> the number of its last update
    held:ID         set         the prefix hashes that a worker holds
    holders:HASH    set         the workers that hold a prefix hash

Every script leaves `held` and `holders` in agreement. Hashes travel joined into one string,
because the client spends more time on an argument than Redis does on a command.
"""

from baton.proto.hashing import HASH_BYTES

FORMAT_VERSION = 1
KEY_PREFIX = f"baton:{FORMAT_VERSION}:"
# Hashes that one script may write. Redis answers nobody else meanwhile.
BATCH_HASHES = 256

_PRELUDE = f"""
local prefix, width, batch = '{KEY_PREFIX}', {HASH_BYTES}, {BATCH_HASHES}
local leases, workers, updates = prefix .. 'leases', prefix .. 'workers', prefix .. 'updates'
local function held(id) return prefix .. 'held:' .. id end
local function holders(hash) return prefix .. 'holders:' .. hash end
local function nth(hashes, n) return string.sub(hashes, (n - 1) * width + 1, n * width) end
local function now()
    local time = redis.call('TIME')
    return time[1] * 1000 + math.floor(time[2] / 1000)
end
"""


def _script(body: str) -> bytes:
    return (_PRELUDE + body).encode()


JOIN = _script("""
local id, number, lease, info = unpack(ARGV)
redis.call('ZADD', leases, now() + lease, id)
redis.call('HSET', workers, id, info)
redis.call('HSET', updates, id, number)
""")

# One page of what Redis believes a worker holds: {next cursor, hashes}.
SCAN = _script("""
local id, cursor = unpack(ARGV)
local page = redis.call('SSCAN', held(id), cursor, 'COUNT', batch)
return {tonumber(page[1]), table.concat(page[2])}
""")

# Renews the lease too. Refused, with 0, unless it follows the last update that Redis knows: so a
# worker notices that it was reaped, or that Redis came back empty or from an older snapshot.
UPDATE = _script("""
local id, number, lease, stored, evicted = unpack(ARGV)
if tonumber(redis.call('HGET', updates, id) or -1) ~= number - 1 then return 0 end
redis.call('ZADD', leases, now() + lease, id)
redis.call('HSET', updates, id, number)
for command, hashes in pairs({SADD = stored, SREM = evicted}) do
    local list = {}
    for n = 1, #hashes / width do
        list[n] = nth(hashes, n)
        redis.call(command, holders(list[n]), id)
    end
    if #list > 0 then redis.call(command, held(id), unpack(list)) end
end
return 1
""")

LEAVE = _script("""
redis.call('ZADD', leases, 0, ARGV[1])
redis.call('HDEL', updates, ARGV[1])
""")

# {how many leases have ended, the info of each worker whose lease has not}
MEMBERS = _script("""
local time, infos = now(), {}
for _, id in ipairs(redis.call('ZRANGEBYSCORE', leases, time + 1, '+inf')) do
    infos[#infos + 1] = redis.call('HGET', workers, id) or nil
end
return {redis.call('ZCOUNT', leases, '-inf', time), infos}
""")

# Removes one batch of one departed worker's entries, and its lease last. 0 if there was none.
REAP = _script("""
local id = redis.call('ZRANGEBYSCORE', leases, '-inf', now(), 'LIMIT', 0, 1)[1]
if not id then return 0 end
redis.call('HDEL', workers, id)
redis.call('HDEL', updates, id)
local hashes = redis.call('SPOP', held(id), batch)
for _, hash in ipairs(hashes) do redis.call('SREM', holders(hash), id) end
if #hashes < batch then redis.call('ZREM', leases, id) end
return 1
""")

# For each chain of hashes, a JSON list of [length, [workers whose match ends there]].
# Workers evict tails first, so holders only shrink along a chain, and a stretch with as many at
# its end as at its start needs no look inside.
LOOKUP = _script("""
local answers = {}
for index, chain in ipairs(ARGV) do
    local length, ends = #chain / width, {}
    -- One past the end is the empty hash, which nobody holds.
    local function key(n) return holders(nth(chain, n)) end
    local function bisect(low, at_low, high, at_high)
        if at_low <= at_high then return end
        if high == low + 1 then
            ends[#ends + 1] = {low, redis.call('SDIFF', key(low), key(high))}
            return
        end
        local middle = math.floor((low + high) / 2)
        local at_middle = redis.call('SCARD', key(middle))
        bisect(low, at_low, middle, at_middle)
        bisect(middle, at_middle, high, at_high)
    end
    bisect(1, redis.call('SCARD', key(1)), length + 1, 0)
    answers[index] = #ends > 0 and cjson.encode(ends) or '[]'
end
return answers
""")
